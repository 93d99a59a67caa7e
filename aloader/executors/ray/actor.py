"""The actor: it runs one worker process at a time, and passes messages and batches on."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aloader._util.interpreter import Launcher
from aloader.executors.base import Death
from aloader.executors.job_slabs import SharedSlabs, SlabUnreadable
from aloader.executors.launch.loop import EngineLoop
from aloader.executors.launch.process import WorkerProcess, setup_for
from aloader.wire import shared_pickle
from aloader.wire.messages import Done, Failed, Message, Run, Short, Unmapped, Warn

CALLS_AT_ONCE = 4
"""``hear``, ``tell``, ``end`` and ``stop``."""
_NO_LIMIT = 1 << 30  # The parent bounds the jobs, and so the slabs.


class WorkerSpec(NamedTuple):
    """What a worker is to know of its loader."""

    number: int
    workers: int
    variables: dict[str, str]
    path: list[str]
    folder: str | None
    argv: list[str]
    timeout: float | None


class News(NamedTuple):
    messages: list[Message]
    batches: dict[int, np.ndarray]
    """By job: the bytes of its slab."""
    death: Death | None
    """Once the process has ended, after all of its messages."""
    clock: float
    """``perf_counter`` on the worker's machine."""


class WorkerActor:
    """Ray calls it on threads of its own. It has no async method, or Ray would use one loop."""

    def __init__(self) -> None:
        self._loop, self._relay = EngineLoop(), Relay()
        threading.Thread(target=self._loop.run_forever, name="aloader-relay", daemon=True).start()

    def relay(self, method: str, *args: Any) -> Any:
        work = getattr(self._relay, method)(*args)
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


class Relay:
    def __init__(self) -> None:
        self._address: shared_pickle.Address | None = None
        self._worker: WorkerProcess | None = None
        self._slabs = SharedSlabs(
            lambda: _NO_LIMIT,
            lambda _, message: self._process().outgoing.append(message),
            lambda text: self._messages.append(Warn(text)),
            lambda slab: None,
        )
        self._jobs: set[int] = set()
        self._messages: list[Message] = []
        self._batches: dict[int, np.ndarray] = {}
        self._death: Death | None = None
        self._has_news = asyncio.Event()

    async def start(self, spec: WorkerSpec, portable: shared_pickle.Portable) -> None:
        """Start a worker, or one in the place of the last."""
        self._address = self._address or shared_pickle.install(portable)
        here = Launcher.here(spec.variables)
        shared = spec.folder is not None and os.path.isdir(spec.folder)
        launcher = dataclasses.replace(
            here,
            path=here.path + spec.path,
            folder=spec.folder if shared else here.folder,
            argv=spec.argv,
        )
        self._death = None
        self._worker = WorkerProcess(self._received, self._ended, spec.number, spec.timeout)
        setup = setup_for(spec.number, spec.workers, self._address, self._slabs.label, launcher)
        await self._worker.start(setup, launcher)

    async def tell(self, messages: list[Message]) -> None:
        worker = self._process()
        for message in messages if self._death is None else ():
            if type(message) is Run:
                self._jobs.add(message.id)
                slab, may_grow = self._slabs.lend(worker.number, message.id)
                message = message._replace(may_grow=may_grow)
                if slab is not None:
                    attach = self._slabs.address(worker.number, slab)
                    message = message._replace(slab=slab.id, attach=attach)
            worker.outgoing.append(message)
        worker.flush()

    async def hear(self) -> News:
        """Wait for news."""
        await self._has_news.wait()
        self._has_news.clear()
        news = News(self._messages, self._batches, self._death, time.perf_counter())
        self._messages, self._batches = [], {}
        return news

    async def end(self, fault: str | None) -> None:
        """Kill the worker for ``fault``, or else for taking too long."""
        if fault is None:
            self._process().time_out()
        else:
            self._process().kill(fault)

    async def stop(self, grace: float) -> None:
        if self._worker is not None and self._death is None:
            await self._worker.aclose(grace)
            self._ended(self._worker)

    def _process(self) -> WorkerProcess:
        assert self._worker is not None
        return self._worker

    def _received(self, worker: WorkerProcess, received: list[Message]) -> None:
        for message in received:
            if type(message) is Short:
                self._slabs.go_short(message.why)
                continue
            if isinstance(message, Done | Failed | Unmapped) and message.id in self._jobs:
                self._jobs.remove(message.id)
                message = self._job_ended(worker.number, message)
            self._messages.append(message)
        worker.flush()
        self._has_news.set()

    def _job_ended(self, worker: int, reply: Done | Failed | Unmapped) -> Message:
        assert reply.id is not None
        if type(reply) is Unmapped:
            self._slabs.unmapped(worker, reply.id, reply.why)
        elif type(reply) is Done:
            try:
                batch, _ = self._slabs.read(worker, reply, _as_bytes, None, _NO_LIMIT)
            except SlabUnreadable:
                return Unmapped(reply.id, "")
            if batch is not None:
                self._batches[reply.id] = batch
        else:
            self._slabs.release(worker, reply.id)
        return reply

    def _ended(self, worker: WorkerProcess) -> None:
        self._death = worker.death(f" on {socket.gethostname()}")
        self._jobs.clear()
        self._slabs.reclaim(worker.number)
        self._has_news.set()


def _as_bytes(
    tree: Any, known: Any, buffer: Any, used: int, lease: Callable[[], np.ndarray | None]
) -> np.ndarray | None:
    """A view, so the slab is free again once Ray has copied it and let go."""
    view = lease() if used else None
    return None if view is None else view[:used]
