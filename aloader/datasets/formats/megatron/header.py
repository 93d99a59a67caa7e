"""What a Megatron ``.idx`` file says of itself and of its ``.bin``.

After the header come an ``int32`` length for each sequence, an ``int64`` byte offset for each, and
``int64`` marks: 0, and then the number of sequences up to the end of each document.
"""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

import numpy as np

from aloader.errors import DataError
from aloader.storage import File

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class IdxHeader(NamedTuple):
    file: File
    dtype: np.dtype[np.integer]
    sequences: int
    marks: int

    @classmethod
    def of(cls, file: File) -> IdxHeader:
        if file.compression:
            raise DataError(f"can't read {file.name!r}: decompress it, and keep it by its .bin")
        data = file.read(0, min(_HEADER.size, file.size))
        magic, version, code, sequences, marks = _HEADER.unpack(data.ljust(_HEADER.size, b"\0"))
        size = _HEADER.size + 12 * sequences + 8 * marks
        if magic != _MAGIC:
            cause = f"it isn't a Megatron index in the mmap format. It starts with {data[:9]!r}"
        elif file.size < _HEADER.size:
            cause = "it ends inside its header. It is truncated"
        elif version != 1:
            cause = f"it has the unknown version {version} of Megatron's format"
        elif code not in _DTYPES:
            cause = f"its dtype has the code {code}, which is none of Megatron's integer types"
        elif sequences and file.size == size + sequences:
            cause = "it gives each sequence a mode, so its data isn't only text"
        elif file.size != size:
            cause = (
                f"its header calls for {size:,} bytes, but it has {file.size:,}. It is truncated "
                "or damaged, or is fairseq's"
            )
        else:
            return cls(file, np.dtype(_DTYPES[code]), sequences, marks)
        raise DataError(f"can't read {file.name!r}: {cause}")

    def read_lengths(self, start: int, stop: int) -> np.ndarray:
        return self._read("<i4", 0, start, stop)

    def read_offsets(self, start: int, stop: int) -> np.ndarray:
        return self._read("<i8", 4 * self.sequences, start, stop)

    def read_marks(self, start: int, stop: int) -> np.ndarray:
        return self._read("<i8", 12 * self.sequences, start, stop)

    def _read(self, dtype: str, offset: int, start: int, stop: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize
        data = self.file.read(_HEADER.size + offset + start * size, (stop - start) * size)
        return np.frombuffer(data, dtype)


def stem_of(file: File) -> str:
    stem = os.path.splitext(file.name)[0]
    return os.path.splitext(stem)[0] if file.compression else stem


def beside(file: File, suffix: str) -> File | None:
    return file.sibling(os.path.basename(stem_of(file)) + suffix)


def is_index(file: File | None) -> bool:
    if file is None:
        return False
    if not file.compression:
        return file.read(0, min(len(_MAGIC), file.size)) == _MAGIC
    with file.open() as stream:
        return stream.read(len(_MAGIC)) == _MAGIC


def stated_dtype(data: File) -> np.dtype[np.integer] | None:
    """That of a ``.bin`` file's tokens, if Megatron's ``.idx`` lies beside it."""
    index = beside(data, ".idx")
    if index is None or not is_index(index):
        return None
    header, size = IdxHeader.of(index), 0
    if count := header.sequences:
        size = header.read_offsets(count - 1, count).item()
        size += header.read_lengths(count - 1, count).item() * header.dtype.itemsize
    check_size(data, index, size)
    return header.dtype


def check_size(data: File, index: File, size: int) -> None:
    if not data.compression and data.size != size:
        raise DataError(
            f"{index.name!r} describes {size:,} bytes of tokens, but {data.name!r} has "
            f"{data.size:,}. It is truncated, or the two weren't written together"
        )
