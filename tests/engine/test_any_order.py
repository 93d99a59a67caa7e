"""The driver, scheduler, recovery and slab pool together, for any order of events.

Workers, segments and the loop's timers are stand-ins, so there is no process, I/O or clock. A job
fills its slab with its own stamp in two halves, and its worker may die between them.
"""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aloader import WorkerDied, WorkerTimeout
from aloader.context import Job
from aloader.engine.driver import Driver
from aloader.engine.metrics import Metrics
from aloader.engine.outbox import Outbox
from aloader.engine.recovery import MAX_LOSSES, Recovery
from aloader.engine.scheduler import Scheduler
from aloader.executors.base import Death, Executor, Outcome
from aloader.memory.mapping import Segment
from aloader.memory.pool import Slab, SlabPool
from aloader.order.feed import Feed, Step
from aloader.order.position import Point

SIZE, SPARE = 2, 1
MARKS = [(place, 0) for place in range(SIZE)]
CRASH = Death("a worker crashed")
DEATHS = [CRASH, Death("a worker was killed", by_sigkill=True), Death("too slow", timed_out=True)]
any_of_them = st.integers(0, 59)


def pick(items, which):
    return items[which % len(items)]


def new_segment(named):
    memory = np.zeros(16, np.uint8)
    segment = Segment(memory.ctypes.data, len(memory), lambda: memory)
    if named:
        segment.publish("name", int)
    return segment


def stamp(job):
    return job.epoch << 32 | job.start + 1


class Steps(Feed):
    def __init__(self, epoch, count, lanes):
        self.epoch, self.count, self.lanes, self.given = epoch, count, lanes, 0
        self.exhausted = not count

    def next_step(self, idle=True):
        number, self.given = self.given, self.given + 1
        self.exhausted = self.given == self.count
        lane = number % self.lanes if self.lanes else None
        job = Job(range(number * SIZE, self.given * SIZE), 0, self.epoch, number * SIZE)
        return Step(job, Point(self.epoch, self.given * SIZE), lane)

    def next_step_for(self, worker, workers):
        mine = range(worker, self.lanes, workers)
        return self.next_step()._replace(lane=pick(mine, self.given)) if mine else None


@dataclass(eq=False)
class Held:
    worker: int
    id: int
    job: Job
    slab: Slab | None


class Workers(Executor):
    """Holds each job with its slab until the job's reply or its worker's end."""

    def __init__(self, capacity):
        self.held, self.retired, self._capacity = {}, set(), capacity
        self.pool = SlabPool(self.retired.add)

    @property
    def limit(self):
        return self._capacity() + SPARE

    @property
    def jobs(self):
        return [held for jobs in self.held.values() for held in jobs]

    def run(self, worker, job_id, job):
        assert job_id not in [held.id for held in self.jobs], "a job runs twice at once"
        if (slab := self.pool.acquire(worker, self.limit)) is not None:
            assert slab not in self.retired and (worker in slab.mapped_by or slab.segment.name)
            slab.mapped_by.add(worker)
            slab.segment.view()[:8].view(np.int64)[:] = stamp(job)
        self.held[worker].append(Held(worker, job_id, job, slab))

    async def start(self, listener):
        raise NotImplementedError

    async def aclose(self):
        raise NotImplementedError


class Timers(asyncio.AbstractEventLoop):
    def __init__(self):
        self.pending = []

    def call_later(self, delay, callback):
        self.pending.append(callback)
        return self

    def cancel(self):
        self.pending.clear()


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        workers=st.integers(1, 3),
        prefetch=st.integers(1, 3),
        concurrency=st.sampled_from([1, 5]),
        ordered=st.booleans(),
        skips=st.booleans(),
        lanes=st.sampled_from([0, 0, 1, 4]),
        deadly=st.sets(st.integers(0, 20), max_size=3),
    )
    def start(self, workers, prefetch, concurrency, ordered, skips, lanes, deadly):
        self.count, self.concurrency, self.ordered = workers, concurrency, ordered
        self.skips, self.lanes, self.deadly = skips, lanes, deadly
        self.depth = prefetch if concurrency == 1 else 5
        self.scheduler = Scheduler(workers, prefetch, concurrency, ordered)
        self.workers = Workers(lambda: self.scheduler.capacity)
        self.recovery = Recovery(1e9, 100 if skips else None)
        self.driver = Driver(
            *(self.workers, self.scheduler, None, None, self.recovery, Metrics()),
            warn=len,
            fail=None,
        )
        self.driver.running = True
        self.timers, self.epochs, self.kept = Timers(), itertools.count(), []
        asyncio._set_running_loop(self.timers)
        self.cancel_the_pass(25)
        for worker in range(workers):
            self.worker_starts(worker)

    # The consumer.

    @rule(steps=st.integers(0, 30))
    def cancel_the_pass(self, steps):
        self.feed, self.outbox = Steps(next(self.epochs), steps, self.lanes), Outbox()
        self.delivered, self.losses, self.struck = [], Counter(), set()
        self.driver.begin(self.feed, self.outbox)

    @precondition(lambda self: self.outbox.ready)
    @rule(keep=st.booleans())
    def take(self, keep):
        step, outcome = self.outbox.ready.popleft()
        job = step.job
        assert job.epoch == self.feed.epoch, "a batch of a cancelled pass came"
        self.delivered.append(job.start // SIZE)
        if job.start not in self.struck:
            self.assert_blame_is_just(job, outcome)
        if outcome.error is not None:
            assert type(outcome.error) in (WorkerDied, WorkerTimeout)
            assert self.losses[job.start] >= 2, "one loss cost a batch"
        elif outcome.batch is not None:
            assert outcome.batch.tolist() == [stamp(job)] * 2
            if keep:
                self.kept.append((outcome.batch[1:], stamp(job)))
        del outcome
        if not self.driver.will_advance:  # As the engine does: otherwise the next reply will.
            self.driver.advance()

    def assert_blame_is_just(self, job, outcome):
        """A job that nothing else struck loses its deadly samples, or its batch to the first."""
        deadly = [index for index in job.indices if index in self.deadly]
        if self.skips or self.lanes:
            assert outcome.error is None and sorted(outcome.bad) == deadly
        else:
            assert (outcome.error and [outcome.error.sample_index]) == (deadly[:1] or None)

    @precondition(lambda self: self.kept)
    @rule(which=any_of_them)
    def release(self, which):
        del self.kept[which % len(self.kept)]

    @rule()
    def fork(self):
        self.workers.pool.spend_leases()

    @precondition(lambda self: self.timers.pending)
    @rule()
    def a_stall_lasts(self):
        self.timers.pending.pop()()

    # The workers.

    @precondition(lambda self: len(self.workers.held) < self.count)
    @rule(which=any_of_them)
    def worker_starts(self, which):
        worker = pick([each for each in range(self.count) if each not in self.workers.held], which)
        self.workers.held[worker] = []
        self.driver.worker_ready(worker)
        self.driver.advance()

    @precondition(lambda self: self.workers.jobs)
    @rule(
        which=st.lists(any_of_them, min_size=1, max_size=6),
        grows=st.booleans(),
        named=st.booleans(),
    )
    def jobs_end(self, which, grows, named):
        for each in which:
            if self.workers.jobs:
                self.work_on(pick(self.running(), each), grows, named)
        self.driver.advance()

    @precondition(lambda self: self.workers.jobs)
    @rule(which=any_of_them)
    def a_slab_cant_be_mapped(self, which):
        held = pick(self.running(), which)
        self.workers.held[held.worker].remove(held)
        if held.slab is not None:
            self.workers.pool.retire(held.slab)
        self.driver.job_undone(held.worker, held.id)
        self.driver.advance()

    @precondition(lambda self: self.workers.held)
    @rule(which=any_of_them, death=st.sampled_from(DEATHS), marks=st.sets(st.sampled_from(MARKS)))
    def worker_is_struck(self, which, death, marks):
        worker = pick(list(self.workers.held), which)
        for held in self.workers.held[worker]:
            if held.job.epoch == self.feed.epoch:
                self.struck.add(held.job.start)
            if held.job.retry is not None:
                for mark in sorted(marks - set(held.job.retry.verdicts)):
                    self.driver.sample_entered(held.id, mark, "", "")
        self.lose(worker, death)
        self.driver.advance()

    def running(self):
        if self.concurrency > 1:
            return self.workers.jobs
        return [jobs[0] for jobs in self.workers.held.values() if jobs]

    def work_on(self, held, grows, named):
        pool, retry = self.workers.pool, held.job.retry
        verdicts = {} if retry is None else retry.verdicts
        samples = {mark: held.job.indices[mark[0]] for mark in MARKS}
        left = [mark for mark in MARKS if mark not in verdicts]
        if fatal := [mark for mark in left if samples[mark] in self.deadly]:
            if retry is not None:
                for mark in fatal[:1] if retry.serial or self.concurrency == 1 else left:
                    self.driver.sample_entered(held.id, mark, str(samples[mark]), "")
            self.lose(held.worker, CRASH)
            return
        self.workers.held[held.worker].remove(held)
        slab = held.slab
        if slab is None or grows:
            if slab is not None:
                pool.retire(slab)
            slab = pool.add(held.id, new_segment(named), held.worker)
            slab.segment.view().view(np.int64)[0] = stamp(held.job)
        slab.segment.view().view(np.int64)[1] = stamp(held.job)
        if (view := pool.lease(slab, self.workers.limit)) is None:
            view = slab.segment.view().copy()
            pool.release(slab)
        bad = tuple(samples[mark] for mark in verdicts)
        outcome = Outcome(view.view(np.int64), samples=len(left), bad=bad)
        self.driver.job_done(held.worker, held.id, outcome)

    def lose(self, worker, death):
        self.workers.pool.forget(worker)
        for held in self.workers.held.pop(worker):
            self.losses[held.job.start] += held.job.epoch == self.feed.epoch
            if held.slab is not None:
                self.workers.pool.release(held.slab)
        self.driver.worker_lost(worker, death)

    # What always holds.

    @invariant()
    def no_slab_has_two_users(self):
        slabs = [held.slab for held in self.workers.jobs if held.slab is not None]
        assert len(set(slabs)) == len(slabs) and self.workers.retired.isdisjoint(slabs)
        waiting = [(got.batch, stamp(step.job)) for step, got in self.outbox.ready if not got.error]
        for view, expected in self.kept + waiting:
            assert (view == expected).all()
            assert not any(np.shares_memory(view, slab.segment.view()) for slab in slabs)

    @invariant()
    def the_window_and_the_pool_are_bounded(self):
        assert all(len(jobs) <= self.depth for jobs in self.workers.held.values())
        assert self.feed.given - len(self.delivered) <= self.scheduler.capacity
        assert len(self.workers.pool) <= self.workers.limit + self.count * self.depth

    @invariant()
    def a_job_that_is_run_again_has_its_worker_to_itself(self):
        for jobs in self.workers.held.values():
            assert len(jobs) <= 1 or all(held.job.retry is None for held in jobs)

    @invariant()
    def each_job_comes_once_and_in_order(self):
        assert len(set(self.delivered)) == len(self.delivered)
        assert not self.ordered or self.delivered == list(range(len(self.delivered)))

    def teardown(self):
        try:
            if hasattr(self, "feed"):
                self.run_to_the_end()
        finally:
            asyncio._set_running_loop(None)

    def run_to_the_end(self):
        """From any state, with no view released and no timer, and within a bound."""
        for _ in range(100 * MAX_LOSSES * (self.feed.count + 1)):
            if self.outbox.ready:
                self.take(keep=True)
            elif self.outbox.ended:
                break
            elif len(self.workers.held) < self.count:
                self.worker_starts(0)
            else:
                assert self.workers.jobs, "deadlock"
                self.jobs_end([-1], grows=False, named=True)
        assert self.outbox.ended and sorted(self.delivered) == list(range(self.feed.count))
        self.each_job_comes_once_and_in_order()
        self.no_slab_has_two_users()
        self.the_window_and_the_pool_are_bounded()
        assert not self.recovery._cases


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=200, stateful_step_count=60)
