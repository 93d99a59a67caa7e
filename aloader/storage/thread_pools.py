"""What belongs to a process and not to a dataset, such as threads. A forked child gets its own."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from aloader._util.threads import ThreadPool

T = TypeVar("T")

_AT_ONCE = 64


class PerProcess(Generic[T]):
    """Calling it gives this process's value. A child never uses or frees its parent's."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        try:
            return self._values[os.getpid()]
        except KeyError:
            return self._values.setdefault(os.getpid(), self._make())


fetch_pool = PerProcess(lambda: ThreadPool(128, "aloader-fetch", elastic=True))
"""For requests that a caller is waiting on. A task in this pool must not wait for another in it."""
read_ahead_pool = PerProcess(lambda: ThreadPool(8, "aloader-read-ahead", elastic=True))


def thread_map(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """The results in order, or the error of the first item that has one."""
    results: list[T] = []
    running: deque[Future[T]] = deque()
    try:
        for item in items:
            if len(running) == _AT_ONCE:
                results.append(running.popleft().result())
            running.append(fetch_pool().submit(function, item))
        while running:
            results.append(running.popleft().result())
        return results
    finally:
        for future in running:
            future.cancel()
