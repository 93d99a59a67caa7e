"""Giving a file to pyarrow, within a limit, and naming the file in pyarrow's errors."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.errors import DataError

MAX_GROUP_BYTES = 4 << 30
"""The chosen columns of one group of rows, decoded."""


class Ranges(io.RawIOBase):
    """A file for pyarrow, which reads only the ranges that it is asked for."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        self._at += size
        return self._read(self._at - size, size) if size else b""


@contextlib.contextmanager
def damage_named(where: str, format: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError | ConnectionError) or getattr(error, "errno", None):
            raise  # A system error. pyarrow's own OSErrors, for bad data, have no errno.
        raise DataError(f"{where} can't be read as {format}: {str(error).strip()}") from None


def without_dictionary(array: Any) -> Any:
    return array.dictionary_decode() if pyarrow().types.is_dictionary(array.type) else array


def check_size(size: int, where: str) -> None:
    if size > MAX_GROUP_BYTES:
        raise DataError(
            f"{where} is over {MAX_GROUP_BYTES:,} bytes when decoded. "
            "Choose fewer columns with columns=, or write the file with a smaller "
            "row_group_size (Parquet) or max_chunksize (Arrow)."
        )
