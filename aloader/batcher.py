"""``Batcher``: single requests in, batches through the engine to a handler, single answers out."""

from __future__ import annotations

import asyncio
import inspect
import os
import time
from collections.abc import Callable
from typing import Any, Self

from aloader._util import checks
from aloader._util.threads import PATIENCE, ThreadPool, outlast
from aloader.batch.copying import snapshot
from aloader.batch.rows import split_rows
from aloader.batcher_stats import BatcherStats, RequestTotals
from aloader.config import assemble, check_config
from aloader.datasets.sources import SourceKind, is_async
from aloader.devices.choice import choose_device
from aloader.engine.engine import Engine
from aloader.engine.feeds.requests import RequestFeed
from aloader.engine.feeds.waiting import Request
from aloader.engine.outbox import Outbox
from aloader.errors import LoaderError, Overloaded, deliverable, is_interruption
from aloader.executors.base import Outcome
from aloader.executors.in_process import LocalWorker
from aloader.executors.ray.settings import RayWorkers
from aloader.order.feed import Step


class Batcher:
    """Gathers single requests into batches for a handler, and gives each caller its own row.

    Use it as ``async with Batcher(...) as batcher``, and ``await batcher.submit(item)``. Entering
    starts the workers and waits for them.

    Args:
        handler: Takes a batch, and returns a list, an array or a container of those, with one row
            for each item. It gets one batch at a time. An async one runs on your loop, and a sync
            one on a thread of its own.
        batch_size: The most items in a batch.
        length: Gives an item's number of tokens, so that items of like lengths share a batch. It
            runs in ``submit``, before the transform.
        max_tokens: With ``length``, the most that a batch's size times its longest length may be.
        max_wait: The most seconds that a request waits for others. Timers tick in milliseconds, so
            it can be one less. While the handler or every worker is busy, batches go on filling.
        max_pending: With this many requests unanswered, ``submit`` raises ``Overloaded`` at once.
        transform: From an item to a sample, sync or async. It runs in the worker.
        collate: From a list of samples to a batch.
        workers: Processes, as for ``Loader``, but not tuned. By default this rank's CPUs, up to 8.
        concurrency: Items in flight in each worker, as for ``Loader``.
        device: Where the handler gets its batches, as for ``Loader``.
        timeout: Seconds that the transform may take for an item, before its request gets
            ``WorkerTimeout``. A sync transform gets up to a quarter more, and is tried twice.
    """

    def __init__(
        self,
        handler: Callable[[Any], Any],
        *,
        batch_size: int,
        length: Callable[[Any], int] | None = None,
        max_tokens: int | None = None,
        max_wait: float = 0.005,
        max_pending: int = 1024,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
        workers: int | RayWorkers | None = None,
        concurrency: int | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"handler must be callable, not {handler!r}")
        self._handler = handler
        self._batch_size = checks.integer("batch_size", batch_size, 1)
        checks.function("length", length)
        if is_async(length):
            raise TypeError("length must be a sync function, and a quick one")
        if max_tokens is not None:
            max_tokens = checks.integer("max_tokens", max_tokens, 1)
            if length is None:
                raise ValueError("max_tokens needs length, a function of an item, such as len")
        self._length, self._max_tokens = length, max_tokens
        self._max_wait = checks.seconds("max_wait", max_wait)
        self._max_pending = checks.integer("max_pending", max_pending, 1)
        self._config = check_config(
            SourceKind.LIVE,
            None,
            transform=transform,
            collate=collate,
            workers=workers,
            concurrency=concurrency,
            ordered=False,
            serving=True,
            timeout=timeout,
        )
        self._device = None if device is None else choose_device(device)
        self._pending: set[Request] = set()
        self._totals = RequestTotals()
        self._refusal: Exception | None = LoaderError("use the batcher inside `async with`")
        self._engine: Engine | None = None
        self._thread: ThreadPool | None = None
        self._dispatcher: asyncio.Task[None] | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        """Start the workers, and wait until they are ready."""
        if self._engine is not None or self._closed:
            raise LoaderError("a batcher can be entered only once")
        config, self._loop = self._config, asyncio.get_running_loop()
        local = None if config.workers else LocalWorker(config.recipe)
        engine = self._engine = assemble(config, local, self._device, self._totals.metrics)
        seed = int.from_bytes(os.urandom(8))
        self._feed = RequestFeed(engine, self._batch_size, self._max_tokens, self._max_wait, seed)
        try:
            engine.start()
            outbox = engine.begin(self._feed)
            engine.attend(self._loop)
            await engine.wait_started()
            if not is_async(self._handler):
                self._thread = ThreadPool(1, "aloader-handler")
                if engine.copier is not None:
                    await self._thread.run(engine.copier.device.bind)
        except BaseException:
            await self.aclose()
            raise
        self._refusal, self._totals.opened = None, time.monotonic()
        self._dispatcher = asyncio.create_task(self._dispatch(engine, outbox))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def submit(self, item: Any) -> Any:
        """The handler's row for ``item``. An error of this item's own is raised here alone.

        Await it on the loop that entered the batcher.

        Args:
            item: One request. Its values are taken when this starts to run, so you may refill its
                arrays while it waits.
        """
        if self._refusal is not None:
            raise LoaderError(str(self._refusal)) from self._refusal.__cause__
        if asyncio.get_running_loop() is not self._loop:
            raise LoaderError("submit must be called on the loop that entered the batcher")
        if len(self._pending) >= self._max_pending:
            self._totals.overloaded += 1
            raise Overloaded(f"{self._max_pending} requests are waiting already (max_pending)")
        try:
            return await self._ask(item)
        except asyncio.CancelledError:
            self._totals.cancelled += 1
            raise
        except Exception:
            self._totals.failed += 1
            raise

    def stats(self) -> BatcherStats:
        """Totals so far. Any thread may call it, also after closing."""
        return self._totals.summarise(len(self._pending))

    async def _ask(self, item: Any) -> Any:
        length = self._length_of(item)
        request = Request(snapshot(item), self._loop.create_future(), length)
        self._pending.add(request)
        self._feed.add(request)
        try:
            row = await request.answer
            self._totals.answered(request)
            return row
        finally:
            self._pending.discard(request)
            if request.answer.cancelled():
                self._feed.withdraw(request)
            del request  # An error's traceback holds this frame, and the request holds the error.

    def _length_of(self, item: Any) -> int:
        if self._length is None:
            return 0
        length = checks.integer("length(item)", self._length(item), 0)
        if self._max_tokens is not None and length > self._max_tokens:
            raise ValueError(
                f"the item has {length} tokens, which is more than max_tokens={self._max_tokens}. "
                "Shorten it, or raise max_tokens."
            )
        return length

    async def aclose(self) -> None:
        """Refuse new requests, answer the accepted ones, and stop the workers.

        If this is cancelled, the requests still unanswered get an error instead. The workers are
        stopped all the same, and then the cancellation is raised.
        """
        self._closed, self._refusal = True, LoaderError("the batcher is closed")
        if self._engine is None:
            return
        try:
            self._feed.hurry()
            if self._pending:
                await asyncio.wait([request.answer for request in self._pending])
        finally:
            self._totals.closed = self._totals.closed or time.monotonic()
            self._refuse(self._refusal)
            await outlast(self._release(self._engine))
        self._engine.issue_warnings()

    async def _release(self, engine: Engine) -> None:
        try:
            if self._dispatcher is not None:
                self._dispatcher.cancel()
                await asyncio.wait([self._dispatcher], timeout=PATIENCE)
            # The handler may still be using a batch on the device, so it goes before the stream.
            if self._thread is not None and not await self._thread.aclose(PATIENCE):
                engine.warn(f"The handler was still running {PATIENCE:g} s after closing.")
        finally:
            await engine.aclose()

    async def _dispatch(self, engine: Engine, outbox: Outbox) -> None:
        reason: Exception = LoaderError("the batcher's task was cancelled")
        try:
            while outbox.ready or not outbox.ended:
                await (asyncio.sleep(0) if outbox.ready else outbox.wait())
                if outbox.ready:
                    self._feed.handling = True
                    step, outcome = outbox.ready.popleft()
                    engine.poke()
                    await self._answer(engine, step, outcome)
                    del step, outcome
                    self._feed.handled()
                    engine.issue_warnings()
            reason = outbox.error or reason
        except Exception as error:
            reason = error
        finally:
            self._refuse(reason)

    async def _answer(self, engine: Engine, step: Step, outcome: Outcome) -> None:
        requests: list[Request] = step.tag
        if outcome.report is not None:
            for place, error in outcome.report.failures.items():
                _fail([requests[place]], error)
        if outcome.error is not None:
            _fail(requests, outcome.error)
            return
        for places, batch in zip(outcome.report.groups, outcome.batch, strict=True):
            group = [requests[place] for place in places]
            if all(request.answer.done() for request in group):
                continue
            self._totals.batched(group)
            began = time.perf_counter()
            try:
                rows = await self._handle(engine, batch, len(group))
            except BaseException as error:
                task = asyncio.current_task()
                if is_interruption(error) or (task and task.cancelling()):
                    raise
                _fail(group, deliverable(error, "in the batcher's handler"))
            else:
                for request, row in zip(group, rows, strict=True):
                    if not request.answer.done():
                        request.answer.set_result(row)
            self._totals.handler_seconds += time.perf_counter() - began

    async def _handle(self, engine: Engine, batch: Any, count: int) -> list[Any]:
        def call() -> Any:
            result = self._handler(engine.copier.hand_over(batch) if engine.copier else batch)
            return result if inspect.isawaitable(result) else split_rows(result, count)

        result = call() if self._thread is None else await self._thread.run(call)
        return split_rows(await result, count) if inspect.isawaitable(result) else result

    def _refuse(self, reason: Exception) -> None:
        self._refusal = self._refusal or reason
        _fail(list(self._pending), reason)


def _fail(requests: list[Request], error: Exception) -> None:
    for request in requests:
        if not request.answer.done():
            request.answer.set_exception(error)
