"""Single values of Arrow arrays, exactly as ``to_pylist`` gives them.

pyarrow makes a scalar object for each value. Reading the common types straight from their buffers
is several times faster. A value never refers to the buffer that it came from.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from aloader.errors import require

Getter = Callable[[int], Any]


def pyarrow(module: str = "pyarrow") -> Any:
    return require(module, "pyarrow", "Reading Parquet")


def getter(array: Any) -> Getter:
    """The function from a place in ``array``, which isn't negative, to the value there."""
    get = None if array.offset or not len(array) else _from_buffers(array)
    if get is None:
        return lambda at: array[at].as_py()
    if not array.null_count:
        return get
    valid = _items(array.buffers()[0], "u1")
    return lambda at: get(at) if valid[at >> 3] >> (at & 7) & 1 else None


def _from_buffers(array: Any) -> Getter | None:
    types, kind = pyarrow().types, array.type
    if (numbers := _numbers(array)) is not None:
        return numbers.__getitem__
    if types.is_boolean(kind):
        bits = _items(array.buffers()[1], "u1")
        return lambda at: bits[at >> 3] >> (at & 7) & 1 == 1
    if types.is_struct(kind) and len({field.name for field in kind}) == kind.num_fields:
        fields = [(field.name, getter(array.field(n))) for n, field in enumerate(kind)]
        return lambda at: {name: get(at) for name, get in fields}
    if types.is_fixed_size_list(kind):
        return _lists(array.values, range(0, 2**62, kind.list_size)) if kind.list_size else None

    large = types.is_large_string(kind) or types.is_large_binary(kind) or types.is_large_list(kind)
    if not (large or types.is_string(kind) or types.is_binary(kind) or types.is_list(kind)):
        return None
    bounds = _items(array.buffers()[1], "i8" if large else "i4")
    if types.is_nested(kind):
        return _lists(array.values, bounds)
    data = _items(array.buffers()[2], "u1")
    if types.is_string(kind) or types.is_large_string(kind):
        return lambda at: str(data[bounds[at] : bounds[at + 1]], "utf-8")
    return lambda at: data[bounds[at] : bounds[at + 1]].tobytes()


def _lists(items: Any, bounds: memoryview | range) -> Getter:
    numbers = None if items.null_count or items.offset else _numbers(items)
    if numbers is not None:
        return lambda at: numbers[bounds[at] : bounds[at + 1]].tolist()
    get = getter(items)
    return lambda at: list(map(get, range(bounds[at], bounds[at + 1])))


def _numbers(array: Any) -> memoryview | None:
    types, kind = pyarrow().types, array.type
    if types.is_integer(kind):
        code = "i" if types.is_signed_integer(kind) else "u"
    elif types.is_float32(kind) or types.is_float64(kind):
        code = "f"
    else:
        return None
    return _items(array.buffers()[1], f"{code}{kind.bit_width // 8}")


def _items(buffer: Any, dtype: str) -> memoryview:
    data = b"" if buffer is None else buffer
    return np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize).data
