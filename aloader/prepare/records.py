"""A value of any storable structure, as bytes. This is part of the stored format.

A record is its arrays, then JSON that says how to put the value together, then the JSON's length.
Nothing in it can make code run.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from aloader.batch import tensors
from aloader.prepare.values import LIST_TYPES, Kind, flatten, restore

_ALIGNMENT = 32  # The size of NumPy's largest number.


class Buffer:
    """Bytes that are put together once, at the end."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []
        self.size = 0

    def add(self, data: bytes | np.ndarray) -> int:
        """Where it starts. An array is aligned."""
        if isinstance(data, np.ndarray):
            self.align()
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        self.pieces.append(data)
        self.size += len(data)
        return self.size - len(data)

    def align(self) -> int:
        self.add(bytes(-self.size % _ALIGNMENT))
        return self.size


def write_record(value: Any, buffer: Buffer, path: str) -> None:
    """``path`` is what an error calls the value."""
    start = buffer.size

    def place(data: bytes | np.ndarray) -> list[int]:
        return [buffer.add(data) - start, buffer.size - start]

    def describe(value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str, np.str_):
            return value
        if kind in (bytes, np.bytes_):
            return ["bytes", *place(value)]
        if (flat := flatten([value])) is not None:
            return ["flat", *place(flat.array), flat.kind, flat.lengths[0]]
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            dtype, shape = repr(dtype_to_descr(value.dtype)), value.shape
            return ["other", *place(value.tobytes()), dtype, shape, kind is np.ndarray]
        if kind in LIST_TYPES or kind is tuple:
            form = "tuple" if kind is tuple else "list"
            return [form, *(describe(v, f"{path}[{n}]") for n, v in enumerate(value))]
        if isinstance(value, Mapping):
            pairs = value.items()
            return ["dict", *([describe(k, path), describe(v, f"{path}[{k!r}]")] for k, v in pairs)]
        raise _refusal(value, path)

    text = to_bytes(json.dumps(describe(value, path), ensure_ascii=False, separators=(",", ":")))
    buffer.add(text + len(text).to_bytes(4, "little"))


def read_record(data: np.ndarray, copy: bool) -> Any:
    def build(node: Any) -> Any:
        if type(node) is not list:
            return node
        form, *rest = node
        if form == "dict":
            return {build(key): build(child) for key, child in rest}
        if form in ("list", "tuple"):
            return (list if form == "list" else tuple)(map(build, rest))
        part = data[rest[0] : rest[1]]
        if form == "flat":
            kind = Kind.from_json(rest[2])
            return restore(kind, part.view(kind.stored), rest[3], copy)
        if form == "bytes":
            return part.tobytes()
        array = np.frombuffer(part, descr_to_dtype(ast.literal_eval(rest[2]))).reshape(rest[3])
        return array.copy() if rest[4] else array.copy()[()]

    length = int.from_bytes(data[-4:].tobytes(), "little")
    return build(json.loads(to_text(data[-4 - length : -4].data)))


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def to_text(data: Any) -> str:
    return str(data, "utf-8", "surrogatepass")


def _refusal(value: Any, path: str) -> TypeError:
    found = f"a {type(value).__name__}"
    if type(value) is np.ndarray:
        found = f"an array of dtype {value.dtype}"
    elif tensors.is_tensor_type(type(value)):
        found += f" on {value.device}, with layout {value.layout}"
    return TypeError(
        f"prepare can't store {path}, which is {found}. It stores numbers, text, bytes, None, "
        "NumPy arrays, plain CPU tensors, and dicts, tuples and lists of those. Convert it in the "
        "function, or leave it out."
    )
