"""``DataLoader``: torch's arguments and attributes, with its passes as feeds of the engine.

It is a subclass of torch's, because trainers split the data by rank only for one of those.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aloader.errors import LoaderError, require, warn

if not TYPE_CHECKING:
    require("torch", "torch", "aloader.DataLoader")

import torch
from torch.utils import data

from aloader.compat.loader_state import LoaderState
from aloader.compat.passes import Pass
from aloader.compat.pinning import can_pin
from aloader.compat.runners import PassRunner, PassRunners, RunnerSettings
from aloader.compat.tenure import Tenure
from aloader.datasets.sources import SourceKind, is_torch_iterable, reading_awaits
from aloader.devices.choice import choose_device
from aloader.engine.passes import END, in_turn
from aloader.order import state as states
from aloader.stats import Stats

T_co = TypeVar("T_co", covariant=True)
# Enough to fill a worker's default concurrency, where the dataset is async.
_ASYNC_SAMPLES_AHEAD = 128


class _Epoch:
    """Not a property, so that a subclass may still keep an ``epoch`` of its own."""

    def __get__(self, loader: DataLoader[Any] | None, owner: type | None = None) -> int:
        return 0 if loader is None else loader._aloader_state.epoch


class _NoticesAccelerate:
    """Accelerate reads this just before it builds a loader of torch's from our attributes."""

    def __get__(self, loader: DataLoader[Any] | None, owner: type | None = None) -> bool:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("accelerate."):
            warn(
                "accelerator.prepare() puts torch's DataLoader in the place of aloader's. To keep "
                "aloader, call aloader.integrations.accelerate.prepare(accelerator, ...) instead."
            )
        return False


class DataLoader(data.DataLoader[T_co]):
    """``torch.utils.data.DataLoader``, with the same arguments, order and batches.

    It adds ``async for``, ``state_dict``, ``load_state_dict``, ``epoch``, ``stats``, closing, and
    recovery from a worker's crash. ``epoch`` is the number of passes that were read to their end,
    and a state restores it. ``from aloader import *`` leaves this class out, since it needs torch.

    Args:
        dataset: Indexed, with a sync or async ``__getitem__``, or an ``IterableDataset``. A
            DataPipe is a ``TypeError``.
        batch_size: Samples in a batch. None if each sample is already a batch.
        shuffle: A new order in each epoch, drawn from ``generator``.
        sampler: Gives the indices. NumPy's and torch's integers reach the dataset as Python's.
        batch_sampler: Gives a batch of indices at a time, which reaches the dataset as a list.
        num_workers: Processes. With 0, this process.
        collate_fn: From a list of samples to a batch. By default, torch's collation.
        pin_memory: Copy each batch to pinned memory. On MPS or with no accelerator it does nothing,
            and doesn't warn. ``device`` saves that copy, and this then has no effect.
        drop_last: Leave out an epoch's last batch if it is short.
        timeout: Seconds that a worker may spend on a batch before ``WorkerTimeout``, where torch
            limits the consumer's wait. With ``num_workers=0`` it is a ``ValueError``.
        worker_init_fn: Called with the worker's number when it starts.
        multiprocessing_context: Decides whether workers are forked, as under torch.
        generator: For the order and the workers' seeds. By default, torch's global one.
        prefetch_factor: Batches ahead for each worker. 0 is a ``ValueError``.
        persistent_workers: Keep the workers from one pass to the next.
        pin_memory_device: Accepted, and has no effect.
        in_order: With False, batches are delivered as they finish.
        device: Where batches are delivered, as for ``Loader``. By default, the host. Setting the
            attribute later has no effect.
    """

    _is_accelerate_prepared = _NoticesAccelerate()
    device: Any = None
    epoch = _Epoch()
    """How many passes have been read to their end."""

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: Any = None,
    ) -> None:
        if isinstance(dataset, (data.IterDataPipe, data.MapDataPipe)):
            raise TypeError(
                "dataset can't be a DataPipe, whose shuffling and sharding only torch's own "
                "loader sets up. Use a Dataset or an IterableDataset."
            )
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if device is not None:
            choose_device(device)
            self.device = device  # Lightning makes its copies from the public attributes.
        # The names keep clear of those of subclasses that were written for torch's.
        self._aloader_device = device
        self._aloader_state, self._aloader_runners = LoaderState(), PassRunners()

    def __copy__(self) -> Self:
        """A copy hasn't started, and shares no workers."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), _aloader_state=LoaderState(), _aloader_runners=PassRunners())
        return other

    def __iter__(self) -> _SyncIterator:  # type: ignore[override]
        return self._get_iterator()

    def _get_iterator(self) -> _SyncIterator:  # type: ignore[override]
        """Subclasses wrap or call this, and torch's would start workers of its own."""
        return _SyncIterator(self, runs_ahead=self._aloader_device is not None)

    def __aiter__(self) -> _AsyncIterator:
        return _AsyncIterator(self, runs_ahead=True)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered, and the generators that it uses."""
        return self._aloader_state.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``, and put back the generators that it holds.

        A state that doesn't fit raises ``StateError`` and leaves the loader as it was.

        Args:
            state: What ``state_dict`` gave.
        """
        state = self._aloader_state.check(self, state)
        if is_torch_iterable(self.dataset) and state[states.FOREIGN] is not None:
            unused = PassRunner(self, RunnerSettings.of(self, None))
            unused.order.load_state_dict(state[states.FOREIGN])
        self._aloader_state.load(self, state)

    def stats(self) -> Stats:
        """``Loader.stats`` for the workers that were last given a pass."""
        runners = self._aloader_runners.all or [PassRunner(self, RunnerSettings.of(self, None))]
        return runners[-1].stats()

    def __enter__(self) -> Self:
        self._aloader_runners.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """Stop the workers and release everything. Batches already delivered stay valid."""
        self._aloader_runners.close()

    async def aclose(self) -> None:
        """``close`` for async code. A cancellation is raised once it has finished."""
        await self._aloader_runners.aclose()


class _Iterator:
    """As in torch, the order is drawn at once, and that is also the moment of a fork."""

    _blocking: bool

    def __init__(self, loader: DataLoader[Any], *, runs_ahead: bool) -> None:
        loader._aloader_runners.check_open()
        self._loader, self._state = loader, loader._aloader_state
        self._settings = RunnerSettings.of(loader, loader._aloader_device)
        workers, prefetch = self._settings.workers, self._settings.prefetch
        if not is_torch_iterable(loader.dataset) and reading_awaits(
            SourceKind.INDEXED, loader.dataset
        ):
            prefetch = max(prefetch, _ASYNC_SAMPLES_AHEAD // (loader.batch_size or 1))
            runs_ahead = True
        self._window = prefetch * (workers or runs_ahead)
        if loader.pin_memory and self._settings.device is None and can_pin():
            self._settings = self._settings.pinning(in_turn=not (workers or runs_ahead))
        self._pass: Pass | None = None
        self._runner: PassRunner | None = None
        self._leaving: Tenure | None = None
        self._batches: Any = None
        self._turn: dict[None, int] = {}
        self._tasks_turn = asyncio.Lock()
        self._asked = self._ended = False
        self._loads = self._state.loads
        # After a load it waits, since Lightning tells the sampler its epoch only after iter().
        if self._state.loaded is None or not self._state.waits:
            self._pass = self._state.begin(loader, self._window)
            # Persistent workers may still be with an iterator that this one is about to replace.
            has_workers = self._settings.persistent and loader._aloader_runners.all
            if self._settings.forks and not has_workers:
                self._engage(self._pass)

    def __len__(self) -> int:
        return len(self._loader)

    def _ready(self) -> bool:
        """Whether there is a batch to wait for."""
        if self._ended:
            return False
        loader, loader_state = self._loader, self._state
        loader._aloader_runners.check_open()
        if self._pass is None or self._loads != loader_state.loads:
            if self._asked:
                raise LoaderError("a state was loaded after this iterator began. Make a new one.")
            self._release()
            self._pass, self._loads = loader_state.begin(loader, self._window), loader_state.loads
        runner, self._asked = self._runner or self._engage(self._pass), True
        runner.draw(self._pass.prepare)
        self._settle()
        return not self._ended

    def _engage(self, own: Pass) -> PassRunner:
        loader = self._loader
        copy = object()
        if loader.persistent_workers:
            # Hugging Face's set_epoch is written to shared memory, which its pickle leaves behind.
            epoch = None if self._settings.forks else getattr(loader.dataset, "epoch", None)
            copy = own.seeds.base, epoch if isinstance(epoch, int) else None
        runner = loader._aloader_runners.find(self, loader, self._settings)
        try:
            steps = own.attach(runner)
            runner.prepare(loader, own.seeds.base, copy)
            self._batches, self._runner = runner.run(steps, blocking=self._blocking), runner
        except BaseException:
            runner.release()
            raise
        return runner

    def _settle(self) -> None:
        """After a batch or an error."""
        assert self._pass is not None
        self._state.latest = self._pass
        if self._state.settle(self._pass):
            self._ended = True
            self._release()

    def _release(self) -> None:
        runner, self._runner, self._batches = self._runner, None, None
        if runner is not None:
            self._leaving = runner.release()


class _SyncIterator(_Iterator):
    _blocking = True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return in_turn(self._turn, self._next)

    def _next(self) -> Any:
        if self._ready():
            try:
                if (batch := self._batches.next_blocking()) is not END:
                    return batch
            finally:
                self._settle()
        if self._leaving is not None:  # As in torch, a loop ends when its workers have.
            self._leaving.wait_blocking()
        raise StopIteration


class _AsyncIterator(_Iterator):
    _blocking = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        async with self._tasks_turn:
            if self._ready():
                try:
                    if (batch := await self._batches.next_async()) is not END:
                        return batch
                finally:
                    self._settle()
            if self._leaving is not None:
                await self._leaving.wait()
            raise StopAsyncIteration
