"""Starting and killing a worker on Linux, macOS and their kin.

The lifeline is a pipe that only the parent can write to and never does. It closes when the parent
ends, however that happens, and the worker then ends too.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from aloader.worker.system.posix import IGNORED_SIGNALS, sever

assert sys.platform != "win32"

KILLED = -signal.SIGKILL
"""The exit code of a worker that its parent killed."""
STAGGER = 0.0
"""Seconds from one worker's start to the next one's."""


class Lifeline:
    """The parent's end of one worker's lifeline."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    @contextlib.contextmanager
    def starting(
        self, stdout: int, pickled: int, environment: dict[str, str]
    ) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        """The program to start, its words for the lifeline and ``stdout``, and Popen's options."""
        childs_end, self._descriptor = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)  # Until `set_up`.
        try:
            options = {"pass_fds": (childs_end, stdout, pickled), "env": environment}
            yield sys.executable, [str(childs_end), str(stdout)], options
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(childs_end)

    def kill(self, transport: asyncio.SubprocessTransport) -> None:
        with contextlib.suppress(ProcessLookupError):
            transport.kill()

    def close(self, transport: asyncio.SubprocessTransport | None) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def after_fork(self, pipes: Iterable[int]) -> None:
        sever(*pipes)
        if self._descriptor is not None:
            sever(self._descriptor)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
