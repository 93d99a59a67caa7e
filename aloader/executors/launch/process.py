"""One worker process, seen from the parent: starting it, its pipes, and stopping it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from aloader._util.interpreter import Launcher
from aloader._util.threads import resolve
from aloader.errors import LoaderError
from aloader.executors.base import Death
from aloader.executors.launch import KILLED, Lifeline, describe_exit
from aloader.executors.launch.private import between_forks, private
from aloader.executors.launch.start_watch import StartWatch, patience
from aloader.memory import segments, shortage
from aloader.wire import messages
from aloader.wire.messages import Message, Setup
from aloader.wire.shared_pickle import Address

if TYPE_CHECKING:
    from aloader.executors.launch.template import Template

# How long a process and its pipe may outlast each other before the other is ended too.
_LINGER = 0.5
_READ_SIZE = 1 << 15
# What it takes to start a worker: both ends of its three pipes and of Popen's own, and stdout.
_DESCRIPTORS_TO_START = 9
_DUMPS = "Fatal Python error", "Windows fatal exception", "Timeout ("
GARBLED = "was killed for sending a reply that makes no sense"


def setup_for(number: int, workers: int, pickled: Address, label: str, launcher: Launcher) -> Setup:
    """``label`` starts the names of the segments that the worker makes."""
    probe = segments.probe_for(pickled.descriptor)
    return Setup(number, workers, pickled[:], probe, label, launcher.argv, [], {})


class WorkerProcess(asyncio.SubprocessProtocol):
    def __init__(
        self,
        on_messages: Callable[[WorkerProcess, list[Message]], None],
        on_end: Callable[[WorkerProcess], None],
        number: int,
        timeout: float | None,
    ) -> None:
        """``on_end`` is called once the process has been reaped and its last reply handled."""
        self.number = number
        self.ready = False
        self.outgoing: list[Message] = []
        self.pid = 0
        self._on_messages, self._on_end = on_messages, on_end
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.SubprocessTransport | None = None
        self._pipes: list[Any] = []
        self._lifeline = Lifeline()
        self._timeout = timeout
        self._starting: StartWatch | None = None
        self._parser = messages.Parser()
        self._output_closed = self._ended = False
        self._timer: asyncio.TimerHandle | None = None
        self._fault: str | None = None
        self._timed_out = False

    async def start(
        self, setup: Setup, by: Launcher | Template, control: int | None = None
    ) -> None:
        """With ``control``, a socket's descriptor, a fresh interpreter may become a template."""
        with self.explaining():
            if isinstance(by, Launcher):
                await self._spawn(by, setup.pickled[0], control)
            else:
                await by.fork(self, self._lifeline, setup.pickled[0])
        self.outgoing.append(setup)
        self.flush()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            why = shortage.explain(error, _DESCRIPTORS_TO_START)
            raise LoaderError(f"could not start worker {self.number}: {why}") from error

    def set_aside(self) -> bool:
        """It has become a template, and reports no more. False if it is ending."""
        if not self._ended:
            self._on_messages, self._on_end = lambda *_: None, lambda _: None
        return not self._ended

    async def _spawn(self, launcher: Launcher, pickled: int, control: int | None) -> None:
        with between_forks(), contextlib.ExitStack() as stack:
            stand_in_for_closed_streams(stack)
            stdout = os.dup(1)
            stack.callback(os.close, stdout)
            passed = [pickled] if control is None else [pickled, control]
            starting = self._lifeline.starting(stdout, passed, launcher.environment)
            program, words, options = stack.enter_context(starting)
            words += str(patience(self._timeout)), "-" if control is None else str(control)
            await self._loop.subprocess_exec(
                lambda: self,
                *launcher.command("aloader.worker.main", *words, program=program),
                stderr=None,
                cwd=launcher.folder if os.path.isdir(launcher.folder or "") else None,
                **options,
            )

    def flush(self) -> None:
        if self.outgoing and self._pipes:
            if not self._pipes[0].is_closing():
                self._pipes[0].write(messages.frame(self.outgoing))
            self.outgoing.clear()

    def kill(self, fault: str | None = None) -> None:
        """``fault`` is the reason, for the error. With one, nothing more is read from it."""
        self._fault = self._fault or fault
        if self._transport is not None and not self._exited.done():
            self._lifeline.kill(self._transport)

    def blame(self, fault: str) -> None:
        """It is being killed by other means."""
        self._fault = self._fault or fault

    def time_out(self) -> None:
        self._timed_out = self._fault is None
        self.kill()

    def death(self, where: str = "") -> Death:
        assert self._transport is not None
        code = self._transport.get_returncode() or 0
        junk = (self._parser.junk or b"").decode(errors="replace")
        words = junk if junk.startswith(_DUMPS) else ""
        timed_out = (self._timed_out and code == KILLED) or words.startswith(_DUMPS[-1])
        how = self._fault if self._fault and code == KILLED else describe_exit(code)
        if timed_out and self._starting is not None:
            how = f"was killed for taking {self._starting.waited:g} s to start"
            words = self._starting.stack
        elif timed_out:
            how = "was killed for taking longer than the timeout"
        by_sigkill = how.endswith("SIGKILL")
        return Death(
            f"worker {self.number} (process {self.pid}{where}) {how}", timed_out, by_sigkill, words
        )

    async def aclose(self, grace: float) -> None:
        """Ask by closing the pipes, wait for ``grace`` seconds, kill, and always reap."""
        self._ended = True
        if self._transport is not None:
            self._close_pipes()
            await asyncio.wait([self._exited], timeout=grace)
            self.kill()
            await self._exited
        self._release()

    # What asyncio calls.

    def connection_made(self, transport: Any) -> None:
        self._transport, self.pid = transport, transport.get_pid()
        self._pipes = [transport.get_pipe_transport(0), transport.get_pipe_transport(1)]
        for pipe in self._pipes:
            private(pipe.get_extra_info("pipe"))
        # Each read allocates this much. asyncio's own size is large enough to need a system call.
        self._pipes[1].max_size = _READ_SIZE
        name = f"worker {self.number} (process {self.pid})"
        self._starting = StartWatch(self._timeout, name, self.time_out)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self._ended or self._fault:
            return
        if self._starting is not None:
            data, has_started = self._starting.feed(data)
            if has_started:
                self._starting = None
        was_whole, received = self._parser.junk is None, self._parser.feed(data)
        if was_whole and self._parser.junk is not None:
            # It may be faulthandler, which needs a moment to finish before the worker ends.
            self._after_linger(self.kill, GARBLED)
        if received:
            self._on_messages(self, received)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._output_closed = True
            self._half_gone(self.kill, "closed its pipe")

    def process_exited(self) -> None:
        resolve(self._exited)
        self._half_gone(self._end)  # A child of its own may be holding the pipe open.

    def _half_gone(self, otherwise: Callable[..., None], *args: str) -> None:
        if self._output_closed and self._exited.done():
            self._end()
        elif not self._ended:
            self._after_linger(otherwise, *args)

    def _after_linger(self, function: Callable[..., None], *args: str) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(_LINGER, function, *args)

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._close_pipes()
            self._release()
            self._on_end(self)

    def _close_pipes(self) -> None:
        if not self._pipes[0].is_closing() or self._pipes[0].get_write_buffer_size():
            self._pipes[0].abort()
        self._pipes[1].close()

    def _release(self) -> None:
        if self._starting is not None:
            self._starting.stop()
        if self._timer is not None:
            self._timer.cancel()
        if self._transport is not None:
            self._transport.close()
        self._lifeline.close(self._transport)


def stand_in_for_closed_streams(stack: contextlib.ExitStack) -> None:
    """Fill descriptors 0 to 2. Otherwise a pipe could get one, and become the worker's stderr."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            stack.callback(os.close, os.open(os.devnull, os.O_RDWR))
