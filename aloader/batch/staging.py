"""Building a batch as its samples are produced. Each sample's values are taken at once, since its
maker may refill the same arrays and containers for the next one.

Each large array is written to its row of the batch, while it is still in cache, and the sample is
kept with that row in the array's place. Collation then finds the rows already stacked. Small
samples go to ``columns``. Anything else, and a later sample that doesn't match, is copied, and
collation stacks or refuses it as usual, so the result always equals that of ``collate``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.batch.collation import Collator
from aloader.batch.columns import LARGE, Add, columns_for, sample_in
from aloader.batch.copying import IMMUTABLE, snapshot
from aloader.batch.layout import Arena
from aloader.batch.stacking import Misfit, Space

_WORTH_COLUMNS = 3
_IN_COLUMNS = object()
_Keep = Callable[[Any], Any]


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

    def stage(self, value: Any, place: int, keep: _Keep) -> Any:
        if type(value) is not self._kind:
            return keep(value)
        if self._kind is not np.ndarray and not tensors.is_plain(value):
            return keep(value)
        if value.dtype != self._dtype or value.shape != self._shape:
            return keep(value)
        self._targets[place][...] = value if self._kind is np.ndarray else tensors.to_array(value)
        return self.rows[place]


class _Branch:
    """A plain dict or tuple with large fields. A copy of one can't differ from the original."""

    def __init__(self, like: Any, parts: dict[Any, _Field | _Branch]) -> None:
        self._kind, self._parts = type(like), parts

    def stage(self, node: Any, place: int, keep: _Keep) -> Any:
        if type(node) is not self._kind:
            return keep(node)
        is_dict, parts = self._kind is dict, self._parts
        copy = {
            key: parts[key].stage(child, place, keep) if key in parts else keep(child)
            for key, child in (node.items() if is_dict else enumerate(node))
        }
        return copy if is_dict else tuple(copy.values())


def _plan(node: Any, fields: list[_Field]) -> _Field | _Branch | None:
    """The ways to the sample's large fields, which are added to ``fields``."""
    if type(node) is dict or type(node) is tuple:
        parts = {}
        for key, child in node.items() if type(node) is dict else enumerate(node):
            if type(child) not in IMMUTABLE and (part := _plan(child, fields)) is not None:
                parts[key] = part
        return _Branch(node, parts) if parts else None
    if not _is_large(node):
        return None
    fields.append(_Field(node))
    return fields[-1]


class BatchBuilder(Space):
    """Takes a batch's samples in any order, from one thread at a time."""

    def __init__(
        self, count: int, collate: Callable[[Any], Any] | None, arena: Arena, copies: bool = True
    ) -> None:
        """``copies`` is False where no one can change a sample any more."""
        self.samples: list[Any] = [_IN_COLUMNS] * count
        """Call ``spill`` before reading it."""
        self._collate, self._arena = collate, arena
        self._fields: list[_Field] = []
        self._root: _Field | _Branch | None = None
        self._columns: Any = None
        # A user's function never sees a row: it could keep one, and the slab is reused.
        self.staging = isinstance(collate, Collator) and collate.pad is None
        """Whether ``add`` may write a large array, which takes time."""
        self.add_quickly: Add | None = None
        """Where there is one, it does as ``add`` does, or gives False."""
        self.copies = copies
        """With none of these three, a sample may simply be put in ``samples``."""
        self._keep: _Keep = snapshot if copies else _same
        self._mixed = False

    def add(self, place: int, sample: Any) -> None:
        if self._root is None and self.staging:
            self._begin(sample)
        if self._root is not None:
            self.samples[place] = self._root.stage(sample, place, self._keep)
        elif self.add_quickly is None or not self.add_quickly(place, sample):
            self.samples[place], self._mixed = self._keep(sample), True

    def spill(self) -> None:
        """Put in ``samples`` those that are in columns."""
        columns, self._columns, self.add_quickly = self._columns, None, None
        if columns is not None:
            for place, sample in enumerate(self.samples):
                if sample is _IN_COLUMNS:
                    self.samples[place] = sample_in(columns, place)

    def collate(self, samples: list[Any], names: Sequence[Any] | None) -> Any:
        """The batch of ``samples``: the builder's own or, after ``spill``, some of them."""
        if not isinstance(self._collate, Collator):
            return samples if self._collate is None else self._collate(samples)
        if (columns := self._columns) is not None:
            try:
                if not self._mixed:
                    return self._collate.join(columns)
            except Misfit:
                pass  # Collating the samples names the field.
            self.spill()
        return self._collate(samples, self, names)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return self._arena.allocate(shape, dtype)

    def already_stacked(self, rows: Sequence[Any]) -> Any:
        for field in self._fields:
            if len(rows) == len(field.rows) and all(map(operator.is_, rows, field.rows)):
                return field.block
        return None

    def _begin(self, sample: Any) -> None:
        count = len(self.samples)
        if count >= _WORTH_COLUMNS and (columns := columns_for(sample, count, self)) is not None:
            self._columns, self.add_quickly = columns
            self.staging = False
            return
        fields: list[_Field] = []
        root = _plan(sample, fields)
        self.staging = root is not None
        if root is not None:
            self._arena.expect(count * sum(field.size for field in fields))
            for field in fields:
                field.allocate(count, self._arena)
            self._root, self._fields = root, fields


def _same(value: Any) -> Any:
    return value


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= LARGE and value.ndim > 0 and not value.dtype.hasobject
    return tensors.is_plain(value) and value.nbytes >= LARGE
