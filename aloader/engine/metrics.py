"""A loader's running totals. Each has one thread that adds to it, and any thread may read them."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from aloader.engine.trace import DEVICE, FIRST_WORKER, Trace
from aloader.engine.tuner import Choice
from aloader.worker.stopwatch import Lap

MAX_LISTED = 10_000


class Metrics:
    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace
        if trace is not None:  # For a loader that has no engine, and is never closed.
            weakref.finalize(self, trace.write, everything=True)
        # Written by the consumer. Times start at the first batch, and omit gaps between passes.
        self.batches = self.samples = self.bad_samples = self.timed_samples = 0
        self.skipped: deque[tuple[Any, str]] = deque(maxlen=MAX_LISTED)
        self.waited = self.consumed = 0.0
        self.starting = 0.0
        """The part of ``waited`` that was for passes' first batches."""
        self.warm = False
        # Written by the engine, or by the consumer where it makes the batches itself.
        self.restarts = self.made = 0
        self.choice: Choice | None = None
        """The tuner's, where there is one."""
        self.read = self.transform = self.collate = self.computing = self.copy = 0.0
        self._last_copy = 0.0
        self.source = 0.0
        """Seconds in the user's sampler or live source."""

    def worker_spent(self, worker: int, fields: tuple[float, ...]) -> None:
        read, transform, collate, computing, end = fields
        self.read += read
        self.transform += transform
        self.collate += collate
        self.computing += computing
        if self.trace is not None:
            moment = end - read - transform - collate
            for name, seconds in zip(Lap._fields, (read, transform, collate), strict=False):
                self.trace.span(FIRST_WORKER + worker, name, moment, moment := moment + seconds)

    def worker_lost(self, worker: int, how: str) -> None:
        self.restarts += 1
        if self.trace is not None:
            self.trace.instant(FIRST_WORKER + worker, "lost", how)

    def copied(self, began: float, ended: float) -> None:
        """Copies overlap, and what counts is the time in which any was under way."""
        if ended > (began := max(began, self._last_copy)):
            self.copy += ended - began
            self._last_copy = ended
            if self.trace is not None:
                self.trace.span(DEVICE, "copy", began, ended)

    def write_trace(self, *, everything: bool = True) -> None:
        if self.trace is not None:
            self.trace.write(everything=everything)
