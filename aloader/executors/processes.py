"""Workers that are this process's own children, and share their slabs with it."""

from __future__ import annotations

from typing import Any

from aloader._util.interpreter import Launcher
from aloader.executors.job_slabs import SharedSlabs
from aloader.executors.launch import STAGGER
from aloader.executors.launch.process import WorkerProcess
from aloader.executors.pool import WorkerPool
from aloader.wire import renewal, shared_pickle
from aloader.wire.messages import Renew
from aloader.wire.recipe import Recipe


class ProcessPool(WorkerPool):
    _slabs: SharedSlabs
    _stagger = STAGGER

    def __init__(self, recipe: Recipe, workers: int, variables: dict[str, str]) -> None:
        super().__init__(recipe, workers)
        self._launcher = Launcher.here(variables)
        self._pickled: shared_pickle.SharedPickle | None = None
        self._slabs = SharedSlabs(
            self._slab_limit,
            lambda number, message: self._workers[number].outgoing.append(message),
            lambda text: self._listener.warn(text),
            lambda slab: self._listener.slab_retired(slab),
        )

    def renew_in_place(self, recipe: Recipe) -> None:
        """Run later jobs on a new copy of ``recipe``. Earlier ones must be wanted no more."""
        if self._pickled is None:
            self._recipe = recipe
        elif not self._closing:
            try:
                self._pickled, name = renewal.replace(self._pickled, recipe)
            except Exception as error:
                self._listener.fail(error)
                return
            self._know(self._pickled.known)
            self._broadcasts.clear()
            self._broadcast(Renew(name, self._pickled.address[:]))

    async def aclose(self) -> None:
        await super().aclose()
        if self._pickled is not None:
            self._pickled.close()

    def after_fork(self) -> None:
        for worker in self._workers.values():
            assert isinstance(worker, WorkerProcess)
            worker.after_fork()

    def _pack(self, recipe: Recipe) -> list[Any]:
        old, self._pickled = self._pickled, None
        if old is not None:
            old.close()
        self._pickled = shared_pickle.pack(recipe)
        return self._pickled.known

    async def _start_worker(self, number: int) -> None:
        assert self._pickled is not None
        worker = WorkerProcess(self._received, self._ended, number, self._timeout)
        self._workers[number] = worker
        await worker.start(self._launcher, self._pickled.address, self._count, self._slabs.label)
