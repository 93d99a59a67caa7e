"""Which job goes to which worker, and when its outcome is due. A state machine with no I/O.

- A worker holds at most ``depth`` jobs. A job goes to the worker that holds fewest, unless it
  belongs to a lane, which has its own. A job that must be alone shares its worker with no other.
- At most ``workers * depth`` batches are undelivered, so a slow consumer stops the workers.
- Where samples overlap and order doesn't matter, short jobs may go beyond both limits, until a
  worker holds as many samples as it can run at once.
- Where order doesn't matter, a worker with room is given a job of its own lanes, so that a lane
  which is stuck holds up no other worker.
- One slow batch can leave the consumer waiting and the other workers idle. In that state, each call
  of ``widen`` raises the limit on undelivered batches, up to ``STRETCH`` times the usual one.
- Every job of the current pass goes to its feed's ``sift`` exactly once, in order if ``ordered``.
  But once a lane's outcome has ended the pass, the other jobs are dropped: each would read that
  lane again, and fail as slowly.
- The jobs of a replaced pass still take up their workers' room until they end, and are dropped.
- A *bundle* is a run of new jobs that go to a worker in one message. It has the id of the first,
  and takes the room of one job in its worker. A job that is run again is never in one. A worker
  holds at most ``MOST_BUNDLES``: each has a slab, which its batches don't need while they wait.
- Once the feed has no more steps, the room goes to the next pass, as ``Lookahead`` allows.
"""

from __future__ import annotations

import heapq
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from aloader.context import Job
from aloader.engine.lookahead import Lookahead
from aloader.order.feed import Feed, Step

STRETCH = 4
MOST_BUNDLES = 8


class Scheduler:
    def __init__(self, workers: int, prefetch: int, concurrency: int, ordered: bool) -> None:
        self.due: deque[tuple[Step, Any]] = deque()
        """Steps and their outcomes, for the caller to take."""
        self.stalled = False
        """Whether the last ``assign`` left a worker idle that ``widen`` would give a job."""
        self._workers, self._concurrency, self._ordered = workers, concurrency, ordered
        self._prefetch = self._depth = prefetch  # In messages.
        self.bundle = 1
        self.room = sys.maxsize
        """``widen`` goes no further than so many batches, for the sake of memory."""
        self._spans: dict[int, int] = {}  # How many jobs each bundle has.
        self._ahead = Lookahead()
        self._samples = self._jobs = 0  # Taken so far, which gives the usual size of a job.
        self._alone: set[int] = set()
        self._sizes: dict[int, int] = {}  # Of the jobs that workers hold.
        self._by_samples = concurrency > 1 and not ordered
        self._by_lanes = False
        self._slack = 0
        self._busy = 1  # How many jobs keep a worker's concurrency filled.
        self._feed: Feed | None = None
        self._held: dict[int, list[int]] = {}  # By ready worker, oldest first.
        self._next_id = 0
        self._steps: dict[int, Step] = {}  # This pass's jobs that aren't in `due` yet.
        self._next_due = 0
        self._early: dict[int, Any] = {}
        self._again: list[int] = []  # A heap of jobs that wait for a worker.

    @property
    def window(self) -> int:
        """The usual limit on undelivered batches."""
        return self._workers * self._depth * self.bundle

    @property
    def capacity(self) -> int:
        """The most batches that can be undelivered at once."""
        window = self.window
        return max(window, min(window * STRETCH, self.room)) if self._ordered else window

    @property
    def room_below(self) -> int:
        """With more batches than this waiting for the consumer, ``assign`` has nothing to do."""
        return max(0, self.window - self.bundle - len(self._steps))

    @property
    def drained(self) -> bool:
        """Whether every job of the current pass has ended and been put in ``due``."""
        return self._feed is not None and self._feed.exhausted and not self._unfinished

    @property
    def _unfinished(self) -> int:
        return len(self._steps) - len(self._ahead.jobs)

    @property
    def _begun(self) -> int:
        return len(self._steps) - len(self._again)

    @property
    def stocked(self) -> bool:
        """Whether every worker will still have work after its next job ends."""
        if self._by_samples:
            return False
        return bool(self._held) and min(map(len, self._held.values())) > self._busy

    @property
    def oldest(self) -> dict[int, int]:
        """The oldest job of each worker that holds any."""
        return {worker: held[0] for worker, held in self._held.items() if held}

    @property
    def all_ready(self) -> bool:
        return all(worker in self._held for worker in range(self._workers))

    def begin(self, feed: Feed | None) -> None:
        self._feed, self._next_due = feed, self._next_id
        self._by_lanes = feed is not None and feed.lanes > 0 and not self._ordered
        self.due.clear()
        steps, ids, outcomes = self._ahead.begin(feed)
        if not ids:
            self._drop_jobs()
            self.add(steps)
            return
        self._steps, self._next_due = dict(zip(ids, steps, strict=True)), ids[0]
        self._early.clear()
        self._again = sorted(job_id for job_id in self._again if job_id in self._steps)
        for job_id, outcome in outcomes.items():
            if job_id in self._steps:  # A lane's outcome may have ended the pass.
                self.settle(job_id, outcome)

    def resize(self, workers: int, prefetch: int, bundle: int) -> None:
        """Workers from number ``workers`` up get no more jobs."""
        self._workers, self.bundle, self._slack = workers, bundle, 0
        self._prefetch = prefetch // bundle
        self._depth = max(self._prefetch, self._busy + 1 if self._jobs else 1)

    def dismiss(self) -> list[int]:
        """Forget the workers that get no more jobs and have finished their last."""
        if max(self._held, default=0) < self._workers:
            return []
        idle = [each for each, held in self._held.items() if each >= self._workers and not held]
        for worker in idle:
            del self._held[worker]
        return idle

    def is_ahead(self, job_id: int) -> bool:
        return job_id in self._ahead.jobs

    def drop_ahead(self) -> None:
        """Give up what was begun for the next pass, which will run those jobs itself."""
        for job_id in self._ahead.jobs:
            del self._steps[job_id]
        self._again = sorted(job_id for job_id in self._again if job_id in self._steps)
        self._ahead.drop()

    def bundled(self, job_id: int) -> list[Job] | None:
        """The jobs of the bundle with this id, if it is one."""
        if job_id not in self._spans:
            return None
        return [self._steps[each].job for each in range(job_id, job_id + self._spans[job_id])]

    def is_bundle(self, job_id: int) -> bool:
        return job_id in self._spans

    def worker_ready(self, worker: int) -> None:
        self._held[worker] = []

    def worker_lost(self, worker: int) -> list[tuple[int, Step, int | None]]:
        """The current pass's jobs that it held. For each that may have been running, also how many
        messages it was given before.

        The caller ends each with ``settle`` or ``run_again``.
        """
        held = self._held.pop(worker, [])
        self._alone.discard(worker)
        self.drop_ahead()
        for job_id in held:
            del self._sizes[job_id]
        return [
            (job_id, self._steps[job_id], place if place == 0 or self._concurrency > 1 else None)
            for place, first in enumerate(held)
            for job_id in range(first, first + self._spans.pop(first, 1))
            if job_id in self._steps
        ]

    def widen(self) -> None:
        self._slack += max(1, self._workers - 1)

    def run_again(self, job_id: int, step: Step) -> None:
        assert self._feed is not None
        self._steps[job_id] = self._feed.again(step)
        heapq.heappush(self._again, job_id)

    def add(self, steps: Iterable[Step]) -> None:
        """Make jobs of these steps, which go before any that the feed has yet to give."""
        for step in steps:
            self._steps[self._next_id] = step
            heapq.heappush(self._again, self._next_id)
            self._next_id += 1

    def take_back(self, worker: int, job_id: int) -> list[tuple[int, Step]]:
        """Take a job or a bundle from its worker. The result is those of the current pass."""
        if self.is_ahead(job_id):
            self.drop_ahead()
        ids = self._release(worker, job_id)
        return [(each, self._steps[each]) for each in ids if each in self._steps]

    def job_done(self, worker: int, job_id: int, outcome: Any) -> None:
        self._release(worker, job_id)
        if job_id in self._steps:
            self.settle(job_id, outcome)

    def bundle_done(self, worker: int, first: int, outcomes: Sequence[Any]) -> None:
        """The outcomes are those of its first jobs. The worker has left the others undone."""
        ids, steps = self._release(worker, first), self._steps
        if first not in steps:
            return
        done, undone = ids[: len(outcomes)], ids[len(outcomes) :]
        if self.is_ahead(first):
            self._ahead.outcomes.update(zip(done, outcomes, strict=True))
        elif not self._ordered:
            self.due += zip(map(steps.pop, done), outcomes, strict=True)
        else:  # A feed whose steps may be bundled neither hears nor sifts.
            early, start = self._early, self._next_due
            early.update(zip(done, outcomes, strict=True))
            while self._next_due in early:
                self._next_due += 1
            due = range(start, self._next_due)
            self.due += zip(map(steps.pop, due), map(early.pop, due), strict=True)
        for job_id in undone:
            heapq.heappush(self._again, job_id)

    def settle(self, job_id: int, outcome: Any) -> None:
        assert self._feed is not None
        if job_id in self._ahead.jobs:
            self._ahead.outcomes[job_id] = outcome
            return
        self._feed.hear(self._steps[job_id], outcome)
        if not self._ordered:
            self._sift(job_id, outcome)
            return
        self._early[job_id] = outcome
        while (due := self._next_due) in self._early:
            self._sift(due, self._early.pop(due))
            self._next_due += 1

    def assign(self, waiting: int) -> list[tuple[int, int, Step]]:
        """The jobs to hand out now, as (worker, id, step).

        ``waiting`` batches have been taken from ``due`` but not yet delivered.
        """
        assigned: list[tuple[int, int, Step]] = []
        waiting += len(self.due)
        self.stalled = False
        passed_over: set[int] = set()
        while (worker := self._least_loaded(passed_over)) is not None:
            if self._again and waiting and self._begun + waiting >= self.capacity:
                break  # These were taken while the window was larger.
            if not (self._again or self._take_step(waiting, worker)):
                if not self._by_lanes:
                    break
                passed_over.add(worker)
                continue
            step = self._steps[self._again[0]]
            if step.lane is not None:
                worker = step.lane % self._workers
            held = self._held.get(worker)
            if held is None or (held if step.alone else not self._can_take(worker)):
                break
            if step.alone:
                self._alone.add(worker)
            held.append(heapq.heappop(self._again))
            self._sizes[held[-1]] = len(step.job.indices)
            assigned.append((worker, held[-1], step))
        return assigned

    def _release(self, worker: int, first: int) -> range:
        self._held[worker].remove(first)
        del self._sizes[first]
        self._alone.discard(worker)
        return range(first, first + self._spans.pop(first, 1))

    def _sift(self, job_id: int, outcome: Any) -> None:
        feed, step = self._feed, self._steps.pop(job_id)
        assert feed is not None
        may_end = step.lane is not None and not feed.exhausted
        self.due += feed.sift(step, outcome)
        if may_end and feed.exhausted:
            self._drop_jobs()

    def _drop_jobs(self) -> None:
        for leftovers in self._steps, self._early, self._again:
            leftovers.clear()

    def _least_loaded(self, passed_over: set[int]) -> int | None:
        """None if no worker has room."""
        best, least = None, 0
        for worker, held in self._held.items():
            load = self._samples_in(worker) if self._by_samples else len(held)
            if (
                (best is None or load < least)
                and worker not in passed_over
                and self._can_take(worker)
            ):
                best, least = worker, load
        return best

    def _can_take(self, worker: int) -> bool:
        if worker in self._alone or worker >= self._workers:
            return False
        most = self._depth if self.bundle == 1 else min(self._depth, MOST_BUNDLES)
        return len(self._held[worker]) < most or self._has_free_slots(worker)

    def _has_free_slots(self, worker: int) -> bool:
        return self._by_samples and self._samples_in(worker) < self._concurrency

    def _samples_in(self, worker: int) -> int:
        return sum(map(self._sizes.__getitem__, self._held[worker]))

    def _take_step(self, waiting: int, worker: int) -> bool:
        feed, free = self._feed, self._has_free_slots(worker)
        idle = free or len(self._held[worker]) < self._busy
        if feed is not None and feed.exhausted:
            feed = self._ahead.feed_after(feed)
        if feed is None:
            return False
        short = free and feed.batch_size is not None and not waiting
        if not (short or self._has_room(waiting, idle and feed is self._feed)):
            return False
        step = feed.next_step_for(worker, self._workers) if self._by_lanes else feed.next_step(idle)
        if step is None:  # A feed that has only now found its end makes way for the next.
            return feed is self._feed and feed.exhausted and self._take_step(waiting, worker)
        first = self._next_id
        self.add((step,))
        if self.bundle > 1 and feed.bundles and (more := feed.more_steps(self.bundle - 1)):
            self._steps.update(enumerate(more, self._next_id))
            self._next_id += len(more)
            self._spans[first] = self._next_id - first
        if feed is not self._feed:
            self._ahead.jobs.update((n, self._steps[n].job) for n in range(first, self._next_id))
        if self._concurrency > 1:
            self._samples += feed.batch_size or len(step.job.indices)
            self._jobs += 1
            lanes = min(self._concurrency, -(-feed.lanes // self._workers))
            self._busy = max(lanes, -(-self._concurrency // round(self._samples / self._jobs)))
            self._depth = max(self._prefetch, self._busy + 1)
        return True

    def _has_room(self, waiting: int, idle: bool) -> bool:
        undelivered, window = len(self._steps) + waiting + self.bundle - 1, self.window
        if undelivered < window:
            return True
        if waiting or not idle or undelivered >= self.capacity:
            return False
        self.stalled = undelivered >= window + self._slack * self.bundle
        return not self.stalled
