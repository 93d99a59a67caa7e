"""What differs between operating systems: positioned reads, and pinning an open file."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable


def open_file(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)


if sys.platform == "win32":

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        turn = threading.Lock()

        def read(length: int, offset: int) -> bytes:
            with turn:
                os.lseek(descriptor, offset, os.SEEK_SET)
                return os.read(descriptor, length)

        return read

    def pin(descriptor: int) -> None:
        """Windows never removes an open file."""

    def remove_unless_pinned(path: str) -> None:
        os.unlink(path)

    def descriptor_limit() -> int:
        return 2048

else:
    import fcntl
    import resource

    def reader(descriptor: int) -> Callable[[int, int], bytes]:
        """A thread-safe function of a length and an offset."""
        return functools.partial(os.pread, descriptor)

    def pin(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # Until it is closed.

    def remove_unless_pinned(path: str) -> None:
        """Raises an ``OSError`` if the file stays."""
        with open(path, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)

    def descriptor_limit() -> int:
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if soft == resource.RLIM_INFINITY else soft
