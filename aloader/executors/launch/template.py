"""A template, seen from the parent: asking it for workers, and hearing of their ends.

It is their parent, so it alone can reap them. If it is lost, they are killed by their lifelines.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, Protocol

from aloader.executors.launch.posix import KILLED, Lifeline
from aloader.executors.launch.private import between_forks, private
from aloader.wire.forks import RECORD, Record

assert sys.platform != "win32"

# Seconds for a template to fork, before it is taken to be stuck; and to run its exit hooks.
_PATIENCE, _GRACE = 30.0, 3.0


class TemplateProcess(Protocol):
    pid: int

    async def aclose(self, grace: float) -> None: ...


class Template:
    def __init__(self, control: socket.socket, tell: Callable[[Record | None], None]) -> None:
        """``tell`` gets ``FIT`` or ``UNFIT``, or None once the template has been lost."""
        self.process: TemplateProcess | None = None
        """None until it is fit to fork."""
        self._control, self._tell = control, tell
        self._loop = asyncio.get_running_loop()
        self._received = b""
        self._turn = asyncio.Lock()
        self._newest: ForkedTransport | None = None
        self._workers: dict[int, ForkedTransport] = {}
        self._closed = False
        control.setblocking(False)
        self._loop.add_reader(control, self._read)

    async def fork(self, protocol: Any, lifeline: Lifeline, pickled: int) -> None:
        """As ``subprocess_exec``. A worker whose template is lost meanwhile simply dies."""
        async with self._turn:
            with between_forks(), contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                ends = []
                for mode in "wb", "rb":
                    own, other = os.pipe()[:: -1 if mode == "wb" else 1]
                    theirs.callback(os.close, other)
                    ends.append((private(ours.enter_context(open(own, mode, 0))), other))
                theirs.callback(os.close, childs_lifeline := lifeline.open())
                worker = self._newest = ForkedTransport(self, protocol, lifeline)
                self.send(Record.FORK.of(), [ends[0][1], ends[1][1], childs_lifeline, pickled])
                ours.pop_all()
            if self._closed:
                self._orphan_all()
            await asyncio.wait([worker.forked], timeout=_PATIENCE)
            if not worker.forked.done():
                self._lose()
        await worker.connect(ends[0][0], ends[1][0])

    def send(self, record: bytes, descriptors: list[int]) -> None:
        if self.process is not None and not self._closed:
            with contextlib.suppress(ConnectionError, ProcessLookupError):  # `_read` will see it.
                socket.send_fds(self._control, [record], descriptors)
                # One that was stopped would never answer.
                os.kill(self.process.pid, signal.SIGCONT)

    async def aclose(self) -> None:
        grace = 0 if self._closed else _GRACE
        self._hang_up()
        if self.process is not None:
            await self.process.aclose(grace)

    def _read(self) -> None:
        try:
            data = self._control.recv(1 << 12)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received += data
        while len(self._received) >= RECORD.size:
            kind, pid, code = RECORD.unpack_from(self._received)
            self._received = self._received[RECORD.size :]
            self._heard(Record(kind), pid, code)
        if not data:
            self._lose()

    def _heard(self, kind: Record, pid: int, code: int) -> None:
        if kind is Record.EXITED:
            self._workers.pop(pid).exited(code)
        elif kind is Record.FORKED:
            worker, self._newest = self._newest, None
            assert worker is not None
            worker.forked.set_result(pid or -code)
            if pid:
                self._workers[pid] = worker
        else:
            if kind is Record.UNFIT:
                self._hang_up()
            self._tell(kind)

    def _lose(self) -> None:
        if not self._closed:
            self._hang_up()
            self._tell(None)

    def _hang_up(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._control)
            self._control.close()
            self._orphan_all()

    def _orphan_all(self) -> None:
        pid = 0 if self.process is None else self.process.pid
        while self._workers:
            self._workers.popitem()[1].orphan(pid)
        if self._newest is not None:
            self._newest.forked.set_result(pid)
            self._newest.orphan(pid)
            self._newest = None


class ForkedTransport:
    """What asyncio's transport is to a subprocess, for a worker that a template has forked."""

    def __init__(self, template: Template, protocol: Any, lifeline: Lifeline) -> None:
        self._loop = asyncio.get_running_loop()
        self.forked: asyncio.Future[int] = self._loop.create_future()
        """Its process id, or an ``errno`` with a minus sign."""
        self._template, self._protocol, self._lifeline = template, protocol, lifeline
        self._pipes: list[Any] = []
        self._code: int | None = None
        self._early: list[Callable[[], None]] | None = []

    async def connect(self, writing: Any, reading: Any) -> None:
        if (pid := self.forked.result()) < 0:
            writing.close()
            reading.close()
            raise OSError(-pid, os.strerror(-pid))
        loop = self._loop
        self._pipes.append((await loop.connect_write_pipe(lambda: _Pipe(self, 0), writing))[0])
        self._pipes.append((await loop.connect_read_pipe(lambda: _Pipe(self, 1), reading))[0])
        self._protocol.connection_made(self)
        loop.call_soon(self._catch_up)

    def report(self, method: str, *args: Any) -> None:
        """Call one of the protocol's methods, though never before ``connection_made``."""
        if self._early is None:
            getattr(self._protocol, method)(*args)
        else:
            self._early.append(lambda: self.report(method, *args))

    def exited(self, code: int) -> None:
        self._code = code
        self.report("process_exited")

    def orphan(self, template: int) -> None:
        self._protocol.blame(f"lost its template (process {template}), and was killed by SIGKILL")
        self._lifeline.cut(lambda: self.exited(KILLED))

    def get_pid(self) -> int:
        return self.forked.result()

    def get_returncode(self) -> int | None:
        return self._code

    def get_pipe_transport(self, number: int) -> Any:
        return self._pipes[number]

    def kill(self) -> None:
        self._template.send(Record.KILL.of(self.get_pid()), [])

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def _catch_up(self) -> None:
        early, self._early = self._early, None
        for call in early or ():
            call()


class _Pipe(asyncio.Protocol):
    def __init__(self, worker: ForkedTransport, number: int) -> None:
        self._report, self._number = worker.report, number

    def data_received(self, data: bytes) -> None:
        self._report("pipe_data_received", self._number, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._report("pipe_connection_lost", self._number, exc)
