"""Which job goes to which worker, and when its outcome is due. A state machine with no I/O.

- A worker holds at most ``depth`` jobs. A job goes to the worker that holds fewest.
- At most ``workers * depth`` batches are undelivered, so a slow consumer stops the workers.
- One slow batch can leave the consumer with nothing to take and other workers with nothing to do.
  Each ``widen`` allows more undelivered batches in that state, up to ``STRETCH`` times as many.
- Every job of the current pass falls due exactly once, and in order if ``ordered``.
- The jobs of a replaced pass still take up their workers' room until they end, and never fall due.
"""

from __future__ import annotations

import heapq
from collections import deque
from typing import Any, Protocol

from aloader.order.sampler import Step

STRETCH = 4


class Feed(Protocol):
    """Where a pass's jobs come from."""

    @property
    def exhausted(self) -> bool: ...

    def next_step(self) -> Step | None:
        """None if there is none for now, or none left."""


class Scheduler:
    def __init__(self, workers: int, prefetch: int, concurrency: int, ordered: bool) -> None:
        self.due: deque[tuple[Step, Any]] = deque()
        """Steps and their outcomes, for the caller to take."""
        self.stalled = False
        """Whether the last ``assign`` left a worker idle that ``widen`` would give a job."""
        self._workers, self._concurrency, self._ordered = workers, concurrency, ordered
        self._depth = prefetch
        self._slack = 0
        self._busy = 1  # How many jobs keep a worker's concurrency filled.
        self._feed: Feed | None = None
        self._held: dict[int, list[int]] = {}  # By ready worker, oldest first.
        self._next_id = 0
        self._steps: dict[int, Step] = {}  # The current pass's jobs that haven't fallen due.
        self._next_due = 0
        self._early: dict[int, Any] = {}
        self._again: list[int] = []  # A heap of jobs to hand out again.

    @property
    def capacity(self) -> int:
        """The most batches that can be undelivered at once."""
        return self._workers * self._depth * (STRETCH if self._ordered else 1)

    @property
    def drained(self) -> bool:
        """Whether every job of the current pass has fallen due."""
        return self._feed is not None and self._feed.exhausted and not self._steps

    @property
    def stocked(self) -> bool:
        """Whether every worker will still have work after its next job ends."""
        return bool(self._held) and min(map(len, self._held.values())) > self._busy

    def begin(self, feed: Feed | None) -> None:
        self._feed, self._next_due = feed, self._next_id
        for leftovers in self._steps, self._early, self._again, self.due:
            leftovers.clear()

    def worker_ready(self, worker: int) -> None:
        self._held[worker] = []

    def worker_lost(self, worker: int) -> list[tuple[int, Step, bool]]:
        """The current pass's jobs that it held, and whether each may have been running.

        The caller ends each with ``settle`` or ``run_again``.
        """
        held = self._held.pop(worker, [])
        return [
            (job_id, self._steps[job_id], place == 0 or self._concurrency > 1)
            for place, job_id in enumerate(held)
            if job_id in self._steps
        ]

    def widen(self) -> None:
        self._slack += max(1, self._workers - 1)

    def run_again(self, job_id: int) -> None:
        heapq.heappush(self._again, job_id)

    def job_done(self, worker: int, job_id: int, outcome: Any) -> None:
        self._held[worker].remove(job_id)
        if job_id in self._steps:
            self.settle(job_id, outcome)

    def settle(self, job_id: int, outcome: Any) -> None:
        if not self._ordered:
            self.due.append((self._steps.pop(job_id), outcome))
            return
        self._early[job_id] = outcome
        while self._next_due in self._early:
            self.due.append((self._steps.pop(self._next_due), self._early.pop(self._next_due)))
            self._next_due += 1

    def assign(self, waiting: int) -> list[tuple[int, int, Step]]:
        """The jobs to hand out now, as (worker, id, step).

        ``waiting`` batches have been taken from ``due`` but not yet delivered.
        """
        assigned: list[tuple[int, int, Step]] = []
        waiting += len(self.due)
        self.stalled = False
        while self._held:
            worker, held = min(self._held.items(), key=_load)
            if len(held) >= self._depth:
                break
            if self._again:
                job_id = heapq.heappop(self._again)
            elif self._has_more() and self._has_room(waiting, len(held)) and self._take_step():
                job_id = self._next_id - 1
            else:
                break
            held.append(job_id)
            assigned.append((worker, job_id, self._steps[job_id]))
        return assigned

    def _has_more(self) -> bool:
        return self._feed is not None and not self._feed.exhausted

    def _has_room(self, waiting: int, held: int) -> bool:
        undelivered, window = len(self._steps) + waiting, self._workers * self._depth
        if undelivered < window:
            return True
        if waiting or held >= self._busy or undelivered >= self.capacity:
            return False
        self.stalled = undelivered >= window + self._slack
        return not self.stalled

    def _take_step(self) -> bool:
        assert self._feed is not None
        if (step := self._feed.next_step()) is None:
            return False
        self._steps[self._next_id] = step
        self._next_id += 1
        # A short last batch says nothing about the size of the others.
        if self._concurrency > 1 and step.after.epoch == step.job.epoch:
            self._busy = max(self._busy, -(-self._concurrency // max(1, len(step.job.indices))))
            self._depth = max(self._depth, self._busy + 1)
        return True


def _load(item: tuple[int, list[int]]) -> int:
    return len(item[1])
