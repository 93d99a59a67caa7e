"""Segments as POSIX shared-memory objects, for systems where ``linux`` doesn't work.

A name outlives its processes, so it is unlinked as soon as the second side has the segment.
The limits are those of macOS: names of at most 31 characters, one ``ftruncate``, no reads or
writes on the descriptor, and no copy-on-write mappings.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import mmap
import os
import sys
from typing import Any

from aloader.memory.mapping import Segment

_ZEROS_AT_ONCE = 1 << 20
# This is what multiprocessing.shared_memory calls. That module itself would start a tracker
# process, which deletes segments in use. It is imported now, while there are descriptors.
# Windows imports this module by way of `linux`, and calls nothing in either.
_shm: Any = None if sys.platform == "win32" else importlib.import_module("_posixshmem")


def open_anonymous(size: int) -> int:
    """A temporary file with no name, which can be mapped copy-on-write."""
    import tempfile

    with tempfile.TemporaryFile(prefix="aloader-") as file:
        # Written out, so that a full disk is an error now and not a SIGBUS later.
        for start in range(0, size, _ZEROS_AT_ONCE):
            file.write(bytes(min(_ZEROS_AT_ONCE, size - start)))
        file.flush()
        return os.dup(file.fileno())


def map_descriptor(descriptor: int, size: int, *, private: bool = False) -> Segment:
    # One call that fills the page tables is far cheaper than a fault for each page.
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    address = libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return Segment(address, size, functools.partial(libc().munmap, address, size))


def close(descriptor: int) -> None:
    os.close(descriptor)


def create(size: int, label: str) -> Segment:
    name = name_for(label)
    descriptor = _open_new(name, size)
    try:
        segment = map_descriptor(descriptor, size)
    except BaseException:
        unlink(name)
        raise
    finally:
        os.close(descriptor)
    segment.publish(name, functools.partial(unlink, name))
    return segment


def attach(name: str, size: int) -> Segment:
    """Map another process's segment, and unlink it. The result has no name."""
    try:
        descriptor = _open(name, os.O_RDWR)
    finally:
        unlink(name)
    try:
        return map_descriptor(descriptor, size)
    finally:
        os.close(descriptor)


def sweep(label: str) -> None:
    unlink(name_for(label))


def name_for(label: str) -> str:
    return f"/aloader-{label}"


def unlink(name: str) -> None:
    with contextlib.suppress(OSError):
        _shm.shm_unlink(name)


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    library.mmap.restype = pointer
    library.munmap.argtypes = [pointer, size]
    return library


def _open(name: str, flags: int) -> int:
    return int(_shm.shm_open(name, flags, mode=0o600))


def _open_new(name: str, size: int) -> int:
    descriptor = _open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    except BaseException:
        os.close(descriptor)
        unlink(name)
        raise
    return descriptor
