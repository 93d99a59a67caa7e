"""The ``Loader``s under a ``DataLoader``: one for each iterator that is in use at the same time.

Their workers stay between passes. Where torch would start new workers, these get a new copy of
the dataset instead.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aloader.compat.collation import for_workers
from aloader.compat.worker_start import WorkerStart
from aloader.errors import LoaderError
from aloader.loader import Loader
from aloader.order.position import Point, Position
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import Sampler, Walk
from aloader.sources import is_torch_iterable
from aloader.threads import call_on
from aloader.workers import renewal
from aloader.workers.process_pool import ProcessPool


class Shape(NamedTuple):
    """The arguments that a running ``Loader`` can't change."""

    workers: int
    prefetch: int
    ordered: bool
    timeout: float | None
    device: Any
    local_collate: Any

    @classmethod
    def of(cls, loader: Any, device: Any) -> Shape:
        workers, prefetch = loader.num_workers, loader.prefetch_factor
        return cls(
            workers,
            2 if prefetch is None else prefetch,
            bool(loader.in_order) or not workers,
            loader.timeout or None,
            device,
            None if workers else loader.collate_fn,
        )


class Supplier(Sampler):
    """Stands in for a sampler, where the steps are drawn by someone else."""

    _kind = "supplied"
    new_walk: Callable[[Position], Walk]

    def __len__(self) -> int:
        raise TypeError("the length is the DataLoader's")

    def _walk(self, start: Point, ranks: Ranks, ordered: bool) -> Walk:
        return self.new_walk(self._position)

    def _describe(self, point: Point) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, state: Mapping[str, Any]) -> Point:
        raise NotImplementedError


class Crew(Loader):
    def __init__(self, loader: Any, shape: Shape) -> None:
        iterable = is_torch_iterable(loader.dataset)
        options: dict[str, Any] = {"sampler": ()}
        if iterable:
            options = {"drop_last": loader.drop_last}
        if shape.timeout is not None:
            options["timeout"] = shape.timeout
        super().__init__(
            loader.dataset,
            None if loader.batch_sampler is None else loader.batch_size or 1,
            collate=loader.collate_fn,
            workers=shape.workers,
            prefetch=shape.prefetch,
            ordered=shape.ordered,
            device=shape.device,
            **options,
        )
        if not iterable:
            self._sampler = Supplier(0, Placement(False, None, None))
        self._change(like_torch=True)
        self.shape = shape
        self._copy: Any = None
        self._user: weakref.ref[Any] | None = None

    @property
    def busy(self) -> bool:
        return self._user is not None and self._user() is not None

    @property
    def broken(self) -> bool:
        return self._engine is not None and self._engine._error is not None

    def can_give(self, copy: Any) -> bool:
        """Whether the workers have the copy of the dataset that ``copy`` stands for, or can."""
        if not self.shape.workers or self._engine is None or self._copy == copy:
            return True
        return renewal.is_possible(self._options.recipe)

    def engage(self, user: Any, loader: Any, base_seed: int, copy: Any) -> None:
        """Be busy for as long as ``user`` lives, or until ``release``."""
        self._user = weakref.ref(user)
        if self.shape.workers and self._copy != copy:
            self._copy = copy
            start = WorkerStart(base_seed, loader.worker_init_fn)
            self._change(collate=for_workers(loader.collate_fn), worker_init=start)
            if (engine := self._engine) is not None:
                assert isinstance(engine.executor, ProcessPool)
                engine.begin(None)  # No job of a pass that was left may run on the new copy.
                call_on(engine.loop, engine.executor.renew, self._options.recipe)

    def release(self) -> None:
        self._user = None

    def wake(self) -> None:
        if self._engine is not None:
            self._engine.wake()

    def _change(self, **fields: Any) -> None:
        recipe = dataclasses.replace(self._options.recipe, **fields)
        self._options = dataclasses.replace(self._options, recipe=recipe)


class Crews:
    def __init__(self) -> None:
        self.all: list[Crew] = []
        """The one that was last given a pass comes last."""
        self.closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy hasn't started."""
        return Crews, ()

    def check_open(self) -> None:
        if self.closed:
            raise LoaderError("the loader is closed")

    def request_close(self) -> list[Crew]:
        """They stop side by side. The caller waits for each."""
        self.closed = True
        for crew in self.all:
            crew._request_close()
        return self.all

    def find(self, loader: Any, shape: Shape, copy: Any) -> Crew:
        """A free one, which is new unless an earlier one fits."""
        self.check_open()
        for crew in self.all[:]:
            if crew._engine is not None and crew._engine.inherited:
                self.all.remove(crew)  # It belongs to the process that this one was forked from.
            elif not crew.busy:
                self.all.remove(crew)  # If it is dropped, it closes in the background.
                if crew.shape == shape and not crew.broken and crew.can_give(copy):
                    self.all.append(crew)
                    return crew
        self.all.append(crew := Crew(loader, shape))
        return crew
