"""One file of a dataset, wherever and however it is stored.

A file that has changed since it was found gives a ``DataError``, or the old bytes from the cache,
and never other data.
"""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, BinaryIO

from aloader.errors import DataError
from aloader.storage import names
from aloader.storage.cache import cutoff_now
from aloader.storage.cached_file import Cached, in_background
from aloader.storage.compression import Decompressed, decompress
from aloader.storage.descriptors import Descriptor
from aloader.storage.local import LocalFile
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import read_ahead_pool
from aloader.storage.zips import ZipMember

Stored = LocalFile | RemoteFile | ZipMember

_CONTENT = "content"


class File(Cached):
    """Thread-safe, and cheap to pickle. Offsets are in the decompressed content.

    Attributes:
        name: The path or URL, with no credentials or query.
        size: Of the stored bytes. For a member of a zip, as it would be unpacked.
        version: Changes when the file does.
        suffix: Of the content, in lower case: ".tar" for "a.TAR.GZ".
    """

    def __init__(self, stored: Stored, storage: Storage) -> None:
        super().__init__(storage.cache)
        self.name, self.size, self.version = stored.name, stored.size, stored.version
        member = stored if isinstance(stored, ZipMember) else None
        self.remote = isinstance(member.archive if member else stored, RemoteFile)
        self.suffix, self._codec = names.kind(self.name)
        self.compression = self._codec or (member.compression if member else None)
        self._stored, self._storage = stored, storage

    def __repr__(self) -> str:
        return f"<File {self.name!r}>"

    def open(self) -> BinaryIO:
        """The content, for a scan. Seekable unless it is compressed."""
        source = self._stored.open()
        if not self._codec:
            return source
        return io.BufferedReader(Decompressed(source, self._decompress(source)), 1 << 16)

    def read(self, offset: int, length: int) -> bytes:
        """Exactly that range of the content, or a ``DataError``."""
        if offset < 0 or length < 0:
            raise DataError(f"{self.name!r} has no {length:,} bytes at offset {offset:,}")
        if not self.compression:
            return self._stored.read(offset, length)
        entry = self._opened.get(_CONTENT)
        if entry and offset + length <= entry.stat.st_size and time.monotonic() < entry.touch_at:
            data = entry.read_some(length, offset)
            if len(data) == length:
                return data
        return self._read_entry(_CONTENT, self._content, offset, length) or b""

    def read_many(self, offsets: Sequence[int], lengths: Sequence[int]) -> list[bytes]:
        if isinstance(self._stored, LocalFile) and not self.compression:
            return self._stored.read_many(offsets, lengths)
        return [*map(self.read, offsets, lengths)]

    def read_ahead(self, offset: int, length: int) -> None:
        """Start to bring a range into the cache. Ask for what is needed soonest first."""
        if not self.compression:
            self._stored.read_ahead(offset, length)
        elif not self._touch(_CONTENT):
            in_background(read_ahead_pool(), self._prepare, offset + length, cutoff_now())

    def local_path(self) -> str:
        """The whole content as a local file. Open it at once: in time it may be evicted."""
        if not self.compression:
            return self._stored.local_path()
        return self._opened.keep("pin", self._content(pin=True)).path

    def content_size(self) -> int:
        """In bytes. A compressed file is decompressed to find it."""
        return os.path.getsize(self.local_path()) if self.compression else self.size

    def sibling(self, name: str) -> File | None:
        stored = self._stored.sibling(name)
        return File(stored, self._storage) if stored else None

    def put_sibling(self, name: str, data: bytes) -> str:
        """Write a file in the same folder, atomically, and return its full name."""
        return self._stored.put_sibling(name, data)

    @contextlib.contextmanager
    def derived(self, tag: str, make: Callable[[BinaryIO], object]) -> Iterator[str]:
        """Yields the path of a pinned cache entry, which ``make`` writes once for all processes."""
        self._stored.check()
        with self._cache.needed_for(self.name):
            entry = self._cache.obtain(self._key(["derived", tag]), make, pin=True)
        with contextlib.closing(entry):
            yield entry.path

    def _decompress(self, source: BinaryIO) -> Generator[bytes, None, None]:
        if self._codec:
            yield from decompress(source, self._codec, self.name, self._storage.max_decompressed)
        else:  # A zip's member, which undoes the archive's compression itself.
            yield from iter(lambda: source.read(1 << 20), b"")

    def _content(self, cutoff: float | None = None, **how: Any) -> Descriptor:
        made = False

        def make(out: BinaryIO) -> None:
            nonlocal made
            with self._stored.open(cutoff) as source:
                out.writelines(self._decompress(source))
            made = True

        self._stored.check()
        with self._cache.needed_for(self.name):
            entry = self._cache.obtain(self._key(_CONTENT), make, cutoff=cutoff, **how)
        if made:
            self._stored.discard()
        return entry

    def _prepare(self, expected: int, cutoff: float) -> None:
        self._content(cutoff, expected=expected, wait=False)
