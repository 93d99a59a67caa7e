"""Drawing an epoch's samples by weight. The draws for a seed are a stored format.

The samples' weights are laid end to end, that line is cut into as many *slots* as the epoch has
positions, and each slot takes the sample under a random point in it. So every sample comes as
often as its weight says, give or take two, and slots keep the storage order. The epoch then
shuffles slots as it would shuffle samples.

Slots are first shared out among groups of samples, so that none straddles two. The groups are the
storage blocks if those matter, and otherwise the classes that are to be balanced.
"""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from aloader.datasets.protocol import Blocks
from aloader.order.permutation import derive_key, hash_all, scaled

# Weights become integers that add up to about this, so that no draw depends on rounding.
_TOTAL = 2.0**52


class Weights:
    def __init__(
        self, weights: np.ndarray, classes: np.ndarray | None, blocks: Blocks | None
    ) -> None:
        self.length = len(weights)
        self._blocks = blocks if blocks is not None and blocks.windowed else None
        units = np.ceil(weights / weights.max() * (_TOTAL / self.length)).astype("<i8")
        self.checksum = zlib.crc32(units.data)
        self._indices, self._groups = None, np.array([self.length])
        if self._blocks is not None:
            self._groups, arrange = self._blocks.ends, self._blocks.arrange
            self._indices = None if arrange is None else arrange(np.arange(self.length))
        elif classes is not None:
            self._indices = classes.argsort(kind="stable")
            self._groups = np.bincount(classes).cumsum()
        self._line = (units if self._indices is None else units[self._indices]).cumsum()

    @classmethod
    def given(cls, weights: Any, length: int, blocks: Blocks | None) -> Weights:
        array = _one_each("weights", weights, length)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"weights must be numbers, not {array.dtype}. For classes, use balance."
            )
        array = array.astype(np.float64)
        if (bad := np.flatnonzero(~np.isfinite(array) | (array < 0))).size:
            raise ValueError(
                f"weights must be finite and not negative, but weights[{bad[0]}] is {array[bad[0]]}"
            )
        if not array.any():
            raise ValueError("weights must have at least one that is above zero")
        return cls(array, None, blocks)

    @classmethod
    def balancing(cls, values: Any, length: int, blocks: Blocks | None) -> Weights:
        classes = classes_of("balance", values, length)
        if not length:
            raise ValueError("balance needs a dataset that has samples")
        return cls(1 / np.bincount(classes)[classes], classes, blocks)


class Draws:
    """One epoch's slots."""

    def __init__(self, weights: Weights, key: int) -> None:
        self._weights, self._key = weights, derive_key(key, 2)
        self._bounds = np.append(0, weights._line[weights._groups - 1])
        total = int(self._bounds[-1])
        self._slots = scaled(self._bounds, weights.length, derive_key(key, 3) % total, total)
        self.numbers = np.flatnonzero(np.diff(self._slots))
        """The groups that have any slot."""
        stored = weights._blocks
        self.blocks = stored and Blocks(self._slots[1:][self.numbers], stored.window)

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        """The index in each slot."""
        groups = self._slots.searchsorted(slots, "right") - 1
        first, count = self._slots[groups], self._slots[groups + 1] - self._slots[groups]
        start, span = self._bounds[groups], self._bounds[groups + 1] - self._bounds[groups]
        within = (hash_all(slots.astype(np.uint64), self._key) >> np.uint64(11)) / 2.0**53
        points = np.minimum(((slots - first + within) / count * span).astype(np.int64), span - 1)
        places = self._weights._line.searchsorted(start + points, "right")
        return places if self._weights._indices is None else self._weights._indices[places]


def classes_of(name: str, values: Any, length: int) -> np.ndarray:
    """The values as numbers from 0, in their sorted order."""
    array = _one_each(name, values, length)
    try:
        classes: np.ndarray = np.unique(array, return_inverse=True)[1]
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} needs one number or one text for each sample, with none missing"
        ) from None
    return classes


def _one_each(name: str, values: Any, length: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (length,):
        raise ValueError(
            f"{name} must name a column, or have one value for each of the {length:,} samples, "
            f"but has shape {array.shape}"
        )
    return array
