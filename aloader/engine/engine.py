"""The engine: an event loop on a thread of its own, which drives the scheduler and the executor.

On its own thread, it keeps loading while the consumer blocks, outlives any one ``asyncio.run``,
serves sync code in the same way as async code, and closes in one order whoever asks: no one can
cancel it. It holds no reference to its loader, so dropping the loader can close it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import warnings
from collections import deque
from typing import Any

from aloader.devices.copier import AHEAD, Copier, Copy
from aloader.engine import exits
from aloader.engine.loop import EngineLoop
from aloader.engine.outbox import Outbox
from aloader.engine.scheduler import Feed, Scheduler
from aloader.errors import LoaderError, WorkerDied
from aloader.memory.mapping import Segment
from aloader.order.sampler import Step
from aloader.threads import PATIENCE, Threads, call_on, resolve
from aloader.workers.executor import Executor, Outcome
from aloader.workers.failures import name_samples


class Engine:
    def __init__(self, executor: Executor, scheduler: Scheduler, copier: Copier | None) -> None:
        self.executor, self.copier = executor, copier
        self.warnings: deque[str] = deque()
        """For the consumer to issue: its filters may turn one into an exception."""
        self.inherited = False
        """Whether this is a forked child's copy, which has no thread and owns nothing."""
        self.loop = EngineLoop()
        self.loop.set_debug(False)
        self.loop.set_exception_handler(self._unexpected)
        self._scheduler = scheduler
        self._stop: asyncio.Future[None] = self.loop.create_future()
        self._running = self._stopping = self._unattended = False
        self._error: Exception | None = None
        self._outbox = Outbox()  # The one that the scheduler's pass fills.
        self._newest = self._outbox  # The one that the consumer waits on.
        self._closed = Outbox()
        self._feed: Feed | None = None
        self._reader: Threads | None = None
        self._poked = False
        self._stall: asyncio.TimerHandle | None = None
        self._thread = threading.Thread(target=self._run, name="aloader-engine", daemon=True)

    # From any thread.

    def start(self) -> None:
        exits.register(self)
        self._thread.start()

    def begin(self, feed: Feed | None) -> Outbox:
        """Start a pass in place of the last one. Without a feed, its batches come by ``offer``."""
        old, outbox = self._newest, Outbox()
        self._newest, self._feed = outbox, feed
        old.end()
        call_on(self.loop, self._begin, feed, outbox)
        if self._error is not None:
            outbox.end(self._error)
        return outbox

    def offer(self, step: Step, outcome: Outcome) -> None:
        """Take a batch that the consumer made itself, to copy it to the device."""
        call_on(self.loop, self._offered, step, outcome)

    def poke(self) -> None:
        """The consumer has taken a batch, so there may be room for another job."""
        if self.copier is not None:
            self.copier.admit()
        if not self._poked:
            try:
                self._poked = True
                call_on(self.loop, self.advance)
            except BaseException:  # A Ctrl-C between those two lines must not stall the engine.
                self._poked = False
                raise

    def wake(self) -> None:
        """The feed has something new."""
        call_on(self.loop, self.advance)

    def wants(self, feed: Feed) -> bool:
        return feed is self._feed and not self._stopping

    def request_close(self) -> None:
        """Takes no lock and doesn't wait, so that a finaliser may call it."""
        if not self.inherited:
            self._stopping = True
            call_on(self.loop, self.fail, LoaderError("the loader is closed"))

    def abandon(self) -> None:
        """``request_close``, where no one will wait for it or issue its warnings."""
        self._unattended = True
        self.request_close()

    def issue_warnings(self, stacklevel: int) -> None:
        while self.warnings:
            with contextlib.suppress(IndexError):
                warnings.warn(self.warnings.popleft(), stacklevel=stacklevel + 1)

    def join(self) -> None:
        """Wait until closed. A Ctrl-C meanwhile is raised afterwards."""
        if self.inherited or self._thread.ident in (None, threading.get_ident()):
            return
        try:
            while not self._closed.ended:
                self._closed.wait_blocking()
        finally:
            self._thread.join()

    async def wait_closed(self) -> None:
        """Wait until closed. A cancellation meanwhile is raised afterwards."""
        cancelled = None
        while not (self._closed.ended or self.inherited):
            try:
                await self._closed.wait()
            except asyncio.CancelledError as error:
                cancelled = error
        self.join()
        if cancelled is not None:
            raise cancelled

    # On the engine's thread.

    def reader(self) -> Threads:
        """The one thread for feeds' blocking code, so that two passes never run it at once."""
        if self._reader is None:
            self._reader = Threads(1, "aloader-reader")
        return self._reader

    def _run(self) -> None:
        try:
            self.loop.run_until_complete(self._main())
        finally:
            self.loop.close()
            if self._unattended:
                with contextlib.suppress(Warning):
                    self.issue_warnings(1)
            exits.unregister(self)
            self._closed.end()

    async def _main(self) -> None:
        try:
            if self.copier is not None:
                opening = self.copier.open(self.warn, lambda: len(self._outbox.ready))
                await asyncio.wait([opening, self._stop], return_when=asyncio.FIRST_COMPLETED)
                if opening.done():
                    opening.result()
                    exits.register(self)  # Again, to go before the hooks of what has just opened.
            if not self._stopping:
                self._running = True
                await self.executor.start(self)
                self.advance()
            await self._stop
        except BaseException as error:
            self.fail(error if isinstance(error, Exception) else LoaderError(repr(error)))
        # Closing, in order. Since `fail`, no job has been issued and none is wanted.
        if self.copier is not None:
            self._outbox.ready.clear()
            await self.copier.aclose()
        await self.executor.aclose()
        if self._reader is not None and not self._reader.close(PATIENCE):
            self.warn(f"The sampler was still running {PATIENCE:g} s after the loader was closed.")
        await asyncio.sleep(0)  # Transports finish closing in a callback.

    def _begin(self, feed: Feed | None, outbox: Outbox) -> None:
        if self.copier is not None:
            self.copier.withdraw()
        self._outbox.ready.clear()
        self._outbox = outbox
        self._scheduler.begin(feed)
        self.advance()

    def _offered(self, step: Step, outcome: Outcome) -> None:
        self._scheduler.due.append((step, outcome))
        self.advance()

    def _start_copies(self, copier: Copier) -> None:
        due, outbox = self._scheduler.due, self._outbox
        while due:
            step, outcome = due.popleft()
            copy = Copy(outcome.batch, outcome.slab, outcome.error)
            copier.start(copy, functools.partial(self._copied, outbox, step, copy))

    def _copied(self, outbox: Outbox, step: Step, copy: Copy) -> None:
        if outbox is self._outbox and not self._stopping:
            outbox.ready.append((step, Outcome(copy.batch, copy.error)))
        self.advance()

    def _widen(self) -> None:
        """A worker has idled for longer than it costs to give it room."""
        self._stall = None
        self._scheduler.widen()
        self.advance()

    def _unexpected(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # Only a failed callback is ours for certain: the user's async code may run here too.
        if "handle" not in context or self._error is not None:
            loop.default_exception_handler(context)
            return
        error = LoaderError(f"the loader's engine failed: {context.get('exception')!r}")
        error.__cause__ = context.get("exception")
        self.fail(error)

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity

    def worker_ready(self, worker: int) -> None:
        self._scheduler.worker_ready(worker)

    def job_done(self, worker: int, job_id: int, outcome: Outcome) -> None:
        self._scheduler.job_done(worker, job_id, outcome)

    def worker_lost(self, worker: int, how: str | None) -> None:
        for job_id, step, was_running in self._scheduler.worker_lost(worker):
            if how is not None and was_running:
                error = WorkerDied(f"{how} while it held the batch of {name_samples(step.job)}")
                self._scheduler.settle(job_id, Outcome(error=error))
            else:
                self._scheduler.run_again(job_id)

    def slab_retired(self, slab: Segment) -> None:
        if self.copier is not None:
            self.copier.retire(slab)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def fail(self, error: Exception) -> None:
        if self._error is None:
            self._stopping, self._error = True, error
            self._scheduler.begin(None)
            self._newest.end(error)
            resolve(self._stop)

    def advance(self) -> None:
        self._poked = False
        if self._stopping or not self._running:
            return
        scheduler, outbox, copier = self._scheduler, self._outbox, self.copier
        if copier is not None:
            self._start_copies(copier)
        else:
            while scheduler.due:
                outbox.ready.append(scheduler.due.popleft())
        waiting = len(outbox.ready)
        if copier is not None:  # Those that the device has room for don't count against prefetch.
            waiting = max(0, waiting + copier.pending - AHEAD)
        for worker, job_id, step in scheduler.assign(waiting):
            self.executor.run(worker, job_id, step.job)
        self.executor.flush()
        if scheduler.stocked and copier is None:
            self._poked = True  # The next reply is soon enough to see what the consumer has taken.
        if scheduler.stalled and self._stall is None:
            self._stall = self.loop.call_later(self.executor.cost_of_room(), self._widen)
        elif self._stall is not None and not scheduler.stalled:
            self._stall.cancel()
            self._stall = None
        if scheduler.drained and not (copier and copier.pending):
            outbox.end()
        elif outbox.ready:
            outbox.wake()
