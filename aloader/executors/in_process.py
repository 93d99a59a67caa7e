"""The loader's own process as its one worker (``workers=0``).

Sync code runs on helper threads. Async code runs on the consumer's loop, where the user's sessions
and connections belong, or on the engine's loop if the consumer has none. If the consumer's loop
ends, the jobs on it are run again on its next one.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import threading
import time
from typing import Any

from aloader._util.threads import PATIENCE, LoopTask, ThreadPool, call_on, holding
from aloader.batch.copying import writable_snapshot
from aloader.batch.layout import Arena
from aloader.context import Job, WorkerInfo
from aloader.errors import LoaderError
from aloader.executors.base import Executor, Listener, Outcome
from aloader.order.lane_pass import LanePass
from aloader.wire.failures import Failure
from aloader.wire.recipe import Recipe, is_built_in
from aloader.worker.concurrent_runner import ConcurrentRunner
from aloader.worker.observers import Mark, Observer
from aloader.worker.read import Result
from aloader.worker.regroup import Regrouping
from aloader.worker.serial_runner import SerialRunner
from aloader.worker.stopwatch import Stopwatch

_Lap = tuple[float, ...] | None


class LocalWorker:
    """This process as a worker. Passes share it, so that ``worker_init`` runs only once."""

    def __init__(self, recipe: Recipe) -> None:
        if not (recipe.like_torch or (recipe.batched and is_built_in(recipe.collate))):
            recipe = dataclasses.replace(recipe, collate=functools.partial(_copied, recipe.collate))
        self.recipe = recipe
        self.info = WorkerInfo(0, 1, recipe.dataset)
        self.initialised = False
        self._turn = threading.RLock()
        self._stopwatch = Stopwatch(recipe.shortest_lap, time.thread_time)
        self._runner = SerialRunner(recipe, self.info, None, self._stopwatch)

    def run_job(self, job: Job, observer: Observer | None = None) -> tuple[Result, _Lap]:
        """While ``initialised`` is false afterwards, the failure is that of ``worker_init``."""
        # The caller's thread may get here while a helper thread has an abandoned pass's job.
        return holding(self._turn, self._run_job, job, observer)

    def look_for_end(self, lanes: LanePass) -> None:
        """A stream that is read on demand doesn't know by itself that its last batch has gone."""
        if (step := lanes.probe()) is not None:
            lanes.sift(step, outcome_of(self.run_job(step.job)[0]))
            if lanes.at_end:
                lanes.finish()

    def close(self) -> None:
        """Close the lanes' generators, unless a sample is stuck in one."""
        try:
            if self._turn.acquire(blocking=False):
                self._runner.close()
        finally:
            with contextlib.suppress(RuntimeError):  # It wasn't free.
                self._turn.release()

    def _run_job(self, job: Job, observer: Observer | None) -> tuple[Result, _Lap]:
        if not self.initialised and (failure := self._runner.initialise()) is not None:
            return Result(None, failure), None
        self.initialised = True
        return self._runner.run(job, Arena(), observer), self._stopwatch.lap()


def _copied(collate: Any, sample: Any) -> Any:
    """A batch that the user's code made, with values of its own, as from a worker process."""
    return writable_snapshot(sample if collate is None else collate(sample))


def outcome_of(result: Result) -> Outcome:
    batch, failure, report, samples, bad = result
    if type(report) is Regrouping:
        report = report.with_errors(Failure.for_consumer)
    error = None if failure is None else failure.for_consumer()
    errors = tuple(map(Failure.for_consumer, bad)) if bad else ()
    return Outcome(batch, error, None, report, samples, errors)


class _StopObserver(Observer):
    """Fails the samples that haven't begun, once ``wanted``."""

    wanted = False

    def enter(self, mark: Mark, index: Any = None) -> None:
        if self.wanted:
            raise LoaderError("the loader was closed")


class _LocalExecutor(Executor):
    def __init__(self, worker: LocalWorker) -> None:
        self._worker = worker
        self._threads: ThreadPool | None = None

    async def start(self, listener: Listener) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        recipe = self._worker.recipe
        self._threads = ThreadPool(recipe.concurrency if recipe.on_threads else 1, "aloader-sample")

    async def aclose(self) -> None:
        if self._threads is not None and not self._threads.close(PATIENCE):
            self._listener.warn(
                f"A sample was still running {PATIENCE:g} s after the loader was closed. Without "
                "workers it can't be stopped, so its thread is left behind."
            )

    def _ready(self) -> None:
        self._listener.worker_ready(0)
        self._listener.advance()

    def _done(self, job_id: int, result: Result, lap: _Lap) -> None:
        if lap is not None:
            self._listener.worker_spent(0, lap)
        self._listener.job_done(0, job_id, outcome_of(result))
        self._listener.advance()


class OneThread(_LocalExecutor):
    """Sync code at concurrency 1: whole jobs, in turn, on one thread."""

    def __init__(self, worker: LocalWorker) -> None:
        super().__init__(worker)
        self._stop = _StopObserver()

    async def start(self, listener: Listener) -> None:
        await super().start(listener)
        self._ready()

    def run(self, worker: int, job_id: int, job: Job) -> None:
        assert self._threads is not None
        self._threads.post(functools.partial(self._run, job_id, job))

    async def aclose(self) -> None:
        self._stop.wanted = True
        if self._threads is not None:
            self._threads.post(self._worker.close)
        await super().aclose()

    def _run(self, job_id: int, job: Job) -> None:
        if self._stop.wanted:
            return
        result, lap = self._worker.run_job(job, self._stop)
        if self._worker.initialised:
            call_on(self._loop, self._done, job_id, result, lap)
        else:
            self._stop.wanted = True
            call_on(self._loop, self._listener.fail, outcome_of(result).error)


class _LoopSession(LoopTask):
    """Runs the jobs for as long as the consumer keeps to one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.admitted = asyncio.Event()
        self.runner: ConcurrentRunner | None = None


class OnLoop(_LocalExecutor):
    """Samples that overlap, as tasks on a loop."""

    def __init__(self, worker: LocalWorker) -> None:
        super().__init__(worker)
        self._started = self._closed = False
        self._newest: _LoopSession | None = None
        self._serving: _LoopSession | None = None

    async def start(self, listener: Listener) -> None:
        await super().start(listener)
        self._started = True
        if self._newest is not None:
            self._switch(self._newest)

    def attend(self, loop: Any) -> None:
        old = self._newest
        if old is None or old.loop is not loop or (old.task is not None and old.task.cancelling()):
            self._newest = session = _LoopSession(loop)
            session.start(functools.partial(self._serve, session))
            if old is not None:
                old.stop()
            if self._closed:
                session.stop()
            elif self._started:
                call_on(self._loop, self._switch, session)

    def run(self, worker: int, job_id: int, job: Job) -> None:
        session = self._serving
        assert session is not None and session.runner is not None
        stopwatch = session.runner.stopwatch

        def done(result: Result) -> None:
            self._report(session, self._done, job_id, result, stopwatch.lap())

        call_on(session.loop, session.runner.submit, job, Arena(), done)

    async def aclose(self) -> None:
        self._closed = True
        if self._newest is not None:
            self._newest.stop()
        await self.settle()
        await super().aclose()

    async def settle(self) -> None:
        if self._newest is not None:
            await self._newest.settle()

    def _switch(self, session: _LoopSession) -> None:
        if session is self._serving or session.stopped:
            return
        if self._serving is not None:
            self._listener.worker_lost(0, None)
        self._serving = session
        call_on(session.loop, session.admitted.set)

    async def _serve(self, session: _LoopSession) -> None:
        await session.admitted.wait()
        worker = self._worker
        session.runner = ConcurrentRunner(worker.recipe, worker.info, self._threads, None)
        if not worker.initialised and (failure := await session.runner.initialise()) is not None:
            self._report(session, self._listener.fail, failure.for_consumer())
            return
        worker.initialised = True
        self._report(session, self._ready)
        await session.runner.serve()

    def _report(self, session: _LoopSession, function: Any, *args: Any) -> None:
        """Call ``function`` on the engine's loop, unless the jobs have moved on by then."""

        def report() -> None:
            if not session.stopped:
                function(*args)

        call_on(self._loop, report)
