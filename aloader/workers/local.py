"""The loader's own process as its one worker (``workers=0``).

Sync code runs on helper threads. Async code runs on the consumer's loop, where the user's sessions
and connections belong, or on the engine's loop if the consumer has none. If the consumer's loop
ends, the jobs on it are run again on its next one.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import threading
from typing import Any

from aloader.batch.layout import Arena
from aloader.context import Job, WorkerInfo
from aloader.threads import PATIENCE, Threads, call_on
from aloader.workers import runner
from aloader.workers.executor import Executor, Listener, Outcome
from aloader.workers.failures import Failure
from aloader.workers.overlap import Overlap
from aloader.workers.recipe import Recipe, samples_await


class LocalWorker:
    """The identity that outlasts executors: ``worker_init`` runs once, whoever comes first."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.info = WorkerInfo(0, 1, recipe.dataset)
        self.initialised = False
        self._turn = threading.RLock()

    @property
    def runs_in_turn(self) -> bool:
        return self.recipe.concurrency == 1 and not self.recipe.awaits

    def run_job(self, job: Job, stop: threading.Event | None = None) -> Any:
        # The caller's thread may get here while a helper thread has an abandoned pass's job.
        with self._turn:
            if not self.initialised:
                runner.initialise(self.recipe, self.info)
                self.initialised = True
            return runner.run_job(self.recipe, job, self.info, Arena(), stop)


class _LocalExecutor(Executor):
    def __init__(self, worker: LocalWorker) -> None:
        self._worker = worker
        self._threads: Threads | None = None

    async def start(self, listener: Listener) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        recipe = self._worker.recipe
        count = 1 if samples_await(recipe.dataset, recipe.transform) else recipe.concurrency
        self._threads = Threads(count, "aloader-sample")

    async def aclose(self) -> None:
        if self._threads is not None and not self._threads.close(PATIENCE):
            self._listener.warn(
                f"A sample was still running {PATIENCE:g} s after the loader was closed. With "
                "workers=0 it can't be stopped, so its thread is left behind."
            )

    def _ready(self) -> None:
        self._listener.worker_ready(0)
        self._listener.advance()

    def _done(self, job_id: int, batch: Any, failure: Failure | None) -> None:
        self._listener.job_done(0, job_id, Outcome(batch, failure and failure.for_consumer()))
        self._listener.advance()


class OneThread(_LocalExecutor):
    """Sync code at concurrency 1: whole jobs, in turn, on one thread."""

    def __init__(self, worker: LocalWorker) -> None:
        super().__init__(worker)
        self._stop = threading.Event()

    async def start(self, listener: Listener) -> None:
        await super().start(listener)
        self._ready()

    def run(self, worker: int, job_id: int, job: Job) -> None:
        assert self._threads is not None
        self._threads.submit(functools.partial(self._run, job_id, job))

    async def aclose(self) -> None:
        self._stop.set()
        await super().aclose()

    def _run(self, job_id: int, job: Job) -> None:
        try:
            if not self._stop.is_set():
                call_on(self._loop, self._done, job_id, self._worker.run_job(job, self._stop), None)
        except Failure as failure:
            if self._worker.initialised:
                call_on(self._loop, self._done, job_id, None, failure)
            else:
                self._stop.set()
                call_on(self._loop, self._listener.fail, failure.for_consumer())


class _Guest:
    """The jobs' stay on one loop. It ends when that loop cancels it, or when ``stop`` does."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.task: asyncio.Task[None] | None = None
        self.admitted = asyncio.Event()
        self.overlap: Overlap | None = None
        self.stopped = False

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            if self.task is not None:
                call_on(self.loop, self.task.cancel)


class OnLoop(_LocalExecutor):
    """Samples that overlap, as tasks on a loop."""

    def __init__(self, worker: LocalWorker) -> None:
        super().__init__(worker)
        self._started = self._closed = False
        self._newest: _Guest | None = None
        self._serving: _Guest | None = None

    async def start(self, listener: Listener) -> None:
        await super().start(listener)
        self._started = True
        if self._newest is not None:
            self._switch(self._newest)

    def attend(self, loop: asyncio.AbstractEventLoop) -> None:
        """From the consumer's thread, before each batch: run the jobs on ``loop``."""
        old = self._newest
        if old is None or old.loop is not loop or (old.task is not None and old.task.cancelling()):
            self._newest = guest = _Guest(loop)
            if asyncio._get_running_loop() is loop:
                # At once: a task made after `asyncio.run` has cancelled the others would never end.
                self._arrive(guest)
            else:
                call_on(loop, self._arrive, guest)
            if old is not None:
                old.stop()
            if self._closed:
                guest.stop()
            elif self._started:
                call_on(self._loop, self._switch, guest)

    def run(self, worker: int, job_id: int, job: Job) -> None:
        guest = self._serving
        assert guest is not None and guest.overlap is not None

        def done(batch: Any, failure: Failure | None) -> None:
            self._report(guest, self._done, job_id, batch, failure)

        call_on(guest.loop, guest.overlap.submit, job, Arena(), done)

    async def aclose(self) -> None:
        self._closed = True
        if self._newest is not None:
            self._newest.stop()
            await self.settle()
        await super().aclose()

    async def settle(self) -> None:
        """After closing, wait for the samples' tasks, if they are on the caller's loop."""
        guest = self._newest
        if guest is not None and guest.task and guest.loop is asyncio.get_running_loop():
            await asyncio.wait([guest.task], timeout=PATIENCE)

    def _switch(self, guest: _Guest) -> None:
        if guest is self._serving or guest.stopped:
            return
        if self._serving is not None:
            self._listener.worker_lost(0, None)
        self._serving = guest
        call_on(guest.loop, guest.admitted.set)

    def _arrive(self, guest: _Guest) -> None:
        if not guest.stopped:
            guest.task = asyncio.create_task(self._serve(guest), context=contextvars.Context())

    async def _serve(self, guest: _Guest) -> None:
        if guest.stopped:
            return
        await guest.admitted.wait()
        worker = self._worker
        guest.overlap = Overlap(worker.recipe, worker.info, self._threads, own_loop=False)
        try:
            if not worker.initialised:
                await guest.overlap.initialise()
                worker.initialised = True
        except Failure as failure:
            self._report(guest, self._listener.fail, failure.for_consumer())
        else:
            self._report(guest, self._ready)
            await guest.overlap.serve()

    def _report(self, guest: _Guest, function: Any, *args: Any) -> None:
        """Call ``function`` on the engine's loop, unless the jobs have moved on by then."""

        def report() -> None:
            if not guest.stopped:
                function(*args)

        call_on(self._loop, report)
