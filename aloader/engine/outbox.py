"""Where one pass's outcomes wait for the consumer: the one place where their two threads meet.

The engine only adds, and the consumer only takes. Waiting takes nothing, so a wait that is
cancelled or interrupted loses nothing. Each side changes its state first and then looks at the
other's, so no lock is needed and no wake-up is missed.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
from collections import deque
from collections.abc import Callable

from aloader.order.sampler import Step
from aloader.threads import call_on, resolve
from aloader.workers.executor import Outcome


class Outbox:
    def __init__(self) -> None:
        self.ready: deque[tuple[Step, Outcome]] = deque()
        self.ended = False
        """Nothing more will be added."""
        self.error: Exception | None = None
        """Why, unless the pass simply ran out."""
        self._waiters: deque[Callable[[], object]] = deque()

    def wake(self) -> None:
        while self._waiters:
            with contextlib.suppress(IndexError):
                self._waiters.popleft()()

    def end(self, error: Exception | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
        self.wake()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        waiter = functools.partial(call_on, loop, resolve, future)
        self._waiters.append(waiter)
        try:
            if not (self.ready or self.ended):
                await future
        finally:
            self._withdraw(waiter)

    def wait_blocking(self) -> None:
        signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        waiter = functools.partial(signal.put, None)
        self._waiters.append(waiter)
        try:
            if not (self.ready or self.ended):
                signal.get()
        finally:
            self._withdraw(waiter)

    def _withdraw(self, waiter: Callable[[], object]) -> None:
        if self._waiters:
            with contextlib.suppress(ValueError, IndexError):
                self._waiters.remove(waiter)
