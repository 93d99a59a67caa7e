"""Segments as Windows file mappings, backed by the paging file. A descriptor is a handle here.

A name is valid while any process holds a handle, and the memory lasts while any has a view, so
neither can outlive its processes. The memory is committed at once, so running out is an error.
``mmap`` is not used: given a name that is gone, it makes new memory and says nothing.
"""

from __future__ import annotations

import functools
import os
import sys

from aloader._util import win32
from aloader.memory.mapping import Segment

assert sys.platform == "win32"

_PAGING_FILE = -1
_PAGE_READWRITE = 4
_FILE_MAP_COPY, _FILE_MAP_WRITE = 1, 2


def open_anonymous(size: int) -> int:
    return _open_new(None, size)


def map_descriptor(descriptor: int, size: int, *, private: bool = False) -> Segment:
    access = _FILE_MAP_COPY if private else _FILE_MAP_WRITE
    address = win32.MapViewOfFile(descriptor, access, 0, 0, size)
    return Segment(address, size, functools.partial(win32.UnmapViewOfFile, address))


def close(descriptor: int) -> None:
    win32.CloseHandle(descriptor)


def create(size: int, label: str) -> Segment:
    # A job may make a second slab while its first is still in use, so the label won't do alone.
    name = f"Local\\aloader-{label}-{os.urandom(8).hex()}"
    return _map(_open_new(name, size), name, size)


def attach(name: str, size: int) -> Segment:
    """Map another process's segment. The result keeps the name valid, too."""
    return _map(win32.OpenFileMapping(_FILE_MAP_WRITE, False, name), name, size)


def sweep(label: str) -> None:
    """A process that dies takes its names with it."""


def _open_new(name: str | None, size: int) -> int:
    with win32.owner_only() as security:
        high, low = divmod(size, 1 << 32)
        return int(
            win32.CreateFileMapping(_PAGING_FILE, security, _PAGE_READWRITE, high, low, name)
        )


def _map(handle: int, name: str, size: int) -> Segment:
    try:
        segment = map_descriptor(handle, size)
    except BaseException:
        close(handle)
        raise
    segment.publish(name, functools.partial(close, handle))
    return segment
