"""What remote and compressed files share: reading from entries of the cache."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from aloader._util.threads import ThreadPool
from aloader.errors import DataError
from aloader.storage.cache import Cache, key_for, mark_used
from aloader.storage.descriptors import Descriptor, OpenFiles


def past_the_end(name: str, offset: int, length: int, size: int) -> DataError:
    return DataError(f"{name!r} has {size:,} bytes, so not {length:,} at offset {offset:,}")


def in_background(pool: ThreadPool, method: Callable[..., object], *args: Any) -> Future[None]:
    """Call a method if its object still exists. Errors are ignored: a later read meets them."""
    reference = weakref.WeakMethod(method)

    def call() -> None:
        try:
            if alive := reference():
                alive(*args)
        except Exception:
            return

    try:
        return pool.submit(call)
    except RuntimeError:
        return Future()


class Cached:
    """A file that is read from cache entries. A tag, such as a chunk's number, names each one."""

    name: str
    size: int
    version: str

    def __init__(self, cache: Cache) -> None:
        self._cache, self._opened = cache, OpenFiles()

    def _key(self, tag: Any) -> str:
        return key_for(self.name, self.size, self.version, tag)

    def _touch(self, tag: Any) -> bool:
        """Mark an entry as used. False if it is neither open nor in the cache."""
        if entry := self._opened.get(tag):
            mark_used(entry)
            return True
        return self._cache.touch(self._key(tag))

    def _read_entry(
        self, tag: Any, obtain: Callable[[], Descriptor | None], offset: int, length: int
    ) -> bytes | None:
        """A range of an entry, which ``obtain`` opens if need be. None if that returns None."""
        for _ in range(3):
            if not (entry := self._opened.get(tag)):
                if not (entry := obtain()):
                    return None
                self._opened.keep(tag, entry)
            elif entry.touch_at < time.monotonic():
                mark_used(entry)
            if offset + length > entry.stat.st_size:
                raise past_the_end(self.name, offset, length, entry.stat.st_size)
            if len(data := entry.read(offset, length)) == length:
                return data
            self._opened.pop(tag, None)  # It has been cut short since it was opened.
        raise DataError(f"something keeps cutting short the cached copy of {self.name!r}")
