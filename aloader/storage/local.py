"""The stored bytes of a local file. Every read checks afterwards that the file is as it was.

Size and modification time don't identify a file, since ``cp -p``, ``tar`` and image builders set
that time. So its version also has its inode, and the time of its last change of any kind.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import time
import uuid
from collections.abc import Sequence
from typing import Any, BinaryIO

from aloader.errors import DataError
from aloader.storage import system
from aloader.storage.cached_file import past_the_end
from aloader.storage.client import changed
from aloader.storage.descriptors import Descriptor, OpenFiles

_TICK = 10_000_000  # The most nanoseconds by which the clock that dates files lags.


class LocalFile:
    def __init__(self, path: str) -> None:
        status = _settled(path)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path!r} is a pipe or a device, so it can't be read by offset")
        self.name, self.size, self._state = path, status.st_size, _state(status)
        self.version = f"{status.st_mtime_ns} {system.change_time(status)} {status.st_ino}"
        self._links, self._inode, self._opened = status.st_nlink, status.st_ino, OpenFiles()

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise past_the_end(self.name, offset, length, self.size)
        try:
            file = self._opened.get(0) or self._opened.keep(0, Descriptor(self.name))
            if len(data := file.read_some(length, offset)) != length:
                data = file.read(offset, length)
            now = os.fstat(file.number)
        except OSError as error:
            raise self._unreadable(error) from error
        if _state(now) != self._state or len(data) != length or not now.st_nlink:
            self._opened.clear()
            self.check()  # It says more, if the file has been removed.
            if _state(now) != self._state or len(data) != length:
                raise changed(self.name)
        return data

    def read_many(self, offsets: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        """``read`` for each range. The last one's check of the file covers them all."""
        if len(offsets) > 1 and (file := self._opened.get(0)):
            with contextlib.suppress(OSError):
                found = [*map(file.read_some, lengths[:-1], offsets)]
                found.append(self.read(offsets[-1], lengths[-1]))
                if sum(map(len, found)) == sum(lengths):
                    return found
        return [*map(self.read, offsets, lengths)]

    def open(self, cutoff: float | None = None) -> BinaryIO:
        self.check()
        try:
            return io.BufferedReader(_Checked(self), 1 << 16)
        except OSError as error:
            raise self._unreadable(error) from error

    def check(self, descriptor: int | None = None) -> None:
        try:
            now = os.stat(self.name if descriptor is None else descriptor)
        except OSError as error:
            raise self._unreadable(error) from error
        if (state := _state(now)) == self._state:
            return
        alike = state[:2] == self._state[:2]
        if alike and now.st_ino == self._inode and 0 != now.st_nlink != self._links:
            self._state, self._links = state, now.st_nlink  # As a backup by hard links does.
        else:  # Nothing tells ``chmod`` from ``cp -p``.
            raise changed(self.name, ", or its owner or mode has" * alike)

    def local_path(self) -> str:
        self.check()
        return self.name

    def read_ahead(self, offset: int, length: int) -> None:
        """The operating system reads ahead in local files."""

    def discard(self) -> None:
        """A local file has no stored bytes in the cache."""

    def sibling(self, name: str) -> LocalFile | None:
        path = os.path.join(os.path.dirname(self.name), name)
        return LocalFile(path) if os.path.isfile(path) else None

    def put_sibling(self, name: str, data: bytes) -> str:
        folder = os.path.dirname(self.name)
        path, draft = os.path.join(folder, name), os.path.join(folder, f".{uuid.uuid4().hex}")
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        return path

    def _unreadable(self, error: OSError) -> DataError:
        return DataError(f"can't read {self.name!r}: {error.strerror}")


def _state(status: os.stat_result) -> tuple[int, int, int, int]:
    modified, last = status.st_mtime_ns, system.change_time(status)
    # A mounted bucket has one time for both, and numbers its inodes anew while a dataset is open.
    return status.st_size, modified, last, 0 if last == modified else status.st_ino


def _settled(path: str) -> os.stat_result:
    """A file's status, from when a further change would get another time."""
    last = system.change_time(status := os.stat(path))
    tick = _TICK if last % 10**9 else 10**9 + _TICK  # Some file systems keep whole seconds.
    if 0 < (left := last + tick - time.time_ns()) <= tick:
        time.sleep(left / 10**9)
        return os.stat(path)
    return status


class _Checked(io.FileIO):
    def __init__(self, file: LocalFile) -> None:
        super().__init__(file.name)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._file.check(self.fileno())
        return count or 0

    def readall(self) -> bytes:
        data = super().readall()
        self._file.check(self.fileno())
        return data
