"""The one copier behind every back end. It runs on the engine's loop, with two helper threads.

- A batch's host memory is kept, and so its slab stays leased, until its event is done.
- Batches come out in the order in which they went in, errors included.
- Closing waits for every copy, then unpins, then releases the stream. Whatever a copy may still be
  reading after the deadline is never unpinned, unmapped or freed.
"""

from __future__ import annotations

import asyncio
import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aloader.batch import tree
from aloader.devices.base import STAYS, Device, Event, Stream
from aloader.errors import LoaderError, deliverable
from aloader.memory.mapping import Segment
from aloader.threads import Threads

DEADLINE = 30.0
"""Seconds that closing waits for the device."""


class Released(Exception):
    """The stream was released before the batch could be handed over."""


@dataclass(slots=True)
class Copy:
    """One batch on its way."""

    batch: Any
    """On the host at first, and then with ``_Arrived`` in the place of each array."""
    slab: Segment | None
    error: Exception | None
    sources: list[Any] = field(default_factory=list)
    event: Event | None = None


class _Arrived:
    """Marks a device array, which may itself look like a container."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array


class Copier:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream: Stream | None = None
        self._threads: list[Threads] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._handing_over = threading.RLock()
        self._released = False
        # These belong to the thread that enqueues.
        self._pinned: dict[Segment, np.ndarray] = {}
        self._pinning = True
        self._unfenced: list[Any] = []  # What copies may be reading that no event covers yet.

    @property
    def in_flight(self) -> int:
        return len(self._tasks)

    def open(self, warn: Callable[[str], None]) -> asyncio.Task[None]:
        """Begin opening the stream. ``warn`` may be called on any thread."""
        self._warn = warn
        self._threads.append(Threads(1, "aloader-copy"))
        self._threads.append(Threads(1, "aloader-event"))
        self._enqueuer, self._waiter = self._threads
        self._opening = asyncio.create_task(self._open())
        return self._opening

    def start(self, copy: Copy, done: Callable[[], None]) -> None:
        """Call ``done`` once ``copy`` has arrived or failed. The stream must be open."""
        self._tasks.add(asyncio.create_task(self._transfer(copy, done)))

    def retire(self, slab: Segment) -> None:
        """The slab is no longer in use, so no copy from it is in flight."""
        if not self._released:
            self._enqueuer.submit(lambda: self._unpin(slab))

    def hand_over(self, batch: Any) -> Any:
        """In the consumer's thread: a copied batch, as the consumer is to have it."""
        with self._handing_over:
            stream = self._stream
            if self._released or stream is None:
                raise Released
            return tree.map_leaves(
                lambda leaf: stream.hand_over(leaf.array) if type(leaf) is _Arrived else leaf, batch
            )

    async def aclose(self) -> None:
        with self._handing_over:
            self._released = True
        if not self._threads:
            return
        closing = asyncio.create_task(self._close())
        finished, _ = await asyncio.wait([closing], timeout=DEADLINE)
        if not finished:
            self._leak(f"A copy to the device had not ended {DEADLINE:g} s after closing began")
            unfinished = [closing, self._opening, *self._tasks]
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)
        for threads in self._threads:
            threads.close(DEADLINE if finished else 0)

    async def _open(self) -> None:
        try:
            await self._waiter.run(self._device.bind)
            await self._enqueuer.run(self._device.bind)
            self._stream = await self._enqueuer.run(self._device.open_stream)
        except Exception as error:
            raise LoaderError(f"could not open the device {self._device!r}: {error}") from error

    async def _close(self) -> None:
        await asyncio.wait([self._opening, *self._tasks])
        if self._opening.exception() is not None or (stream := self._stream) is None:
            return
        if self._unfenced:
            await self._copy(Copy(None, None, None))
        if self._unfenced:
            self._leak("The device could not tell whether its last copies had ended")
            return
        for slab in await self._enqueuer.run(self._pinned.copy):
            await self._enqueuer.run(self._unpin, slab)
        await self._enqueuer.run(self._attempt, "release its stream", stream.close)
        self._stream = None

    async def _transfer(self, copy: Copy, done: Callable[[], None]) -> None:
        try:
            await self._copy(copy)
        finally:
            self._tasks.discard(asyncio.current_task())
        done()

    async def _copy(self, copy: Copy) -> None:
        try:
            await self._enqueuer.run(self._enqueue, copy)
            await self._waiter.run(self._wait, copy)
        except asyncio.CancelledError:  # Only at the deadline.
            keep_for_ever(copy)
            raise

    def _leak(self, why: str) -> None:
        keep_for_ever(self)
        self._warn(f"{why}. Its stream and the memory that it reads are left allocated.")

    # On the helper threads.

    def _enqueue(self, copy: Copy) -> None:
        stream = self._stream
        assert stream is not None
        if copy.error is not None:
            return
        sources = self._unfenced

        def move(leaf: Any) -> Any:
            if (moved := stream._copy_leaf(leaf, sources)) is STAYS:
                return leaf
            sources.append(moved)  # The copy writes to it, even if the rest of the batch fails.
            return _Arrived(moved)

        try:
            self._pin(stream, copy.slab)
            copy.batch = tree.map_leaves(move, copy.batch)
        except BaseException as error:
            _fail(copy, error)
        try:
            copy.event = stream.record()
        except BaseException as error:
            _fail(copy, error)
        else:
            copy.sources, self._unfenced = sources, []

    def _wait(self, copy: Copy) -> None:
        try:
            if copy.event is not None:
                copy.event.wait()
        except BaseException as error:
            _fail(copy, error)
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


def _fail(copy: Copy, error: BaseException) -> None:
    copy.batch = None
    if copy.error is None:
        copy.error = deliverable(error, "while copying the batch to the device")


def keep_for_ever(value: object) -> None:
    """Not even interpreter exit frees it: dropping a pending event can block, or unmap a source."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
