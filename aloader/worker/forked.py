"""The two ways to become a template, and how each one's workers start."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import signal
import socket
import sys
from typing import Any, NoReturn

from aloader.wire import module_homes
from aloader.wire.forks import Record
from aloader.wire.messages import Setup
from aloader.worker.alarm import Alarm, ThreadAlarm
from aloader.worker.channel import Channel
from aloader.worker.ending import flush_streams, run, set_up_output
from aloader.worker.imports import Imports
from aloader.worker.serve import Loaded, serve
from aloader.worker.system.posix import keep_from_forks, set_up
from aloader.worker.template import forget_exit_hooks, fork_on_request

assert sys.platform != "win32"


def serve_forks_or_jobs(channel: Channel, setup: Setup, descriptor: int, patience: float) -> None:
    """In a fresh interpreter, which has been set up as a worker."""
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    os.register_at_fork(after_in_child=control.close)  # An import may fork.
    try:
        imports = Imports(setup.modules)
    except BaseException as error:
        serve(channel, setup, functools.partial(_raise, error))
        return
    control.sendall((Record.FIT if imports.can_fork else Record.UNFIT).of())
    if not imports.can_fork:
        control.close()
        serve(channel, setup)
        return

    def work(descriptors: list[int]) -> None:
        imports.as_if_fresh()
        channel, setup = _connect(descriptors, patience, Alarm())
        module_homes.look_in(setup.homes)
        serve(channel, setup)

    os.close(setup.pickled[0])
    channel.send()  # Its start is over, and with that the thread that watched it.
    flush_streams()
    fork_on_request(control, work)


def serve_forks_of_caller(
    lifeline: int, control: socket.socket, loaded: Loaded, processes: list[Any], patience: float
) -> NoReturn:
    """In the caller's forked child, with the caller's frames beneath, to which it never returns.

    ``processes`` are ``multiprocessing``'s, one for each worker to be. Its queues, locks and
    proxies work only in a child that it believes to be its own.
    """

    def work(descriptors: list[int]) -> None:
        channel, setup = _connect(descriptors, patience, ThreadAlarm())
        process = processes[setup.worker]
        process.run = lambda: run(lambda: serve(channel, setup, lambda: loaded))
        process._bootstrap()

    def serve_forks() -> None:
        signal.set_wakeup_fd(-1)  # It leads to the caller's loop.
        set_up(str(lifeline))
        _unlock_streams()
        set_up_output()
        fork_on_request(control, work)

    gc.freeze()
    forget_exit_hooks()
    run(serve_forks)


def _unlock_streams() -> None:
    """A thread that was printing at the fork holds a buffer's lock, and isn't here to release it.

    Initialising the buffer again gives it a new lock, also for whatever wraps or holds the stream.
    """
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        buffer = stream.buffer if isinstance(stream, io.TextIOWrapper) else None
        with contextlib.suppress(ValueError):  # It may be closed or detached.
            if type(buffer) is io.BufferedWriter:
                io.BufferedWriter.__init__(buffer, buffer.raw)


def _connect(descriptors: list[int], patience: float, alarm: Alarm) -> tuple[Channel, Setup]:
    reading, writing, lifeline, pickled = descriptors
    set_up(str(lifeline))
    keep_from_forks(reading, writing)
    channel = Channel(reading, writing, patience, alarm)
    setup = channel.receive_setup()
    return channel, setup._replace(pickled=(pickled, *setup.pickled[1:]))


def _raise(error: BaseException) -> NoReturn:
    raise error
