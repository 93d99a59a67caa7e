"""The header of a ``.npy`` file, which is all that it takes to read its rows. Never unpickles."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 16


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Any, offset: int = 0) -> np.ndarray:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        flat = np.frombuffer(buffer, self.dtype, math.prod(self.shape), offset)
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def read_header(read: Callable[[int], bytes]) -> tuple[str, int]:
    """The header's text, and the offset of the data. Raises ``ValueError`` if it is bad."""
    start = read(8)
    if not start.startswith(_MAGIC) or len(start) < 8:
        raise ValueError(f"it is not in NumPy's .npy format. It starts with {start!r}")
    if start[6] not in (1, 2, 3):
        raise ValueError(f"it has the unknown version {start[6]} of the .npy format")
    width = 2 if start[6] == 1 else 4
    length = int.from_bytes(read(width), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {_MOST_HEADER_BYTES:,} bytes")
    if len(text := read(length)) < max(length, 1):
        raise ValueError("it ends inside its header. It is truncated")
    return text.decode("utf-8" if start[6] == 3 else "latin-1").strip(), 8 + width + length


@functools.lru_cache(256)  # Parsing takes longer than the rest of decoding a small array.
def layout_of(header: str) -> Layout:
    try:
        fields = ast.literal_eval(header)
        dtype = np.lib.format.descr_to_dtype(fields["descr"])
        shape, fortran = tuple(fields["shape"]), fields["fortran_order"]
        if dtype.shape or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError
    except Exception:  # NumPy's parsers raise many types on damaged input.
        raise ValueError(f"its header is damaged: {header[:100]!r}") from None
    if dtype.hasobject:
        raise ValueError(
            "it holds Python objects, which only unpickling could read, and aloader never "
            "unpickles data. Save it with a numeric or string dtype"
        )
    return Layout(dtype, shape, bool(fortran))


def check_size(layout: Layout, size: int) -> None:
    """Raises ``ValueError`` unless the ``size`` bytes after the header are just the array."""
    if size != layout.nbytes:
        cause = "It is truncated" if size < layout.nbytes else "Save one array in each file"
        raise ValueError(
            f"its header, for {layout.dtype} of shape {layout.shape}, calls for {layout.nbytes:,} "
            f"bytes of data, but it has {size:,}. {cause}"
        )
