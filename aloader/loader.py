"""``Loader``: it owns the sampler and the engine, and hands out passes."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from aloader.config import assemble, check_config, choose_sampler
from aloader.datasets.sources import SourceKind, kind_of
from aloader.devices.choice import choose_device
from aloader.engine.engine import Engine
from aloader.engine.feeds.live import LiveFeed
from aloader.engine.feeds.threaded import ThreadedFeed
from aloader.engine.metrics import Metrics
from aloader.engine.pass_monitor import PassMonitor
from aloader.engine.passes import END, EnginePass, OnDemandPass
from aloader.engine.trace import Trace
from aloader.errors import LoaderError
from aloader.executors.in_process import LocalWorker
from aloader.executors.ray.settings import RayWorkers
from aloader.order.feed import Feed
from aloader.order.live_order import LiveOrder
from aloader.order.ranks import Placement, as_launched, launched, torchs_group
from aloader.order.sampler import Sampler, SamplerPass
from aloader.stats import Stats, summarise


class Loader:
    """Batches from a dataset, made by worker processes, for ``async for`` or ``for``.

    Each loop over the loader is one epoch. Workers start at the first batch and stay until the
    loader is closed, by ``async with``, ``with``, ``aclose``, ``close`` or being dropped.

    Args:
        dataset: Indexed, with ``__len__`` and a sync or async ``__getitem__``; or ``Shards``; or a
            torch ``IterableDataset``; or a live source, which is any other sync or async iterable.
        batch_size: Samples in a batch, for each rank. None if each sample is already a batch.
        shuffle: A new order in each epoch, which depends only on the seed and the epoch.
        seed: For the order, ``aloader.rng()`` and the workers' global generators.
        drop_last: Leave out an epoch's last batch if it is short.
        sampler: Your own iterable of indices. It is used as it is, and not split by rank.
        batch_sampler: The same for lists of indices, or a ``BatchSampler`` or ``TokenBatches``.
        distributed: Split the data among the ranks of ``torch.distributed``, or else those that
            ``RANK`` and ``WORLD_SIZE`` name.
        rank: With ``world_size``, split the data among ranks that you name.
        even: Give every rank the same number of steps. With False, each sample exactly once.
        transform: From sample to sample, sync or async. It runs in the worker.
        collate: From a list of samples to a batch. By default, ``aloader.collate``.
        workers: Processes. By default the usable CPUs, at most 8. With 0, this process.
            With ``RayWorkers``, processes on a Ray cluster.
        concurrency: Samples in flight in each worker: tasks for async code (64 by default), or
            threads for sync code (1 by default).
        prefetch: Batches ahead for each worker, raised as far as ``concurrency`` needs.
        ordered: With False, batches are delivered as they finish.
        max_wait: For a live source, the seconds after a batch's first item at which it leaves,
            full or not.
        device: Where batches are delivered: a torch device or its name, a JAX device or sharding,
            a PyOpenCL context or an ``aloader.devices.Device``. By default, the host.
        on_error: What to do about a sample that raises, kills its worker or is stuck: ``"raise"``,
            ``"skip"`` it for a shorter batch, or ``"replace"`` it by one chosen from the seed.
        max_errors: Past this many bad samples in one pass, raise.
        timeout: Seconds that a worker may spend on one batch, before it is replaced.
        worker_init: Called with the worker's number when it starts.
        trace: A file to write a timeline to, which Perfetto opens.
    """

    _engine: Engine | None = None
    _local: LocalWorker | None = None
    _live: LiveFeed | None = None
    _metrics: Metrics | None = None
    _drew_ahead = False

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
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
        workers: int | RayWorkers | None = None,
        concurrency: int | None = None,
        prefetch: int = 2,
        ordered: bool = True,
        max_wait: float | None = None,
        device: Any = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int = 100,
        timeout: float | None = None,
        worker_init: Callable[[int], Any] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        has_sampler = sampler is not None or batch_sampler is not None
        kind = kind_of(dataset, has_sampler=has_sampler)
        self._dataset = dataset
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
            any_sample_will_do=not has_sampler,
        )
        self._sampler = choose_sampler(
            kind,
            dataset,
            batch_size,
            Placement(distributed, rank, world_size),
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            even=even,
            sampler=sampler,
            batch_sampler=batch_sampler,
            max_wait=max_wait,
            workers=self._config.workers,
        )
        unsized = batch_size is None or batch_sampler is not None
        self._batch_size = None if unsized else int(batch_size or 0)
        self._device = None if device is None else choose_device(device)
        self._closed = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy hasn't started. Workers get one wherever the dataset or a function leads here."""
        running = ("_engine", "_local", "_live", "_metrics", "_drew_ahead")
        return {name: value for name, value in vars(self).items() if name not in running}

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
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
        """Choose the epoch of the next pass."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered. Prefetching doesn't move it."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``, with its seed.

        A state that doesn't fit raises ``StateError`` and leaves the loader as it was.
        """
        self._sampler.load_state_dict(state)

    def stats(self) -> Stats:
        """Totals so far, with the bottleneck. Print it to read what to change."""
        slabs = (0, 0) if self._engine is None else self._engine.executor.slabs()
        return summarise(self._metrics or Metrics(), self._config, slabs)

    def __len__(self) -> int:
        """The number of batches in an epoch, or ``TypeError`` where that isn't known."""
        return len(self._sampler)

    def __aiter__(self) -> AsyncIterator[Any]:
        return _AsyncBatches(self)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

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

    def _request_close(self) -> Engine | None:
        self._closed = True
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

    def _begin(self, loop: asyncio.AbstractEventLoop | None) -> EnginePass:
        """``loop`` is the consumer's, if it has one."""
        self._check_open()
        sampler_pass = self._sampler._begin(ordered=self._config.ordered)
        engine = self._engine or self._start()
        feed = self._feed_for(sampler_pass, engine, loop or engine.loop)
        return EnginePass(engine, sampler_pass, self._monitor(), self._check_open, feed)

    def _feed_for(
        self, sampler_pass: SamplerPass, engine: Engine, loop: asyncio.AbstractEventLoop
    ) -> Feed:
        if not isinstance(self._sampler, LiveOrder):
            self._drew_ahead = self._sampler._may_block
            return ThreadedFeed(sampler_pass, engine) if self._sampler._may_block else sampler_pass
        if self._live is None or self._live.sampler_pass is not sampler_pass:
            self._live = LiveFeed(self._sampler, sampler_pass, engine, loop)
        return self._live

    def _begin_blocking(self) -> EnginePass | OnDemandPass:
        local, order = self._local_worker(), self._sampler
        # Reading ahead, once begun or needed for a device, must go on: what it holds can't be lost.
        reads_ahead = isinstance(order, LiveOrder) and not (
            order.on_demand and self._live is None and self._device is None
        )
        # So must drawing from a sampler on a thread, which a replaced pass may still be doing.
        if local is None or not local.recipe.runs_in_turn or reads_ahead or self._drew_ahead:
            return self._begin(None)
        self._check_open()
        sampler_pass = order._begin(ordered=self._config.ordered)
        engine = None if self._device is None else self._engine or self._start()
        return OnDemandPass(local, sampler_pass, self._monitor(), self._check_open, engine)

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
                None if path is None else Trace(path, self._config.workers or 1)
            )
        return self._metrics

    def _local_worker(self) -> LocalWorker | None:
        if self._local is None and not self._config.workers:
            self._local = LocalWorker(self._config.recipe)
        return self._local

    def _start(self) -> Engine:
        variables = {}
        if self._config.recipe.kind is SourceKind.ITERABLE and (ranks := launched()) is not None:
            # It may split itself by rank.
            variables = {"RANK": str(ranks.rank), "WORLD_SIZE": str(ranks.world_size)}
        device = None if self._device is None else self._device._settled()
        recipe = replace(self._config.recipe, group=torchs_group())
        config, local = replace(self._config, recipe=recipe), self._local_worker()
        engine = self._engine = assemble(config, local, device, variables, self._own_metrics())
        finalizer = weakref.finalize(self, engine.abandon)
        finalizer.atexit = False
        engine.start(finalizer.detach)
        if self._closed:  # By another thread, just now.
            engine.request_close()
        return engine


class _AsyncBatches:
    """One pass, which begins at the first ``__anext__``."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader
        self._pass: EnginePass | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._loader is not None:
            self._pass = self._pass or self._loader._begin(asyncio.get_running_loop())
            if (batch := await self._pass.next_async()) is not END:
                return batch
            self._loader = self._pass = None
        raise StopAsyncIteration


class _Batches:
    """One pass, which begins at the first ``__next__``."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader
        self._pass: EnginePass | OnDemandPass | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._loader is not None:
            self._pass = self._pass or self._loader._begin_blocking()
            if (batch := self._pass.next_blocking()) is not END:
                return batch
            self._loader = self._pass = None
        raise StopIteration
