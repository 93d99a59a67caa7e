"""What happens on the engine's loop while it runs: events go to the scheduler, and its decisions
go to the executor, the copier and the pass's outbox.
"""

from __future__ import annotations

import asyncio
import functools
import sys
import time
from collections.abc import Callable, Sequence

from aloader.devices.copier import AHEAD, Copier, Copy
from aloader.engine.metrics import Metrics
from aloader.engine.outbox import Outbox
from aloader.engine.recovery import Recovery
from aloader.engine.scheduler import Scheduler
from aloader.engine.tuner import Tuner
from aloader.engine.tuning import Tuning
from aloader.engine.watchdog import Watchdog
from aloader.executors.base import Death, Executor, Outcome
from aloader.memory.mapping import Segment
from aloader.order.feed import Feed, Step
from aloader.wire.messages import BUNDLE_SECONDS
from aloader.worker.observers import Mark

# A loop rounds its sleeps up to this many seconds, so timers are set that much early.
_TIMER_TICK = 0.001
# Extra seconds for a retried job, whose worker prints its stack and ends itself at the timeout.
_GRACE = 1.0


class Driver:
    """It is the ``Listener`` that the executor reports to."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        copier: Copier | None,
        timeout: float | None,
        recovery: Recovery,
        metrics: Metrics,
        *,
        warn: Callable[[str], None],
        fail: Callable[[Exception], None],
        tuner: Tuner | None = None,
    ) -> None:
        self.warn, self.fail = warn, fail
        self.worker_spent = metrics.worker_spent
        self.outbox = Outbox()
        self.started = Outbox()
        """Ends once every worker is ready."""
        self.running = self.stopping = False
        self.will_advance = False
        """Whether ``advance`` is sure to run soon, so that the consumer needn't wake this loop."""
        self.room_below = sys.maxsize
        """Nor need it, while the outbox has more batches than this."""
        self.between_passes = False
        """Whether the last pass made all its batches, so that any job is for one not yet begun."""
        self._tuning = None if tuner is None else Tuning(tuner, scheduler, executor, metrics)
        self._executor, self._scheduler, self._copier = executor, scheduler, copier
        self._recovery, self._metrics = recovery, metrics
        self._watchdog = None if timeout is None else Watchdog(timeout, self._too_slow, self._grace)
        self._offered: Step | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._stall: asyncio.TimerHandle | None = None

    def begin(self, feed: Feed | None, outbox: Outbox) -> None:
        if self._copier is not None:
            self._copier.withdraw()
        self.outbox.ready.clear()
        self.outbox = outbox
        self._scheduler.begin(feed)
        self._recovery.clear()
        if self._scheduler.due and self._copier is None and not self.stopping:
            # These were made ahead. The first needn't wait for `advance`, which taking it calls.
            self.will_advance, self.room_below, self.between_passes = False, sys.maxsize, False
            self._move_due()
            outbox.wake()
        else:
            self.advance()

    def offer(self, step: Step, outcome: Outcome) -> None:
        if step is not self._offered:
            self._offered = step
            self._scheduler.due.append((step, outcome))
            self.advance()

    def has_come(self, moment: float) -> bool:
        """Whether ``moment`` has come. If it hasn't, set a timer that calls ``advance`` then."""
        moment -= _TIMER_TICK
        if time.monotonic() >= moment:
            return True
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_at(moment, self.advance)
        return False

    @property
    def has_batches(self) -> bool:
        """Whether any batch has been made that the consumer hasn't taken."""
        copying = self._copier is not None and self._copier.pending
        return bool(self._scheduler.due or copying or self.outbox.ready)

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    @property
    def bundle(self) -> int:
        return self._scheduler.bundle

    def cannot_add(self, worker: int) -> None:
        assert self._tuning is not None
        self._tuning.no_more_than(worker)

    def worker_ready(self, worker: int) -> None:
        self._scheduler.worker_ready(worker)
        if self._tuning is not None:
            self._tuning.start_again()
        if self._scheduler.all_ready:
            self.started.end()

    def job_done(self, worker: int, job_id: int, outcome: Outcome) -> None:
        self._made(job_id, (outcome,))
        self._scheduler.job_done(worker, job_id, outcome)
        self._recovery.done(job_id)

    def bundle_done(self, worker: int, first: int, outcomes: Sequence[Outcome]) -> None:
        self._made(first, outcomes)
        self._scheduler.bundle_done(worker, first, outcomes)

    def _made(self, first: int, outcomes: Sequence[Outcome]) -> None:
        self._metrics.made += len(outcomes)
        # What failed may not fail once its pass has begun, as when its files are yet to come.
        if self._scheduler.is_ahead(first) and any(o.error is not None or o.bad for o in outcomes):
            self._scheduler.drop_ahead()

    def job_undone(self, worker: int, job_id: int) -> None:
        for each, step in self._scheduler.take_back(worker, job_id):
            self._scheduler.run_again(each, self._recovery.undone(each, step))

    def sample_entered(self, job_id: int, mark: Mark, name: str, stack: str) -> None:
        self._recovery.entered(job_id, mark, name, stack, time.monotonic())

    def sample_left(self, job_id: int, mark: Mark) -> None:
        self._recovery.left(job_id, mark)

    def job_progressed(self, worker: int, job_id: int) -> None:
        if self._watchdog is not None:
            self._watchdog.progressed(worker, job_id)

    def worker_lost(self, worker: int, death: Death | None) -> None:
        recovery, jobs = self._recovery, self._scheduler.worker_lost(worker)
        if death is not None:
            self._metrics.worker_lost(worker, death.how)
            if not (recovery.serving or any(job_id in recovery for job_id, _, _ in jobs)):
                self.warn(f"aloader's {death.how}. It is replaced, and its batches are made again.")
        elif self._tuning is not None:  # The workers are leaving for ones with another recipe.
            self._tuning.forget_batches()
        if self._watchdog is not None:
            self._watchdog.forget(worker)
        for job_id, step, older in jobs:
            then: Step | Exception = step
            if death is not None and older is not None:
                then = recovery.lost(job_id, step, older, death, time.monotonic())
            if isinstance(then, Step):
                self._scheduler.run_again(job_id, then)
            else:
                self._scheduler.settle(job_id, Outcome(error=then))

    def slab_retired(self, slab: Segment) -> None:
        if self._copier is not None:
            self._copier.retire(slab)

    def rouse(self) -> None:
        self.outbox.wake()

    def advance(self) -> None:
        self.will_advance = False  # First, so that a batch taken from now on wakes this loop.
        self.room_below = sys.maxsize
        if self.stopping or not self.running:
            return
        scheduler, outbox, copier = self._scheduler, self.outbox, self._copier
        if self._tuning is not None:
            self._tuning.look()
            for worker in scheduler.dismiss():
                self._executor.let_go(worker)
        self._move_due()
        waiting = len(outbox.ready)
        if copier is not None:  # Batches on the device don't count against prefetch.
            waiting = max(0, waiting + copier.pending - AHEAD)
        for worker, job_id, step in scheduler.assign(waiting):
            if (jobs := scheduler.bundled(job_id)) is None:
                self._executor.run(worker, job_id, step.job)
            else:
                self._executor.run_bundle(worker, job_id, jobs)
        self._executor.flush()
        if scheduler.stocked:
            self.will_advance = True
        elif copier is None and scheduler.bundle > 1:
            self.room_below = scheduler.room_below
        self.between_passes = scheduler.drained
        self._set_timers()
        if self._metrics.trace is not None:
            self._metrics.write_trace(everything=scheduler.drained)
        if scheduler.drained and not (copier and copier.pending):
            outbox.end()
        elif outbox.ready:
            outbox.wake()

    def _move_due(self) -> None:
        """To the copier, or else to the outbox."""
        due, copier = self._scheduler.due, self._copier
        if copier is None and not self._recovery.serving:
            self.outbox.ready += due
            due.clear()
        while due:
            if copier is None:
                self._deliver(*due.popleft())
            else:
                self._copy(copier, *due.popleft())

    def _copy(self, copier: Copier, step: Step, outcome: Outcome) -> None:
        copy = Copy(outcome.batch, outcome.slab, outcome.error)
        rest = outcome._replace(batch=None, error=None, slab=None)
        copier.start(copy, functools.partial(self._copied, self.outbox, step, copy, rest))

    def _copied(self, outbox: Outbox, step: Step, copy: Copy, rest: Outcome) -> None:
        self._metrics.copied(copy.began, copy.ended)
        if outbox is self.outbox and not self.stopping:
            self._deliver(step, rest._replace(batch=copy.batch, error=copy.error))
        self.advance()

    def _deliver(self, step: Step, outcome: Outcome) -> None:
        if outcome.error is not None and (parts := self._recovery.split(step)):
            self._scheduler.add(parts)
        else:
            self.outbox.ready.append((step, outcome))

    def _set_timers(self) -> None:
        if self._watchdog is not None:
            self._watchdog.watch(self._scheduler.oldest)
        if self._scheduler.stalled and self._stall is None:
            wait = self._executor.cost_of_new_slab()
            self._stall = asyncio.get_running_loop().call_later(wait, self._widen)
        elif self._stall is not None and not self._scheduler.stalled:
            self._stall.cancel()
            self._stall = None

    def _widen(self) -> None:
        """A worker has been idle for longer than a new slab takes to make, so allow one more."""
        self._stall = None
        self._scheduler.widen()
        self.advance()

    def _grace(self, job_id: int) -> float:
        if self._scheduler.is_bundle(job_id):  # Its last job may begin that late.
            return BUNDLE_SECONDS
        return _GRACE if job_id in self._recovery else 0.0

    def _too_slow(self, worker: int) -> None:
        if not self.stopping:
            self._executor.time_out(worker)
