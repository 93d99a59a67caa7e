"""A batcher's requests as a feed.

A full batch leaves as soon as there is room for it. A short one leaves once its first request has
waited ``max_wait``, a worker is idle, and the handler has nothing to do.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from aloader._util.threads import holding
from aloader.context import Job
from aloader.engine.engine import Engine
from aloader.order.feed import Feed, Step
from aloader.order.position import Point


@dataclass(eq=False, slots=True)
class Request:
    item: Any
    answer: asyncio.Future[Any]
    arrived: float = field(default_factory=time.monotonic)


class RequestFeed(Feed):
    def __init__(self, engine: Engine, batch_size: int, max_wait: float, seed: int) -> None:
        self.batch_size = self._size = batch_size
        self._engine, self._max_wait, self._seed = engine, max_wait, seed
        self._lock = threading.RLock()
        self._queue: OrderedDict[Request, None] = OrderedDict()
        self._position = 0
        self.handling = False
        """Whether the handler has a batch. The batcher sets it before it takes one."""

    # On the batcher's loop.

    def add(self, request: Request) -> None:
        if holding(self._lock, self._add, request) in (1, self._size):
            self._engine.wake()

    def withdraw(self, request: Request) -> None:
        holding(self._lock, self._queue.pop, request, None)

    def handled(self) -> None:
        self.handling = False
        self._engine.wake()

    def hurry(self) -> None:
        """No more requests will come, so there is nothing to wait for."""
        self._max_wait = 0
        self._engine.wake()

    def _add(self, request: Request) -> int:
        self._queue[request] = None
        return len(self._queue)

    # On the engine's loop.

    def next_step(self, idle: bool = True) -> Step | None:
        with self._lock:
            queue = self._queue
            if len(queue) < self._size:
                if not (queue and idle) or self._engine.driver.has_batches or self.handling:
                    return None
                if not self._engine.driver.has_come(next(iter(queue)).arrived + self._max_wait):
                    return None
            requests = list(itertools.islice(queue, self._size))
            for request in requests:
                del queue[request]
        start = self._position
        self._position += len(requests)
        items = [request.item for request in requests]
        job = Job(range(start, self._position), self._seed, 0, start, 0, items)
        return Step(job, Point(0), tag=requests)
