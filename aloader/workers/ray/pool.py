"""The executor behind ``RayWorkers``."""

from __future__ import annotations

import asyncio
from typing import Any

import ray

from aloader.errors import LoaderError
from aloader.workers import parcel
from aloader.workers.pool import Link, Pool
from aloader.workers.process import Launch
from aloader.workers.ray.landing import Landing
from aloader.workers.ray.link import RayLink
from aloader.workers.ray.relay import CALLS_AT_ONCE, Posting, WorkerHost
from aloader.workers.ray.settings import RayWorkers
from aloader.workers.recipe import Recipe

# After ``ray.shutdown`` no call ever ends, so the connection is checked this often, in seconds.
_CHECK = 0.5


class RayPool(Pool):
    _custody: Landing

    def __init__(self, recipe: Recipe, settings: RayWorkers, variables: dict[str, str]) -> None:
        super().__init__(recipe, settings._count)
        if not ray.is_initialized():
            raise LoaderError("RayWorkers needs a cluster: call ray.init() before the first batch")
        self._connection = _connection()
        options: dict[str, Any] = settings._options | {"max_concurrency": CALLS_AT_ONCE}
        self._actors: Any = ray.remote(**options)(WorkerHost)
        launch = Launch.here({})
        self._posting = Posting(0, self._count, variables, launch.path, launch.folder, launch.argv)
        self._custody = Landing(lambda slab: self._listener.slab_retired(slab))
        self._parcel: Any = None
        self._timer: asyncio.TimerHandle | None = None

    async def aclose(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        await super().aclose()
        self._parcel = None

    def _pack(self, recipe: Recipe) -> list[Any]:
        portable, known = parcel.pack_portable(recipe)
        self._check_connection()
        self._parcel = ray.put(portable) if self._is_connected() else None
        return known

    async def _start_worker(self, number: int) -> None:
        if not self._is_connected():
            raise _shut_down()
        self._workers[number] = RayLink(
            getattr(self._workers.get(number), "actor", None) or self._actors.remote(),
            self._posting._replace(number=number),
            *(self._parcel, self._custody, self._received, self._ended, self._is_connected),
        )

    def _ended(self, worker: Link) -> None:
        if self._is_connected():
            super()._ended(worker)

    def _is_connected(self) -> bool:
        return bool(ray.is_initialized()) and _connection() == self._connection

    def _check_connection(self) -> None:
        if self._is_connected():
            self._timer = asyncio.get_running_loop().call_later(_CHECK, self._check_connection)
        else:
            self._listener.fail(_shut_down())


def _connection() -> str:
    """Differs after each ``ray.init``."""
    return str(ray.get_runtime_context().get_node_id() + ray.get_runtime_context().get_job_id())


def _shut_down() -> LoaderError:
    return LoaderError("Ray was shut down while the loader was using it")
