"""The ``Loader``s under a ``DataLoader``: one for each iterator that is in use at the same time.

Their workers stay between passes. Where torch would start new workers, these get a new copy of
the dataset instead.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from aloader._util.threads import call_on, holding
from aloader.compat.collation import for_workers
from aloader.compat.pinning import PinnedMemory, PinningCollate
from aloader.compat.worker_start import Variables, WorkerStart
from aloader.datasets.sources import is_torch_iterable
from aloader.engine.pass_monitor import PassMonitor
from aloader.errors import LoaderError
from aloader.executors.processes import ProcessPool
from aloader.loader import Loader
from aloader.order.position import Point, Position
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import Sampler, SamplerPass
from aloader.stats import Stats
from aloader.wire import renewal


class LoaderSettings(NamedTuple):
    """The arguments that a running ``Loader`` can't change."""

    dataset_id: int
    batch_size: int | None
    """Only an iterable dataset's batches are cut by its ``Loader``."""
    drop_last: bool
    workers: int
    prefetch: int
    ordered: bool
    timeout: float | None
    device: Any
    local_collate: Any

    @classmethod
    def of(cls, loader: Any, device: Any) -> LoaderSettings:
        workers, prefetch = loader.num_workers, loader.prefetch_factor
        iterable = is_torch_iterable(loader.dataset)
        return cls(
            id(loader.dataset),
            None if loader.batch_sampler is None else loader.batch_size if iterable else 1,
            iterable and loader.drop_last,
            workers,
            2 if prefetch is None else prefetch,
            bool(loader.in_order) or not workers,
            loader.timeout or None,
            device,
            None if workers else loader.collate_fn,
        )

    def pinning(self, *, in_turn: bool) -> LoaderSettings:
        if in_turn:
            return self._replace(local_collate=PinningCollate(self.local_collate))
        return self._replace(device=PinnedMemory())


class SuppliedOrder(Sampler):
    """Stands in for a sampler, where the steps are drawn by someone else."""

    _kind = "supplied"
    _keeps_pass = True
    new_pass: Callable[[Position], SamplerPass]

    def __len__(self) -> int:
        raise TypeError("the length is the DataLoader's")

    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        return self.new_pass(self._position)

    def _describe(self, point: Point) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, state: Mapping[str, Any]) -> Point:
        raise NotImplementedError


class InnerLoader(Loader):
    def __init__(self, loader: Any, settings: LoaderSettings) -> None:
        iterable = is_torch_iterable(loader.dataset)
        options: dict[str, Any] = {"sampler": (), "distributed": False}
        if iterable:
            options = {"drop_last": settings.drop_last}
        if settings.timeout is not None:
            options["timeout"] = settings.timeout
        super().__init__(
            loader.dataset,
            settings.batch_size,
            collate=loader.collate_fn if settings.workers else settings.local_collate,
            workers=settings.workers,
            prefetch=settings.prefetch,
            ordered=settings.ordered,
            device=settings.device,
            **options,
        )
        if not iterable:
            self._sampler = SuppliedOrder(0, Placement(False, None, None))
        self._change(like_torch=True)
        self.settings = settings
        self._copy: Any = None
        self._user: weakref.ref[Any] | None = None
        self._variables = Variables()
        self._pass_monitor: PassMonitor | None = None

    @property
    def busy(self) -> bool:
        return self._user is not None and self._user() is not None

    @property
    def inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from."""
        return self._engine is not None and self._engine.inherited

    def fits(self, settings: LoaderSettings, copy: Any) -> bool:
        """Whether it can run such a pass, on the copy of the dataset that ``copy`` stands for."""
        if settings != self.settings or (
            self._engine is not None and self._engine._error is not None
        ):
            return False
        if not settings.workers or self._engine is None or self._copy == copy:
            return True
        return renewal.is_possible(self._config.recipe)

    def reserve(self, user: Any) -> None:
        """Be busy for as long as ``user`` lives, or until ``release``."""
        self._user, self._pass_monitor = weakref.ref(user), None

    def engage(self, loader: Any, base_seed: int, copy: Any) -> None:
        if self.settings.workers and self._copy != copy:
            self._copy = copy
            start = WorkerStart(base_seed, loader.worker_init_fn, self._variables.changed())
            self._change(collate=for_workers(loader.collate_fn), worker_init=start)
            if (engine := self._engine) is not None:
                assert isinstance(engine.executor, ProcessPool)
                engine.begin(None)  # No job of a pass that was left may run on the new copy.
                call_on(engine.loop, engine.executor.renew_in_place, self._config.recipe)

    def release(self) -> None:
        self._user = None

    def go_on(self) -> None:
        """The consumer asks for another batch, so one that has failed counts as delivered."""
        if (last := self._sampler._last) is not None:
            last.go_on()

    def wake(self) -> None:
        if self._engine is not None:
            self._engine.wake()

    def drew(self, began: float) -> None:
        """The consumer has been in the sampler since ``began``, which is no part of its step."""
        if (monitor := self._pass_monitor) is not None:
            monitor.asked = monitor.asked or began
            monitor.metrics.source += perf_counter() - began

    def stats(self) -> Stats:
        stats = super().stats()
        if stats.bottleneck == "copy" and isinstance(self.settings.device, PinnedMemory):
            advice = (
                "Pinning takes longest. Pass device= in place of pin_memory, to save that copy."
            )
            return dataclasses.replace(stats, advice=advice)
        return stats

    def _monitor(self) -> PassMonitor:
        self._pass_monitor = super()._monitor()
        return self._pass_monitor

    def _change(self, **fields: Any) -> None:
        recipe = dataclasses.replace(self._config.recipe, **fields)
        self._config = dataclasses.replace(self._config, recipe=recipe)


class InnerLoaders:
    def __init__(self) -> None:
        self.all: list[InnerLoader] = []
        """The one that was last given a pass comes last."""
        self.closed = False
        self._finding = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy hasn't started."""
        return InnerLoaders, ()

    def check_open(self) -> None:
        if self.closed:
            raise LoaderError("the loader is closed")

    def request_close(self) -> list[InnerLoader]:
        """They stop side by side. The caller waits for each."""
        self.closed = True
        for inner in self.all:
            inner._request_close()
        return self.all

    def find(self, user: Any, loader: Any, settings: LoaderSettings, copy: Any) -> InnerLoader:
        """Reserve a free one for ``user``: the latest that fits, or else a new one."""
        return holding(self._finding, self._find, user, loader, settings, copy)

    def _find(self, user: Any, loader: Any, settings: LoaderSettings, copy: Any) -> InnerLoader:
        self.check_open()
        # One that is dropped closes in the background.
        kept = [
            inner
            for inner in self.all
            if not inner.inherited and (inner.busy or inner.fits(settings, copy))
        ]
        free = [inner for inner in kept if not inner.busy and inner.fits(settings, copy)]
        found = free[-1] if free else InnerLoader(loader, settings)
        found.reserve(user)
        self.all = [*(inner for inner in kept if inner is not found), found]
        return found
