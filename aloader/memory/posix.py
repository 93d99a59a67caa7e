"""Segments as POSIX shared-memory objects, for systems where ``linux`` doesn't work.

A name outlives its processes, so it is unlinked as soon as the second side has the segment.
The limits are those of macOS: names of at most 31 characters, and one ``ftruncate``.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os

from aloader.memory.mapping import Segment


def open_anonymous(size: int) -> int:
    name = f"/aloader-{os.urandom(8).hex()}"
    descriptor = _open_new(name, size)
    unlink(name)
    return descriptor


def create(size: int, label: str) -> Segment:
    name = name_for(label)
    descriptor = _open_new(name, size)
    try:
        segment = Segment(descriptor, size)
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
        return Segment(descriptor, size)
    finally:
        os.close(descriptor)


def name_for(label: str) -> str:
    return f"/aloader-{label}"


def unlink(name: str) -> None:
    with contextlib.suppress(OSError):
        importlib.import_module("_posixshmem").shm_unlink(name)


def _open(name: str, flags: int) -> int:
    # This is what multiprocessing.shared_memory calls. That module itself would start a tracker
    # process, which deletes segments that are still in use.
    return int(importlib.import_module("_posixshmem").shm_open(name, flags, mode=0o600))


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
