"""A batcher's requests as a feed.

A full batch leaves as soon as there is room for it. A short one leaves once its first request has
waited ``max_wait``, a worker is idle, and the handler has nothing to do. Once the oldest request
has waited that long, the next batch to leave is its own, full or not, so none is starved.
"""

from __future__ import annotations

import threading

from aloader._util.threads import holding
from aloader.context import Job
from aloader.engine.engine import Engine
from aloader.engine.feeds.waiting import Request, Waiting
from aloader.order.feed import Feed, Step
from aloader.order.position import Point


class RequestFeed(Feed):
    def __init__(
        self, engine: Engine, batch_size: int, max_tokens: int | None, max_wait: float, seed: int
    ) -> None:
        self.batch_size = batch_size
        self._engine, self._max_wait, self._seed = engine, max_wait, seed
        self._lock = threading.RLock()
        self._waiting = Waiting(batch_size, max_tokens)
        self._is_wanted = True  # Whether the engine has room that it found no batch for.
        self._position = 0
        self.handling = False
        """Whether the handler has a batch. The batcher sets it before it takes one."""

    # On the batcher's loop.

    def add(self, request: Request) -> None:
        if holding(self._lock, self._add, request):
            self._engine.wake()

    def withdraw(self, request: Request) -> None:
        holding(self._lock, self._waiting.discard, request)

    def handled(self) -> None:
        self.handling = False
        self._engine.wake()

    def hurry(self) -> None:
        """No more requests will come, so there is nothing to wait for."""
        self._max_wait = 0
        self._engine.wake()

    def _add(self, request: Request) -> bool:
        """Whether the engine should look again."""
        self._waiting.add(request)
        if self._is_wanted and self._waiting.may_fill(request):
            self._is_wanted = False
            return True
        return len(self._waiting) == 1

    # On the engine's loop.

    def next_step(self, idle: bool = True) -> Step | None:
        with self._lock:
            leader = self._next_to_leave(idle)
            self._is_wanted = leader is None
            if leader is None:
                return None
            requests = self._waiting.take_with(leader)
        start = self._position
        self._position += len(requests)
        items = [request.item for request in requests]
        job = Job(range(start, self._position), self._seed, 0, start, 0, items)
        return Step(job, Point(0), tag=requests)

    def _next_to_leave(self, idle: bool) -> Request | None:
        waiting, driver = self._waiting, self._engine.driver
        full = waiting.full_batch()
        if full is None and (not (waiting and idle) or driver.has_batches or self.handling):
            return None
        if driver.has_come(waiting.oldest.arrived + self._max_wait):
            return waiting.oldest
        return None if full is None else waiting.oldest_under(full)
