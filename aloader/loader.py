"""``Loader``: it owns the sampler and the engine, and hands out passes."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from aloader.devices.choice import choose_device
from aloader.devices.copier import Copier
from aloader.engine.engine import Engine
from aloader.engine.passes import END, EnginePass, OnDemandPass
from aloader.engine.read_ahead import ReadAhead
from aloader.engine.scheduler import Scheduler
from aloader.errors import LoaderError
from aloader.options import check_options
from aloader.order.ranks import Placement
from aloader.order.sampler import Sampler
from aloader.ordering import choose_sampler
from aloader.workers.executor import Executor
from aloader.workers.local import LocalWorker, OneThread, OnLoop


class Loader:
    """Batches from a dataset, made by worker processes, for ``async for`` or ``for``.

    Each loop over the loader is one epoch. Workers start at the first batch and stay until the
    loader is closed, by ``async with``, ``with``, ``aclose``, ``close`` or being dropped.

    Args:
        dataset: Has ``__len__`` and a sync or async ``__getitem__``. ``__getitems__`` is used
            where there is one.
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
        concurrency: Samples in flight in each worker: tasks for async code (64 by default), or
            threads for sync code (1 by default).
        prefetch: Batches ahead for each worker, raised as far as ``concurrency`` needs.
        ordered: With False, batches are delivered as they finish.
        device: Where batches are delivered: a torch device or its name, a JAX device or sharding,
            a PyOpenCL context or an ``aloader.devices.Device``. By default, the host.
        worker_init: Called with the worker's number when it starts.
    """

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
        workers: int | None = None,
        concurrency: int | None = None,
        prefetch: int = 2,
        ordered: bool = True,
        device: Any = None,
        worker_init: Callable[[int], Any] | None = None,
    ) -> None:
        self._sampler = choose_sampler(
            dataset,
            batch_size,
            Placement(distributed, rank, world_size),
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            even=even,
            sampler=sampler,
            batch_sampler=batch_sampler,
        )
        unsized = batch_size is None or batch_sampler is not None
        self._batch_size = None if unsized else int(batch_size or 0)
        self._options = check_options(
            dataset,
            batched=batch_size is not None,
            transform=transform,
            collate=collate,
            workers=workers,
            concurrency=concurrency,
            prefetch=prefetch,
            ordered=ordered,
            worker_init=worker_init,
        )
        self._local = None if self._options.workers else LocalWorker(self._options.recipe)
        self._device = None if device is None else choose_device(device)
        self._engine: Engine | None = None
        self._closed = False

    @property
    def dataset(self) -> Any:
        return self._options.recipe.dataset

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

    def __len__(self) -> int:
        """The number of batches in an epoch."""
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
            await engine.wait_closed()
            if isinstance(engine.executor, OnLoop):
                await engine.executor.settle()
            engine.issue_warnings(2)

    def close(self) -> None:
        """``aclose`` for sync code."""
        if (engine := self._request_close()) is not None:
            engine.join()
            engine.issue_warnings(2)

    def _request_close(self) -> Engine | None:
        self._closed = True
        if self._engine is not None:
            self._engine.request_close()
        return self._engine

    def _check_open(self) -> None:
        if self._closed:
            raise LoaderError("the loader is closed")
        if self._engine is not None and self._engine.inherited:
            raise LoaderError("this loader was started before a fork. Make a new one in the child.")

    def _begin(self) -> EnginePass:
        self._check_open()
        walk = self._sampler._begin(ordered=self._options.ordered)
        engine = self._engine or self._start()
        feed = ReadAhead(walk, engine) if self._sampler._may_block else walk
        return EnginePass(engine, walk, self._check_open, feed)

    def _begin_blocking(self) -> EnginePass | OnDemandPass:
        if self._local is None or not self._local.runs_in_turn:
            return self._begin()
        self._check_open()
        walk = self._sampler._begin(ordered=self._options.ordered)
        engine = None if self._device is None else self._engine or self._start()
        return OnDemandPass(self._local, walk, self._check_open, engine)

    def _start(self) -> Engine:
        options, recipe = self._options, self._options.recipe
        executor: Executor
        if self._local is None:
            from aloader.workers.pool import ProcessPool

            executor = ProcessPool(recipe, options.workers)
        else:
            executor = (OneThread if self._local.runs_in_turn else OnLoop)(self._local)
        scheduler = Scheduler(
            options.workers or 1, options.prefetch, recipe.concurrency, options.ordered
        )
        copier = None if self._device is None else Copier(self._device._settled())
        engine = self._engine = Engine(executor, scheduler, copier)
        weakref.finalize(self, engine.abandon).atexit = False
        engine.start()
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
            self._pass = self._pass or self._loader._begin()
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
