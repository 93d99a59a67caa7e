"""``Loader``: it owns the sampler and the engine, and hands out passes."""

from __future__ import annotations

import asyncio
import copy
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from aloader._util import checks
from aloader._util.interpreter import Surroundings
from aloader._util.threads import TURN, call_on, holding
from aloader.config import assemble, check_config
from aloader.datasets.protocol import blocks_of
from aloader.datasets.sources import kind_of
from aloader.devices.choice import choose_device
from aloader.engine.engine import Engine
from aloader.engine.feeds.live import LiveFeed
from aloader.engine.feeds.threaded import ThreadedFeed
from aloader.engine.metrics import Metrics
from aloader.engine.pass_monitor import PassMonitor
from aloader.engine.passes import END, EnginePass, OnDemandPass, in_turn
from aloader.engine.trace import Trace
from aloader.errors import LoaderError, StateError
from aloader.executors.in_process import LocalWorker
from aloader.executors.ray.settings import RayWorkers
from aloader.foresight import reads_nothing_else
from aloader.order.feed import Feed
from aloader.order.lane_order import IterableOrder
from aloader.order.lane_pass import LanePass
from aloader.order.live_order import LiveOrder
from aloader.order.ranks import Placement, as_launched, torchs_group
from aloader.order.sampler import Sampler, SamplerPass
from aloader.sampling import Sampling, choose_sampler, resized
from aloader.stats import Stats, summarise
from aloader.wire.snapshot import Snapshot, snapshot, snapshot_in_passing


class Loader:
    """Batches from a dataset, made by worker processes, for ``async for`` or ``for``.

    Each loop over the loader is one epoch. Workers start at the first batch and stay until the
    loader is closed, by ``async with``, ``with``, ``aclose``, ``close`` or being dropped.

    Args:
        dataset: Indexed, with ``__len__`` and a sync or async ``__getitem__``; or ``Shards``; or a
            torch ``IterableDataset``; or a live source, which is any other sync or async iterable.
            ``__getitems__`` is used where there is one.
        batch_size: Samples in a batch, for each rank. None if each sample is already a batch:
            ``collate``, if given, then gets that one sample.
        shuffle: A new order in each epoch, from the seed and the epoch. For data that is read a
            few blocks at a time, the batch size and the number of ranks count too.
        seed: For the order, ``aloader.rng()`` and the workers' global generators.
        drop_last: Leave out an epoch's last batch if it is short.
        sampler: A sequence of indices, which is shuffled and split as a dataset would be. Or your
            own sampler, which is used as it is.
        batch_sampler: Your own source of lists of indices, a ``BatchSampler`` or ``TokenBatches``.
        weights: Draw samples at random by these weights, or by the column of this name.
        balance: Draw equally from each value of this column, or of this array.
        distributed: Split the data among the ranks of ``torch.distributed``, or else those of
            the launcher. Under several ranks, it must be given as True or False.
        rank: With ``world_size``, split the data among ranks that you name. This one's number.
        world_size: The number of those ranks.
        even: Give every rank the same number of steps. With False, each sample exactly once.
        transform: From sample to sample, sync or async. It runs in the worker.
        collate: A sync function from a list of samples to a batch. By default, ``aloader.collate``.
        workers: Processes. By default as many as help, up to this rank's CPUs. With 0, this
            process. With ``RayWorkers``, processes on a Ray cluster.
        concurrency: Samples in flight in each worker: tasks for async code (64 by default), or
            threads for sync code (1 by default).
        prefetch: Batches ahead for each worker, raised as far as ``concurrency`` needs. By default
            as many as help.
        across_epochs: Whether workers begin the next epoch before this one ends. By default only
            where no code of yours makes the samples. True promises that the files and whatever
            else your code reads stay the same from one epoch to the next.
        ordered: With False, batches are delivered as they finish.
        max_wait: For a live source, the seconds after a batch's first item at which it leaves,
            full or not.
        device: Where batches are delivered: a torch device or its name, a JAX device or sharding,
            a PyOpenCL context or an ``aloader.devices.Device``. By default, the host.
        device_transform: Takes each batch on the device, and returns the one to deliver. It runs
            ahead of your step, on the loader's own thread and stream.
        on_error: What to do about a sample that raises, kills its worker or is stuck: ``"raise"``,
            ``"skip"`` it for a shorter batch, or ``"replace"`` it by one chosen from the seed.
        max_errors: Past this many bad samples in one pass, raise.
        timeout: Seconds that a worker may spend on one batch, before it is replaced.
        worker_init: Sync or async. Called with the worker's number when it starts.
        trace: A file to write a timeline to, which Perfetto opens.
    """

    batch_sampler = None
    """Always None, since ``sampler`` makes the batches. Lightning asks for it."""

    _engine: Engine | None = None
    _local: LocalWorker | None = None
    _feed: tuple[SamplerPass, Feed] | None = None
    """Of a pass that may be taken up again, with all that it has read ahead."""
    _ranks: tuple[Any, Any] | None = None
    """What the workers were told of the ranks."""
    _snapshot: Snapshot | None = None
    """The recipe as the workers have it. None if there are none."""
    _surroundings: Surroundings | None = None
    _metrics: Metrics | None = None
    _drew_ahead = False
    _across_epochs: bool | None = None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        weights: Any = None,
        balance: Any = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
        workers: int | RayWorkers | None = None,
        concurrency: int | None = None,
        prefetch: int | None = None,
        across_epochs: bool | None = None,
        ordered: bool = True,
        max_wait: float | None = None,
        device: Any = None,
        device_transform: Callable[[Any], Any] | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int = 100,
        timeout: float | None = None,
        worker_init: Callable[[int], Any] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        has_sampler = sampler is not None or batch_sampler is not None
        kind = kind_of(dataset, has_sampler=has_sampler)
        self._dataset = dataset
        self._device = None if device is None else choose_device(device)
        self._config = check_config(
            kind,
            dataset,
            batched=batch_size is not None,
            transform=transform,
            collate=collate,
            workers=workers,
            concurrency=concurrency,
            prefetch=prefetch,
            ordered=ordered,
            worker_init=worker_init,
            timeout=timeout,
            on_error=on_error,
            max_errors=max_errors,
            trace=trace,
            device=self._device,
            device_transform=device_transform,
            any_sample_will_do=not has_sampler and weights is None and balance is None,
            tuned=True,
        )
        placement = Placement(distributed, rank, world_size)
        order = shuffle, seed, drop_last, even, sampler, batch_sampler, weights, balance, max_wait
        asked = self._asked = Sampling(batch_size, placement, *order)
        self._sampler = choose_sampler(kind, dataset, asked, self._config.workers)
        if self._sampler._may_block and (limits := self._config.limits) is not None:
            # The user's own sampler may follow the training, so it is drawn no further ahead.
            self._config = replace(self._config, limits=limits._replace(prefetch=False))
        if across_epochs is not None:
            self._across_epochs = checks.boolean("across_epochs", across_epochs)
        unsized = batch_size is None or batch_sampler is not None
        self._batch_size = None if unsized else int(batch_size or 0)
        self._closed = False
        self._starting = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy hasn't started. Workers get one wherever the dataset or a function leads here."""
        running = (
            "_engine",
            "_local",
            "_feed",
            "_snapshot",
            "_surroundings",
            "_metrics",
            "_drew_ahead",
            "_starting",
        )
        return {name: value for name, value in vars(self).items() if name not in running}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _starting=threading.RLock())

    @property
    def dataset(self) -> Any:
        """The dataset that was given."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The ``batch_size`` that was given."""
        return self._batch_size

    @property
    def sampler(self) -> Sampler:
        """What holds the order and the position."""
        return self._sampler

    @property
    def epoch(self) -> int:
        """The epoch that the position is in. It advances with each epoch's last batch."""
        return self._sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        Args:
            epoch: Its number, from 0.
        """
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered. Prefetching doesn't move it."""
        self._find_end()
        if self._sampler._position.point.offset == 0 and not self._sampler._position.scattered:
            self._follow_length()
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``, with its seed.

        A state that doesn't fit raises ``StateError`` and leaves the loader as it was.

        Args:
            state: What ``state_dict`` gave.
        """
        before = dict(vars(self._sampler))
        try:
            self._follow_length()
            self._sampler.load_state_dict(state)
        except BaseException:
            vars(self._sampler).update(before)
            raise

    def stats(self) -> Stats:
        """Totals so far, with the bottleneck. Print it to read what to change."""
        return summarise(self._metrics or Metrics(), self._config, self._engine)

    def __len__(self) -> int:
        """The number of batches in an epoch, or ``TypeError`` where that isn't known."""
        sampler = self._sampler
        if changes := resized(sampler, self._dataset, self._asked):
            vars(sampler := copy.copy(sampler)).update(changes)  # A pass may be under way.
        return len(sampler)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _AsyncBatches(self)

    def __iter__(self) -> Iterator[Any]:
        return _SyncBatches(self)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """Stop the workers and release everything. Batches already delivered stay valid.

        Cancelling this doesn't interrupt it: the cancellation is raised once it has finished.
        """
        if (engine := self._request_close()) is not None:
            await engine.aclose()
            engine.issue_warnings()
        else:
            await self._sampler._aclose()

    def close(self) -> None:
        """``aclose`` for sync code."""
        if (engine := self._request_close()) is not None:
            engine.join()
            engine.issue_warnings()

    def _find_end(self) -> None:
        last = self._sampler._last
        if self._closed or self._local is None or not isinstance(last, LanePass):
            return
        # Looking would wait for a queue, and take from it.
        if not (self._drew_ahead or self._sampler._goes_on()):
            self._local.look_for_end(last)

    def _request_close(self) -> Engine | None:
        self._closed = True
        if self._engine is None:
            holding(self._starting, int)  # Another thread may be starting it.
        if self._engine is not None:
            self._engine.request_close()
        else:  # Whatever is open was read on demand, in the caller's thread.
            self._sampler._close()
            if self._local is not None:
                self._local.close()
            if self._metrics is not None:
                self._metrics.write_trace()
        return self._engine

    def _check_open(self) -> None:
        if self._closed:
            raise LoaderError("the loader is closed")
        if self._engine is not None and self._engine.inherited:
            raise LoaderError("this loader was started before a fork. Make a new one in the child.")

    async def _look(self) -> Snapshot | None:
        self._check_open()
        config = self._config
        if not config.workers:
            return None
        return await snapshot_in_passing(config.recipe, config.ray is None)

    def _begin(
        self, loop: asyncio.AbstractEventLoop | None, seen: Snapshot | None = None
    ) -> EnginePass:
        """``loop`` is the consumer's, if it has one, and ``seen`` is from ``_look``."""
        self._check_open()
        self._follow_ranks()
        sampler_pass = self._begin_order(on_demand=False)
        is_new_pass = self._feed is None or self._feed[0] is not sampler_pass
        self._follow_surroundings(is_new_pass=is_new_pass)
        if is_new_pass:
            self._follow_recipe(seen)
            if self._may_work_ahead():
                self._sampler._foresee(sampler_pass)
        engine = self._engine or self._start()
        if self._feed is None or self._feed[0] is not sampler_pass:
            self._feed = sampler_pass, self._feed_for(sampler_pass, engine, loop or engine.loop)
        return EnginePass(engine, sampler_pass, self._monitor(), self._check_open, self._feed[1])

    def _may_work_ahead(self) -> bool:
        if self._snapshot is None or not self._snapshot.holds_still:
            return False
        if self._across_epochs is not None:
            return self._across_epochs
        if not reads_nothing_else(self._config.recipe):
            return False
        # A loader that makes only one pass would fetch a whole window of blocks in vain.
        blocks = blocks_of(self._dataset) if self._engine is None else None
        return blocks is None or not blocks.windowed

    def _begin_order(self, on_demand: bool) -> SamplerPass:
        if isinstance(self._sampler, IterableOrder):
            self._sampler.on_demand = on_demand
        position = self._sampler._position
        resumes = position.is_chosen and position.point.offset
        if resumes and resized(self._sampler, self._dataset, self._asked):
            raise StateError("the dataset's length has changed since the state was loaded")
        self._follow_length()
        return self._sampler._begin(ordered=self._config.ordered)

    def _feed_for(
        self, sampler_pass: SamplerPass, engine: Engine, loop: asyncio.AbstractEventLoop
    ) -> Feed:
        order = self._sampler
        self._drew_ahead = order._may_block or isinstance(order, LiveOrder) or order._goes_on()
        if isinstance(order, LiveOrder):
            return LiveFeed(order, sampler_pass, engine, loop)
        return ThreadedFeed(sampler_pass, engine) if order._may_block else sampler_pass

    def _begin_blocking(self) -> EnginePass | OnDemandPass:
        local, order, copies = self._local_worker(), self._sampler, self._device is not None
        # What was read ahead can't be lost, so where a pass may go on, so must the reading. So
        # must drawing from a sampler on a thread, which a replaced pass may still be doing.
        if isinstance(order, LiveOrder):
            reads_ahead = copies or not order.on_demand
        else:
            reads_ahead = copies and order._goes_on()
        if local is None or not local.recipe.runs_in_turn or reads_ahead or self._drew_ahead:
            return self._begin(None)
        self._check_open()
        sampler_pass = self._begin_order(on_demand=not copies)
        engine = (self._engine or self._start()) if copies else None
        return OnDemandPass(local, sampler_pass, self._monitor(), self._check_open, engine)

    def _follow_length(self) -> None:
        vars(self._sampler).update(resized(self._sampler, self._dataset, self._asked))

    def _follow_recipe(self, seen: Snapshot | None) -> None:
        """If it has changed since the last pass, its workers are replaced."""
        config, earlier = self._config, self._snapshot
        if not config.workers:
            return
        self._snapshot = seen or snapshot(config.recipe, config.ray is None)
        if (engine := self._engine) is not None and not self._snapshot.same_as(earlier):
            engine.begin(None)  # No job of an earlier pass is run again.
            recipe = replace(config.recipe, group=torchs_group())
            call_on(engine.loop, engine.executor.renew, recipe)

    def _follow_surroundings(self, *, is_new_pass: bool) -> None:
        """Libraries change them as they go, so workers are told, and keep their own state."""
        if not self._config.workers:
            return
        earlier, self._surroundings = self._surroundings, Surroundings.here()
        if (engine := self._engine) is not None and earlier not in (None, self._surroundings):
            if is_new_pass:
                engine.begin(None)  # What was made ahead for it is dropped.
            call_on(engine.loop, engine.executor.follow, earlier, self._surroundings)

    def _follow_ranks(self) -> None:
        """A dataset may ask its worker for the rank, so workers don't outlast a change of it."""
        ranks, config = (torchs_group(), as_launched()), self._config
        asks = config.workers and config.recipe.dataset is not None
        if (engine := self._engine) is not None and asks and ranks != self._ranks:
            engine.request_close()
            engine.join()
            self._engine = self._feed = self._sampler._last = None
        self._ranks = ranks

    def _monitor(self) -> PassMonitor:
        config = self._config
        several = max(self._sampler._placement.get().world_size, as_launched().world_size) > 1
        return PassMonitor(self._own_metrics(), config.recipe.on_error, config.max_errors, several)

    def _own_metrics(self) -> Metrics:
        if self._metrics is None:
            path, ranks = self._config.trace, as_launched()
            if path is not None and ranks.world_size > 1:
                path = f".rank{ranks.rank}".join(os.path.splitext(path))
            self._metrics = Metrics(
                None if path is None else Trace(path, self._config.most_workers or 1)
            )
        return self._metrics

    def _local_worker(self) -> LocalWorker | None:
        if self._local is None and not self._config.workers:
            self._local = LocalWorker(self._config.recipe)
        return self._local

    def _start(self) -> Engine:
        recipe = replace(self._config.recipe, group=torchs_group())
        config, local = replace(self._config, recipe=recipe), self._local_worker()
        engine = self._engine = assemble(config, local, self._device, self._own_metrics())
        engine.start(owner=self)
        if self._closed:  # By another thread, just now.
            engine.request_close()
        return engine


class _Batches:
    """One pass, which begins when its first batch is asked for. Threads may share it."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader
        self._pass: Any = None
        self._turn: dict[None, int] = {}

    def _begun(self, begin: Callable[..., Any], *args: Any) -> Any:
        self._pass = self._pass or begin(*args)
        return self._pass


class _AsyncBatches(_Batches):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (own := self._pass or await self._begin()) is not None:
            if (batch := await own.next_async()) is not END:
                return batch
            self._loader = self._pass = None
        raise StopAsyncIteration

    async def _begin(self) -> Any:
        """The pass, or None once it is over. Of the tasks that share it, one looks for changes."""
        me, loop = id(asyncio.current_task()), asyncio.get_running_loop()
        try:
            while self._turn.setdefault(None, me) != me:
                await asyncio.sleep(TURN)
            # In this order, since another thread that ends the pass forgets the loader first.
            if (own := self._pass) is not None or (loader := self._loader) is None:
                return own
            seen = await loader._look()
            return holding(loader._starting, self._begun, loader._begin, loop, seen)
        finally:
            if self._turn.get(None) == me:
                del self._turn[None]


class _SyncBatches(_Batches):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (batch := in_turn(self._turn, self._next)) is END:
            raise StopIteration
        return batch

    def _next(self) -> Any:
        if (loader := self._loader) is None:
            return END
        own = self._pass or holding(loader._starting, self._begun, loader._begin_blocking)
        if (batch := own.next_blocking()) is END:
            self._loader = self._pass = None
        return batch
