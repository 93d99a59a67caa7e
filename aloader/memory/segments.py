"""Creating and opening segments: the one place that chooses between the systems' kinds."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from aloader.errors import LoaderError
from aloader.memory import linux, shortage
from aloader.memory.mapping import Segment

if sys.platform == "win32":
    from aloader.memory import windows as _named
else:
    from aloader.memory import posix as _named


def open_anonymous(size: int) -> int:
    """A descriptor of new shared memory, for a child process to inherit."""
    with _explained(size):
        return linux.open_anonymous(size) if linux.HAS_MEMFD else _named.open_anonymous(size)


def map_descriptor(descriptor: int, size: int, *, private: bool = False) -> Segment:
    """Map what ``open_anonymous`` gave, which stays open. A private mapping is copy-on-write."""
    with _explained(size):
        return _named.map_descriptor(descriptor, size, private=private)


def close(descriptor: int) -> None:
    _named.close(descriptor)


def new_label() -> str:
    """The start of one pool's labels: 12 characters, of which the first 6 tell whose they are."""
    return f"{os.getpid() % (1 << 24):06x}{os.urandom(3).hex()}"


def probe_for(descriptor: int) -> str | None:
    """What another process passes to ``Segments``, to learn which names work between the two."""
    return linux.name_of(descriptor) if linux.HAS_MEMFD else None


class Segments:
    """Creates segments of a kind that the process which made ``probe`` can open."""

    def __init__(self, probe: str | None) -> None:
        self._memfd = probe is not None and linux.can_open(probe)

    def create(self, size: int, label: str) -> Segment:
        """``label`` is unique on this machine, and at most 22 characters long."""
        with _explained(size):
            return linux.create(size) if self._memfd else _named.create(size, label)


def attach(name: str, size: int) -> Segment:
    with _explained(size):
        return (linux.attach if name.startswith(linux.PREFIX) else _named.attach)(name, size)


def sweep(label: str) -> None:
    """Remove the name that a process may have created under ``label`` just before it died."""
    _named.sweep(label)


@contextlib.contextmanager
def _explained(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = shortage.explain(error, descriptors=1)
        raise LoaderError(f"could not map {size:,} bytes of shared memory: {why}") from error
