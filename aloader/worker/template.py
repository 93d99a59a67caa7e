"""A template at work: a process with one thread, which only forks workers and reaps them."""

from __future__ import annotations

import atexit
import contextlib
import errno
import gc
import os
import selectors
import signal
import socket
import sys
import weakref
from collections.abc import Callable

from aloader.wire.forks import DESCRIPTORS, RECORD, Record
from aloader.worker.ending import run
from aloader.worker.system.posix import IGNORED_SIGNALS

assert sys.platform != "win32"


def fork_on_request(control: socket.socket, work: Callable[[list[int]], object]) -> None:
    """Until the parent closes ``control``. A worker calls ``work``, and then ends."""
    # What is frozen stays shared, and the parent's garbage is never finalised a second time.
    gc.freeze()
    signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)  # Each worker unblocks them.
    woken, waking = os.pipe()
    os.set_blocking(waking, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    signal.set_wakeup_fd(waking, warn_on_full_buffer=False)
    selector, workers = selectors.PollSelector(), set[int]()
    selector.register(control, selectors.EVENT_READ)
    selector.register(woken, selectors.EVENT_READ)

    def become_worker(descriptors: list[int]) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        control.close()
        os.close(woken)
        os.close(waking)
        forget_exit_hooks()
        # It ends the daemons that this worker starts, and sends what its queues still hold.
        atexit.register(_leave_multiprocessing)
        run(lambda: work(descriptors))

    with control, contextlib.suppress(ConnectionError, EOFError):
        while True:
            for key, _ in selector.select():
                if key.fd == woken:
                    os.read(woken, 4096)
                    _reap(control, workers)
                else:
                    _obey(control, workers, become_worker)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def forget_exit_hooks() -> None:
    """In a forked child: they belong to the process that registered them."""
    atexit._clear()
    finalize = vars(weakref)["finalize"]
    finalize._registered_with_atexit = False
    for entry in finalize._registry.values():
        entry.atexit = False


def _leave_multiprocessing() -> None:
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util._exit_function()


def _obey(control: socket.socket, workers: set[int], work: Callable[[list[int]], None]) -> None:
    request, descriptors, _, _ = socket.recv_fds(control, RECORD.size, DESCRIPTORS)
    if len(request) < RECORD.size:
        raise EOFError
    kind, pid, _ = RECORD.unpack(request)
    if kind == Record.KILL:
        if pid in workers:  # Until it is reaped, the id can't be another process's.
            os.kill(pid, signal.SIGKILL)
        return
    pid, code = 0, errno.EMFILE
    if len(descriptors) == DESCRIPTORS:
        try:
            pid = os.fork()
        except OSError as error:
            code = error.errno or errno.EAGAIN
        else:
            if pid == 0:
                try:
                    work(descriptors)
                finally:
                    os._exit(1)
            workers.add(pid)
    for descriptor in descriptors:
        os.close(descriptor)
    control.sendall(Record.FORKED.of(pid, code))


def _reap(control: socket.socket, workers: set[int]) -> None:
    for pid in list(workers):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            workers.remove(pid)
            control.sendall(Record.EXITED.of(pid, os.waitstatus_to_exitcode(status)))
