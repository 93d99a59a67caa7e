"""The one copier behind every back end. It runs on the engine's loop, with two helper threads.

- A batch's host memory is kept, and so its slab stays leased, until its event is done.
- Stages run between a batch's copies and its event, so all that follows holds for their work too.
- Batches come out in the order in which they went in, errors included.
- At most ``AHEAD`` batches are on the device or on their way there, and not yet delivered.
- Closing waits for every copy, then unpins, then releases the stream. Whatever a copy may still be
  reading after the deadline is never unpinned, unmapped or freed.

Under a consumer that runs Python, every thread that wakes waits 5 ms for the GIL. So the way from
a batch being taken to the next copy being enqueued doesn't pass through the engine's loop: batches
queue here, and the consumer wakes the enqueuing thread itself.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from aloader._util.threads import ThreadPool, call_on, holding, resolve
from aloader.batch import tree
from aloader.devices.base import STAYS, Device, Event, Stream
from aloader.devices.stages import Arrived, Stage, hand_over, run_stages
from aloader.errors import LoaderError, deliverable, summary
from aloader.memory.mapping import Segment

AHEAD = 3
DEADLINE = 30.0
"""Seconds that closing waits for the device."""


class Released(Exception):
    """The stream was released before the batch could be handed over."""


@dataclass(eq=False, slots=True)
class Copy:
    """One batch on its way."""

    batch: Any
    """On the host at first, and then with ``Arrived`` in the place of each array."""
    slab: Segment | None
    error: Exception | None
    sources: list[Any] = field(default_factory=list)
    event: Event | None = None
    began: float = 0.0
    ended: float = 0.0


class Copier:
    def __init__(self, device: Device, stages: Sequence[Stage]) -> None:
        self.device, self._stages = device, stages
        self._stream: Stream | None = None
        self._threads: list[ThreadPool] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._queued: deque[tuple[Copy, asyncio.Future[None]]] = deque()
        self._in_flight: set[Copy] = set()
        self._handing_over = threading.RLock()
        self._released = False
        # These belong to the thread that enqueues.
        self._pinned: dict[Segment, np.ndarray] = {}
        self._pinning = True
        self._unfenced: list[Any] = []  # What copies may be reading that no event covers yet.

    @property
    def pending(self) -> int:
        """Batches that are queued or in flight."""
        return len(self._tasks)

    def open(self, warn: Callable[[str], None], arrived: Callable[[], int]) -> asyncio.Task[None]:
        """Begin opening the stream. Both functions may be called on any thread.

        ``arrived`` counts the batches that have been copied and wait for the consumer.
        """
        self._warn, self._arrived = warn, arrived
        self._loop = asyncio.get_running_loop()
        self._threads.append(ThreadPool(1, "aloader-copy"))
        self._threads.append(ThreadPool(1, "aloader-event"))
        self._enqueuer, self._waiter = self._threads
        self._opening = asyncio.create_task(self._open())
        return self._opening

    def start(self, copy: Copy, done: Callable[[], None]) -> None:
        """Call ``done`` once ``copy`` has arrived, failed or been withdrawn, on an open stream."""
        ended = self._loop.create_future()
        self._tasks.add(asyncio.create_task(self._await_end(copy, ended, done)))
        self._queued.append((copy, ended))
        self.admit()

    def admit(self) -> None:
        """From any thread: there may be room for another batch on the device."""
        if self._queued and self._has_room():
            self._enqueuer.post(self._enqueue_while_room)

    def withdraw(self) -> None:
        """No one wants the batches so far, so copy none that hasn't begun."""
        while (queued := self._next_queued()) is not None:
            resolve(queued[1])

    def retire(self, slab: Segment) -> None:
        """The slab is no longer in use, so no copy from it is in flight."""
        if not self._released:
            self._enqueuer.post(lambda: self._unpin(slab))

    def hand_over(self, batch: Any) -> Any:
        """In the consumer's thread: a copied batch, as the consumer is to have it."""
        return holding(self._handing_over, self._hand_over, batch)

    def _hand_over(self, batch: Any) -> Any:
        stream = self._stream
        if self._released or stream is None:
            raise Released
        return hand_over(batch, stream)

    async def aclose(self) -> None:
        with self._handing_over:
            self._released = True
        if not self._threads:
            return
        self.withdraw()
        closing = asyncio.create_task(self._close())
        await asyncio.wait([closing], timeout=DEADLINE)
        if not (finished := closing.done()):
            what = "copy" if self._in_flight else "call"
            self._leak(f"A {what} to the device had not ended {DEADLINE:g} s after closing began")
            unfinished = [closing, self._opening, *self._tasks]
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)
        elif (error := closing.exception()) is not None:
            self._leak(f"Closing the device failed ({summary(error)})")
        for threads in self._threads:
            threads.close(DEADLINE if finished else 0)

    async def _open(self) -> None:
        try:
            await self._waiter.run(self.device.bind)
            await self._enqueuer.run(self.device.bind)
            self._stream = await self._enqueuer.run(self.device.open_stream)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A SystemExit would stop the loop, with nothing closed.
            message = f"could not open the device {self.device!r}: {summary(error)}"
            raise LoaderError(message) from error

    async def _drain(self) -> None:
        await asyncio.wait([self._opening, *self._tasks])

    async def _close(self) -> None:
        await self._drain()
        if self._opening.exception() is not None or (stream := self._stream) is None:
            return
        if self._unfenced:
            self._in_flight.add(fence := Copy(None, None, None))
            await self._enqueuer.run(self._record, stream, fence)
            await self._waiter.run(self._wait, fence)
            self._in_flight.remove(fence)
        if self._unfenced:
            self._leak("The device could not tell whether its last copies had ended")
            return
        for stage in self._stages:
            await self._enqueuer.run(self._attempt, "release a stage", stage.close)
        for slab in await self._enqueuer.run(self._pinned.copy):
            await self._enqueuer.run(self._unpin, slab)
        await self._enqueuer.run(self._attempt, "release its stream", stream.close)
        self._stream = None

    async def _await_end(
        self, copy: Copy, ended: asyncio.Future[None], done: Callable[[], None]
    ) -> None:
        await ended  # Cancelled only at the deadline, which leaves the copy in flight for good.
        self._tasks.discard(asyncio.current_task())
        done()
        # An error's traceback reaches `copy`, and later the loader, which a cycle would keep open.
        copy.batch = copy.error = None
        self._in_flight.discard(copy)
        self.admit()

    def _has_room(self) -> bool:
        # A batch counts as arrived before it stops being in flight, so this order misses none.
        return len(self._in_flight) + self._arrived() < AHEAD

    def _next_queued(self) -> tuple[Copy, asyncio.Future[None]] | None:
        try:
            return self._queued.popleft()
        except IndexError:
            return None

    def _leak(self, why: str) -> None:
        keep_for_ever(self)
        self._warn(f"{why}. Its stream and the memory that it reads are left allocated.")

    # On the helper threads.

    def _enqueue_while_room(self) -> None:
        while self._has_room() and (queued := self._next_queued()) is not None:
            self._in_flight.add(queued[0])
            queued[0].began = perf_counter()
            self._enqueue(queued[0])
            self._waiter.post(functools.partial(self._wait_and_report, *queued))

    def _enqueue(self, copy: Copy) -> None:
        stream = self._stream
        assert stream is not None
        if copy.error is not None:
            return
        sources = self._unfenced
        path: list[Any] = []
        try:
            if sources:  # A stream that can't record takes no more copies, which would pile up.
                sources.append(stream.record())
            self._pin(stream, copy.slab)
            copy.batch = _move(copy.batch, stream, sources, path)
        except BaseException as error:
            field = "".join(tree.step(*at) for at in path)
            _fail(copy, error, f"while copying the batch{field} to the device")
        if self._stages and copy.batch is not None:
            try:
                copy.batch = run_stages(self._stages, copy.batch, stream, sources)
            except BaseException as error:
                _fail(copy, error, "while transforming the batch on the device")
        self._record(stream, copy)

    def _record(self, stream: Stream, copy: Copy) -> None:
        try:
            copy.event = stream.record()
        except BaseException as error:
            _fail(copy, error)
        else:
            copy.sources, self._unfenced = self._unfenced, []

    def _wait_and_report(self, copy: Copy, ended: asyncio.Future[None]) -> None:
        self._wait(copy)
        copy.ended = perf_counter()
        call_on(self._loop, resolve, ended)

    def _wait(self, copy: Copy) -> None:
        try:
            if copy.event is not None:
                copy.event.wait()
        except BaseException as error:
            _fail(copy, error)
        if copy.event is not None and copy.error is not None:
            # A consumer that keeps the error must not keep the batch's device memory with it.
            traceback.clear_frames(copy.error.__traceback__)
        copy.event = copy.slab = None
        copy.sources.clear()

    def _pin(self, stream: Stream, slab: Segment | None) -> None:
        if slab is None or slab in self._pinned or not self._pinning:
            return
        buffer = slab.view()
        try:
            stream.pin(buffer)
        except Exception as error:
            self._pinning = False
            self._warn(f"Could not pin host memory, so copies to the device are slower: {error}")
        else:
            self._pinned[slab] = buffer

    def _unpin(self, slab: Segment) -> None:
        buffer = self._pinned.pop(slab, None)
        stream = self._stream
        if (
            buffer is not None
            and stream is not None
            and not self._attempt("unpin", stream.unpin, buffer)
        ):
            keep_for_ever(buffer)  # The driver still takes these addresses for its own.

    def _attempt(self, what: str, function: Callable[..., None], *args: Any) -> bool:
        try:
            function(*args)
        except BaseException as error:
            self._warn(f"The device failed to {what}: {error!r}")
            return False
        return True


def _move(node: Any, stream: Stream, sources: list[Any], path: list[Any]) -> Any:
    """``node`` with its arrays on their way. After an error, ``path`` leads to the one at fault."""
    if stream._walks_batches or not tree.is_container(type(node)):
        if (moved := stream._copy_leaf(node, sources)) is STAYS:
            return node
        sources.append(moved)  # The copy writes to it, even if the rest of the batch fails.
        return Arrived(moved)
    old = tree.children(node)
    new = dict(old)
    for key, child in old.items():
        # torch requires a packed sequence's batch_sizes to be on the host.
        if not (key == 1 and type(node).__name__ == "PackedSequence"):
            path.append((node, key))
            new[key] = _move(child, stream, sources, path)
            path.pop()
    return node if all(new[key] is old[key] for key in old) else tree.rebuild(node, new)


def _fail(
    copy: Copy, error: BaseException, when: str = "while copying the batch to the device"
) -> None:
    copy.batch = None
    if copy.error is None:
        copy.error = deliverable(error, when)


def keep_for_ever(value: object) -> None:
    """Not even interpreter exit frees it: dropping a pending event can block, or unmap a source."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
