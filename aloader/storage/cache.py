"""A disk cache that processes share.

An entry is made by one thread of one process while the others wait, and appears whole, by a
rename. Its key covers the version of its source, so it is never out of date. An entry that is
evicted stays readable through the descriptors that are open.

Entries aren't flushed, so a power cut can leave one with its length and the wrong bytes. Each has
a checksum, which would be slow for every worker to check. So whoever writes or checks an entry
adds a *seal*, which holds until the file is changed or the machine is restarted.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import json
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from aloader.errors import warn
from aloader.storage import system
from aloader.storage.cache_folder import TOUCH_INTERVAL, CacheFolder, room_for
from aloader.storage.descriptors import Descriptor
from aloader.storage.locks import locked
from aloader.storage.retries import after_queueing
from aloader.storage.thread_pools import PerProcess

Make = Callable[[BinaryIO], object]

_VERSION = 2
_COUNT_EVERY = 4 << 20
_OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_MAX_NOTE = 4000  # The bytes of a ``.size`` file after which no seal is added.
_RETRY_DELAY = 30.0  # Seconds for which remote reads bypass a cache that failed.


class CacheFailure(Exception):
    """Wraps an ``OSError`` from the cache, so that it isn't taken for one from the source."""


class Skipped(Exception):
    """A read-ahead didn't make its entry: there is no room, or someone else is making it."""


def key_for(*values: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *values]).encode()).hexdigest()[:40]


def cutoff_now() -> float:
    """The cutoff for a read-ahead that starts now. It may not evict entries used after that."""
    return time.time() - 2 * TOUCH_INTERVAL


def mark_used(entry: Descriptor) -> None:
    _touch(f"{entry.path}.size")
    entry.touch_at = time.monotonic() + TOUCH_INTERVAL


@dataclass
class _Health:
    """What this process has learnt about a cache folder."""

    swept: bool = False
    warned: bool = False
    retry_at: float = 0.0
    full_at: float = 0.0
    """The cutoff of the last read-ahead that found no room."""


_healths = PerProcess(lambda: defaultdict[str, _Health](_Health))


class Cache:
    def __init__(self, folder: str, size: int | None) -> None:
        self._folder = CacheFolder(folder, size)

    def find(self, key: str, size: int | None = None, pin: bool = False) -> Descriptor | None:
        """The entry, if it is intact. A pinned one isn't evicted until it is closed."""
        path = self._folder.entry(key)
        try:
            entry = Descriptor(path)
            if pin:
                system.pin(entry.number)
                os.stat(path)
            if size not in (None, entry.stat.st_size) or not _is_intact(entry):
                return None
        except (OSError, ValueError):
            return None
        mark_used(entry)
        return entry

    def obtain(
        self,
        key: str,
        make: Make,
        size: int | None = None,
        *,
        pin: bool = False,
        expected: int = 0,
        cutoff: float | None = None,
        wait: bool = True,
    ) -> Descriptor:
        """Find the entry or make it. Without a ``cutoff``, it may take the cache over its limit."""
        if entry := self.find(key, size, pin):
            return entry
        folder, health = self._folder, self._health
        if cutoff and cutoff < health.full_at + TOUCH_INTERVAL / 4:
            raise Skipped  # A read-ahead from about the same time has found no room.
        asked = time.monotonic()
        with contextlib.ExitStack() as stack:
            with _cache_errors():
                folder.prepare(key)
                if not health.swept:
                    health.swept = True
                    folder.sweep()
                if not stack.enter_context(locked(folder.lock(key), wait)):
                    raise Skipped
            queued = time.monotonic() - asked
            if entry := self.find(key, size, pin):
                return entry
            with _cache_errors():
                draft = stack.enter_context(_Draft(folder, key, size or expected, cutoff, health))
                draft.claim(size or expected)
            with after_queueing(queued):
                make(cast(BinaryIO, draft))
            with _cache_errors():
                draft.publish(folder.entry(key))
                if not (entry := self.find(key, size, pin)):
                    raise OSError(errno.EIO, "a new entry can't be read back")
            return entry

    def touch(self, key: str) -> bool:
        """Mark an entry as used. False if there is none."""
        return _touch(f"{self._folder.entry(key)}.size")

    def discard(self, key: str) -> None:
        self._folder.remove(key)

    def takes(self, size: int) -> bool:
        """Whether to store something that could be fetched again instead."""
        limit = self._folder.size
        return (
            limit is None or room_for(size) <= limit
        ) and time.monotonic() > self._health.retry_at

    def do_without(self, failure: CacheFailure) -> None:
        health = self._health
        warned, health.warned = health.warned, True
        health.retry_at = time.monotonic() + _RETRY_DELAY
        if not warned:
            warn(
                f"{self._explain(failure)}, so remote data is fetched again each time that it is "
                "read. Make room there, or set cache_dir= or ALOADER_CACHE to another folder"
            )

    @contextlib.contextmanager
    def needed_for(self, name: str) -> Iterator[None]:
        try:
            yield
        except CacheFailure as failure:
            raise OSError(
                failure.args[0].errno,
                f"{self._explain(failure)}, and {name!r} can't be read without it. "
                "Make room there, or set cache_dir= or ALOADER_CACHE to another folder",
            ) from None

    @property
    def _health(self) -> _Health:
        return _healths()[self._folder.folder]

    def _explain(self, failure: CacheFailure) -> str:
        return f"can't write to the cache in {self._folder.folder!r} ({failure.args[0].strerror})"


class _Draft(io.RawIOBase):
    """An entry that is being written. It claims room in the cache as it grows.

    It has no buffer and cleans up only in ``__exit__``, so a forked child's copy does nothing.
    """

    def __init__(
        self, folder: CacheFolder, key: str, expected: int, cutoff: float | None, health: _Health
    ) -> None:
        self._folder, self._cutoff, self._health = folder, cutoff, health
        self._written = self._claimed = self._checksum = 0
        self._path = folder.draft(key, expected)
        self._descriptor = system.open_file(self._path, _OVERWRITE)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._written

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        with _cache_errors():
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._written += len(whole)
            self._checksum = zlib.crc32(whole, self._checksum)
            if self._written >= self._claimed + _COUNT_EVERY:
                self.claim(self._written)
        return len(whole)

    def claim(self, total: int) -> None:
        if (room := room_for(total)) > self._claimed:
            fits = self._folder.claim(room - self._claimed, self._cutoff)
            self._claimed = room
            if self._cutoff and not fits:
                self._health.full_at = max(self._health.full_at, self._cutoff)
                raise Skipped

    def publish(self, path: str) -> None:
        self.claim(self._written)
        self._finish()
        _touch(self._path)  # So that even a write within this tick of the clock breaks the seal.
        os.replace(self._path, path)
        with open(system.open_file(f"{path}.size", _OVERWRITE), "wb", buffering=0) as file:
            file.write(b"%d %d %s" % (self._written, self._checksum, _seal(os.stat(path))))

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(OSError):
            self._finish()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _finish(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def _is_intact(entry: Descriptor) -> bool:
    with open(path := f"{entry.path}.size", "rb", buffering=0) as file:
        size, expected, *seals = (note := file.read()).split()
    if int(size) != entry.stat.st_size:
        return False
    if (seal := _seal(entry.stat)) in seals:
        return True
    checksum = 0
    for offset in range(0, entry.stat.st_size, _COUNT_EVERY):
        checksum = zlib.crc32(entry.read(offset, _COUNT_EVERY), checksum)
    if checksum == int(expected) and len(note) < _MAX_NOTE:
        # Added to the others, which may be those of machines that share the folder.
        appending = os.O_WRONLY | os.O_APPEND
        with contextlib.suppress(OSError), open(system.open_file(path, appending), "ab") as out:
            out.write(b" " + seal)
    return checksum == int(expected)


def _seal(status: os.stat_result) -> bytes:
    state = _boot(), status.st_ino, status.st_mtime_ns, system.change_time(status)
    return b"%08x" % zlib.crc32(repr(state).encode())


def _boot() -> int:
    """About when this machine started. If the clock is set, entries are just checked again."""
    return int(time.time() - time.monotonic()) // 4


@contextlib.contextmanager
def _cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheFailure(error) from None


def _touch(path: str) -> bool:
    now = time.time_ns()  # The file system's own clock is too coarse to order entries by.
    try:
        os.utime(path, ns=(now, now))
    except FileNotFoundError:
        return False
    except OSError:
        return os.path.exists(path)
    return True
