"""Workers that are this process's own children, and share their slabs with it."""

from __future__ import annotations

from typing import Any

from aloader.executors.job_slabs import SharedSlabs
from aloader.executors.launch import STAGGER
from aloader.executors.launch.process import Launch, WorkerProcess
from aloader.executors.pool import Pool
from aloader.wire import renewal, shared_pickle
from aloader.wire.messages import Renew
from aloader.wire.recipe import Recipe


class ProcessPool(Pool):
    _custody: SharedSlabs
    _stagger = STAGGER

    def __init__(self, recipe: Recipe, workers: int, variables: dict[str, str]) -> None:
        super().__init__(recipe, workers)
        self._launch = Launch.here(variables)
        self._parcel: shared_pickle.Parcel | None = None
        self._custody = SharedSlabs(
            self._slab_limit,
            lambda number, message: self._workers[number].outgoing.append(message),
            lambda text: self._listener.warn(text),
            lambda slab: self._listener.slab_retired(slab),
        )

    def renew(self, recipe: Recipe) -> None:
        """Run later jobs on a new copy of ``recipe``. Earlier ones must be wanted no more."""
        if self._parcel is None:
            self._recipe = recipe
        elif not self._closing:
            try:
                self._parcel, name = renewal.replace(self._parcel, recipe)
            except Exception as error:
                self._listener.fail(error)
                return
            self._know(self._parcel.known)
            self._lessons.clear()
            self._add_lesson(Renew(name, self._parcel.address[:]))

    async def aclose(self) -> None:
        await super().aclose()
        if self._parcel is not None:
            self._parcel.close()

    def after_fork(self) -> None:
        for worker in self._workers.values():
            assert isinstance(worker, WorkerProcess)
            worker.after_fork()

    def _pack(self, recipe: Recipe) -> list[Any]:
        self._parcel = shared_pickle.pack(recipe)
        return self._parcel.known

    async def _start_worker(self, number: int) -> None:
        assert self._parcel is not None
        worker = self._workers[number] = WorkerProcess(self._received, self._ended, number)
        await worker.start(self._launch, self._parcel.address, self._count, self._custody.label)
