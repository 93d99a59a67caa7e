"""Finding the arrays in ``.npy``, ``.npz`` and flat token files. Only headers are read."""

from __future__ import annotations

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import BinaryIO, NamedTuple

import numpy as np

from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import npy
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LLM_C_BYTES = 1024
_LLM_C: dict[int, tuple[int, np.dtype[np.integer]]] = {
    20240520: (1, np.dtype("<u2")),  # For GPT-2.
    20240801: (7, np.dtype("<u4")),  # For Llama 3.
}


class Field(NamedTuple):
    """One array of a file, whose rows are the samples. A file's facts are a list of these."""

    name: str | None
    """Its name in a ``.npz`` file."""
    header: str
    offset: int
    """Where its data starts: in the file, or in the member if that is compressed."""
    member: str | None = None
    """The member of the archive, if it is compressed."""


@dataclass(frozen=True)
class ArrayScanner(Scanner):
    columns: tuple[str, ...] | None
    name = "arrays"
    version = 1
    arrays = MappingProxyType({})

    def scan(self, file: File) -> Scan:
        with naming(file):
            if file.suffix == ".npz":
                fields = list(self._archive(file))
            elif self.columns is not None:
                raise ValueError(
                    "columns= chooses among the arrays of .npz files, and it isn't one"
                )
            else:
                fields = [(yield from _single(file))]
            layouts = [npy.layout_of(field.header) for field in fields]
            if len({layout.shape[:1] for layout in layouts}) > 1 or not layouts[0].shape:
                if fields[0].name is None:
                    raise ValueError("it holds a single value, which has no rows")
                found = ", ".join(f"{f.name} {npy.layout_of(f.header).shape}" for f in fields)
                raise ValueError(
                    f"its arrays don't all have the same number of rows: {found}. "
                    "Choose some with columns="
                )
        size = sum(layout.nbytes for layout in layouts)
        return Summary(layouts[0].shape[0], size, {"fields": fields})

    def _archive(self, file: File) -> Iterator[Field]:
        with seekable(file) as stream, zipfile.ZipFile(stream) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if not members:
                raise ValueError("it holds no arrays")
            _check_directory(stream, archive)
            for name in self.columns or members:
                if name not in members:
                    raise ValueError(f"it has no array {name!r}, only {', '.join(members)}")
                try:
                    yield _member(name, stream, archive, members[name])
                except ValueError as error:
                    advice = "Or leave it out, with columns="
                    raise ValueError(f"the array {name!r}: {error}. {advice}") from None


@dataclass(frozen=True)
class TokenScanner(Scanner):
    """Describes the whole windows of a file as the rows of an array."""

    length: int
    dtype: str | None
    stride: int
    name = "tokens"
    version = 2
    arrays = MappingProxyType({})

    def scan(self, file: File) -> Scan:
        with naming(file):
            if file.suffix == ".npy":
                field = yield from _single(file)
                layout, offset = npy.layout_of(field.header), field.offset
                dtype, size = layout.dtype, layout.nbytes
                if len(layout.shape) != 1 or dtype.kind not in "iu":
                    raise ValueError(
                        f"it holds {dtype} of shape {layout.shape}, not a flat array of integers. "
                        "Read its rows with Arrays"
                    )
            elif (stated := _llm_c_header(file)) is not None:
                (dtype, size), offset = stated, _LLM_C_BYTES
                if (found := (yield from _size_of(file)) - offset) != size:
                    raise ValueError(
                        f"its llm.c header calls for {size:,} bytes of {dtype} tokens, but it has "
                        f"{max(found, 0):,}. It is truncated or damaged"
                    )
            elif self.dtype is None:
                raise ValueError(
                    "it doesn't say how wide a token is. Pass dtype=, such as 'uint16'"
                )
            else:
                dtype, offset, size = np.dtype(self.dtype), 0, (yield from _size_of(file))
                if size % dtype.itemsize:
                    raise ValueError(
                        f"its {size:,} bytes aren't a whole number of {dtype} tokens. "
                        "It is truncated, or dtype= is wrong"
                    )
            if self.dtype is not None and np.dtype(self.dtype) != dtype:
                raise ValueError(f"it holds {dtype}, not {np.dtype(self.dtype)}. Drop dtype=")
        shape = max(0, (size // dtype.itemsize - self.length) // self.stride + 1), self.length
        header = repr({"descr": dtype.str, "fortran_order": False, "shape": shape})
        facts = {"fields": [Field(None, header, offset)], "step": self.stride * dtype.itemsize}
        return Summary(shape[0], size, facts)


@contextlib.contextmanager
def naming(file: File) -> Iterator[None]:
    """Turn what the parsers raise into a ``DataError`` that names the file."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"can't read {file.name!r}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError) as error:
        for outage in error, error.__context__:  # ``zipfile`` takes one for a bad archive.
            if isinstance(outage, ConnectionError):
                raise outage from None
        cause = f"{error or type(error).__name__}. It may be truncated or damaged"
        raise DataError(f"can't read {file.name!r}: {cause}") from error


def seekable(file: File) -> BinaryIO:
    return open(file.local_path(), "rb") if file.compression else file.open()


def _single(file: File) -> Generator[Piece, None, Field]:
    with file.open() as stream:
        header, offset = npy.read_header(stream.read)
        layout = npy.layout_of(header)
        size = (yield from _measure(stream)) if file.compression else file.size - offset
    npy.check_size(layout, size)
    return Field(None, header, offset)


def _llm_c_header(file: File) -> tuple[np.dtype[np.integer], int] | None:
    """The tokens' dtype and bytes. The header is 256 ``int32``: a magic, a version and a count."""
    with file.open() as stream:
        magic, version, count = struct.unpack("<3I", stream.read(12).ljust(12, b"\0"))
    if magic not in _LLM_C or version > 255:
        return None
    known, dtype = _LLM_C[magic]
    if version != known:
        raise ValueError(f"it has the unknown version {version} of llm.c's format")
    return dtype, count * dtype.itemsize


def _size_of(file: File) -> Generator[Piece, None, int]:
    if not file.compression:
        return file.size
    with file.open() as stream:
        return (yield from _measure(stream))


def _measure(stream: BinaryIO) -> Generator[Piece, None, int]:
    size = 0
    while data := stream.read(4 << 20):
        size += len(data)
        yield Piece(size, {})
    return size


def _check_directory(stream: BinaryIO, archive: zipfile.ZipFile) -> None:
    """``zipfile`` silently drops the entries that a damaged one runs over, so check for that."""
    stream.seek(-22 - len(archive.comment), 2)
    if int.from_bytes(stream.read(12)[10:], "little") not in (len(archive.infolist()), 0xFFFF):
        raise ValueError("its list of arrays is damaged")


def _member(name: str, stream: BinaryIO, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Field:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is compressed in a way that NumPy doesn't write")
    with archive.open(info) as member:
        header, offset = npy.read_header(member.read)
    npy.check_size(npy.layout_of(header), info.file_size - offset)
    if info.compress_type == zipfile.ZIP_DEFLATED:
        if info.file_size > limits.MAX_UNPACKED_ARRAY_BYTES:
            raise ValueError(
                f"it would decompress to {info.file_size:,} bytes, over the limit of "
                f"{limits.MAX_UNPACKED_ARRAY_BYTES:,}. Save it with numpy.savez"
            )
        return Field(name, header, offset, info.filename)
    stream.seek(info.header_offset)
    _, name_size, extra_size = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    return Field(name, header, stream.tell() + name_size + extra_size + offset)
