"""Open files that are kept for the next read.

A descriptor closes when its last reference goes, so a thread can finish a read while another one
drops it. Each file keeps its own in an ``OpenFiles``, and the process limits their total. Nothing
here locks, and reads are positioned, so a forked child can go on using what it inherits.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
import weakref
from collections import deque
from typing import Any

from aloader.storage import system

_MAX_OPEN = 1024
_IDLE = 15.0  # Seconds that an unused entry stays open. Until then, evicting it frees no space.
_LONGEST_READ = 1 << 30


class Descriptor:
    touch_at = math.inf
    """For a cache entry: when, by the monotonic clock, a read must next mark it as used."""
    number = -1

    def __init__(self, path: str) -> None:
        self.path, self.number = path, system.open_file(path, os.O_RDONLY)
        self.read_some = system.reader(self.number)
        self.stat = os.fstat(self.number)

    def read(self, offset: int, length: int) -> bytes:
        """Returns fewer bytes only if the file ends first."""
        pieces, end = [], min(offset + length, self.stat.st_size)
        while offset < end and (piece := self.read_some(min(end - offset, _LONGEST_READ), offset)):
            pieces.append(piece)
            offset += len(piece)
        return b"".join(pieces)

    def close(self, close: Any = os.close) -> None:  # At exit, ``os`` may be gone already.
        number, self.number = self.number, -1
        if number >= 0:
            close(number)

    __del__ = close


class OpenFiles(dict[Any, Descriptor]):
    """One file's descriptors. A copy starts empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenFiles, ()

    def keep(self, key: Any, descriptor: Descriptor) -> Descriptor:
        self[key] = descriptor
        _limiter.add(self, key)
        return descriptor


class _Limiter:
    """Limits a process's open descriptors. It drops the oldest, so reads need no bookkeeping."""

    def __init__(self) -> None:
        self._places: deque[tuple[weakref.ref[OpenFiles], Any]] = deque()
        self._most, self._check_at = _MAX_OPEN, 0.0

    def add(self, kept: OpenFiles, key: Any) -> None:
        if (now := time.monotonic()) > self._check_at:
            self._most = max(8, min(system.descriptor_limit() // 4, _MAX_OPEN))
            self._check_at = now + 1
            self._drop_idle(now - _IDLE)
        self._places.append((weakref.ref(kept), key))
        with contextlib.suppress(IndexError):
            while len(self._places) > self._most:
                owner, oldest = self._places.popleft()
                (owner() or {}).pop(oldest, None)

    def _drop_idle(self, before: float) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._places)):
                owner, key = place = self._places.popleft()
                if (kept := owner()) and (descriptor := kept.get(key)):
                    if descriptor.touch_at < before:
                        kept.pop(key, None)
                    else:
                        self._places.append(place)


_limiter = _Limiter()
