"""A template that is a fork of the caller, so that its workers have all that the caller has."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import types
import weakref
from dataclasses import replace
from typing import Any

from aloader.errors import LoaderError
from aloader.executors.launch.posix import Lifeline
from aloader.executors.launch.private import around_a_fork, private
from aloader.executors.launch.process import stand_in_for_closed_streams
from aloader.executors.launch.start_watch import patience
from aloader.memory import shortage
from aloader.wire.logs import LogSetUp
from aloader.wire.recipe import Recipe
from aloader.worker.ending import flush_streams
from aloader.worker.forked import serve_forks_of_caller
from aloader.worker.system.posix import IGNORED_SIGNALS

assert sys.platform != "win32"

_DESCRIPTORS = 4


class CallersFork:
    def __init__(self, recipe: Recipe, known: list[Any], workers: int) -> None:
        """On the caller's own thread, where none of its code is half way through anything."""
        self.known = known
        recipe, lifeline = replace(recipe, logs=LogSetUp.here()), Lifeline()
        for name in *recipe.runner_modules, "multiprocessing.util":
            importlib.import_module(name)
        processes = [multiprocessing.get_context("fork").Process() for _ in range(workers)]
        flush_streams()
        # A Ctrl-C in the child would unwind into the caller's code, and run that a second time.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
            with around_a_fork(), contextlib.ExitStack() as stack:
                stand_in_for_closed_streams(stack)
                self.control, theirs = socket.socketpair()
                private(self.control)
                stack.callback(theirs.close)
                stack.callback(os.close, childs_lifeline := lifeline.open())
                pid, parent = [0], os.getpid()
                self._end = weakref.finalize(self, _end, pid, parent, lifeline, self.control)
                self._end.atexit = False
                try:
                    pid[0] = self.pid = os.fork()
                    if self.pid == 0:
                        loaded, wait = (recipe, known), patience(recipe.timeout)
                        serve_forks_of_caller(childs_lifeline, theirs, loaded, processes, wait)
                finally:
                    if os.getpid() != parent:
                        os._exit(1)
        except OSError as error:
            why = shortage.explain(error, _DESCRIPTORS)
            raise LoaderError(f"could not start the workers: {why}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    async def aclose(self, grace: float) -> None:
        """It has no exit hooks, so it needs no grace."""
        self.close()

    def close(self) -> None:
        self._end()


def _end(pid: list[int], parent: int, lifeline: Lifeline, control: socket.socket) -> None:
    control.close()
    lifeline.close(None)
    if pid[0] and os.getpid() == parent:
        with contextlib.suppress(ChildProcessError):  # The program may reap all of its children.
            if os.waitpid(pid[0], os.WNOHANG)[0] == 0:
                os.kill(pid[0], signal.SIGKILL)
                os.waitpid(pid[0], 0)


def known_to_a_fork() -> list[Any]:
    """The classes and functions that have no name to be imported by, such as a script's.

    A batch refers to them by number, so that it has the caller's own and not copies.
    """
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    known: list[Any] = [each for each in list(script.values()) if type(each) is types.FunctionType]
    modules, subclasses_of, classes = sys.modules, type.__subclasses__, [object]
    for base in classes:
        classes += [kind for kind in subclasses_of(base) if kind.__base__ is base]
    for kind in classes:
        module = modules.get(name) if type(name := vars(kind).get("__module__")) is str else None
        scope = vars(module) if type(module) is types.ModuleType else {}
        if name is not None and (scope is script or scope.get(kind.__name__) is not kind):
            known.append(kind)
    return known
