"""Building a batch as its samples are produced.

Each large array is written to its row of the batch at once, while it is still in cache, and the
sample is kept with that row in the array's place. Collation then finds the rows already stacked.
If a later sample doesn't match, its array is left alone and collation stacks or refuses the field
as usual, so the result always equals that of ``collate``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.batch.collation import Collator
from aloader.batch.layout import Arena
from aloader.batch.stacking import Space

_LARGE = 16 * 1024
_Path = tuple[Any, ...]


class _Field:
    """One large field: its block, and the rows that have been written."""

    def __init__(self, like: Any, count: int, arena: Arena) -> None:
        self._like = type(like), like.dtype, like.shape
        self._is_tensor = type(like) is not np.ndarray
        dtype = tensors.carrier(like.dtype) if self._is_tensor else like.dtype
        self._array = arena.allocate((count, *like.shape), dtype)
        self.block = self._array
        if self._is_tensor:
            self.block = tensors.from_array(self._array, tensors.dtype_name(like.dtype))
        self.rows: list[Any] = [None] * count

    def write(self, place: int, value: Any) -> Any:
        if not _is_large(value) or (type(value), value.dtype, value.shape) != self._like:
            return value
        self._array[place] = tensors.to_array(value) if self._is_tensor else value
        row = self.rows[place] = self.block[place]
        return row


class BatchBuilder(Space):
    """Takes a batch's samples in any order, from one thread at a time."""

    def __init__(self, count: int, collate: Callable[[Any], Any] | None, arena: Arena) -> None:
        self.samples: list[Any] = [None] * count
        self._collate = collate
        self._arena = arena
        self._fields: dict[_Path, _Field] = {}
        # A user's function never sees a row: it could keep one, and the slab is reused.
        self.staging = type(collate) is Collator and collate.pad is None
        """Once False, a sample may simply be put in ``samples``."""

    def add(self, place: int, sample: Any) -> None:
        if self.staging and not self._fields:
            self._plan(sample)
        self.samples[place] = self._stage(sample, (), place) if self.staging else sample

    def collate(self, samples: list[Any], names: Sequence[Any] | None) -> Any:
        """The batch of ``samples``, which are the builder's own or some of them."""
        if type(self._collate) is Collator:
            return self._collate(samples, self, names)
        return samples if self._collate is None else self._collate(samples)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return self._arena.allocate(shape, dtype)

    def already_stacked(self, rows: Sequence[Any]) -> Any:
        for field in self._fields.values():
            if len(rows) == len(field.rows) and all(map(operator.is_, rows, field.rows)):
                return field.block
        return None

    def _plan(self, sample: Any) -> None:
        large: dict[_Path, Any] = {}
        _find_large(sample, (), large)
        self.staging = bool(large)
        if large:
            count = len(self.samples)
            self._arena.expect(count * sum(value.nbytes for value in large.values()))
            self._fields = {path: _Field(like, count, self._arena) for path, like in large.items()}

    # Both walks enter only plain dicts and tuples, whose copies can't differ from the originals.

    def _stage(self, node: Any, path: _Path, place: int) -> Any:
        if type(node) is dict:
            return {key: self._stage(child, (*path, key), place) for key, child in node.items()}
        if type(node) is tuple:
            return tuple([self._stage(x, (*path, key), place) for key, x in enumerate(node)])
        field = self._fields.get(path)
        return node if field is None else field.write(place, node)


def _find_large(node: Any, path: _Path, found: dict[_Path, Any]) -> None:
    if type(node) is dict or type(node) is tuple:
        for key, child in node.items() if type(node) is dict else enumerate(node):
            _find_large(child, (*path, key), found)
    elif _is_large(node):
        found[path] = node


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _LARGE and value.ndim > 0 and not value.dtype.hasobject
    return tensors.is_plain(value) and value.nbytes >= _LARGE
