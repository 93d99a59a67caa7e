"""Waiting across threads."""

import contextlib
import queue
import sys
import threading
import time

from aloader._util import threads
from aloader._util.threads import ThreadPool, Waiters
from tests.support import eventually


def test_a_waiter_that_signs_up_again_does_not_hold_the_waking_thread():
    waiters, woken = Waiters(), []

    def waiter():
        woken.append(None)
        if len(woken) < 100:
            waiters._waiters.append(waiter)

    waiters._waiters.append(waiter)
    waiters.wake()
    assert len(woken) == 1
    waiters.wake()
    assert len(woken) == 2


def test_an_elastic_pool_grows_to_its_size_and_then_ends_its_threads():
    pool, all_running = ThreadPool(3, "elastic", elastic=True), threading.Barrier(3)
    all_queued = threading.Event()  # Or threads could run out of calls, end and be replaced.

    def meet():
        assert all_queued.wait(60)
        all_running.wait(60)
        return threading.current_thread()

    futures = [pool.submit(meet) for _ in range(9)]
    all_queued.set()
    used = {future.result(60) for future in futures}
    assert len(used) == 3
    eventually(lambda: not any(thread.is_alive() for thread in used))


def test_an_idle_thread_ends_though_it_woke_late_for_a_call_that_another_took():
    pool, interval = ThreadPool(1, "elastic", elastic=True), sys.getswitchinterval()
    thread = pool.submit(threading.current_thread).result(60)
    time.sleep(threads._LINGER / 4)
    sys.setswitchinterval(60)
    try:
        pool.post(int)
        with contextlib.suppress(queue.Empty):
            pool._calls.get_nowait()
            pool._unfinished.pop()
        late = time.monotonic() + 2 * threads._LINGER
        while time.monotonic() < late:  # This keeps the GIL.
            pass
    finally:
        sys.setswitchinterval(interval)
    eventually(lambda: not thread.is_alive(), timeout=10)


def test_a_call_is_never_stranded_by_a_thread_that_is_leaving(monkeypatch):
    monkeypatch.setattr(threads, "_LINGER", 1e-5)
    pool = ThreadPool(1, "elastic", elastic=True)
    assert [pool.submit(int, n).result(60) for n in range(3000)] == list(range(3000))
