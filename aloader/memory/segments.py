"""Creating and opening segments: the one place that chooses between the systems' kinds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from aloader.errors import LoaderError
from aloader.memory import linux, posix
from aloader.memory.mapping import Segment

_HAS_MEMFD = hasattr(os, "memfd_create")


def open_anonymous(size: int) -> int:
    """A descriptor of new shared memory, for a child process to inherit."""
    with _explained(size):
        return linux.open_anonymous(size) if _HAS_MEMFD else posix.open_anonymous(size)


def probe_for(descriptor: int) -> str | None:
    """What another process passes to ``Segments``, to learn which names work between the two."""
    return linux.name_of(descriptor) if _HAS_MEMFD else None


class Segments:
    """Creates segments of a kind that the process which made ``probe`` can open."""

    def __init__(self, probe: str | None) -> None:
        self._memfd = probe is not None and linux.can_open(probe)

    def create(self, size: int, label: str) -> Segment:
        """``label`` is unique on this machine, and at most 22 characters long."""
        with _explained(size):
            return linux.create(size) if self._memfd else posix.create(size, label)


def attach(name: str, size: int) -> Segment:
    with _explained(size):
        return (linux.attach if name.startswith(linux.PREFIX) else posix.attach)(name, size)


def sweep(label: str) -> None:
    """Remove the name that a process may have created under ``label`` just before it died."""
    posix.unlink(posix.name_for(label))


@contextlib.contextmanager
def _explained(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoaderError(
            f"could not map {size:,} bytes of shared memory: {error}. If memory or descriptors "
            "ran out, lower batch_size, prefetch or workers."
        ) from error
