"""File locks between threads and processes. The system releases those of a process that dies.

The holder removes the lock file, so they don't pile up. One that is still there and isn't locked
was left by a killed process, and goes when its lock is next taken.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from filelock import FileLock, Timeout


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[bool]:
    """Yields False if someone else holds the lock and ``wait`` is false."""
    opened: list[int] = []
    lock = FileLock(path, mode=0o600, blocking=wait, poll_interval=0.01, on_acquired=opened.append)
    try:
        with contextlib.suppress(Timeout):
            while lock.acquire():
                # filelock notices a file that the last holder removed, but NFS only renames it.
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(opened[-1]), os.stat(path)):
                        break
                lock.release()
        yield lock.is_locked
    finally:
        if lock.is_locked:  # It isn't in a forked child.
            with contextlib.suppress(OSError):  # On Windows, ``release`` removes the file.
                os.unlink(path)
            lock.release()
