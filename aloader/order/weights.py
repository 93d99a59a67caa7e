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
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.protocol import Blocks
from aloader.order.permutation import derive_key, hash_all, scaled

# Weights become integers that add up to about this, so that no draw depends on rounding.
_TOTAL = 2.0**52


class _Line(NamedTuple):
    ends: np.ndarray
    """Where each sample's weight ends."""
    groups: np.ndarray
    """How many samples lie up to the end of each group."""
    indices: np.ndarray | None
    """Which those samples are, unless they lie in order."""


class Weights:
    def __init__(self, weights: np.ndarray, classes: np.ndarray | None = None) -> None:
        self._units = np.ceil(weights / weights.max() * (_TOTAL / len(weights))).astype("<i8")
        self.checksum = zlib.crc32(self._units.data, classes is not None)
        self._classes = classes
        self._lines: dict[bool, _Line] = {}

    def line(self, blocks: Blocks | None) -> _Line:
        if (key := blocks is None) not in self._lines:
            indices, groups = None, np.array([len(self._units)])
            if blocks is not None:
                groups = blocks.ends
                indices = None if blocks.arrange is None else blocks.arrange(np.arange(groups[-1]))
            elif self._classes is not None:
                indices = self._classes.argsort(kind="stable")
                groups = np.bincount(self._classes).cumsum()
            units = self._units if indices is None else self._units[indices]
            self._lines[key] = _Line(units.cumsum(), groups, indices)
        return self._lines[key]

    @classmethod
    def given(cls, weights: Any, length: int) -> Weights:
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
        return cls(array)

    @classmethod
    def balancing(cls, values: Any, length: int) -> Weights:
        classes = classes_of("balance", values, length)
        if not length:
            raise ValueError("balance needs a dataset that has samples")
        return cls(1 / np.bincount(classes)[classes], classes)


class Draws:
    """One epoch's slots."""

    def __init__(self, weights: Weights, blocks: Blocks | None, key: int) -> None:
        line = self._line = weights.line(blocks)
        self._key, self._bounds = derive_key(key, 2), np.append(0, line.ends[line.groups - 1])
        total = int(self._bounds[-1])
        self._slots = scaled(self._bounds, len(line.ends), derive_key(key, 3) % total, total)
        self.numbers = np.flatnonzero(np.diff(self._slots))
        """The groups that have any slot."""
        self.blocks = blocks and Blocks(self._slots[1:][self.numbers], blocks.window)

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        """The index in each slot."""
        groups = self._slots.searchsorted(slots, "right") - 1
        first, count = self._slots[groups], self._slots[groups + 1] - self._slots[groups]
        start, span = self._bounds[groups], self._bounds[groups + 1] - self._bounds[groups]
        within = (hash_all(slots.astype(np.uint64), self._key) >> np.uint64(11)) / 2.0**53
        points = np.minimum(((slots - first + within) / count * span).astype(np.int64), span - 1)
        places: np.ndarray = self._line.ends.searchsorted(start + points, "right")
        return places if self._line.indices is None else self._line.indices[places]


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
