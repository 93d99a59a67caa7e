"""The engine: an event loop on a thread of its own, from its start to its close.

On its own thread, it keeps loading while the consumer blocks, outlives any one ``asyncio.run``,
serves sync code in the same way as async code, and closes in one order whoever asks: no one can
cancel it. It holds no reference to its loader, so dropping the loader can close it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from aloader._util.threads import PATIENCE, ThreadPool, call_on, resolve, wait_out
from aloader.devices.copier import Copier
from aloader.engine import shutdown
from aloader.engine.driver import Driver
from aloader.engine.metrics import Metrics
from aloader.engine.outbox import Outbox
from aloader.engine.recovery import Recovery
from aloader.engine.scheduler import Scheduler
from aloader.engine.tuner import Tuner
from aloader.errors import LoaderError, summary, warn
from aloader.executors.base import Executor, Outcome
from aloader.executors.launch.loop import EngineLoop
from aloader.memory import shortage
from aloader.order.feed import Feed, Step

_LOOP_DESCRIPTORS = 3


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        with contextlib.ExitStack() as stack:  # Check first: a half-made loop prints errors.
            for _ in range(_LOOP_DESCRIPTORS):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return EngineLoop()
    except OSError as error:
        why = shortage.explain(error, _LOOP_DESCRIPTORS)
        raise LoaderError(f"could not start the loader: {why}") from error


class Engine:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        copier: Copier | None,
        timeout: float | None,
        recovery: Recovery,
        metrics: Metrics,
        tuner: Tuner | None = None,
    ) -> None:
        self.executor, self.copier, self.metrics = executor, copier, metrics
        self.warnings: deque[str] = deque()
        """The consumer's thread issues these, since a filter may turn one into an exception."""
        self.inherited = False
        """Whether this is a forked child's copy, which has no thread and owns nothing."""
        self.loop = _new_loop()
        self.loop.set_debug(False)
        self.loop.set_exception_handler(self._unexpected)
        self.warn = self.warnings.append
        parts = executor, scheduler, copier, timeout, recovery, metrics
        self.driver = Driver(*parts, warn=self.warn, fail=self._fail, tuner=tuner)
        self._stop: asyncio.Future[None] = self.loop.create_future()
        self._unattended = False
        self._error: Exception | None = None
        self._feed: Feed | None = None
        self._newest = Outbox()  # The latest pass's. The driver gets it a moment later.
        self._closed = Outbox()
        self._reader: ThreadPool | None = None
        self._when_closed: Callable[[], object] = int
        self._thread = threading.Thread(target=self._run, name="aloader-engine", daemon=True)

    # From any thread.

    def start(self, owner: object = None) -> None:
        """If ``owner`` is dropped while this runs, it closes."""
        if owner is not None:
            finalizer = weakref.finalize(owner, self.abandon)
            finalizer.atexit = False
            self._when_closed = finalizer.detach
        shutdown.register(self)
        self._thread.start()

    def begin(self, feed: Feed | None) -> Outbox:
        """Start a pass in place of the last one. Without a feed, its batches come by ``offer``."""
        if self._feed is not None:
            if feed is self._feed:
                return self._newest  # It goes on, with all that it has read ahead.
            self._feed.stop()
        old, outbox = self._newest, Outbox()
        self._newest, self._feed = outbox, feed
        old.end()
        call_on(self.loop, self.driver.begin, feed, outbox)
        if self._error is not None:
            self._end_pass(self._error)
        return outbox

    def offer(self, step: Step, outcome: Outcome) -> None:
        """Take a batch that the consumer made itself, to copy it to the device."""
        call_on(self.loop, self.driver.offer, step, outcome)

    def poke(self) -> None:
        """The consumer has taken a batch, so there may be room for another job."""
        if self.copier is not None:
            self.copier.admit()
        driver = self.driver
        if not driver.will_advance and len(driver.outbox.ready) <= driver.room_below:
            try:
                driver.will_advance = True
                call_on(self.loop, driver.advance)
            except BaseException:  # A Ctrl-C between those two lines must not stall the engine.
                driver.will_advance = False
                raise

    def wake(self) -> None:
        """The feed has something new."""
        call_on(self.loop, self.driver.advance)

    def attend(self, loop: asyncio.AbstractEventLoop) -> None:
        """Before each batch: say which loop the user's async code in this process is to use."""
        self.executor.attend(loop)
        if self._feed is not None:
            self._feed.attend(loop)

    async def wait_started(self) -> None:
        """Wait until every worker is ready, or raise why one never will be."""
        while not self.driver.started.ended:
            await self.driver.started.wait()
        if self.driver.started.error is not None:
            raise self.driver.started.error

    @property
    def has_failed(self) -> bool:
        """Or has been asked to close."""
        return self.driver.stopping

    def request_close(self) -> None:
        """Takes no lock and doesn't wait, so that a finaliser may call it."""
        if not self.inherited:
            self.driver.stopping = True
            call_on(self.loop, self._fail, LoaderError("the loader is closed"))

    def abandon(self) -> None:
        """``request_close``, where no one will wait for it or issue its warnings."""
        self._unattended = True
        self.request_close()

    def issue_warnings(self) -> None:
        while self.warnings:
            with contextlib.suppress(IndexError):
                warn(self.warnings.popleft())

    def join(self) -> None:
        """Wait until closed. A Ctrl-C meanwhile is raised afterwards."""
        if self.inherited or self._thread.ident in (None, threading.get_ident()):
            return
        try:
            while not self._closed.ended:
                self._closed.wait_blocking()
        finally:
            self._thread.join()

    async def aclose(self) -> None:
        """Close, and wait until closed. A cancellation meanwhile is raised afterwards."""
        self.request_close()
        cancelled = await wait_out(lambda: self._closed.ended or self.inherited, self._closed.wait)
        self.join()
        if cancelled is not None:
            raise cancelled
        if not self.inherited:
            await self.executor.settle()
            if self._feed is not None:
                await self._feed.settle()

    def _end_pass(self, error: Exception) -> None:
        if self._feed is not None:
            self._feed.stop()
        self._newest.end(error)

    # On the engine's thread.

    def reader(self) -> ThreadPool:
        """The one thread for feeds' blocking code, so that two passes never run it at once."""
        if self._reader is None:
            self._reader = ThreadPool(1, "aloader-reader")
        return self._reader

    def _run(self) -> None:
        try:
            self.loop.run_until_complete(self._main())
        except Exception as error:
            self.warn(f"Closing the loader failed in part: {summary(error)}")
        finally:
            self.loop.close()
            self.metrics.write_trace()
            if self._unattended:
                with contextlib.suppress(Warning):
                    self.issue_warnings()
            shutdown.unregister(self)
            self._when_closed()
            self._closed.end()

    async def _main(self) -> None:
        try:
            if self.copier is not None:
                opening = self.copier.open(self.warn, lambda: len(self.driver.outbox.ready))
                await asyncio.wait([opening, self._stop], return_when=asyncio.FIRST_COMPLETED)
                if opening.done():
                    opening.result()
                    shutdown.register(self)  # Again, to run before the device's own exit hooks.
            if not self.driver.stopping:
                self.driver.running = True
                await self.executor.start(self.driver)
                self.driver.advance()
            await self._stop
        except BaseException as error:
            self._fail(error if isinstance(error, Exception) else LoaderError(repr(error)))
        finally:
            await self._close()

    async def _close(self) -> None:
        """In this order. Since ``_fail``, no job has been issued and none is wanted."""
        try:
            if self.copier is not None:
                await self.copier.aclose()
        finally:
            try:
                await self.executor.aclose()
            finally:
                if self._feed is not None:
                    await self._feed.settle()
                if self._reader is not None and not self._reader.close(PATIENCE):
                    self.warn(
                        f"The sampler was still running {PATIENCE:g} s after the loader closed."
                    )
                await asyncio.sleep(0)  # Transports finish closing in a callback.

    def _unexpected(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The user's async code may run here too, so only a failed callback is surely our error.
        if "handle" not in context or self._error is not None:
            loop.default_exception_handler(context)
            return
        error = LoaderError(f"the loader's engine failed: {context.get('exception')!r}")
        error.__cause__ = context.get("exception")
        self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self._error is None:
            self.driver.stopping, self._error = True, error
            self.driver.begin(None, Outbox())
            self._end_pass(error)
            self.driver.started.end(error)
            resolve(self._stop)
