"""Locks between threads and processes, which death releases.

A lock is a file that its holder removes. So a file that is still there and isn't locked was left
by a killed process, and taking the lock tidies it away.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from aloader.storage import system

_held: set[int] = set()


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[bool]:
    """Gives False if the lock is another's and ``wait`` is false."""
    owner = os.getpid()
    while True:
        descriptor, mine = system.open_file(path, os.O_RDWR | os.O_CREAT), False
        _held.add(descriptor)
        try:
            free = system.lock(descriptor, wait)
            mine = free and _is_at(descriptor, path)
            if mine or not free:
                yield mine
                return
        finally:
            if os.getpid() == owner:
                _held.discard(descriptor)
                if mine:
                    system.release(descriptor, path)
                else:
                    os.close(descriptor)


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _let_go() -> None:
    """A forked child's copies would keep the locks of a parent that is killed."""
    while _held:
        os.close(_held.pop())


system.after_fork(_let_go)
