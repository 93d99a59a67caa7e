"""From the values of one field to a flat array, and back. This is part of the stored format.

A value comes back with its own type, dtype and shape. Integers are stored in the narrowest type
that holds those of their block.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader._util.typed_numbers import DTYPES, LISTS, NUMBERS, marked_list
from aloader.batch import tensors
from aloader.batch.nests import nest_of

_PYTHON = {bool: "?", int: "q", float: "d"}
_INTEGERS = [np.iinfo(name) for name in ("<u1", "<i1", "<u2", "<i2", "<u4", "<i4")]
_ARRAYS = {np.ndarray, np.memmap}
LIST_TYPES = {list, *LISTS.values()}
_SHORT = 16


class Kind(NamedTuple):
    """How a block holds one field."""

    form: str
    """``python``, ``marked`` or ``numpy`` for numbers and lists of them, ``array``, ``tensor``,
    ``text``, ``bytes``, or ``record`` for anything else."""
    dtype: str = "|u1"
    stored: str = "|u1"
    shape: tuple[int, ...] | None = ()
    """The axes after the first. None for a single number."""
    torch: str = ""

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Kind:
        kind = cls(*fields)
        return kind if kind.shape is None else kind._replace(shape=tuple(kind.shape))

    @property
    def is_numeric(self) -> bool:
        return self.form not in ("text", "bytes", "record")

    @property
    def items(self) -> int:
        """The numbers in one step along the first axis."""
        return math.prod(self.shape or ())


class Flat(NamedTuple):
    kind: Kind
    array: np.ndarray
    lengths: list[int]


def flatten(values: Sequence[Any]) -> Flat | None:
    """None unless the values are numbers, lists of numbers or arrays, all of one type."""
    types = set(map(type, values))
    if len(types) == 1 and types <= DTYPES.keys() and (flat := _marked(values)):
        return flat
    if types <= LIST_TYPES:
        return _numbers(_joined(values), (), [*map(len, values)])
    if types <= _ARRAYS:
        return _arrays("array", values)
    if all(map(tensors.is_plain, values)):
        if len({value.dtype for value in values}) > 1:
            return None
        return _arrays("tensor", [*map(tensors.to_array, values)], values[0].dtype)
    return _numbers(values, None, [1] * len(values))


def restore(kind: Kind, stored: np.ndarray, length: int, copy: bool) -> Any:
    """One value, from its part of the flat array. Without ``copy``, an array may be a view."""
    if kind.form == "python":
        return stored.item() if kind.shape is None else stored.tolist()
    array = stored.astype(kind.dtype, copy=copy or kind.form != "array")
    if kind.form == "marked":
        return NUMBERS[array.dtype](array.item()) if kind.shape is None else marked_list(array)
    if kind.form == "numpy":
        return array[0] if kind.shape is None else list(array)
    array = array.reshape(() if kind.shape is None else (length, *kind.shape))
    return tensors.from_array(array, kind.torch) if kind.form == "tensor" else array


def plain_copy(value: Any) -> Any:
    """A copy, since the code that made a sample may fill the same array or list again.

    Mappings become dicts, arrays become writable, and tensors lose their gradients.
    """
    kind = type(value)
    if kind in LIST_TYPES and len(value) > _SHORT and type(value[0]) in _PYTHON:
        return value.copy()
    if kind in LIST_TYPES or kind is tuple:
        return kind(map(plain_copy, value))
    if kind is dict or isinstance(value, Mapping):
        return {key: plain_copy(child) for key, child in value.items()}
    if kind in _ARRAYS:
        return np.array(value, order="C")
    return value.detach().clone() if tensors.is_tensor_type(kind) else value


def _joined(lists: Sequence[list[Any]]) -> list[Any]:
    items: list[Any] = []
    for each in lists:
        items += each
    return items


def _marked(values: Sequence[Any]) -> Flat | None:
    """A table's numbers, or its flat lists of them, in the dtype that they were stored in."""
    if not isinstance(values[0], list):
        array = np.array(values, DTYPES[type(values[0])])
        return _narrowed("marked", array, None, [1] * len(values))
    nest = nest_of(values)
    if nest is None or len(nest.lengths) > 1 or (numbers := nest.as_marked()) is None:
        return None
    return _narrowed("marked", numbers, (), nest.lengths[0])


def _numbers(items: Sequence[Any], shape: tuple[()] | None, lengths: list[int]) -> Flat | None:
    kind = type(items[0]) if items else int
    if kind not in _PYTHON and not issubclass(kind, (np.integer, np.inexact, np.bool_)):
        return None
    if kind is np.timedelta64 or operator.countOf(map(type, items), kind) < len(items):
        return None
    if kind not in _PYTHON:
        return _narrowed("numpy", np.array(items, kind), shape, lengths)
    try:  # Twice as quick as any of NumPy's own ways.
        packed = struct.Struct(f"<{len(items)}{_PYTHON[kind]}").pack(*items)
    except struct.error:  # An integer needs more than 64 bits.
        return None
    return _narrowed("python", np.frombuffer(packed, f"<{_PYTHON[kind]}"), shape, lengths)


def _arrays(form: str, arrays: Sequence[np.ndarray], torch: Any = "") -> Flat | None:
    first = arrays[0]
    like = first.dtype, first.ndim, first.shape[1:]
    if first.dtype.kind not in "biufc" or any(
        (a.dtype, a.ndim, a.shape[1:]) != like for a in arrays
    ):
        return None
    whole = np.concatenate(arrays, axis=None, dtype=first.dtype)
    shape, lengths = (like[2], [*map(len, arrays)]) if first.ndim else (None, [1] * len(arrays))
    return _narrowed(form, whole, shape, lengths, tensors.dtype_name(torch))


def _narrowed(
    form: str, array: np.ndarray, shape: tuple[int, ...] | None, lengths: list[int], torch: str = ""
) -> Flat:
    dtype = stored = array.dtype
    if dtype.kind in "iu" and dtype.itemsize > 1 and array.size:
        least, most = int(array.min()), int(array.max())
        fitting = (info.dtype for info in _INTEGERS if info.min <= least and most <= info.max)
        stored = next(fitting, dtype)
    kind = Kind(form, dtype.str, stored.str, shape, torch)
    return Flat(kind, array.astype(stored, copy=False), lengths)
