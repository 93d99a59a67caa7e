"""Lanes read side by side. Each stays with one task, and one thread, for as long as it is open,
since a reader may hold a context variable or a connection that belongs to either.
"""

from __future__ import annotations

import asyncio

from aloader._util.threads import ThreadPool, resolve
from aloader.context import Job
from aloader.worker.observers import Observer
from aloader.worker.streams.lanes import Fetched, Lanes

_Requests = asyncio.Queue[tuple[Job, Observer | None, asyncio.Future[Fetched]]]
# Seconds to wait for a sync reader to close. One that is blocked is closed when it returns.
_PATIENCE = 0.25


class LaneTasks:
    def __init__(self, lanes: Lanes, *, on_threads: bool) -> None:
        self._lanes, self._on_threads = lanes, on_threads
        self._readers: dict[int, tuple[_Requests, asyncio.Task[None]]] = {}

    async def fetch(self, job: Job, observer: Observer | None) -> Fetched:
        lane = job.cargo.lane
        if lane not in self._readers:
            requests: _Requests = asyncio.Queue()
            self._readers[lane] = requests, asyncio.create_task(self._read(lane, requests))
        fetched: asyncio.Future[Fetched] = asyncio.get_running_loop().create_future()
        self._readers[lane][0].put_nowait((job, observer, fetched))
        return await fetched

    async def close(self) -> None:
        if tasks := [task for _, task in self._readers.values()]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)

    async def _read(self, lane: int, requests: _Requests) -> None:
        task, lanes = asyncio.current_task(), self._lanes
        assert task is not None
        thread = ThreadPool(1, "aloader-lane") if self._on_threads else None
        try:
            while not task.cancelling():
                job, observer, fetched = await requests.get()
                if thread is None:
                    resolve(fetched, await lanes.fetch(job, observer))
                else:
                    resolve(fetched, await thread.run(lanes.fetch_now, job, observer))
        finally:
            if thread is None:
                await lanes.close(lane)
            else:
                thread.post(lambda: lanes.close_now(lane))
                await thread.aclose(_PATIENCE)
