"""What belongs to a process and not to a dataset, such as threads. A forked child gets its own."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_LINGER = 0.2  # Seconds that an idle thread waits for another call.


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


class Pool(Executor):
    """Daemon threads that start when needed and end when idle, so nothing has to close them."""

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()
        self._threads = self._idle = 0

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._calls.append((future, lambda: fn(*args, **kwargs)))
            self._changed.notify()
            if len(self._calls) <= self._idle or self._threads >= self._most:
                return future
            self._threads += 1
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:  # The process is ending, or may have no more threads.
            with self._changed:
                self._threads -= 1
                if not self._threads and future.cancel():
                    raise
        return future

    def _work(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._calls, _LINGER)
            self._idle -= 1
            if not self._calls:
                self._threads -= 1
                return False
            future, call = self._calls.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
                del future  # Or the error's traceback would hold it in a cycle.
        return True


for_callers = PerProcess(lambda: Pool(128, "aloader-fetch"))
"""For what someone is waiting for. A call here must never wait for another one here."""
for_later = PerProcess(lambda: Pool(8, "aloader-read-ahead"))


def side_by_side(function: Callable[[Any], T], items: Iterable[Any], most: int = 64) -> list[T]:
    """The results in order, or the error of the first item that has one."""
    results: list[T] = []
    running: deque[Future[T]] = deque()
    try:
        for item in items:
            if len(running) == most:
                results.append(running.popleft().result())
            running.append(for_callers().submit(function, item))
        while running:
            results.append(running.popleft().result())
        return results
    finally:
        for future in running:
            future.cancel()
