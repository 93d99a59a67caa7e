"""What a loader may ask of an indexed dataset besides its samples. Any module may import this.

Every answer has a default that is right for any dataset, so a format gives only those that it can
give faster. A subclass that overrides ``__getitem__`` is never bypassed.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader import context

_WINDOW_BYTES = 256 << 20


class Blocks(NamedTuple):
    """The runs of a dataset's samples that are stored together, such as shards."""

    ends: np.ndarray
    """The number of samples up to the end of each block, as ``int64``. No block is empty."""
    window: int | None
    """How many blocks a shuffle mixes at once. None where any sample is as near as any other."""


class Out:
    """What ``read_batch`` is given: memory for the batch, and each sample's random generator."""

    def __init__(
        self,
        places: Sequence[int],
        allocate: Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray] = np.empty,
    ) -> None:
        self._places, self._allocate = places, allocate

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array to fill and return as a column. Where it can, it lies in the batch's slab."""
        return self._allocate(shape, np.dtype(dtype))

    def turn_to(self, at: int) -> None:
        """Make ``aloader.rng()`` the generator of the sample at ``indices[at]``."""
        if (cursor := context.cursor.get()) is not None:
            cursor.place = self._places[at]

    def _apart(self, chosen: Sequence[int] | None = None) -> Out:
        """For some or all of the samples, whose columns won't be the batch's as they are."""
        return Out(self._places if chosen is None else [self._places[at] for at in chosen])


class Indexed(abc.ABC):
    """The protocol. ``aloader.Dataset`` adds the operations that users call."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any) -> Any:
        index, length = operator.index(index), len(self)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} samples")
        return self.read_sample(index % length)

    def read_sample(self, index: int) -> Any:
        """The sample at ``index``, which is from 0 to ``len(self) - 1``."""
        raise NotImplementedError(f"{type(self).__name__} must define read_sample")

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        """The samples at once, best as ``Columns``, or None to have them read singly.

        ``indices`` are ``int64`` and in range. If this raises, the samples are read singly to find
        the bad one.
        """
        return None

    def read_column(self, name: str) -> np.ndarray | None:
        """One field of all samples, or None if that takes reading the samples."""
        return None

    def read_lengths(self, name: str) -> np.ndarray | None:
        """That field's length in each sample, or None if that takes reading the samples."""
        return None

    def blocks(self) -> Blocks | None:
        """How the samples are stored, for a shuffle that stays with a few blocks at a time."""
        return None

    def read_ahead(self, numbers: Sequence[int]) -> None:  # noqa: B027
        """Start to fetch these blocks, soonest first. Return at once, and raise nothing."""

    def fingerprint(self) -> str | None:
        """Text that tells this data from other data, and survives a move and edits to code."""
        return None

    def version(self) -> str | None:
        """Text that changes whenever any sample does. None if that can't be known."""
        return None


def reads_as_stored(dataset: Indexed, method: str) -> bool:
    """False where a subclass changes the samples after ``method`` was written."""
    for kind in type(dataset).__mro__:
        if method in vars(kind):
            return True
        if "__getitem__" in vars(kind) or "read_sample" in vars(kind):
            return False
    return False


def blocks_of(dataset: Any) -> Blocks | None:
    blocks = dataset.blocks() if isinstance(dataset, Indexed) else None
    # A subclass may take only a part of the samples.
    return blocks if blocks is not None and blocks.ends[-1:].tolist() == [len(dataset)] else None


def batch_reader_of(dataset: Any) -> Callable[[np.ndarray, Out], Sequence[Any] | None] | None:
    has_one = isinstance(dataset, Indexed) and type(dataset).read_batch is not Indexed.read_batch
    return dataset.read_batch if has_one and reads_as_stored(dataset, "read_batch") else None


def default_window(blocks: int, size: int) -> int:
    """For ``size`` bytes in all."""
    fitting = _WINDOW_BYTES * blocks // max(size, 1)
    return max(4, min(fitting, max(8, blocks // 16), 128))
