"""Helper threads, and waiting across threads and loops. Any module may import this one.

``ThreadPoolExecutor`` won't do: at exit it runs everything that is queued, however long it takes,
and refuses new work before the loader's own exit hook has had its turn.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 5.0
"""Seconds that closing waits for the user's code on a thread, which can't be killed."""
TURN = 0.001
"""Seconds that a task which never has to wait may keep the user's loop from its other tasks."""
_LINGER = 0.2  # Seconds that an idle thread of an elastic pool waits for another call.
# On Windows a thread that waits for another doesn't see a Ctrl-C until it wakes.
_LONGEST_WAIT = 0.1 if sys.platform == "win32" else None


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """From any thread, have ``loop`` call ``function``, unless the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def resolve(future: asyncio.Future[Any], result: Any = None) -> None:
    if not future.done():
        future.set_result(result)


def holding(lock: Any, function: Callable[..., T], *args: Any) -> T:
    """Call ``function`` under a reentrant lock, where the main thread may be the caller.

    ``with lock:`` won't do: from Python 3.14, a Ctrl-C just after its start leaves the lock held.
    """
    try:
        lock.acquire()
        return function(*args)
    finally:
        try:  # noqa: SIM105 - a Ctrl-C could land in the code of `suppress`.
            lock.release()
        except RuntimeError:  # The Ctrl-C came while waiting for the lock.
            pass


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Keep a Ctrl-C until the end, where C code calls back into Python and would swallow it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    heard: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: heard.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            handler(*heard[0])


async def wait_out(
    is_done: Callable[[], bool], wait: Callable[[], Awaitable[object]]
) -> asyncio.CancelledError | None:
    """Wait until done, and give any cancellation meanwhile to the caller to raise.

    It makes no task, so it also holds against ``asyncio.run``, which cancels them all.
    """
    cancelled = None
    while not is_done():
        try:
            await wait()
        except asyncio.CancelledError as error:
            cancelled = error
    return cancelled


async def outlast(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run ``coroutine`` to its end. A cancellation meanwhile is raised afterwards."""
    task = asyncio.create_task(coroutine)
    cancelled = await wait_out(task.done, lambda: asyncio.wait([task]))
    task.result()
    if cancelled is not None:
        raise cancelled


class Waiters:
    """Tasks and threads that wait for a change that another thread makes.

    That thread makes its change and then calls ``wake``. A waiter signs up and then looks at its
    ``condition``, so no lock is needed and no wake-up is missed. A wait may end early.
    """

    def __init__(self) -> None:
        self._waiters: deque[Callable[[], object]] = deque()

    def wake(self) -> None:
        # Only those that are there now: one that is woken early may sign up again at once.
        for _ in range(len(self._waiters)):
            try:
                waiter = self._waiters.popleft()
            except IndexError:
                return
            waiter()

    async def wait(self, condition: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        waiter = functools.partial(call_on, loop, resolve, future)
        self._waiters.append(waiter)
        try:
            if not condition():
                await future
        finally:
            self._withdraw(waiter)

    def wait_blocking(self, condition: Callable[[], object]) -> None:
        signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        waiter = functools.partial(signal.put, None)
        self._waiters.append(waiter)
        try:
            if not condition():
                signal.get(timeout=_LONGEST_WAIT)
        except queue.Empty:
            pass
        finally:
            self._withdraw(waiter)

    def _withdraw(self, waiter: Callable[[], object]) -> None:
        if self._waiters:
            with contextlib.suppress(ValueError, IndexError):
                self._waiters.remove(waiter)


class LoopTask:
    """A task of ours on a loop that may be another thread's, and may end at any time."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.task: asyncio.Task[None] | None = None
        self.stopped = False

    def start(
        self,
        work: Callable[[], Coroutine[Any, Any, None]],
        done: Callable[[asyncio.Task[None]], object] | None = None,
    ) -> None:
        def arrive() -> None:
            if not self.stopped:
                self.task = asyncio.create_task(work())
                if done is not None:
                    self.task.add_done_callback(done)

        if asyncio._get_running_loop() is self.loop:
            arrive()  # At once: a task made after `asyncio.run` has cancelled the rest never ends.
        else:
            call_on(self.loop, arrive)

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            call_on(self.loop, lambda: self.task is not None and self.task.cancel())

    async def settle(self) -> None:
        """After ``stop``, wait for the task, if it is on the caller's loop."""
        if self.task is not None and self.loop is asyncio.get_running_loop():
            await asyncio.wait([self.task], timeout=PATIENCE)


class ThreadPool(Executor):
    """Daemon threads that take calls from one queue, in order.

    A caller takes no lock, so a Ctrl-C can't leave one held.
    """

    def __init__(self, size: int, name: str, *, elastic: bool = False) -> None:
        """An ``elastic`` pool starts threads on demand and ends idle ones. It needs no closing."""
        self._size, self._name, self._linger = size, name, _LINGER if elastic else None
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unfinished: deque[None] = deque()  # A count that threads can change without a lock.
        self._threads: set[threading.Thread] = set()
        self._bell = threading.Lock()  # Releasing it wakes one idle thread of an elastic pool.
        for _ in range(0 if elastic else size):
            self._add_thread()

    def post(self, call: Callable[[], object]) -> None:
        """Queue a call whose result no one needs. It must not raise."""
        self._unfinished.append(None)
        self._calls.put(call)
        if self._linger is None:
            return
        self._ring()
        if self._is_short_of_threads():
            try:
                self._add_thread()
            except RuntimeError:  # The process is ending, or may have no more threads.
                if not self._threads:
                    raise

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self.post(functools.partial(_fulfil, future, lambda: function(*args, **kwargs)))
        return future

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

        self.post(call)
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

    async def aclose(self, timeout: float) -> bool:
        """``close`` for a single thread, without blocking the loop."""
        try:
            await asyncio.wait_for(self.run(int), timeout)
        except TimeoutError:
            timeout = 0
        return self.close(timeout)

    def _is_short_of_threads(self) -> bool:
        return len(self._threads) < min(len(self._unfinished), self._size)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        try:
            self._threads.add(thread)
            thread.start()
        except BaseException:
            self._threads.discard(thread)
            raise

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has rung already.
            self._bell.release()

    def _take(self, timeout: float) -> Callable[[], object] | None:
        """In Python 3.11, the queue's own wait never ends once it is woken late and in vain."""
        while self._calls.empty() and self._bell.acquire(timeout=timeout):
            pass
        call = self._calls.get_nowait()
        if not self._calls.empty():
            self._ring()
        return call

    def _work(self) -> None:
        while True:
            try:
                call = self._calls.get() if self._linger is None else self._take(self._linger)
            except queue.Empty:
                # Leave first and look afterwards. `post` does the reverse, so no call is stranded.
                self._threads.discard(threading.current_thread())
                if not self._is_short_of_threads():
                    return
                self._threads.add(threading.current_thread())
                continue
            if call is None:
                return
            call()
            del call  # An idle thread must not keep the last batch alive.
            self._unfinished.pop()


def _fulfil(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # Or the error's traceback would hold it in a cycle.
