"""A worker process's start and end: take over the pipes, serve jobs, exit.

Only the standard library is imported until the pipes are private and the lifeline is held.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import io
import os
import sys
import traceback

from aloader.workers import lifeline, messages

_READ_SIZE = 1 << 16
# glibc's mallopt parameters.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ParentGone(BaseException):
    """The parent closed the pipes, which is how it asks a worker to stop."""


class Channel:
    """The pipes that were stdin and stdout, where no ``print`` or child process can reach them."""

    def __init__(self, parents_stdout: int) -> None:
        self.input, self._output = os.dup(0), os.dup(1)
        nothing = os.open(os.devnull, os.O_RDONLY)
        for source, target in (nothing, 0), (parents_stdout, 1):
            os.dup2(source, target)
            os.close(source)
        os.register_at_fork(after_in_child=self._sever)
        self._parser = messages.Parser()
        self._write(messages.HELLO)

    def receive(self) -> list[messages.Message]:
        """What one read brings, which may be no whole message."""
        data = os.read(self.input, _READ_SIZE)
        if not data:
            raise ParentGone
        return self._parser.feed(data)

    def send(self, message: messages.Message) -> None:
        self._write(messages.frame((message,)))

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._output, data) :]
        except BrokenPipeError:
            raise ParentGone from None

    def _sever(self) -> None:
        lifeline.sever(self.input)
        lifeline.sever(self._output)


def main(lifeline_descriptor: int, parents_stdout: int) -> None:
    status = 0
    try:
        lifeline.hold(lifeline_descriptor)
        lifeline.shrug_off_signals()
        channel = Channel(parents_stdout)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A killed worker flushes nothing.
        with contextlib.suppress(Exception):
            faulthandler.enable()
        _keep_freed_memory()
        _yield_to_the_parent()

        from aloader.workers.service import serve

        serve(channel)
    except ParentGone:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    _exit(status)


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


def _exit(status: int) -> None:
    """Run exit hooks, but wait neither for the user's threads nor for modules to be torn down."""
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
