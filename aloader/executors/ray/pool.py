"""The executor behind ``RayWorkers``."""

from __future__ import annotations

import asyncio
from typing import Any

from aloader._util.interpreter import Launcher
from aloader.executors.pool import Link, WorkerPool
from aloader.executors.ray.actor import WorkerSpec
from aloader.executors.ray.cluster import Cluster, shut_down
from aloader.executors.ray.copied_slabs import CopiedSlabs
from aloader.executors.ray.link import RayLink
from aloader.executors.ray.settings import RayWorkers
from aloader.wire import shared_pickle
from aloader.wire.recipe import Recipe

# After ``ray.shutdown`` no call ever ends, so the connection is checked this often, in seconds.
_CHECK = 0.5


class RayPool(WorkerPool):
    _slabs: CopiedSlabs

    def __init__(self, recipe: Recipe, settings: RayWorkers, variables: dict[str, str]) -> None:
        super().__init__(recipe, settings._count)
        self._cluster = Cluster(settings._options)
        launcher = Launcher.here()
        self._spec = WorkerSpec(
            0, self._count, variables, launcher.path, launcher.folder, launcher.argv, recipe.timeout
        )
        self._slabs = CopiedSlabs(lambda slab: self._listener.slab_retired(slab))
        self._timer: asyncio.TimerHandle | None = None

    async def aclose(self) -> None:
        await super().aclose()
        if self._timer is not None:
            self._timer.cancel()
        self._cluster.close()

    def _pack(self, recipe: Recipe) -> list[Any]:
        portable, known = shared_pickle.pack_portable(recipe)
        self._cluster.share(portable)
        if self._timer is None:
            self._check_connection()
        return known

    async def _start_worker(self, number: int) -> None:
        self._workers[number] = RayLink(
            self._cluster,
            getattr(self._workers.get(number), "actor", None) or self._cluster.new_actor(),
            self._spec._replace(number=number),
            *(self._slabs, self._received, self._ended),
        )

    def _ended(self, worker: Link) -> None:
        if self._cluster.is_connected():
            super()._ended(worker)

    def _check_connection(self) -> None:
        if self._cluster.is_connected():
            self._timer = asyncio.get_running_loop().call_later(_CHECK, self._check_connection)
        else:
            self._listener.fail(shut_down())
            for worker in self._workers.values():
                worker.kill()  # A close that is under way would wait for it to stop.
