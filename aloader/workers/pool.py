"""Worker processes as an executor: jobs go out with a slab, and batches come back as views of it.

A slab stays with its job until the job's reply or its worker's end, even if no one wants the
batch any more, so nothing is ever written to a slab that is free or leased.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from typing import Any

import numpy as np

from aloader.batch import layout
from aloader.context import Job
from aloader.errors import LoaderError, WorkerDied, WorkerError
from aloader.memory import segments, shortage
from aloader.memory.pool import Slab, SlabPool
from aloader.workers import parcel, renewal, system
from aloader.workers.executor import Executor, Listener, Outcome
from aloader.workers.failures import Failure, Report, name_samples
from aloader.workers.messages import (
    Done,
    Drop,
    Entered,
    Failed,
    Learn,
    Left,
    Message,
    Progress,
    Ready,
    Renew,
    Run,
    Settle,
    Setup,
    Short,
    Spent,
    Unmapped,
    Warn,
)
from aloader.workers.process import GARBLED, Launch, WorkerProcess
from aloader.workers.recipe import Recipe
from aloader.workers.restarts import Restarts
from aloader.workers.salvage import Salvage

# Slabs for the consumer to keep, beyond those that prefetching may fill. After that it gets copies.
SPARE_SLABS = 4
# Seconds for a worker to stop by itself: to finish its batch, or only to run its exit hooks.
_BUSY_GRACE, _IDLE_GRACE = 0.5, 3.0
# Set well above what new pages cost. A worker that is making a slab looks like a slow batch, and
# answering that with another slab would grow the pool to its limit.
_SECONDS_PER_NEW_BYTE = 5e-9
# Seconds for which no new slab is tried, after one couldn't be had.
_SHORTAGE = 1.0
_SHORTAGES = shortage.DESCRIPTORS + shortage.MEMORY
# What it takes to start a worker: both ends of its three pipes and of Popen's own, and stdout.
_DESCRIPTORS_TO_START = 9


class _Unread(Exception):
    """The batch is in a slab that can't be mapped."""


class ProcessPool(Executor):
    def __init__(self, recipe: Recipe, workers: int, variables: dict[str, str]) -> None:
        self._recipe: Recipe | None = recipe
        self._dataset_type, self._count = type(recipe.dataset).__name__, workers
        self._launch = Launch.here(variables)
        self._label = segments.new_label()
        self._parcel: parcel.Parcel | None = None
        self._workers: dict[int, WorkerProcess] = {}
        self._held: dict[int, dict[int, Slab | None]] = {number: {} for number in range(workers)}
        self._slabs = SlabPool(self._retired)
        self._restarts: set[asyncio.Task[None]] = set()
        self._staggered: list[asyncio.TimerHandle] = []
        self._limits = Restarts()
        self._largest = 0
        self._short_until: float | None = None
        self._by_pipe: set[int] = set()
        self._unread: deque[int] = deque(maxlen=256)
        self._closing = False
        self._known: dict[int, int] = {}
        self._lessons: list[Message] = []
        self._warned: set[str] = set()

    async def start(self, listener: Listener) -> None:
        self._listener = listener
        # The recipe may lead to the loader, which could then never be dropped.
        recipe, self._recipe = self._recipe, None
        assert recipe is not None
        self._parcel = parcel.pack(recipe)
        self._known = {id(value): number for number, value in enumerate(self._parcel.known)}
        for number in range(self._count):
            if delay := number * system.STAGGER:
                loop = asyncio.get_running_loop()
                self._staggered.append(loop.call_later(delay, self._start_soon, number))
            else:
                await self._start_worker(number)

    def renew(self, recipe: Recipe) -> None:
        """Run later jobs on a new copy of ``recipe``. Earlier ones must be wanted no more."""
        if self._parcel is None:
            self._recipe = recipe
        elif not self._closing:
            try:
                self._parcel, name = renewal.replace(self._parcel, recipe)
            except Exception as error:
                self._listener.fail(error)
                return
            self._known = {id(value): number for number, value in enumerate(self._parcel.known)}
            self._lessons = [Renew(name, self._parcel.address[:])]
            for worker in self._workers.values():
                if worker.ready:
                    worker.outgoing += self._lessons

    def run(self, worker: int, job_id: int, job: Job) -> None:
        slab, may_grow = None, self._short_until is None or time.monotonic() > self._short_until
        if job_id in self._by_pipe:
            self._by_pipe.remove(job_id)
            may_grow = False
        else:
            slab = self._slabs.acquire(worker, self._slab_limit())
        self._held[worker][job_id] = slab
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
        attach = None
        if slab is not None and worker not in slab.mapped_by:
            assert slab.segment.name is not None
            attach = slab.segment.name, slab.segment.size
            slab.mapped_by.add(worker)
        message = Run(job_id, job[:], None if slab is None else slab.id, attach, packed, may_grow)
        self._workers[worker].outgoing.append(message)

    def time_out(self, worker: int) -> None:
        self._workers[worker].time_out()

    def slabs(self) -> tuple[int, int]:
        return self._slabs.usage()

    def flush(self) -> None:
        for worker in self._workers.values():
            worker.flush()

    def cost_of_room(self) -> float:
        return super().cost_of_room() + self._largest * _SECONDS_PER_NEW_BYTE

    async def aclose(self) -> None:
        self._closing = True
        for timer in self._staggered:
            timer.cancel()
        if self._restarts:
            await asyncio.wait(self._restarts)
        await asyncio.gather(*map(self._stop_worker, self._workers.values()))
        self._slabs.close()
        if self._parcel is not None:
            self._parcel.close()

    def before_fork(self) -> None:
        self._slabs.spend_leases()

    def after_fork(self) -> None:
        for worker in self._workers.values():
            worker.after_fork()

    def _teach(self, kind: type) -> int:
        """Number a class from the user's script, so that it comes back as itself and not a copy."""
        assert self._parcel is not None
        self._lessons.append(Learn(layout.pack(kind, self._known)))
        for worker in self._workers.values():
            if worker.ready:
                worker.outgoing.append(self._lessons[-1])
        self._known[id(kind)] = len(self._parcel.known)
        self._parcel.known.append(kind)
        return self._known[id(kind)]

    def _unsent(self, worker: int, job_id: int, failure: Failure) -> None:
        if job_id in self._held[worker]:
            self._job_failed(worker, job_id, Outcome(error=failure.for_consumer()))
            self._listener.advance()

    def _job_failed(self, worker: int, job_id: int, outcome: Outcome) -> None:
        if (slab := self._held[worker].pop(job_id)) is not None:
            self._slabs.release(slab)
        self._listener.job_done(worker, job_id, outcome)

    def _read_report(self, tree: layout.Tree | None) -> Any:
        assert self._parcel is not None
        known = self._parcel.known
        report = None if tree is None else layout.unpack(tree, known)
        if type(report) is Salvage:
            return report.with_errors(lambda error: error.for_consumer(known))
        return report

    def _read_error(self, fields: tuple[Any, ...]) -> Exception:
        assert self._parcel is not None
        return Report(*fields).for_consumer(self._parcel.known)

    def _slab_limit(self) -> int:
        return self._listener.capacity + SPARE_SLABS

    async def _start_worker(self, number: int) -> None:
        assert self._parcel is not None
        address = self._parcel.address
        worker = self._workers[number] = WorkerProcess(self._received, self._ended, number)
        probe = segments.probe_for(address.descriptor)
        setup = Setup(number, self._count, address[:], probe, self._label, self._launch.argv)
        try:
            await worker.start(self._launch, address.descriptor)
        except OSError as error:
            why = shortage.explain(error, _DESCRIPTORS_TO_START)
            raise LoaderError(f"could not start worker {number}: {why}") from error
        worker.outgoing.append(setup)
        worker.flush()

    def _start_soon(self, number: int) -> None:
        restart = asyncio.create_task(self._restart_worker(number))
        self._restarts.add(restart)
        restart.add_done_callback(self._restarts.discard)

    async def _restart_worker(self, number: int) -> None:
        try:
            await self._start_worker(number)
        except Exception as error:
            self._listener.fail(error)

    async def _stop_worker(self, worker: WorkerProcess) -> None:
        grace = _BUSY_GRACE if self._held[worker.number] else _IDLE_GRACE
        await worker.aclose(grace if worker.ready else 0)
        self._reclaim(worker.number)

    def _received(self, worker: WorkerProcess, received: list[Message]) -> None:
        number, listener = worker.number, self._listener
        for message in received:
            if type(message) is Spent:
                listener.worker_spent(number, message.lap)
            elif type(message) is Ready:
                worker.ready = True
                worker.outgoing += self._lessons
                self._limits.ready(number, time.monotonic())
                listener.worker_ready(number)
            elif type(message) is Short:
                self._go_short(message.why)
            elif type(message) is Warn:
                if message.text not in self._warned:
                    self._warned.add(message.text)
                    listener.warn(message.text)
            elif type(message) is Failed and message.id is None:
                error = self._read_error(message.error)
                listener.fail(_start_error(error, Report(*message.error), self._dataset_type))
                return
            elif getattr(message, "id", None) in self._held[number]:
                self._heard_of_job(worker, message)
            elif type(message) is not Progress:  # A lane's thread may be late with one.
                worker.kill(GARBLED)
                break
        listener.advance()

    def _heard_of_job(self, worker: WorkerProcess, message: Message) -> None:
        number, listener = worker.number, self._listener
        if type(message) is Done:
            self._limits.worked(number)
            if (outcome := self._read_batch(worker, message)) is None:
                listener.job_undone(number, message.id)
            else:
                listener.job_done(number, message.id, outcome)
        elif type(message) is Failed and message.id is not None:
            error, report = self._read_error(message.error), self._read_report(message.report)
            self._job_failed(number, message.id, Outcome(None, error, None, report))
        elif type(message) is Progress:
            listener.job_progressed(number, message.id)
        elif type(message) is Entered:
            listener.sample_entered(*message)
        elif type(message) is Left:
            listener.sample_left(*message)
        elif type(message) is Unmapped:
            if (slab := self._held[number].pop(message.id)) is not None:
                self._slabs.retire(slab)
            self._go_short(message.why, message.id)
            listener.job_undone(number, message.id)

    def _read_batch(self, worker: WorkerProcess, done: Done) -> Outcome | None:
        """None if the job must be run again."""
        assert self._parcel is not None
        slab = self._held[worker.number].pop(done.id)
        leased = False

        def lease() -> np.ndarray | None:
            nonlocal leased
            view = None if slab is None else self._slabs.lease(slab, self._slab_limit())
            leased = view is not None
            return view

        try:
            if done.created is not None:
                if slab is not None:
                    self._slabs.retire(slab)
                    slab = None
                slab = self._adopt(worker, done.id, *done.created)
            if slab is not None:
                self._slabs.note_use(slab, done.used)
            buffer = None if slab is None else slab.segment.view()
            batch = layout.unpack(done.tree, self._parcel.known, buffer, done.used, lease)
            segment = slab.segment if slab is not None and leased else None
            bad = tuple(map(self._read_error, done.bad)) if done.bad else ()
            return Outcome(batch, None, segment, self._read_report(done.report), done.samples, bad)
        except _Unread:
            return None
        except LoaderError as error:
            return Outcome(error=error)
        except BaseException as cause:
            failure = WorkerError(f"a batch from worker {worker.number} can't be read: {cause!r}")
            failure.__cause__ = cause
            return Outcome(error=failure)
        finally:
            if slab is not None and not leased:
                self._slabs.release(slab)

    def _adopt(self, worker: WorkerProcess, slab_id: int, name: str, size: int) -> Slab:
        try:
            segment = segments.attach(name, size)
        except LoaderError as error:
            worker.outgoing.append(Drop(slab_id))
            # A worker that has just died takes its slab with it, whatever the system calls that.
            if getattr(error.__cause__, "errno", None) in _SHORTAGES or slab_id in self._unread:
                self._go_short(str(error), slab_id)
            self._unread.append(slab_id)
            raise _Unread from None
        worker.outgoing.append(Settle(slab_id))
        self._largest = max(self._largest, size)
        return self._slabs.add(slab_id, segment, worker.number)

    def _go_short(self, why: str, job_id: int | None = None) -> None:
        if self._short_until is None:
            self._listener.warn(f"Batches go through pipes for now, which is slower: {why}")
        self._short_until = time.monotonic() + _SHORTAGE
        if job_id is not None:
            self._by_pipe.add(job_id)

    def _retired(self, slab: Slab) -> None:
        self._listener.slab_retired(slab.segment)
        for number in slab.mapped_by:
            self._workers[number].outgoing.append(Drop(slab.id))

    def _ended(self, worker: WorkerProcess) -> None:
        death, number = worker.death(), worker.number
        busy = bool(self._held[number])
        self._reclaim(number)
        if self._closing:
            return
        if (why := self._limits.refusal(number, worker.ready, busy, time.monotonic())) is not None:
            self._listener.fail(WorkerDied(f"{death.how} {why}"))
            return
        self._start_soon(number)
        if worker.ready:
            self._listener.worker_lost(number, death)
            self._listener.advance()

    def _reclaim(self, number: int) -> None:
        """Take back what a worker held. It must have been reaped."""
        self._slabs.forget(number)
        held, self._held[number] = self._held[number], {}
        for job_id, slab in held.items():
            segments.sweep(f"{self._label}{job_id:x}")
            if slab is not None:
                self._slabs.release(slab)


def _start_error(error: Exception, report: Report, dataset_type: str) -> Exception:
    if "unpickling" not in report.where:
        return error
    failure = WorkerError(
        f"the dataset (a {dataset_type}) or one of its functions can't be "
        f"unpickled in a worker: {report.summary}"
    )
    failure.__cause__ = error.__cause__
    return failure
