"""A worker ends when its parent does, and at no one else's signal short of SIGKILL.

The lifeline is a pipe that only the parent can write to and never does. It closes when the parent
ends, however that happens.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import threading

SHRUGGED_OFF = signal.SIGINT, signal.SIGTERM
"""The parent blocks these while it starts a worker, so they wait for ``shrug_off_signals``."""


def hold(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends the SIGKILL, so it works while a sample holds the GIL. Linux's
        # parent-death signal would not do: it follows the launching thread, not its process.
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        if poller.poll(0):  # It had closed already.
            os._exit(1)
    else:
        threading.Thread(target=_watch, args=(descriptor,), daemon=True).start()


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    os._exit(1)


def shrug_off_signals() -> None:
    """Let a parent that handles these signals go on taking batches, and save its state."""
    for number in SHRUGGED_OFF:
        # A handler, because a sample's own children would inherit SIG_IGN.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SHRUGGED_OFF)
    os.register_at_fork(after_in_child=_restore_signals)


def _restore_signals() -> None:
    for number in SHRUGGED_OFF:
        signal.signal(number, signal.SIG_DFL)


def sever(descriptor: int) -> None:
    """In a forked child, let go of a pipe. The number stays taken, for whatever still holds it."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
