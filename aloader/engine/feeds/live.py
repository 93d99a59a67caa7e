"""A live source as a feed: a reader fills a small buffer, and the engine cuts batches from it.

An async source is read by one task, on the consumer's loop, where its connections belong. A sync
one is read by a thread. Waiting for a batch touches neither, so cancelling that wait loses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import threading
import time
from collections import deque
from typing import Any

from aloader._util.threads import TURN, LoopTask, Waiters
from aloader.batch.copying import snapshot
from aloader.engine.engine import Engine
from aloader.errors import LoaderError, deliverable
from aloader.order.feed import Feed, Step
from aloader.order.live_order import LiveOrder
from aloader.order.sampler import SamplerPass

# Seconds that closing waits for a sync source. One that is waiting for its next item can't be
# interrupted, and that is no fault: its thread closes it when it returns.
_PATIENCE = 0.25
_END = object()


class LiveFeed(Feed):
    def __init__(
        self,
        order: LiveOrder,
        sampler_pass: SamplerPass,
        engine: Engine,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.sampler_pass = sampler_pass
        self.batch_size = self._size = order.batch_size
        self._order, self._engine = order, engine
        self._items: deque[tuple[float, Any]] = deque()
        self._space = Waiters()
        self._since = time.monotonic()  # When the source was last asked for an item.
        self._cut = sampler_pass.offset
        self._ended = self._stopped = False
        self._error: Exception | None = None
        self._task: LoopTask | None = None
        self._thread: threading.Thread | None = None
        if hasattr(order.source, "__aiter__"):
            self._task = LoopTask(loop)
            self._task.start(self._read_async, self._task_ended)
        else:
            self._thread = threading.Thread(target=self._read, name="aloader-source", daemon=True)
            self._thread.start()

    def next_step(self, idle: bool = True) -> Step | None:
        items, order = self._items, self._order
        ended = self._ended  # Read first: once it is true, `items` has all that it ever will.
        count = min(len(items), self._size)
        if count < self._size and not ended:
            if not count or order.max_wait is None:
                return None
            if not self._engine.driver.has_come(items[0][0] + order.max_wait):
                return None
        step = None
        if count == self._size or (count and not order.drop_last):
            step = order.step(
                self.sampler_pass.epoch, self._cut, [items.popleft()[1] for _ in range(count)]
            )
            self._cut += count
            self.sampler_pass.note(step)
            self._space.wake()
        if ended and (step is None or not items):
            self.exhausted = True
            self.sampler_pass.end(
                self._error or (None if self._cut or count else order.why_empty())
            )
        return step

    def attend(self, loop: Any) -> None:
        if self._task is not None and self._task.loop is not loop and not self._ended:
            raise LoaderError("an async source can be read only on the loop where that began")

    def stop(self) -> None:
        self._stopped = True
        self._space.wake()
        if self._task is not None:
            self._task.stop()

    async def settle(self) -> None:
        if self._task is not None:
            await self._task.settle()
        elif self._thread is not None and asyncio.get_running_loop() is self._engine.loop:
            self._thread.join(_PATIENCE)

    def _read(self) -> None:
        source = None
        try:
            source = self._order.open()
            while not self._stopped and (item := next(source, _END)) is not _END:
                self._add(item)
                while not self._may_go_on():
                    self._space.wait_blocking(self._may_go_on)
                    self._since = time.monotonic()
        except BaseException as error:
            self._fail(error)
        finally:
            if inspect.isgenerator(source):
                with contextlib.suppress(Exception):
                    source.close()
            self._end()

    async def _read_async(self) -> None:
        # Only cancellation stops this. Were it to see `stop` first, the cancellation would land
        # in the middle of the source's own clean-up.
        task, source, turn_ends = asyncio.current_task(), None, time.monotonic() + TURN
        assert task is not None
        try:
            source = self._order.open()
            while not task.cancelling() and (item := await anext(source, _END)) is not _END:
                if self._add(item) > turn_ends:  # The source may never really wait.
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + TURN
                while not self._has_room():
                    await self._space.wait(self._has_room)
                    self._since = time.monotonic()
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self._fail(_cancelled() if task.cancelling() else error)
        if inspect.isasyncgen(source):
            with contextlib.suppress(Exception):
                await source.aclose()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception() is not None:
            self._fail(_cancelled())
        if task.cancelling() and not self._stopped:
            self._order.cut_off = True
        self._end()

    def _add(self, item: Any) -> float:
        now = time.monotonic()
        self._items.append((now, snapshot(item)))
        self._engine.metrics.source += now - self._since
        self._since = now
        # The engine checks again after each batch, so it needs waking only at these two counts.
        count = len(self._items)
        if count == self._size or (count == 1 and self._order.max_wait is not None):
            self._engine.wake()
        return now

    def _may_go_on(self) -> bool:
        return self._stopped or self._has_room()

    def _has_room(self) -> bool:
        return len(self._items) < 2 * self._size

    def _fail(self, error: BaseException) -> None:
        self._error = deliverable(error, "while reading the source")

    def _end(self) -> None:
        self._ended = True
        self._engine.wake()


def _cancelled() -> LoaderError:
    return LoaderError("the task that read the source was cancelled, as when its event loop ends")
