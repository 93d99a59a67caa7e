"""Which of a dataset's indices a selection holds. Those of a split are a stored format.

A split in two takes constant memory. The indices are cut into cells of 64. Each cell gives the
first part its share, rounded up or down by the seed, and one of a few seeded orders says which of
the cell's indices those are. So both parts keep the data's order, and draw evenly from all of it.
"""

from __future__ import annotations

import abc
import functools
import hashlib
from typing import Any

import numpy as np

from aloader.order.permutation import derive_key, hash_all, scaled

_CELL = 64
_ORDERS = 1024


class Picks(abc.ABC):
    count: int
    rising = True
    """Whether no index is less than the one before it."""

    @abc.abstractmethod
    def __call__(self, places: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def facts(self) -> Any:
        """What tells these picks from others."""

    def at(self, place: int) -> int:
        return int(self(np.array([place]))[0])

    def before(self, indices: np.ndarray) -> np.ndarray:
        """For rising picks, how many are less than each of ``indices``."""
        low, high = np.zeros_like(indices), np.full_like(indices, self.count)
        while (open_ := np.flatnonzero(low < high)).size:
            middle = low[open_] + (high[open_] - low[open_]) // 2
            less = self(middle) < indices[open_]
            low[open_[less]], high[open_[~less]] = middle[less] + 1, middle[~less]
        return low


class RangePicks(Picks):
    def __init__(self, indices: range) -> None:
        self._range, self.count, self.rising = indices, len(indices), indices.step > 0

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return np.asarray(self._range.start + places * self._range.step)

    def at(self, place: int) -> int:
        return self._range[place]

    def facts(self) -> Any:
        return [self._range.start, self._range.step, self.count]


class ListedPicks(Picks):
    def __init__(self, indices: np.ndarray) -> None:
        self._indices, self.count = indices.astype("<i8"), len(indices)
        self.rising = bool((self._indices[1:] >= self._indices[:-1]).all())

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return np.take(self._indices, places)

    def at(self, place: int) -> int:
        return int(self._indices.item(place))

    def facts(self) -> Any:
        return hashlib.sha256(self._indices.data).hexdigest()


class SplitPicks(Picks):
    """The ``first`` of ``length`` indices that ``key`` chooses, or the ``others``."""

    def __init__(self, length: int, first: int, key: int, *, others: bool) -> None:
        self._length, self._first, self._key, self._others = length, first, key, others
        self.count = length - first if others else first
        self._shift = derive_key(key, 2) % max(length, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_members"}

    def __call__(self, places: np.ndarray) -> np.ndarray:
        length, first, shift = self._length, self._first, self._shift
        cells = scaled(places, length, shift if self._others else length - 1 - shift, self.count)
        cells //= _CELL
        starts = cells * _CELL
        earlier = scaled(starts, first, shift, length)
        share = scaled(starts + np.minimum(_CELL, length - starts), first, shift, length) - earlier
        within = places - (starts - earlier) + share if self._others else places - earlier
        table = np.where(cells == length // _CELL, 2, share - _CELL * first // length)
        orders = hash_all(cells.astype(np.uint64), self._key) % np.uint64(_ORDERS)
        indices: np.ndarray = starts + self._members[table, orders, within]
        return indices

    def facts(self) -> Any:
        return ["split", self._length, self._first, self._key, self._others]

    @functools.cached_property
    def _members(self) -> np.ndarray:
        """A cell's offsets, the first part's and then the others', under each of the orders.

        The tables are for a cell with the smaller share, the larger one, and a short last cell.
        """
        hashes = hash_all(np.arange(_ORDERS * _CELL, dtype=np.uint64), derive_key(self._key))
        hashes, rest = hashes.reshape(_ORDERS, _CELL), self._length % _CELL
        share = _CELL * self._first // self._length
        last = self._first - ((self._length - rest) * self._first + self._shift) // self._length
        members = np.zeros((3, _ORDERS, _CELL), np.uint8)
        ranks = hashes.argsort(1).argsort(1)
        for table in 0, 1:
            members[table] = (ranks >= share + table).argsort(1, kind="stable")
        ranks = hashes[:, :rest].argsort(1).argsort(1)
        members[2, :, :rest] = (ranks >= last).argsort(1, kind="stable")
        return members


def picks_of(which: Any, length: int) -> Picks:
    """From the argument of ``select``."""
    if isinstance(which, slice):
        return RangePicks(range(length)[which])
    if isinstance(which, range) and which and 0 <= which[0] < length and 0 <= which[-1] < length:
        return RangePicks(which)
    wanted = "select takes a flat list of indices, a boolean mask or a slice"
    if isinstance(which, (str, bytes)) or not hasattr(which, "__getitem__"):
        raise TypeError(f"{wanted}, not a {type(which).__name__}")
    array = np.asarray(which)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(f"{wanted}, not {array.dtype} of shape {array.shape}")
    if array.dtype.kind == "b":
        if len(array) != length:
            raise ValueError(f"the mask has {len(array):,} entries, for {length:,} samples")
        return ListedPicks(np.flatnonzero(array))
    for index in (int(array.min()), int(array.max())) if array.size else ():
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} samples")
    return ListedPicks(array.astype(np.int64) % max(length, 1))
