"""The two ways to become a template, and how each one's workers start."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from aloader.wire.forks import Record
from aloader.wire.messages import Setup
from aloader.wire.recipe import Recipe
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
        serve(channel, setup)
        return

    def work(descriptors: list[int]) -> None:
        imports.seed_as_if_fresh()
        _serve(descriptors, patience, None)

    os.close(setup.pickled[0])
    channel.send()  # Its start is over, and with that the thread that watched it.
    flush_streams()
    fork_on_request(control, lambda descriptors: run(lambda: work(descriptors)))


def serve_forks_of_caller(
    lifeline: int, control: socket.socket, recipe: Recipe, known: list[Any], patience: float
) -> NoReturn:
    """In the caller's forked child, with the caller's frames beneath, to which it never returns."""

    def work(descriptors: list[int]) -> None:
        # multiprocessing's own hooks, without which its queues and proxies fail after a fork.
        atexit.register(importlib.import_module("multiprocessing.util")._exit_function)
        _serve(descriptors, patience, lambda: (recipe, known))

    def start_process(descriptors: list[int]) -> None:
        fork: Any = multiprocessing.get_context("fork")
        fork.Process(target=run, args=(lambda: work(descriptors),))._bootstrap()

    def serve_forks() -> None:
        signal.set_wakeup_fd(-1)  # It leads to the caller's loop.
        set_up(str(lifeline))
        set_up_output()
        fork_on_request(control, start_process)

    gc.freeze()
    forget_exit_hooks()
    run(serve_forks)


def _serve(descriptors: list[int], patience: float, load: Callable[[], Loaded] | None) -> None:
    reading, writing, lifeline, pickled = descriptors
    set_up(str(lifeline))
    keep_from_forks(reading, writing)
    channel = Channel(reading, writing, patience)
    setup = channel.receive_setup()
    serve(channel, setup._replace(pickled=(pickled, *setup.pickled[1:])), load)


def _raise(error: BaseException) -> NoReturn:
    raise error
