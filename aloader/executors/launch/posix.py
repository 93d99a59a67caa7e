"""Starting and killing a worker on Linux, macOS and their kin.

The lifeline is a pipe that only the parent can write to. It closes when the parent ends, however
that happens, and the worker then ends too. A byte on it has the same effect.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from aloader.executors.launch.private import private
from aloader.memory.linux import HAS_MEMFD
from aloader.worker.system.posix import IGNORED_SIGNALS

assert sys.platform != "win32"

HAS_TEMPLATES = HAS_MEMFD and os.path.isdir("/proc/self/task")
"""Only Linux's own libraries are known to survive a fork, and it can tell what else has begun."""
KILLED = -signal.SIGKILL
"""The exit code of a worker that its parent killed."""
STAGGER = 0.0
"""Seconds from one worker's start to the next one's."""


class Lifeline:
    """The parent's end of one worker's lifeline."""

    def __init__(self) -> None:
        self._pipe: io.FileIO | None = None

    def open(self) -> int:
        """The child's end, for the caller to pass on and close."""
        childs_end, own = os.pipe()
        self._pipe = private(io.FileIO(own, "w"))
        return childs_end

    @contextlib.contextmanager
    def starting(
        self, stdout: int, passed: list[int], environment: dict[str, str]
    ) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        """The program to start, its words for the lifeline and ``stdout``, and Popen's options."""
        childs_end = self.open()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)  # Until `set_up`.
        try:
            options = {"pass_fds": (childs_end, stdout, *passed), "env": environment}
            yield sys.executable, [str(childs_end), str(stdout)], options
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(childs_end)

    def kill(self, transport: asyncio.SubprocessTransport) -> None:
        with contextlib.suppress(ProcessLookupError):
            transport.kill()

    def cut(self, gone: Callable[[], None]) -> None:
        """Kill a worker that no one can reap. Its end of the pipe closes once it is ``gone``."""
        loop, pipe = asyncio.get_running_loop(), self._pipe
        assert pipe is not None

        def broken() -> None:
            loop.remove_reader(pipe)
            gone()

        with contextlib.suppress(OSError):
            pipe.write(b".")
        loop.add_reader(pipe, broken)

    def close(self, transport: asyncio.SubprocessTransport | None) -> None:
        if self._pipe is not None:
            self._pipe.close()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
