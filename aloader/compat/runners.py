"""What runs a ``DataLoader``'s passes on an engine: one runner for each iterator in use at once.

Where torch would start new workers for a pass, so does a runner, and they end with that pass.
"""

from __future__ import annotations

import asyncio
import dataclasses
import multiprocessing
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from aloader._util import checks
from aloader._util.threads import call_on, holding
from aloader.compat.collation import for_workers
from aloader.compat.pinning import PinnedMemory, PinningCollate
from aloader.compat.tenure import Tenure
from aloader.compat.worker_start import WorkerStart
from aloader.config import assemble, check_config
from aloader.datasets.sources import SourceKind, is_torch_iterable
from aloader.devices.choice import choose_device
from aloader.engine.engine import Engine
from aloader.engine.metrics import Metrics
from aloader.engine.pass_monitor import PassMonitor
from aloader.engine.passes import EnginePass, OnDemandPass
from aloader.errors import LoaderError
from aloader.executors.in_process import LocalWorker
from aloader.order.lane_order import IterableOrder
from aloader.order.lane_pass import LanePass
from aloader.order.ranks import Placement, torchs_group
from aloader.order.sampler import SamplerPass
from aloader.stats import Stats, summarise


class RunnerSettings(NamedTuple):
    """The arguments that a runner can't change."""

    dataset_id: int
    batch_size: int | None
    """Only an iterable dataset's batches are cut by its runner."""
    drop_last: bool
    workers: int
    forks: bool
    persistent: bool
    prefetch: int
    ordered: bool
    timeout: float | None
    device: Any
    local_collate: Any

    @classmethod
    def of(cls, loader: Any, device: Any) -> RunnerSettings:
        workers, prefetch = loader.num_workers, loader.prefetch_factor
        iterable = is_torch_iterable(loader.dataset)
        return cls(
            id(loader.dataset),
            None if loader.batch_sampler is None else loader.batch_size if iterable else 1,
            iterable and loader.drop_last,
            workers,
            workers > 0 and _start_method(loader.multiprocessing_context) == "fork",
            bool(loader.persistent_workers) or not workers,
            2 if prefetch is None else prefetch,
            bool(loader.in_order) or not workers,
            loader.timeout or None,
            device,
            None if workers else loader.collate_fn,
        )

    def pinning(self, *, in_turn: bool) -> RunnerSettings:
        if in_turn:
            return self._replace(local_collate=PinningCollate(self.local_collate))
        return self._replace(device=PinnedMemory())


def _start_method(context: Any) -> str:
    """Without fixing the default, so that the program may still set one."""
    if context is not None:
        return str(context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


class PassRunner:
    def __init__(self, loader: Any, settings: RunnerSettings) -> None:
        iterable = is_torch_iterable(loader.dataset)
        self.settings = settings
        self._device = None if settings.device is None else choose_device(settings.device)
        self._config = check_config(
            SourceKind.ITERABLE if iterable else SourceKind.INDEXED,
            loader.dataset,
            batched=settings.batch_size is not None,
            transform=None,
            collate=loader.collate_fn if settings.workers else settings.local_collate,
            workers=settings.workers,
            concurrency=None,
            prefetch=checks.integer("prefetch_factor", settings.prefetch, 1),
            ordered=settings.ordered,
            timeout=settings.timeout,
            device=self._device,
        )
        self._config = dataclasses.replace(self._config, inherits=settings.forks)
        self._change(like_torch=True)
        self.order: Any = None
        """An iterable dataset's. Any other's steps are drawn by the ``DataLoader``."""
        if iterable:
            self.order = IterableOrder(
                loader.dataset,
                settings.batch_size or 1,
                workers=settings.workers,
                drop_last=settings.drop_last,
                seed=0,
                placement=Placement(None, None, None),
            )
        self.engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        """With those that are still closing."""
        self._engine: Engine | None = None
        self._local = None if settings.workers else LocalWorker(self._config.recipe)
        self._metrics = Metrics()
        self._monitor = PassMonitor(self._metrics, "raise", 0, False)
        self._feed: SamplerPass | None = None
        self._copy: Any = None
        self._user: weakref.ref[Any] | None = None
        self._tenure: Tenure | None = None
        self._end_workers: Callable[[], object] = int
        self._closed = self._drew_ahead = False

    @property
    def busy(self) -> bool:
        return self._user is not None and self._user() is not None

    @property
    def inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from."""
        return self._engine is not None and self._engine.inherited

    def reserve(self, user: Any) -> None:
        """Be busy for as long as ``user`` lives, or until ``release``."""
        self._user = weakref.ref(user)

    def release(self) -> Tenure | None:
        """The result is that of the workers that end with the pass, if they do."""
        self._end_workers()
        tenure, self._user = self._tenure, None
        return tenure

    def prepare(self, loader: Any, base_seed: int, copy: Any) -> None:
        """Have workers with the copy of the dataset that ``copy`` stands for."""
        settings, engine = self.settings, self._engine
        self._end_workers()
        if engine is not None and engine.has_failed:
            self._engine = engine = self._copy = None
        if not settings.workers or self._copy == copy:
            return
        self._change(
            collate=for_workers(loader.collate_fn),
            worker_init=WorkerStart(base_seed, loader.worker_init_fn),
            group=None if settings.forks else torchs_group(),
        )
        if self._tenure is not None:
            self._tenure.replaced = True
        if engine is None:
            engine = self._start()
        else:
            engine.begin(None)  # No job of a pass that was left may run on the new copy.
            call_on(engine.loop, engine.executor.renewal(self._config.recipe))
        self._copy = copy
        if not settings.persistent and self._user is not None:
            self._tenure = Tenure(engine)
            self._end_workers = finalizer = weakref.finalize(self._user(), self._tenure.end)
            finalizer.atexit = False

    def run(self, steps: SamplerPass | None, *, blocking: bool) -> EnginePass | OnDemandPass:
        """Begin a pass over ``steps``, or else over the iterable dataset."""
        local, order, copies = self._local, self.order, self._device is not None
        # What was read ahead can't be lost, so where a pass may go on, so must the reading.
        goes_on = order is not None and order._goes_on()
        in_turn = blocking and local is not None and local.recipe.runs_in_turn
        on_demand = in_turn and not (self._drew_ahead or (copies and goes_on))
        if steps is None:
            order.on_demand = on_demand and not copies
            steps = order._begin(ordered=self.settings.ordered)
        self._feed, self._monitor = steps, PassMonitor(self._metrics, "raise", 0, False)
        if on_demand and local is not None:
            engine = (self._engine or self._start()) if copies else None
            return OnDemandPass(local, steps, self._monitor, self._attend, engine)
        self._drew_ahead = goes_on
        return EnginePass(self._engine or self._start(), steps, self._monitor, self._attend, steps)

    def draw(self, fill: Callable[[Callable[[], object]], None]) -> None:
        """Before each batch. The time in ``fill`` is the sampler's, and no part of the step."""
        began, monitor = perf_counter(), self._monitor
        if self._feed is not None:
            self._feed.go_on()  # A batch that has failed now counts as delivered.
        fill(int if self._engine is None else self._engine.wake)
        monitor.asked = monitor.asked or began
        self._metrics.source += perf_counter() - began

    def find_end(self) -> None:
        if self._closed or self._local is None or not isinstance(self._feed, LanePass):
            return
        if not (self._drew_ahead or self.order._goes_on()):
            self._local.look_for_end(self._feed)

    def stats(self) -> Stats:
        stats = summarise(self._metrics, self._config, self._engine)
        if stats.bottleneck == "copy" and isinstance(self.settings.device, PinnedMemory):
            advice = (
                "Pinning takes longest. Pass device= in place of pin_memory, to save that copy."
            )
            return dataclasses.replace(stats, advice=advice)
        return stats

    def request_close(self) -> None:
        self._closed = True
        if self._engine is not None:
            self._engine.request_close()
        elif self._local is not None:
            self._local.close()

    def _attend(self) -> None:
        if self._closed:
            raise LoaderError("the loader is closed")
        if (engine := self._engine) is not None:
            if engine.inherited:
                raise LoaderError("this iterator was made before a fork. Make a new one.")
            engine.executor.attend_to(self._config.recipe)

    def _start(self) -> Engine:
        engine = self._engine = assemble(self._config, self._local, self._device, self._metrics)
        self.engines.add(engine)
        engine.start(owner=self)
        if self._closed:  # By another thread, just now.
            engine.request_close()
        return engine

    def _change(self, **fields: Any) -> None:
        recipe = dataclasses.replace(self._config.recipe, **fields)
        self._config = dataclasses.replace(self._config, recipe=recipe)


class PassRunners:
    def __init__(self) -> None:
        self.all: list[PassRunner] = []
        """The one that was last given a pass comes last."""
        self._closed = False
        self._dropped: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._finding = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy hasn't started."""
        return PassRunners, ()

    def check_open(self) -> None:
        if self._closed:
            raise LoaderError("the loader is closed")

    def close(self) -> None:
        for engine in self._request_close():
            engine.join()
            engine.issue_warnings()

    async def aclose(self) -> None:
        cancelled = None
        for engine in self._request_close():
            try:
                await engine.aclose()
            except asyncio.CancelledError as error:
                cancelled = error
            engine.issue_warnings()
        if cancelled is not None:
            raise cancelled

    def find(self, user: Any, loader: Any, settings: RunnerSettings) -> PassRunner:
        """Reserve a free one for ``user``: the latest that fits, or else a new one."""
        return holding(self._finding, self._find, user, loader, settings)

    def _find(self, user: Any, loader: Any, settings: RunnerSettings) -> PassRunner:
        self.check_open()
        kept = []
        for runner in self.all:
            if not runner.inherited and (runner.busy or runner.settings == settings):
                kept.append(runner)
            else:  # It closes in the background.
                self._dropped |= runner.engines
        free = [runner for runner in kept if not runner.busy]
        found = free[-1] if free else PassRunner(loader, settings)
        found.reserve(user)
        self.all = [*(runner for runner in kept if runner is not found), found]
        return found

    def _request_close(self) -> list[Engine]:
        """They stop side by side."""
        self._closed = True
        for runner in self.all:
            runner.request_close()
        engines = [*self._dropped, *(each for runner in self.all for each in runner.engines)]
        for engine in engines:
            engine.request_close()
        return engines
