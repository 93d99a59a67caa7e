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


class _Field:
    """One large field: its block, and that block's rows."""

    def __init__(self, like: Any) -> None:
        self.size: int = like.nbytes
        self._kind, self._dtype, self._shape = type(like), like.dtype, like.shape

    def allocate(self, count: int, arena: Arena) -> None:
        if self._kind is np.ndarray:
            self.block = arena.allocate((count, *self._shape), self._dtype)
            self._targets = self.rows = list(self.block)
        else:
            array = arena.allocate((count, *self._shape), tensors.carrier(self._dtype))
            self.block = tensors.from_array(array, tensors.dtype_name(self._dtype))
            self._targets, self.rows = list(array), list(self.block)

    def stage(self, value: Any, place: int) -> Any:
        if type(value) is not self._kind:
            return value
        if self._kind is not np.ndarray and not tensors.is_plain(value):
            return value
        if value.dtype != self._dtype or value.shape != self._shape:
            return value
        self._targets[place][...] = value if self._kind is np.ndarray else tensors.to_array(value)
        return self.rows[place]


class _Branch:
    """A plain dict or tuple with large fields. A copy of one can't differ from the original."""

    def __init__(self, like: Any, parts: list[tuple[Any, _Field | _Branch]]) -> None:
        self._kind, self._length, self._parts = type(like), len(like), parts

    def stage(self, node: Any, place: int) -> Any:
        if type(node) is not self._kind or len(node) != self._length:
            return node
        is_dict = self._kind is dict
        copy: Any = node.copy() if is_dict else list(node)
        for key, part in self._parts:
            if not is_dict or key in node:
                copy[key] = part.stage(node[key], place)
        return copy if is_dict else tuple(copy)


def _plan(node: Any, fields: list[_Field]) -> _Field | _Branch | None:
    """The ways to the sample's large fields, which are added to ``fields``."""
    if type(node) is dict or type(node) is tuple:
        parts = []
        for key, child in node.items() if type(node) is dict else enumerate(node):
            if (part := _plan(child, fields)) is not None:
                parts.append((key, part))
        return _Branch(node, parts) if parts else None
    if not _is_large(node):
        return None
    fields.append(_Field(node))
    return fields[-1]


class BatchBuilder(Space):
    """Takes a batch's samples in any order, from one thread at a time."""

    def __init__(self, count: int, collate: Callable[[Any], Any] | None, arena: Arena) -> None:
        self.samples: list[Any] = [None] * count
        self._collate = collate
        self._arena = arena
        self._fields: list[_Field] = []
        self._root: _Field | _Branch | None = None
        # A user's function never sees a row: it could keep one, and the slab is reused.
        self.staging = isinstance(collate, Collator) and collate.pad is None
        """Once False, a sample may simply be put in ``samples``."""

    def add(self, place: int, sample: Any) -> None:
        if self._root is None and self.staging:
            self._begin(sample)
        self.samples[place] = sample if self._root is None else self._root.stage(sample, place)

    def collate(self, samples: list[Any], names: Sequence[Any] | None) -> Any:
        """The batch of ``samples``, which are the builder's own or some of them."""
        if isinstance(self._collate, Collator):
            return self._collate(samples, self, names)
        return samples if self._collate is None else self._collate(samples)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return self._arena.allocate(shape, dtype)

    def already_stacked(self, rows: Sequence[Any]) -> Any:
        for field in self._fields:
            if len(rows) == len(field.rows) and all(map(operator.is_, rows, field.rows)):
                return field.block
        return None

    def _begin(self, sample: Any) -> None:
        fields: list[_Field] = []
        root, count = _plan(sample, fields), len(self.samples)
        self.staging = root is not None
        if root is not None:
            self._arena.expect(count * sum(field.size for field in fields))
            for field in fields:
                field.allocate(count, self._arena)
            self._root, self._fields = root, fields


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _LARGE and value.ndim > 0 and not value.dtype.hasobject
    return tensors.is_plain(value) and value.nbytes >= _LARGE
