"""Segments as ``memfd`` files, named ``/proc/<pid>/fd/<n>#<inode>``.

Such a segment can't outlive its processes, and doesn't count against the size of ``/dev/shm``.
A name is valid while the process in it holds the descriptor.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import sys
from typing import Any

from aloader.memory import posix
from aloader.memory.mapping import Segment

PREFIX = "/proc/"
_CLOSE_ON_EXEC = 1
# From the C library, since a Python that was built for old systems, as conda's is, lacks it in os.
_memfd_create: Any = sys.platform == "linux" and getattr(posix.libc(), "memfd_create", None)
HAS_MEMFD = bool(_memfd_create)


def open_anonymous(size: int) -> int:
    """A descriptor of new memory whose pages are reserved, so that a write can't be a SIGBUS."""
    descriptor: int = _memfd_create(b"aloader", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, size)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def create(size: int) -> Segment:
    return _map(open_anonymous(size), size)


def attach(name: str, size: int) -> Segment:
    """Map another process's segment. The result has a name of its own, in this process."""
    return _map(open_named(name), size)


def name_of(descriptor: int) -> str:
    return f"{PREFIX}{os.getpid()}/fd/{descriptor}#{os.fstat(descriptor).st_ino}"


def can_open(name: str) -> bool:
    """False without ``/proc``, or where a change of user or a security policy hides a process."""
    try:
        os.close(open_named(name))
    except OSError:
        return False
    return True


def open_named(name: str) -> int:
    path, _, inode = name.partition("#")
    descriptor = os.open(path, os.O_RDWR)
    # Process ids and descriptors are reused, so the path alone could lead to another file.
    if os.fstat(descriptor).st_ino != int(inode):
        os.close(descriptor)
        raise FileNotFoundError(errno.ENOENT, "the segment is gone", path)
    return descriptor


def _map(descriptor: int, size: int) -> Segment:
    try:
        segment = posix.map_descriptor(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    segment.publish(name_of(descriptor), functools.partial(os.close, descriptor))
    return segment
