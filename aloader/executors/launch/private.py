"""The descriptors that a forked child must not keep: loaders' pipes, lifelines and loops.

A child that kept one would keep a worker alive, or hide its end from the parent.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")
# Seconds that a fork waits for an engine, whose log handler may be waiting for the caller.
_PATIENCE = 5.0
_files: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.RLock()


def private(file: T) -> T:
    """``file`` has a ``fileno``, which fails or is negative once it has been closed."""
    _files.add(file)
    return file


def between_forks() -> contextlib.AbstractContextManager[Any]:
    """On an engine's thread, around what a fork must not find half done.

    That is opening descriptors, until each is private or closed again, and holding a stream's lock.
    """
    return _lock


@contextlib.contextmanager
def around_a_fork() -> Iterator[None]:
    """Wait until no engine is in ``between_forks``, and keep them out."""
    lock = _lock
    try:
        lock.acquire(timeout=_PATIENCE)
        yield
    finally:
        with contextlib.suppress(RuntimeError):
            lock.release()


if sys.platform != "win32":
    from aloader.worker.system.posix import sever

    def _after_fork() -> None:
        global _lock
        _lock = threading.RLock()
        for file in list(_files):
            with contextlib.suppress(ValueError, OSError):
                if file.fileno() >= 0:
                    sever(file.fileno())
        _files.clear()

    os.register_at_fork(after_in_child=_after_fork)
