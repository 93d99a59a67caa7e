"""What a running loader holds, and the limits on it that don't depend on how long it has run."""

import asyncio
import gc
import os
import sys
import threading
import time
from typing import NamedTuple

import psutil

from tests import resources

MAX_SLABS = 80
"""For 3 workers with 3 jobs each: a window of 36, with jobs and again leased, and the spares."""
_MEMORY_SWAY = 16 << 20
_OBJECT_SWAY = 4000
_HANDLE_SWAY = 16


class Reading(NamedTuple):
    slabs: int
    mappings: int
    segment_descriptors: int
    other_descriptors: int
    handles: int
    """Of every kind, apart from the segments'. On Windows that includes events and threads."""
    threads: int
    memory: int
    objects: int
    """Blocks of Python's allocator, which show a leak that is too slow for ``memory``."""
    worker_mappings: int
    worker_memory: int


class Gauges:
    """The first reading sets the level, so it must be of as many workers as there ever are."""

    def __init__(self, patience):
        self.readings = []
        self._patience = patience
        self._before = len(resources.mappings()), _count_descriptors()[0]

    async def take(self, loader, workers):
        """With the consumer at rest and holding no batch. What is in passing is waited out."""
        gc.collect()
        resources.give_back_freed_memory()
        deadline = time.monotonic() + self._patience
        while True:
            is_last = time.monotonic() > deadline  # Only a reading made after it can fail.
            try:
                reading = self._read(loader, workers)
                self._judge(reading, self.readings[0] if self.readings else reading)
                break
            except (AssertionError, OSError, psutil.Error):
                if is_last:
                    raise
            await asyncio.sleep(0.05)
        self.readings.append(reading)

    def _read(self, loader, workers):
        children = [child.pid for child in resources.workers()]
        assert len(children) == workers, f"{len(children)} processes for {workers} workers"
        segments, others = _count_descriptors()
        return Reading(
            loader.stats().slabs,
            len(resources.mappings()) - self._before[0],
            segments - self._before[1],
            others,
            resources.count_handles() - segments,
            threading.active_count(),
            resources.private_bytes(os.getpid()),
            sys.getallocatedblocks(),
            max(len(resources.mappings(pid)) for pid in children) - self._before[0],
            max(map(resources.private_bytes, children)),
        )

    def _judge(self, now, first):
        segments = now.slabs + 1  # With the dataset's.
        limits = Reading(
            MAX_SLABS,
            segments,
            segments,
            first.other_descriptors,
            first.handles + _HANDLE_SWAY,
            first.threads,
            first.memory + _MEMORY_SWAY,
            first.objects + _OBJECT_SWAY,
            MAX_SLABS,  # A worker hears that a slab was retired only with its next job.
            first.worker_memory + _MEMORY_SWAY,
        )
        for name, value, limit in zip(Reading._fields, now, limits, strict=True):
            assert value <= limit, f"{name} rose to {value}, past {limit}: {first} became {now}"


def _count_descriptors():
    """Those of segments, and the others."""
    found = resources.descriptors()
    segments = sum(map(resources.is_segment, found))
    return segments, len(found) - segments
