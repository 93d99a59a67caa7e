"""Where a worker's time goes. It is summed here and reported in laps, to keep that cheap."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

READ, TRANSFORM, COLLATE = range(3)
# Each lap is this much longer than the last, up to a limit. Reading the CPU's clock lets the kernel
# switch tasks, which slows tiny batches, and only a short run needs its first moments reported.
# Not on Windows, where so few timed jobs would miss the ticks of that clock.
_GROWTH, _LONGEST_LAP = 1.0 if sys.platform == "win32" else 1.03, 0.1
# Timing each transform would slow down samples that take less than this many seconds.
_SLOW_SAMPLE = 20e-6
# For such samples, only one job in this many is timed.
_SAMPLING = 32
# Windows counts CPU time in these. What a lap has no room for is left to the next ones.
_TICK = 1 / 64


class Lap(NamedTuple):
    """Seconds of one worker's time, which add up to the time in which it had a job."""

    read: float
    transform: float
    collate: float
    computing: float
    """The part of all three that was spent on a CPU."""
    end: float
    """By ``perf_counter``, which all processes of a machine share."""


class Stopwatch:
    """For jobs that run in turn."""

    def __init__(self, shortest_lap: float, cpu: Callable[[], float] = time.process_time) -> None:
        self.spent = [0.0, 0.0, 0.0]
        self._shortest, self._cpu = shortest_lap, cpu
        self._last = perf_counter()
        self._lap_began = -math.inf
        self._cpu_then: float | None = None
        self._timing, self._untimed = False, _SAMPLING
        self._transforms = self._share = 0.0

    def start(self) -> None:
        """The worker has a job, after having had none."""
        self._last = now = perf_counter()
        if now - self._lap_began >= self._shortest:
            # The CPU's clock is costly to read, so this job stands for all those of its lap.
            self._lap_began, self._cpu_then = now, self._cpu()

    def mark(self, stage: int) -> None:
        """The time since the last mark belongs to ``stage``."""
        now = perf_counter()
        self.spent[stage] += now - self._last
        self._last = now

    def ended(self, stage: int, began: float) -> None:
        """``mark``, for a stage that began at a known time."""
        self.mark(stage)

    def timed(self, transform: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """The transform to use for this job."""
        self._timing = self._untimed >= _SAMPLING
        if not self._timing:
            return transform

        def call(sample: Any) -> Any:
            began = perf_counter()
            try:
                return transform(sample)
            finally:
                self._transforms += perf_counter() - began

        return call

    def mark_samples(self, count: int, staging: float) -> None:
        """``count`` samples have been read and transformed, and ``staging`` went to collation."""
        now = perf_counter()
        seconds, self._last = max(0.0, now - self._last - staging), now
        if self._timing and seconds > 0:
            self._share, self._transforms = min(1.0, self._transforms / seconds), 0.0
            self._untimed = 0
        self._untimed += _SAMPLING if seconds > count * _SLOW_SAMPLE else 1
        spent = self.spent
        spent[READ] += seconds * (1 - self._share)
        spent[TRANSFORM] += seconds * self._share
        spent[COLLATE] += staging

    def lap(self) -> tuple[float, ...] | None:
        """A job has ended. The result is a ``Lap``'s fields, if one is due."""
        self.mark(COLLATE)
        if self._cpu_then is None:
            return None
        # Not capped at 1: a coarse clock gives a whole tick to one lap, and none to the others.
        share = (self._cpu() - self._cpu_then) / max(self._last - self._lap_began, 1e-9)
        spent, self.spent, self._cpu_then = self.spent, [0.0, 0.0, 0.0], None
        self._shortest = min(self._shortest * _GROWTH, _LONGEST_LAP)
        return *spent, share * sum(spent), self._last


class ConcurrentStopwatch(Stopwatch):
    """For samples that overlap, whose own times add up to more than the worker's.

    Time on a CPU goes to the stage that ends next, which on one loop is the one that was running.
    Time spent waiting is shared by how long reads and transforms were in flight.
    """

    def __init__(self, shortest_lap: float) -> None:
        super().__init__(shortest_lap)
        self._in_flight = [0.0, 0.0]

    def ended(self, stage: int, began: float) -> None:
        self.mark(stage)
        self._in_flight[stage] += self._last - began

    def ended_both(self, began: float, transforming: float) -> None:
        """For samples that were read and transformed in one go."""
        before = self._last
        self.ended(READ, began)
        share = min(1.0, transforming / max(self._last - began, 1e-9))
        for totals, since in (self.spent, before), (self._in_flight, began):
            totals[READ] -= share * (self._last - since)
            totals[TRANSFORM] += share * (self._last - since)

    def timed(self, transform: Callable[[Any], Any]) -> Callable[[Any], Any]:
        async def call(sample: Any) -> Any:
            began, result = perf_counter(), await transform(sample)
            self.ended(TRANSFORM, began)
            return result

        return call

    def mark_samples(self, count: int, staging: float) -> None:
        if staging:
            self.mark(COLLATE)

    def start(self) -> None:
        self._last = perf_counter()
        if self._cpu_then is None:
            self._cpu_then = self._cpu()

    def lap(self) -> tuple[float, ...] | None:
        self.mark(COLLATE)
        if self._cpu_then is None or self._last - self._lap_began < self._shortest:
            return None
        (read, transform, collate), flight, cpu = self.spent, self._in_flight, self._cpu()
        computing = min(cpu - self._cpu_then, read + transform + collate)
        self.spent, self._in_flight = [0.0, 0.0, 0.0], [0.0, 0.0]
        self._lap_began, self._cpu_then = self._last, max(self._cpu_then + computing, cpu - _TICK)
        if (samples := read + transform) > 0 and sum(flight) > 0:
            waiting = min(samples, samples + collate - computing)
            transform *= 1 - waiting / samples
            transform += flight[TRANSFORM] / sum(flight) * waiting
        return samples - transform, transform, collate, computing, self._last
