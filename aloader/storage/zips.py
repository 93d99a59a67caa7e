"""The members of a zip archive, read where they lie. Nothing is ever extracted beside it.

``zipfile`` reads the archive's directory. The members' bytes are read here, by offset, since its
streams share one position and can't be pickled.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import struct
import zlib
from collections.abc import Generator
from typing import Any, BinaryIO, NamedTuple

from aloader.errors import DataError
from aloader.storage.cached_file import Cached, past_the_end
from aloader.storage.compression import Decompressed, decompress, too_large
from aloader.storage.local import LocalFile
from aloader.storage.names import SAVED_INDEX
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage

Archive = LocalFile | RemoteFile

_METHODS = {0: None, 8: "deflate", 12: "bzip2", 93: "zstd"}
_ENCRYPTED, _LINK = -1, -2
_UNREADABLE = {
    _ENCRYPTED: "is encrypted",
    _LINK: "is a link",
    9: "is compressed with Deflate64",
    14: "is compressed with LZMA",
    98: "is compressed with PPMd",
}
_HEADER = struct.Struct("<4s22xHH")
_UNIX, _UTF8 = 3, 0x800


class Packed(NamedTuple):
    """What the directory says of a member."""

    header: int
    length: int
    size: int
    method: int
    checksum: int


def directory_of(archive: Archive) -> dict[tuple[str, ...], Packed | None]:
    """The members by path, with None for a folder. Of two with one path, the later is the newer."""
    import zipfile

    try:
        with archive.open() as stream, zipfile.ZipFile(stream) as opened:
            infos = opened.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise DataError(
            f"{archive.name!r} is damaged or cut short, or isn't a whole zip archive ({error})"
        ) from None
    members: dict[tuple[str, ...], Packed | None] = {}
    for info in infos:
        name, method = info.filename.replace("\\", "/"), info.compress_type
        if info.create_system == _UNIX:
            if not (info.flag_bits & _UTF8 or name.isascii()):  # macOS doesn't mark its UTF-8.
                name = name.encode("cp437").decode(errors="backslashreplace")
            method = _LINK if stat.S_ISLNK(info.external_attr >> 16) else method
        method = _ENCRYPTED if info.flag_bits & 1 else method
        packed = Packed(info.header_offset, info.compress_size, info.file_size, method, info.CRC)
        if parts := tuple(part for part in name.split("/") if part not in ("", ".", "..")):
            members[parts] = None if name.endswith("/") else packed
    return members


def compression_of(name: str, packed: Packed) -> str | None:
    if packed.method not in _METHODS:
        why = _UNREADABLE.get(packed.method, f"is compressed with method {packed.method}")
        raise DataError(f"{name!r} {why}, so it can't be read in place. Unpack the archive")
    return _METHODS[packed.method]


def content_of(archive: Archive, name: str, packed: Packed) -> bytes:
    """A whole member, checked."""
    data = archive.read(_start(archive, name, packed), packed.length)
    if compression := compression_of(name, packed):
        return b"".join(_unpacked(io.BytesIO(data), compression, name, packed))
    _check(name, packed, len(data), zlib.crc32(data))
    return data


class ZipMember(Cached):
    """A member as a stored file. One that has a ``compression`` can only be opened, not read."""

    def __init__(self, archive: Archive, name: str, packed: Packed, storage: Storage) -> None:
        super().__init__(storage.cache)
        self.name, self.size, self.version = name, packed.size, f"{archive.version} {archive.size}"
        self.archive, self.compression = archive, compression_of(name, packed)
        self._packed, self._storage, self._offset = packed, storage, -1
        if self.compression and self.size > storage.max_decompressed:
            raise too_large(name, storage.max_decompressed)

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise past_the_end(self.name, offset, length, self.size)
        return self.archive.read(self._start() + offset, length)

    def open(self, cutoff: float | None = None) -> BinaryIO:
        start, packed = self._start(), self._packed
        raw: io.RawIOBase = _Window(self.archive.open(cutoff), start, self.name, packed)
        if self.compression:
            source = io.BufferedReader(raw)
            raw = Decompressed(source, _unpacked(source, self.compression, self.name, packed))
        return io.BufferedReader(raw, 1 << 16)

    def read_ahead(self, offset: int, length: int) -> None:
        self.archive.read_ahead(max(self._offset, self._packed.header) + offset, length)

    def local_path(self) -> str:
        def copy(out: BinaryIO) -> None:
            with self.open() as source:
                out.writelines(iter(lambda: source.read(1 << 20), b""))

        self.check()
        with self._cache.needed_for(self.name):
            entry = self._cache.obtain(self._key("member"), copy, self.size, pin=True)
        return self._opened.keep("pin", entry).path

    def check(self) -> None:
        self.archive.check()

    def discard(self) -> None:
        """Does nothing, since other members share the archive's chunks."""

    def sibling(self, name: str) -> Archive | ZipMember | None:
        if name.endswith(SAVED_INDEX):
            return self.archive.sibling(self._outside(name))
        folder = self.name.removesuffix(os.path.basename(self.name))
        inside = folder[len(self.archive.name) :].replace(os.sep, "/").split("/")
        packed = directory_of(self.archive).get((*filter(None, inside), name))
        return packed and ZipMember(self.archive, folder + name, packed, self._storage)

    def put_sibling(self, name: str, data: bytes) -> str:
        return self.archive.put_sibling(self._outside(name), data)

    def _outside(self, name: str) -> str:
        """A saved index lies beside the archive, under a name that only this folder of it gives."""
        folder = os.path.dirname(self.name)[len(os.path.dirname(self.archive.name)) :]
        mark = hashlib.sha256(os.fsencode(folder.replace(os.sep, "/").lstrip("/"))).hexdigest()
        return f"-{mark[:8]}".join(os.path.splitext(name))

    def _start(self) -> int:
        if self._offset < 0:
            self._offset = _start(self.archive, self.name, self._packed)
        return self._offset


def _start(archive: Archive, name: str, packed: Packed) -> int:
    """Where a member's bytes begin, after a header of its own."""
    if 0 <= packed.header <= archive.size - _HEADER.size:
        mark, *lengths = _HEADER.unpack(archive.read(packed.header, _HEADER.size))
        start: int = packed.header + _HEADER.size + sum(lengths)
        fits = start + packed.length <= archive.size
        if mark == b"PK\3\4" and fits and (packed.method or packed.length == packed.size):
            return start
    raise DataError(f"{name!r} is damaged: it isn't where the archive's directory says")


def _unpacked(
    source: BinaryIO, compression: str, name: str, packed: Packed
) -> Generator[bytes, None, None]:
    size = checksum = 0
    for piece in decompress(source, compression, name, 1 << 63) if packed.length else ():
        size, checksum = size + len(piece), zlib.crc32(piece, checksum)
        if size > packed.size:
            break
        yield piece
    _check(name, packed, size, checksum)


def _check(name: str, packed: Packed, size: int, checksum: int) -> None:
    if (size, checksum) != (packed.size, packed.checksum):
        raise DataError(f"{name!r} is damaged: its size or checksum isn't what the archive says")


class _Window(io.RawIOBase):
    """A member's bytes as they are stored. Plain ones are checked if all are read in order."""

    def __init__(self, source: BinaryIO, start: int, name: str, packed: Packed) -> None:
        self._source, self._start, self._name, self._packed = source, start, name, packed
        self._position = self._summed = self._checksum = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._packed.length)[whence]) < 0:
            raise OSError("can't seek to before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._packed.length - self._position)) <= 0:
            return 0
        self._source.seek(self._start + self._position)
        data = self._source.read(count)
        if not self._packed.method and self._position == self._summed:
            self._summed += len(data)
            self._checksum = zlib.crc32(data, self._checksum)
            if self._summed == self._packed.length:
                _check(self._name, self._packed, self._summed, self._checksum)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._source.close()
        super().close()
