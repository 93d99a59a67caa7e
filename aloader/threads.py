"""Helper threads that the loader owns. Any module may import this one.

``ThreadPoolExecutor`` won't do: at exit it runs everything that is queued, however long it takes,
and refuses new work before the loader's own exit hook has had its turn.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 5.0
"""Seconds that closing waits for the user's code on a thread, which can't be killed."""


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """From any thread, have ``loop`` call ``function``, unless the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def resolve(future: asyncio.Future[Any], result: Any = None) -> None:
    if not future.done():
        future.set_result(result)


class Threads:
    """Daemon threads that take calls from one queue, in order."""

    def __init__(self, count: int, name: str) -> None:
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, call: Callable[[], object]) -> None:
        """``call`` must not raise."""
        self._calls.put(call)

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call ``function`` in this task's context. Cancelling doesn't stop a call once begun."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
        context = contextvars.copy_context()

        def call() -> None:
            if future.cancelled():
                return
            try:
                call_on(loop, resolve, future, (context.run(function, *args), None))
            except BaseException as error:
                call_on(loop, resolve, future, (None, error))

        self.submit(call)
        result, error = await future
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self, timeout: float) -> bool:
        """End the threads after the queued calls. False if one is still busy at ``timeout``."""
        deadline = time.monotonic() + timeout
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            call()
            del call  # An idle thread must not keep the last batch alive.
