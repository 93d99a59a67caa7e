"""The stored bytes of a remote object, which come through the cache a chunk at a time.

If the cache can't take a chunk, just the bytes that are needed are fetched. If the server can't
send parts, the whole object is one entry.
"""

from __future__ import annotations

import contextlib
import errno
import io
import time
from concurrent.futures import Future
from typing import Any, BinaryIO

from aloader.storage.cache import CacheFailure, Skipped, cutoff_now
from aloader.storage.cached_file import Cached, in_background, past_the_end
from aloader.storage.client import DIGEST, NoRanges
from aloader.storage.descriptors import Descriptor
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import fetch_pool, read_ahead_pool
from aloader.storage.transport import Meta
from aloader.storage.urls import Url

CHUNK = 4 << 20
_AHEAD = 4  # Chunks that are fetched beyond the one that a scan or a long read has reached.
_WHOLE = "stored"


class RemoteFile(Cached):
    def __init__(self, url: Url, meta: Meta, storage: Storage) -> None:
        super().__init__(storage.cache)
        self.name, self.size = url.name, meta.size
        self.version = storage.client.version(url, meta)
        self._url, self._meta, self._storage = url, meta, storage
        self._in_parts = meta.size <= CHUNK or not meta.tag.startswith(DIGEST)

    def read(self, offset: int, length: int) -> bytes:
        number, start = divmod(offset, CHUNK)
        entry = self._opened.get(number)
        if entry and start + length <= CHUNK and time.monotonic() < entry.touch_at:
            data = entry.read_some(length, start)
            if len(data) == length:
                return data
        if offset + length > self.size:
            raise past_the_end(self.name, offset, length, self.size)
        pieces, numbers = [], self.numbers(offset, length)
        with contextlib.closing(_Prefetcher(self, numbers.stop, None)) as prefetcher:
            for number in numbers:
                prefetcher.advance(number)
                start, end = self._span(number)
                pieces.append(self._part(number, max(start, offset), min(end, offset + length)))
        return b"".join(pieces)

    def chunk(self, number: int, cutoff: float | None = None) -> bytes:
        """One whole chunk, for which no descriptor is kept."""
        start, end = self._span(number)
        if self._in_parts:
            try:
                entry = self._entry(number, cutoff)
                if entry and len(data := entry.read(0, end - start)) == end - start:
                    return data
                if self._in_parts:
                    return self._fetch(start, end)
            except NoRanges:
                self._in_parts = False
        return self._from_whole(start, end, cutoff)

    def numbers(self, offset: int, length: int) -> range:
        """The chunks that hold a range."""
        end = min(offset + length, self.size)
        return range(offset // CHUNK, -(-end // CHUNK)) if offset < end else range(0)

    def open(self, cutoff: float | None = None) -> BinaryIO:
        return io.BufferedReader(_Stream(self, cutoff), 1 << 16)

    def read_ahead(self, offset: int, length: int) -> None:
        cutoff = cutoff_now()
        if not self._has_whole():
            for number in self.numbers(offset, length):
                if not self._touch(number):
                    in_background(read_ahead_pool(), self._prefetch, number, cutoff)

    def local_path(self) -> str:
        with self._cache.needed_for(self.name):
            if self.size <= CHUNK:
                entry = self._obtain(0, pin=True)
            else:
                entry = self._cache.obtain(self._key(_WHOLE), self._assemble, self.size, pin=True)
                self._discard_chunks()
        return self._opened.keep("pin", entry).path

    def check(self) -> None:
        """Does nothing: each download checks the version, and a cached read needs no request."""

    def discard(self) -> None:
        """Remove the stored bytes from the cache, once the decompressed content is there."""
        self._discard_chunks()
        self._opened.pop(_WHOLE, None)
        self._cache.discard(self._key(_WHOLE))

    def sibling(self, name: str) -> RemoteFile | None:
        url = self._url.beside(name)
        try:
            return RemoteFile(url, self._storage.client.stat(url), self._storage)
        except (FileNotFoundError, PermissionError):  # A signed URL reaches only one object.
            return None

    def put_sibling(self, name: str, data: bytes) -> str:
        self._storage.client.put(url := self._url.beside(name), data)
        return url.name

    def _span(self, number: int) -> tuple[int, int]:
        return number * CHUNK, min((number + 1) * CHUNK, self.size)

    def _has_whole(self) -> bool:
        return self.size > CHUNK and self._touch(_WHOLE)

    def _fetch(self, start: int, end: int) -> bytes:
        if self._meta.tag.startswith(DIGEST) and end - start != self.size:
            return self._fetch(0, self.size)[start:end]
        return b"".join(self._storage.client.pieces(self._url, self._meta, start, end))

    def _part(self, number: int, start: int, end: int) -> bytes:
        if self._in_parts:
            try:
                offset = start - number * CHUNK
                data = self._read_entry(number, lambda: self._entry(number), offset, end - start)
                if data is not None:
                    return data
                if self._in_parts:
                    return self._fetch(start, end)
            except NoRanges:
                if self.size <= CHUNK:
                    return self._fetch(0, self.size)[start:end]
                self._in_parts = False
        return self._from_whole(start, end)

    def _entry(self, number: int, cutoff: float | None = None) -> Descriptor | None:
        """A chunk's entry. None if the cache can't take it, or has the whole object instead."""
        start, end = self._span(number)
        if entry := self._cache.find(self._key(number), end - start):
            return entry
        if self._has_whole():
            self._in_parts = False
        elif self._cache.takes(end - start):
            try:
                return self._obtain(number, cutoff=cutoff)
            except Skipped:
                pass
            except CacheFailure as failure:
                if cutoff is None:
                    self._cache.do_without(failure)
        return None

    def _obtain(self, number: int | None, **how: Any) -> Descriptor:
        """The entry of a chunk, or of the whole object."""
        start, end = (0, self.size) if number is None else self._span(number)

        def download(out: BinaryIO) -> None:
            out.writelines(self._storage.client.pieces(self._url, self._meta, start, end))

        key = self._key(_WHOLE if number is None else number)
        return self._cache.obtain(key, download, end - start, **how)

    def _from_whole(self, start: int, end: int, cutoff: float | None = None) -> bytes:
        def obtain() -> Descriptor:
            with self._cache.needed_for(self.name):
                return self._obtain(None, cutoff=cutoff)

        return self._read_entry(_WHOLE, obtain, start, end - start) or b""

    def _prefetch(self, number: int, cutoff: float) -> None:
        if self._has_whole():
            return
        if self._in_parts:
            start, end = self._span(number)
            try:
                if self._cache.takes(end - start) and not self._touch(number):
                    self._obtain(number, cutoff=cutoff, wait=False)
                return
            except NoRanges:
                self._in_parts = False
        self._obtain(None, cutoff=cutoff, wait=False)

    def _assemble(self, out: BinaryIO) -> None:
        """Write the whole object from the cached chunks, with one request for each gap."""
        client, position = self._storage.client, 0
        for number in self.numbers(0, self.size):
            start, end = self._span(number)
            entry = self._cache.find(self._key(number), end - start)
            if entry and len(data := entry.read(0, end - start)) == end - start:
                out.writelines(client.pieces(self._url, self._meta, position, start))
                out.write(data)
                position = end
        out.writelines(client.pieces(self._url, self._meta, position, self.size))

    def _discard_chunks(self) -> None:
        for number in self.numbers(0, self.size):
            self._opened.pop(number, None)
            self._cache.discard(self._key(number))


class _Prefetcher:
    """Downloads the next few chunks in the background, for a reader that goes in order."""

    def __init__(self, file: RemoteFile, stop: int, cutoff: float | None) -> None:
        self._file, self._stop, self._cutoff = file, stop, cutoff
        self._asked: dict[int, Future[None]] = {}

    def advance(self, number: int) -> None:
        file = self._file
        for later in range(number + 1, min(number + 1 + _AHEAD, self._stop)):
            if file._in_parts and later not in self._asked and not file._touch(later):
                cutoff = self._cutoff or cutoff_now()
                self._asked[later] = in_background(fetch_pool(), file._prefetch, later, cutoff)
        if asked := self._asked.pop(number, None):
            asked.cancel()

    def close(self) -> None:
        for future in self._asked.values():
            future.cancel()


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile, cutoff: float | None) -> None:
        self._file, self._cutoff = file, cutoff
        self._prefetcher = _Prefetcher(file, file.numbers(0, file.size).stop, cutoff)
        self._position, self._number, self._chunk = 0, -2, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError(errno.EINVAL, "can't seek to before the start of a file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        number, start = divmod(self._position, CHUNK)
        if number != self._number:
            if number == self._number + 1:  # From the second chunk on: many scans read only one.
                self._prefetcher.advance(number)
            self._chunk = memoryview(self._file.chunk(number, self._cutoff))
            self._number = number
        piece = self._chunk[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._prefetcher.close()
        super().close()
