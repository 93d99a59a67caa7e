"""A worker's own set-up on Linux, macOS and their kin.

It ends when its lifeline closes. A signal that is meant for its parent's whole job doesn't end it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import selectors
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio

assert sys.platform != "win32"

# What terminals, schedulers and launchers send to a whole job.
IGNORED_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
# glibc's mallopt parameters.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def set_up(lifeline: str) -> None:
    """A worker's first act."""
    _hold(int(lifeline))
    _ignore_signals()
    _keep_freed_memory()
    _yield_to_the_parent()


def take_pipes(parents_stdout: str) -> tuple[int, int]:
    """Move stdin and stdout to where no ``print`` or child process can reach them."""
    pipes = os.dup(0), os.dup(1)
    for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (int(parents_stdout), 1):
        os.dup2(source, target)
        os.close(source)
    keep_from_forks(*pipes)
    return pipes


def keep_from_forks(*pipes: int) -> None:
    """And from the programs that this process starts. They must stay open until it ends."""
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    os.register_at_fork(after_in_child=lambda: sever(*pipes))


def give_way() -> None:
    if hasattr(os, "sched_yield"):
        os.sched_yield()


def new_loop() -> asyncio.AbstractEventLoop:
    import uvloop

    return uvloop.new_event_loop()


@contextlib.contextmanager
def keep_reading(
    loop: asyncio.AbstractEventLoop, pipe: int, size: int, deliver: Callable[[bytes], object]
) -> Iterator[None]:
    """Have ``loop`` deliver what each read brings, which is ``b""`` once the pipe is shut."""

    def read() -> None:
        try:
            data = os.read(pipe, size)
        except OSError:
            data = b""
        deliver(data)

    loop.add_reader(pipe, read)
    try:
        yield
    finally:
        loop.remove_reader(pipe)


def _hold(lifeline: int) -> None:
    """The kernel signals that the pipe has closed, so this works while a sample holds the GIL.

    Linux's parent-death signal would not do: it follows the launching thread, not its process.
    """
    keep_from_forks(lifeline)
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        # The signal is SIGIO, which macOS ignores. C's `_exit` as its handler needs no GIL.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc._exit)
        # For a system that doesn't send it, and a sample that takes the signal for itself.
        threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()
    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
    with selectors.DefaultSelector() as selector:
        selector.register(lifeline, selectors.EVENT_READ)
        if selector.select(0):  # It had closed already.
            os._exit(1)


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _ignore_signals() -> None:
    """Let a parent that handles these signals go on taking batches, and save its state."""
    libc = ctypes.CDLL(None)
    for number in IGNORED_SIGNALS:
        # A handler, because a sample's own children would inherit SIG_IGN.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup.
            signal.signal(number, _do_nothing)
            # Python's own interrupts system calls, and runs on faulthandler's small stack, which
            # several signals at once overflow on a CPU with wide registers.
            libc.signal(number, libc.getpid)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    os.register_at_fork(after_in_child=_restore_signals)


def _do_nothing(*_: object) -> None:
    pass


def _restore_signals() -> None:
    for number in IGNORED_SIGNALS:
        if signal.getsignal(number) is _do_nothing:
            signal.signal(number, signal.SIG_DFL)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each sample's memory to the kernel, to fault it in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _yield_to_the_parent() -> None:
    """Keep the same share of the CPU, but don't preempt the thread that has just sent a job."""
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def sever(*pipes: int) -> None:
    """In a forked child, let go of pipes. Each number stays taken, for whatever still holds it."""
    for pipe in pipes:
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, pipe, inheritable=False)
        os.close(nothing)
