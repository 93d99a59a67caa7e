"""One worker process on another machine, seen from the parent through its actor.

One ``tell`` and one ``hear`` are under way at a time, which keeps the messages in order. Any error
from Ray is the actor's end, whatever became of the actor itself.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from aloader.errors import summary
from aloader.executors.base import Death
from aloader.executors.ray.actor import News, WorkerSpec
from aloader.executors.ray.cluster import Cluster
from aloader.executors.ray.copied_slabs import CopiedSlabs
from aloader.wire.messages import Message, Spent

# Seconds for an actor to do as it is told, before it is killed itself.
_PATIENCE = 5.0
_SLOW_START = 30.0


class RayLink:
    def __init__(
        self,
        cluster: Cluster,
        actor: object,
        spec: WorkerSpec,
        slabs: CopiedSlabs,
        on_messages: Callable[[RayLink, list[Message]], None],
        on_end: Callable[[RayLink], None],
    ) -> None:
        self.number, self.ready = spec.number, False
        self.outgoing: list[Message] = []
        self.actor: object | None = actor
        """None once it is lost. Otherwise it can run this worker's replacement."""
        self._slabs, self._on_messages, self._on_end = slabs, on_messages, on_end
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._death: asyncio.Future[Death] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = self._telling = self._ending = self._closing = False
        self._spawn(self._listen(spec))
        self._life = asyncio.create_task(self._live())

    def flush(self) -> None:
        if self.outgoing and not self._telling:
            self._telling = True
            self._spawn(self._tell())

    def kill(self, fault: str | None = None) -> None:
        if not self._ending:
            self._ending = True
            self._spawn(self._end(fault))

    def time_out(self) -> None:
        self.kill()

    def death(self) -> Death:
        return self._death.result()

    async def aclose(self, grace: float) -> None:
        self._closing = True
        if self._started:
            self._spawn(self._call("stop", grace))
            await asyncio.wait([self._death], timeout=grace + _PATIENCE)
        self._lose("was closed")
        await self._life

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        if self._death.done():
            work.close()
        else:
            task = asyncio.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            if not isinstance(error, ray.exceptions.RayError | ConnectionError):
                self._lose("was closed")
                raise error
            cause = getattr(error, "cause", None) or error
            self._lose(f"lost its Ray actor ({' '.join(summary(cause).split()):.600})")

    def _lose(self, how: str, timed_out: bool = False) -> None:
        actor, self.actor = self.actor, None
        if actor is not None:
            self._cluster.kill(actor)
        if not self._death.done():
            self._death.set_result(Death(f"worker {self.number} {how}", timed_out))

    async def _call(self, method: str, *args: Any) -> Any:
        return await self._cluster.call(self.actor, method, *args)

    async def _live(self) -> None:
        await self._death
        if self.actor is not None and self._tasks:
            # Nothing that was meant for this process may reach its replacement.
            await asyncio.wait(self._tasks, timeout=_PATIENCE)
        if self._tasks:
            self._lose("was closed")
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        if not self._closing:
            self._loop.call_soon(self._on_end, self)

    async def _listen(self, spec: WorkerSpec) -> None:
        warning = self._loop.call_later(
            _SLOW_START,
            logging.getLogger("aloader").warning,
            "Ray has not placed worker %d after %.0f s. Has the cluster the resources for it?",
            *(self.number, _SLOW_START),
        )
        try:
            await self._cluster.call(self.actor, "start", spec, with_pickle=True)
        finally:
            warning.cancel()
        self._started = True
        while not self._death.done():
            self._heard(await self._call("hear"))

    def _heard(self, news: News) -> None:
        if not (self._closing or self._death.done()):
            shift = time.perf_counter() - news.clock
            messages = [
                Spent((*each.lap[:-1], each.lap[-1] + shift)) if type(each) is Spent else each
                for each in news.messages
            ]
            self._slabs.arrived = news.batches
            self._on_messages(self, messages)
            news.batches.clear()
        if news.death is not None and not self._death.done():
            self._death.set_result(news.death)

    async def _tell(self) -> None:
        while self.outgoing and not self._death.done():
            messages, self.outgoing = self.outgoing, []
            await self._call("tell", messages)
        self._telling = False

    async def _end(self, fault: str | None) -> None:
        self._spawn(self._call("end", fault))
        await asyncio.wait([self._death], timeout=_PATIENCE)
        if not self._death.done():
            self._lose(fault or "was killed for taking longer than the timeout", fault is None)
