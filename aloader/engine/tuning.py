"""On the engine's loop: gives the tuner its readings, and carries out what it chooses."""

from __future__ import annotations

from typing import NamedTuple

from aloader.engine.metrics import Metrics
from aloader.engine.scheduler import Scheduler
from aloader.engine.tuner import LARGEST_BUNDLED, Measurement, Tuner
from aloader.executors.base import Executor

# Readings start short, so that a short run gains too, and get longer, so that noise matters less.
_FIRST_READING, _LONGEST_READING, _GROWTH = 0.01, 1.0, 1.4
# A reading also outlasts this many times what is prefetched, since batches arrive in bursts.
_ROUNDS = 2
_GROWN = 4  # Batches this many times as large call for less prefetch before the reading ends.


class _Totals(NamedTuple):
    seconds: float
    waited: float
    delivered: int
    work: float
    made: int


class Tuning:
    def __init__(
        self, tuner: Tuner, scheduler: Scheduler, executor: Executor, metrics: Metrics
    ) -> None:
        self._tuner, self._scheduler, self._executor = tuner, scheduler, executor
        self._metrics, self._length = metrics, _FIRST_READING
        self._start = self._totals()
        self._batch_bytes = 0
        metrics.choice = tuner.choice

    def look(self) -> None:
        if self._executor.largest_batch > _GROWN * max(self._batch_bytes, LARGEST_BUNDLED):
            self._batch_bytes = self._executor.largest_batch
            self.forget_batches()
        scheduler, start = self._scheduler, self._start
        if self._metrics.batches - start.delivered < _ROUNDS * scheduler.window:
            return
        now = self._totals()
        if now.seconds - start.seconds < self._length or now.work <= start.work:
            return
        self._start = now
        if scheduler.all_ready and now.made > start.made:
            self._length = min(self._length * _GROWTH, _LONGEST_READING)
            changes = [new - old for new, old in zip(now, start, strict=True)]
            reading = Measurement._make([*changes, *self._executor.sizes()])
            self._batch_bytes = reading.batch_bytes
            self._tuner.hear(reading)
            self._apply()

    def forget_batches(self) -> None:
        """They may no longer be as small as those that the prefetch was chosen for."""
        self._tuner.forget_batches()
        self._start, self._length = self._totals(), _FIRST_READING
        self._apply()

    def start_again(self) -> None:
        """A reading that spans a worker's start would say nothing of how things now are."""
        self._start = self._totals()

    def no_more_than(self, workers: int) -> None:
        self._tuner.no_more_than(workers)
        self._apply()

    def _apply(self) -> None:
        choice, before = self._tuner.choice, self._metrics.choice
        self._scheduler.room = self._tuner.room
        if choice != before:
            self._metrics.choice = choice
            self._scheduler.resize(*choice)
            self._executor.want(choice.workers)

    def _totals(self) -> _Totals:
        """Without the waits for passes' first batches, which no setting shortens."""
        metrics = self._metrics
        waited = metrics.waited - metrics.starting
        work = metrics.read + metrics.transform + metrics.collate
        return _Totals(waited + metrics.consumed, waited, metrics.batches, work, metrics.made)
