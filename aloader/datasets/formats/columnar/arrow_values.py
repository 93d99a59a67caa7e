"""The values of Arrow arrays: as NumPy's views of their numbers, or singly as Python's.

pyarrow makes a scalar object for each value. Reading the common types straight from their buffers
is several times faster. A single value never refers to the buffer that it came from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aloader._util.typed_numbers import NUMBERS, list_marker
from aloader.datasets.columns import Ragged
from aloader.datasets.formats.numbers import Plan
from aloader.errors import require

Getter = Callable[[int], Any]


def pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "pyarrow", "Reading Parquet and Arrow files")


def numbers_in(kind: Any) -> tuple[np.dtype[Any] | None, int] | None:
    """The dtype of numbers, or None for nulls, and the lists around them. None for other types."""
    types, depth = pyarrow().types, 0
    if _is_list(storage := getattr(kind, "storage_type", kind)):
        kind = storage
    while _is_list(kind):
        kind, depth = kind.value_type, depth + 1
    if types.is_dictionary(kind):
        kind = kind.value_type
    dtype = _dtype(kind)
    return (dtype, depth) if dtype or types.is_null(kind) else None


def conformed(array: Any, plan: Plan) -> Any:
    """In the plan's dtype, with booleans as bytes. Raises ``ArrowInvalid`` rather than round."""
    array = getattr(array, "storage", array)
    if plan.depth and not _is_list(array.type):
        return array  # Only nulls.
    arrow = pyarrow()
    leaf = arrow.uint8() if plan.dtype.kind == "b" else arrow.from_numpy_dtype(plan.dtype)
    if (kind := _with_leaf(array.type, leaf)) != array.type:
        array = array.cast(kind)
    if plan.fill is None or not array.null_count:
        return array
    fill = arrow.py_buffer(np.array([plan.fill], plan.dtype))
    return array.fill_null(arrow.Array.from_buffers(leaf, 1, [None, fill])[0])


def view(array: Any, dtype: np.dtype[Any]) -> np.ndarray | Ragged | None:
    """Of a conformed array. None if it has nulls, or inner lists of different lengths."""
    if array.null_count:
        return None
    if not _is_list(array.type):
        return _items(array.buffers()[1], dtype)[array.offset :][: len(array)]
    items = view(array.values, dtype)
    if isinstance(items, Ragged):
        items = items.stacked()
    if items is None or 0 in items.shape[1:]:
        return None
    rows = Ragged(items, _bounds(array))
    if items.ndim > 1 and not np.diff(rows.ends).all():
        return None  # An empty list doesn't say how many axes it has.
    return rows.stacked() if pyarrow().types.is_fixed_size_list(array.type) else rows


def texts(array: Any) -> Ragged | None:
    """The UTF-8 of each text, as quick memory views. None if there are nulls or other values."""
    types, kind = pyarrow().types, array.type
    is_text = types.is_string(kind) or types.is_large_string(kind)
    if not is_text or array.offset or array.null_count or not len(array):
        return None
    _, bounds, data = array.buffers()
    ends = _items(bounds, "i4" if types.is_string(kind) else "i8")[: len(array) + 1]
    return Ragged(_items(data, "u1").data, ends)  # type: ignore[arg-type]


def getter(array: Any, null_float: Any = None, dtype: np.dtype[Any] | None = None) -> Getter:
    """The function from a place in ``array``, which isn't negative, to the value there.

    Values equal those of ``to_pylist``, but for ``null_float``. ``dtype`` is the plan's, if any.
    """
    get = None if array.offset or not len(array) else _from_buffers(array, null_float, dtype)
    if get is None:
        return lambda at: array[at].as_py()
    if not array.null_count:
        return get
    valid, null = _items(array.buffers()[0], "u1").data, None
    if null_float is not None and pyarrow().types.is_floating(array.type):
        null = NUMBERS.get(_dtype(array.type), float)(null_float)  # type: ignore[arg-type]
    return lambda at: get(at) if valid[at >> 3] >> (at & 7) & 1 else null


def _from_buffers(array: Any, null_float: Any, dtype: np.dtype[Any] | None) -> Getter | None:
    types, kind = pyarrow().types, array.type
    if types.is_boolean(kind):
        bits = _items(array.buffers()[1], "u1").data
        return lambda at: bits[at >> 3] >> (at & 7) & 1 == 1
    if stored := _dtype(kind):
        item = _items(array.buffers()[1], dtype or stored).item
        mark = NUMBERS.get(dtype or stored)
        return item if mark is None else lambda at: mark(item(at))
    if types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        fields = [(field.name, getter(array.field(n), null_float)) for n, field in enumerate(kind)]
        return lambda at: {name: get(at) for name, get in fields}
    if _is_list(kind):
        return _lists(array, null_float, dtype)

    large = types.is_large_string(kind) or types.is_large_binary(kind)
    if not (large or types.is_string(kind) or types.is_binary(kind)):
        return None
    bounds = _items(array.buffers()[1], "i8" if large else "i4").data
    data = _items(array.buffers()[2], "u1").data
    if types.is_string(kind) or types.is_large_string(kind):
        return lambda at: str(data[bounds[at] : bounds[at + 1]], "utf-8")
    return lambda at: data[bounds[at] : bounds[at + 1]].tobytes()


def _lists(array: Any, null_float: Any, dtype: np.dtype[Any] | None) -> Getter:
    items, bounds = array.values, _bounds(array).data
    dtype = dtype or (numbers_in(array.type) or [None])[0]
    mark = list if dtype is None else list_marker(dtype)
    is_flat = _dtype(items.type) and not pyarrow().types.is_boolean(items.type)
    if dtype and is_flat and isinstance(numbers := view(items, dtype), np.ndarray):
        return lambda at: mark(numbers[bounds[at] : bounds[at + 1]].tolist())
    get = getter(items, null_float, dtype)
    return lambda at: mark([*map(get, range(bounds[at], bounds[at + 1]))])


def _is_list(kind: Any) -> bool:
    types = pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _with_leaf(kind: Any, leaf: Any) -> Any:
    if not _is_list(kind):
        return leaf
    arrow, field = pyarrow(), kind.value_field.with_type(_with_leaf(kind.value_type, leaf))
    if arrow.types.is_large_list(kind):
        return arrow.large_list(field)
    return arrow.list_(field, getattr(kind, "list_size", -1))


def _bounds(lists: Any) -> np.ndarray:
    types, start, stop = pyarrow().types, lists.offset, lists.offset + len(lists) + 1
    if types.is_fixed_size_list(lists.type):
        return np.arange(start, stop) * int(lists.type.list_size)
    return _items(lists.buffers()[1], "i8" if types.is_large_list(lists.type) else "i4")[start:stop]


def _dtype(kind: Any) -> np.dtype[Any] | None:
    types = pyarrow().types
    if types.is_integer(kind):
        return np.dtype(f"{'i' if types.is_signed_integer(kind) else 'u'}{kind.bit_width // 8}")
    if types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    return np.dtype(bool) if types.is_boolean(kind) else None


def _items(buffer: Any, dtype: Any) -> np.ndarray:
    data = b"" if buffer is None else buffer
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize)
