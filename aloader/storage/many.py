"""Many files that are each read whole, held in flat arrays that workers share.

A ``File`` for each of a million pictures would take a gigabyte in every worker.
"""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from aloader.errors import DataError
from aloader.storage import zips
from aloader.storage.entries import Entry
from aloader.storage.listing import Parts, RemoteFolder, ZipFolder
from aloader.storage.remote import RemoteFile
from aloader.storage.strings import PackedStrings
from aloader.storage.system import change_time
from aloader.storage.transport import Meta

T = TypeVar("T")
_Read: TypeAlias = Callable[[int, int], bytes]
Check: TypeAlias = Callable[[_Read | None, int, str], None]
"""Refuses a file before it is read. It gets any reader of its parts, its size and its name."""
_SHORT = 1 << 14
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class ManyFiles:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._starts, self._shelves, keys = [0], list[_OnDisk](), list[bytes]()
        for (root, (place, depth)), group in itertools.groupby(entries, lambda e: (e[0], e[-1])):
            paths, separator = [e.parts for e in group], "/" if "://" in root.name else os.sep
            shelf = _OnDisk(root.name.rstrip(separator) + separator)
            if isinstance(place, RemoteFolder):
                shelf = _InBucket(shelf.prefix, place, [parts[depth:] for parts in paths])
            elif isinstance(place, ZipFolder):
                shelf = _InArchive(shelf.prefix, place, [parts[depth:] for parts in paths])
            # One call for them all, which is quicker than one for each.
            keys += shelf.encode("\0".join(map(separator.join, paths))).split(b"\0")
            self._shelves.append(shelf)
            self._starts.append(len(keys))
        self.keys = PackedStrings(keys)
        """Each file's path below its root."""
        self.prefix = "\0".join(dict.fromkeys(shelf.prefix for shelf in self._shelves))
        """What the roots are called."""
        self.remote = any(shelf.remote for shelf in self._shelves)

    def __len__(self) -> int:
        return len(self.keys)

    def path(self, index: int) -> str:
        return self._find(index)[2]

    def tag(self, index: int) -> bytes:
        """It changes when the file does."""
        shelf, row, path = self._find(index)
        return shelf.tag(row, path)

    def size(self, index: int) -> int:
        """0 for a file that is gone."""
        return int(self.tag(index).partition(b" ")[0] or 0)

    def read_small(self, indices: np.ndarray, check: Check) -> list[bytes]:
        """As ``read``, with half the system calls for a short file on a disk. Not side by side."""
        found = []
        for index in indices.tolist():
            shelf, row, path = self._find(index)
            data = _if_short(path) if type(shelf) is _OnDisk else None
            found.append(shelf.read(row, path, check) if data is None else data)
        return found

    def read(self, index: int, check: Check) -> bytes:
        shelf, row, path = self._find(index)
        return shelf.read(row, path, check)

    def peek(self, index: int, check: Check, look: Callable[[_Read, int, str], T]) -> T:
        """What ``look`` makes of a reader of the file's parts, its size and its name."""
        shelf, row, path = self._find(index)
        with shelf.parts(row, path, check) as (read, size):
            return look(read, size, path)

    def _find(self, index: int) -> tuple[_OnDisk, int, str]:
        number = bisect.bisect_right(self._starts, index) - 1
        shelf = self._shelves[number]
        return shelf, index - self._starts[number], shelf.prefix + shelf.decode(self.keys[index])


def _if_short(path: str) -> bytes | None:
    """None too where it can't be read, so that the usual way says why."""
    try:
        descriptor = os.open(path, _READING)
        try:
            data = os.read(descriptor, _SHORT)
            return None if os.read(descriptor, 1) else data
        finally:
            os.close(descriptor)
    except OSError:
        return None


class _OnDisk:
    """A run of files that one folder holds. Each tag starts with the file's size."""

    remote = False
    encode: Callable[[str], bytes] = staticmethod(os.fsencode)
    decode: Callable[[bytes], str] = staticmethod(os.fsdecode)

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def tag(self, row: int, path: str) -> bytes:
        try:
            stat = os.stat(path)
        except OSError:  # Reading it says what is wrong.
            return b""
        return b"%d %d %d" % (stat.st_size, stat.st_mtime_ns, change_time(stat))

    def read(self, row: int, path: str, check: Check) -> bytes:
        with self._open(path) as (file, read):
            check(read, os.fstat(file.fileno()).st_size, path)
            file.seek(0)
            return file.read()

    @contextlib.contextmanager
    def parts(self, row: int, path: str, check: Check) -> Iterator[tuple[_Read, int]]:
        with self._open(path) as (file, read):
            yield read, os.fstat(file.fileno()).st_size

    @contextlib.contextmanager
    def _open(self, path: str) -> Iterator[tuple[io.FileIO, _Read]]:
        try:
            with open(path, "rb", buffering=0) as file:

                def read(offset: int, length: int) -> bytes:
                    file.seek(offset)
                    return file.read(length)

                yield file, read
        except OSError as error:
            raise DataError(f"can't read {path!r}: {error.strerror}") from error


class _InUnicode(_OnDisk):
    """For names that no file system's encoding has a say in."""

    encode = staticmethod(lambda name: name.encode(errors="surrogateescape"))
    decode = staticmethod(lambda key: key.decode(errors="surrogateescape"))


class _InBucket(_InUnicode):
    remote = True

    def __init__(self, prefix: str, folder: RemoteFolder, paths: list[Parts]) -> None:
        super().__init__(prefix)
        metas = [folder.metas[parts] for parts in paths]
        self._url, self._storage = folder.url, folder.storage
        self._sizes = np.array([meta.size for meta in metas], np.int64)
        self._tags = PackedStrings([meta.tag.encode() for meta in metas])

    def tag(self, row: int, path: str) -> bytes:
        return b"%d %s" % (self._sizes[row], self._tags[row])

    def read(self, row: int, path: str, check: Check) -> bytes:
        file = self._file(row, path)
        check(file.read, file.size, file.name)
        return b"".join(map(file.chunk, file.numbers(0, file.size)))

    @contextlib.contextmanager
    def parts(self, row: int, path: str, check: Check) -> Iterator[tuple[_Read, int]]:
        file = self._file(row, path)
        yield file.read, file.size

    def _file(self, row: int, path: str) -> RemoteFile:
        meta = Meta(int(self._sizes[row]), self._tags[row].decode())
        return RemoteFile(self._url.at(path.split("/", 3)[3]), meta, self._storage)


class _InArchive(_InUnicode):
    def __init__(self, prefix: str, folder: ZipFolder, paths: list[Parts]) -> None:
        super().__init__(prefix)
        self._archive, self.remote = folder.archive, isinstance(folder.archive, RemoteFile)
        members = [folder.members[parts] for parts in paths]
        for parts in {m.method: p for p, m in zip(paths, members, strict=True) if m}.values():
            folder.file(parts)  # It refuses a kind of member that can't be read.
        try:
            self._members = np.array(members, np.int64)
        except OverflowError:
            raise DataError(f"the directory of {folder.archive.name!r} is damaged") from None

    def tag(self, row: int, path: str) -> bytes:
        packed = zips.Packed(*self._members[row].tolist())
        return b"%d %d" % (packed.size, packed.checksum)

    def read(self, row: int, path: str, check: Check) -> bytes:
        packed = zips.Packed(*self._members[row].tolist())
        check(None, max(packed.size, packed.length), path)
        return zips.content_of(self._archive, path, packed)

    @contextlib.contextmanager
    def parts(self, row: int, path: str, check: Check) -> Iterator[tuple[_Read, int]]:
        """A member may be compressed, so it is read whole."""
        data = self.read(row, path, check)
        yield (lambda offset, length: data[offset : offset + length]), len(data)
