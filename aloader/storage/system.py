"""What differs between operating systems: positioned reads, file locks and the cache's place."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable

if sys.platform == "win32":
    import msvcrt

    def open_file(path: str, flags: int) -> int:
        for _ in range(20):
            with contextlib.suppress(PermissionError):  # Another process may be removing it.
                return os.open(path, flags | os.O_BINARY, 0o600)
            time.sleep(0.005)
        return os.open(path, flags | os.O_BINARY, 0o600)

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        turn = threading.Lock()

        def read(length: int, offset: int) -> bytes:
            with turn:
                os.lseek(descriptor, offset, os.SEEK_SET)
                return os.read(descriptor, length)

        return read

    def lock(descriptor: int, wait: bool) -> bool:
        while True:
            with contextlib.suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return True
            if not wait:
                return False
            time.sleep(0.002)  # The waiting mode tries only once a second.

    def release(descriptor: int, path: str) -> None:
        with contextlib.suppress(OSError):
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.unlink(path)  # It stays if another process has it open.

    def pin(descriptor: int) -> None:
        """An open file can't be removed anyway."""

    def remove_unless_pinned(path: str) -> None:
        os.unlink(path)

    def descriptor_limit() -> int:
        return 2048

    def user_cache() -> str:
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"

else:
    import fcntl
    import resource

    def open_file(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600)

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        """A thread-safe function of a length and an offset."""
        return functools.partial(os.pread, descriptor)

    def lock(descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def release(descriptor: int, path: str) -> None:
        """Remove, unlock and close a lock file."""
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may still have a copy.
        os.close(descriptor)

    def pin(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    def remove_unless_pinned(path: str) -> None:
        """Raises an ``OSError`` if the file stays."""
        with open(path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)

    def descriptor_limit() -> int:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if soft == resource.RLIM_INFINITY else soft

    def user_cache() -> str:
        if sys.platform == "darwin":
            return "~/Library/Caches"
        return os.environ.get("XDG_CACHE_HOME") or "~/.cache"


def after_fork(function: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)
