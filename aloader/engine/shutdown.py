"""The running engines, so that each is closed at interpreter exit and left alone by a fork."""

from __future__ import annotations

import atexit
import os
from typing import Protocol

from aloader.executors.base import Executor


class Running(Protocol):
    executor: Executor
    inherited: bool

    def abandon(self) -> None: ...

    def join(self) -> None: ...


_running: set[Running] = set()


def register(engine: Running) -> None:
    _running.add(engine)
    # Hooks run last to first, so this puts ours before that of any framework imported since.
    atexit.unregister(_close_all)
    atexit.register(_close_all)


def unregister(engine: Running) -> None:
    _running.discard(engine)


def _close_all() -> None:
    engines = [engine for engine in _running.copy() if not engine.inherited]
    for engine in engines:
        engine.abandon()
    for engine in engines:
        engine.join()


def _before_fork() -> None:
    for engine in _running.copy():
        engine.executor.before_fork()


def _after_fork() -> None:
    # The engines stay registered. Were one collected, its transports would close themselves,
    # and so take their pipes out of the selector that this process shares with its parent.
    for engine in _running.copy():
        if not engine.inherited:
            engine.inherited = True
            engine.executor.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
