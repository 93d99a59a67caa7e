"""Worker processes as an executor, wherever they run: jobs out, replies in, and replacements."""

from __future__ import annotations

import abc
import asyncio
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from aloader.batch import layout
from aloader.context import Job
from aloader.errors import LoaderError, WorkerDied, WorkerError, WorkerTimeout
from aloader.executors.base import Death, Executor, Listener, Outcome
from aloader.executors.bundles import outcomes_of
from aloader.executors.job_slabs import JobSlabs, SlabUnreadable
from aloader.executors.launch.private import between_forks
from aloader.executors.launch.process import GARBLED
from aloader.executors.restarts import OUT_OF_MEMORY, Restarts
from aloader.memory.pool import Slab
from aloader.wire import logs
from aloader.wire.failures import Failure, FailureReport, name_samples
from aloader.wire.messages import (
    Bundled,
    Done,
    Entered,
    Failed,
    Learn,
    Left,
    Logged,
    Message,
    Progress,
    Ready,
    Run,
    Short,
    Spent,
    Unmapped,
    Warn,
)
from aloader.wire.recipe import Recipe
from aloader.worker.regroup import Regrouping

# Slabs that the consumer may hold, beyond those for prefetching. After that it gets copies.
SPARE_SLABS = 4
# Seconds for a worker to stop by itself: to finish its batch, or only to run its exit hooks.
_BUSY_GRACE, _IDLE_GRACE = 0.5, 3.0
# Set well above what new pages cost. A worker that is making a slab looks like a slow batch, and
# answering that with another slab would grow the pool to its limit.
_SECONDS_PER_NEW_BYTE = 5e-9
_DIES_AT_START = (
    " Look at what it printed, at worker_init (a DataLoader's worker_init_fn), and at what the "
    "dataset imports or starts when it is unpickled."
)
_STUCK_AT_START = "So was the one before it. If starting is only slow, raise timeout."


class Link(Protocol):
    """The connection to one worker process."""

    number: int
    ready: bool
    outgoing: list[Message]

    def flush(self) -> None: ...

    def kill(self, fault: str | None = None) -> None: ...

    def time_out(self) -> None: ...

    def death(self) -> Death: ...

    async def aclose(self, grace: float) -> None: ...


class WorkerPool(Executor):
    _slabs: JobSlabs
    _stagger = 0.0
    """Seconds from one worker's start to the next one's."""

    def __init__(self, recipe: Recipe, workers: int, most: int = 0) -> None:
        self._recipe: Recipe | None = recipe
        self._dataset_type, self._count = type(recipe.dataset).__name__, max(workers, most)
        self._timeout = recipe.timeout
        self._wanted = workers
        """``_count`` is the most that there may be."""
        self._hired: set[int] = set()
        self._bundles: set[int] = set()
        self._workers: dict[int, Link] = {}
        self._held: dict[int, set[int]] = {number: set() for number in range(self._count)}
        self._restarts: set[asyncio.Task[None]] = set()
        self._staggered: list[asyncio.TimerHandle] = []
        self._limits = Restarts()
        self._false_starts: dict[int, Death] = {}
        self._has_started = self._closing = False
        self._renewal: asyncio.Task[None] | None = None
        """While there is one, all the workers are leaving, and only their log records count."""
        self._broadcasts: list[Message] = []
        self._warned: set[str] = set()

    @abc.abstractmethod
    def _pack(self, recipe: Recipe) -> list[Any]:
        """Make the shared pickle that workers start from. The result is its ``known`` objects."""

    @abc.abstractmethod
    async def _start_worker(self, number: int) -> None:
        """Put a link in ``_workers``, which reports to ``_received`` and ``_ended``."""

    async def start(self, listener: Listener) -> None:
        self._listener, self._has_started = listener, True
        self._in_background(self._start_workers())
        await self._settle_starts()

    def renew(self, recipe: Recipe | None) -> None:
        self._recipe = recipe
        if self._has_started and self._renewal is None and not self._closing:
            self._renewal = asyncio.create_task(self._renew())
            for worker in self._workers.values():
                if worker.ready:
                    self._listener.worker_lost(worker.number, None)

    def dismiss(self, then: Callable[[], object]) -> None:
        self.renew(None)
        if self._renewal is None:
            then()
        else:
            self._renewal.add_done_callback(lambda _: then())

    async def _renew(self) -> None:
        await self._stop_workers()
        for leftovers in self._workers, self._broadcasts, self._false_starts, self._hired:
            leftovers.clear()
        self._limits, self._renewal = Restarts(), None
        if not self._closing:
            self._in_background(self._start_workers())

    async def _start_workers(self) -> None:
        if self._recipe is None or self._renewal is not None:
            return
        # The recipe may lead to the loader, which could then never be dropped.
        recipe, self._recipe = self._recipe, None
        self._know(self._pack(dataclasses.replace(recipe, logs=logs.LogSetUp.here())))
        self._hired = set(range(self._wanted))
        for number in range(self._wanted):
            if delay := number * self._stagger:
                loop = asyncio.get_running_loop()
                self._staggered.append(loop.call_later(delay, self._start_soon, number))
            else:
                await self._start_worker(number)

    def run(self, worker: int, job_id: int, job: Job) -> None:
        self._held[worker].add(job_id)
        slab, may_grow = self._slabs.lend(worker, job_id)
        packed = None
        if job.cargo is not None or not set(map(type, job.indices)) <= {int}:
            arena = layout.Arena(None if slab is None else slab.segment.view())
            try:
                tree = layout.pack((job.indices, job.cargo), self._known, arena, self._teach)
            except BaseException as error:
                failure = Failure(error, f"while sending {name_samples(job)} to a worker")
                asyncio.get_running_loop().call_soon(self._unsent, worker, job_id, failure)
                return
            packed, job = (tree, arena.used), job._replace(indices=(), cargo=None)
        message = Run(job_id, job[:], *self._way_to(worker, slab), packed, may_grow)
        self._workers[worker].outgoing.append(message)

    def run_bundle(self, worker: int, first: int, jobs: Sequence[Job]) -> None:
        self._held[worker].add(first)
        self._bundles.add(first)
        slab, may_grow = self._slabs.lend(worker, first)
        keys, packed = [job.indices for job in jobs], None
        if not set(map(type, itertools.chain.from_iterable(keys))) <= {int}:
            try:
                packed = layout.pack(keys, self._known, None, self._teach), 0
            except BaseException as error:
                failure = Failure(error, "while sending a bundle")
                asyncio.get_running_loop().call_soon(self._unsent, worker, first, failure)
                return
            jobs = [job._replace(indices=()) for job in jobs]
        job, *rest = map(tuple, jobs)
        message = Run(first, job, *self._way_to(worker, slab), packed, may_grow, rest)
        self._workers[worker].outgoing.append(message)

    def want(self, workers: int) -> None:
        self._wanted = workers
        if self._hired and self._renewal is None and not self._closing:
            for place, number in enumerate(sorted(set(range(workers)) - self._hired)):
                self._hired.add(number)
                loop = asyncio.get_running_loop()
                self._staggered.append(loop.call_later(place * self._stagger, self._add, number))

    def let_go(self, worker: int) -> None:
        self._workers[worker].ready = False
        self._in_background(self._let_go(worker))

    def sizes(self) -> tuple[int, int]:
        largest, self.largest_batch = self.largest_batch, 0
        return largest, 0

    def time_out(self, worker: int) -> None:
        self._workers[worker].time_out()

    def slabs(self) -> tuple[int, int]:
        return self._slabs.pool.usage()

    def flush(self) -> None:
        for worker in self._workers.values():
            worker.flush()

    def cost_of_new_slab(self) -> float:
        return super().cost_of_new_slab() + self._slabs.largest * _SECONDS_PER_NEW_BYTE

    async def aclose(self) -> None:
        self._closing = True
        if self._renewal is not None:
            await self._renewal
        await self._stop_workers()
        self._slabs.pool.close()

    def before_fork(self) -> None:
        self._slabs.pool.spend_leases()

    def _way_to(self, worker: int, slab: Slab | None) -> tuple[int | None, tuple[str, int] | None]:
        return (None, None) if slab is None else (slab.id, self._slabs.address(worker, slab))

    def _know(self, objects: list[Any]) -> None:
        self._objects = objects
        self._known = {id(value): number for number, value in enumerate(objects)}

    def _teach(self, kind: type) -> int:
        """Number a class from the user's script, so that it comes back as itself and not a copy."""
        self._broadcast(Learn(layout.pack(kind, self._known)))
        self._known[id(kind)] = len(self._objects)
        self._objects.append(kind)
        return self._known[id(kind)]

    def _broadcast(self, message: Message) -> None:
        """Send it to the workers that are ready, and to each one that gets ready later."""
        self._broadcasts.append(message)
        for worker in self._workers.values():
            if worker.ready:
                worker.outgoing.append(message)

    def _unsent(self, worker: int, job_id: int, failure: Failure) -> None:
        if job_id in self._held[worker]:
            self._job_failed(worker, job_id, Outcome(error=failure.for_consumer()))
            self._listener.advance()

    def _job_failed(self, worker: int, job_id: int, outcome: Outcome) -> None:
        self._held[worker].remove(job_id)
        self._slabs.release(worker, job_id)
        if job_id in self._bundles:  # The failure may be that of any one of its jobs.
            self._bundles.remove(job_id)
            self._listener.bundle_done(worker, job_id, [])
        else:
            self._listener.job_done(worker, job_id, outcome)

    def _read_report(self, tree: layout.Tree | None) -> Any:
        report = None if tree is None else layout.unpack(tree, self._objects)
        if type(report) is Regrouping:
            return report.with_errors(lambda error: error.for_consumer(self._objects))
        return report

    def _read_error(self, fields: tuple[Any, ...]) -> Exception:
        return FailureReport(*fields).for_consumer(self._objects)

    def _slab_limit(self) -> int:
        return self._listener.capacity + SPARE_SLABS

    def _start_soon(self, number: int) -> None:
        if self._renewal is None and not self._closing:
            self._in_background(self._start_worker(number))

    def _add(self, number: int) -> None:
        async def start() -> None:
            try:
                await self._start_worker(number)
            except LoaderError:
                self._workers.pop(number, None)
                self._hired.remove(number)
                self._listener.cannot_add(number)

        if self._renewal is None and not self._closing:
            self._in_background(start())

    async def _let_go(self, number: int) -> None:
        await self._workers[number].aclose(_IDLE_GRACE)
        self._reclaim(number)
        del self._workers[number]
        self._hired.remove(number)
        self.want(self._wanted)  # It may be wanted again by now.

    def _in_background(self, start: Coroutine[Any, Any, None]) -> None:
        restart = asyncio.create_task(self._reporting(start))
        self._restarts.add(restart)
        restart.add_done_callback(self._restarts.discard)

    async def _reporting(self, start: Coroutine[Any, Any, None]) -> None:
        try:
            await start
        except Exception as error:
            self._listener.fail(error)

    async def _stop_workers(self) -> None:
        await self._settle_starts()
        while self._staggered:
            self._staggered.pop().cancel()
        await asyncio.gather(*map(self._stop_worker, self._workers.values()))

    async def _settle_starts(self) -> None:
        while self._restarts:
            await asyncio.wait(self._restarts)

    async def _stop_worker(self, worker: Link) -> None:
        busy = self._held[worker.number] and not self._listener.between_passes
        grace = _BUSY_GRACE if busy else _IDLE_GRACE
        await worker.aclose(grace if worker.ready else 0)
        self._reclaim(worker.number)

    def _received(self, worker: Link, received: list[Message]) -> None:
        if self._renewal is not None:
            for message in received:
                if type(message) is Logged:
                    _log(message)
            return
        number, listener = worker.number, self._listener
        for message in received:
            if getattr(message, "id", None) in self._held[number]:
                self._heard_of_job(number, message)
            elif type(message) is Spent:
                listener.worker_spent(number, message.lap)
            elif type(message) is Ready:
                worker.ready = True
                worker.outgoing += self._broadcasts
                self._limits.ready(number, time.monotonic())
                if (death := self._false_starts.pop(number, None)) is not None:
                    listener.worker_lost(number, death)
                listener.worker_ready(number)
            elif type(message) is Logged:
                _log(message)
            elif type(message) is Short:
                self._slabs.go_short(message.why)
            elif type(message) is Warn:
                if message.text not in self._warned:
                    self._warned.add(message.text)
                    listener.warn(message.text)
            elif type(message) is Failed and message.id is None:
                error = self._read_error(message.error)
                listener.fail(
                    _start_error(error, FailureReport(*message.error), self._dataset_type)
                )
                return
            elif type(message) is not Progress:  # A lane's thread may be late with one.
                worker.kill(GARBLED)
                break
        listener.advance()

    def _heard_of_job(self, worker: int, message: Message) -> None:
        listener = self._listener
        if type(message) is Done:
            self._limits.worked(worker)
            self._held[worker].remove(message.id)
            try:
                if message.id in self._bundles:
                    self._bundles.remove(message.id)
                    listener.bundle_done(worker, message.id, self._read_bundle(worker, message))
                else:
                    self.largest_batch = max(self.largest_batch, message.used)
                    listener.job_done(worker, message.id, self._read_batch(worker, message))
            except SlabUnreadable:
                listener.job_undone(worker, message.id)
        elif type(message) is Failed and message.id is not None:
            error, report = self._read_error(message.error), self._read_report(message.report)
            self._job_failed(worker, message.id, Outcome(None, error, None, report))
        elif type(message) is Progress:
            listener.job_progressed(worker, message.id)
        elif type(message) is Entered:
            listener.sample_entered(*message)
        elif type(message) is Left:
            listener.sample_left(*message)
        elif type(message) is Unmapped:
            self._held[worker].remove(message.id)
            self._slabs.unmapped(worker, message.id, message.why)
            listener.job_undone(worker, message.id)

    def _read_bundle(self, worker: int, done: Done) -> list[Outcome]:
        try:
            reply, _ = self._slabs.read(worker, done, layout.unpack, self._objects, sys.maxsize)
            outcomes = outcomes_of(Bundled._make(reply), self._objects, self._read_error)
        except BaseException:  # Sent one by one, the jobs will show which is at fault.
            return []
        self.largest_batch = max(self.largest_batch, done.used // max(1, len(outcomes)))
        return outcomes

    def _read_batch(self, worker: int, done: Done) -> Outcome:
        try:
            limit = self._slab_limit()
            batch, slab = self._slabs.read(worker, done, layout.unpack, self._objects, limit)
            bad = tuple(map(self._read_error, done.bad)) if done.bad else ()
            return Outcome(batch, None, slab, self._read_report(done.report), done.samples, bad)
        except SlabUnreadable:
            raise
        except LoaderError as error:
            return Outcome(error=error)
        except BaseException as cause:
            failure = WorkerError(f"a batch from worker {worker} can't be read: {cause!r}")
            failure.__cause__ = cause
            return Outcome(error=failure)

    def _ended(self, worker: Link) -> None:
        death, number = worker.death(), worker.number
        busy = bool(self._held[number])
        self._reclaim(number)
        if self._closing or self._renewal is not None:
            return
        if death.timed_out and getattr(self._false_starts.get(number), "timed_out", False):
            self._listener.fail(
                WorkerTimeout(f"{death.how}. {_STUCK_AT_START}\n{death.last_words}")
            )
            return
        if (why := self._limits.refusal(number, worker.ready, busy, time.monotonic())) is not None:
            hint = OUT_OF_MEMORY if death.by_sigkill else _DIES_AT_START
            self._listener.fail(WorkerDied(f"{death.how} {why}.{hint}"))
            return
        self._start_soon(number)
        if worker.ready:
            self._listener.worker_lost(number, death)
            self._listener.advance()
        else:  # Reported once its replacement is ready. Otherwise there is an error anyway.
            self._false_starts[number] = death

    def _reclaim(self, number: int) -> None:
        self._bundles -= self._held[number]
        self._held[number].clear()
        self._slabs.reclaim(number)


def _log(message: Logged) -> None:
    with between_forks():
        logs.handle(message.record)


def _start_error(error: Exception, report: FailureReport, dataset_type: str) -> Exception:
    if "unpickling" not in report.where or type(error) is LoaderError:
        return error
    failure = WorkerError(
        f"the dataset (a {dataset_type}) or one of its functions can't be "
        f"unpickled in a worker: {report.summary}"
    )
    failure.__cause__ = error.__cause__
    return failure
