"""The sampler of a live source: it numbers the items and counts epochs, and has no position."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from aloader.batch.copying import snapshot
from aloader.context import Job
from aloader.errors import LoaderError, StateError
from aloader.order.consumption import Consumption
from aloader.order.feed import Step
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import Sampler, SamplerPass


class LiveOrder(Sampler):
    """A source that is read once, in this process. It counts epochs, and has no position."""

    _kind = "live"
    _keeps_pass = True

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        drop_last: bool,
        max_wait: float | None,
        seed: int,
        placement: Placement,
    ) -> None:
        super().__init__(seed, placement)
        self.source, self.batch_size = source, batch_size
        self.drop_last, self.max_wait = drop_last, max_wait
        self.one_shot = hasattr(source, "__next__") or hasattr(source, "__anext__")
        self.on_demand = max_wait is None and not hasattr(source, "__aiter__")
        """Whether the consumer's own thread can read it, with no loop and no clock."""
        self.cut_off = False
        """Whether the last pass's reading was cancelled, as when its event loop ended."""
        self._consumption = None if self.one_shot else Consumption(source)
        self._open: Any = None
        self._opened_early: Any = None
        self._reopened = False

    def __len__(self) -> int:
        raise TypeError("the loader has no length, because its source is live")

    def state_dict(self) -> dict[str, Any]:
        raise _no_position()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise _no_position()

    def _describe(self, point: Point) -> dict[str, Any]:
        raise _no_position()

    def _restore(self, state: Mapping[str, Any]) -> Point:
        raise _no_position()

    def _close(self) -> None:
        source = self.source if self._open is None else self._open
        if inspect.isgenerator(source) and not source.gi_running:
            source.close()

    async def _aclose(self) -> None:
        if inspect.isasyncgen(self.source) and not self.source.ag_running:
            await self.source.aclose()

    def open(self) -> Any:
        """The source's iterator for a new pass."""
        early, self._opened_early = self._opened_early, None
        iterator = self._iterator() if early is None else early
        self._reopened, self._open = iterator is self._open, iterator
        return iterator

    def why_empty(self) -> LoaderError | None:
        """The error for a pass that found no item, if that isn't simply an empty source."""
        if not self._reopened:
            return None
        return LoaderError(
            "the source is an iterator, and is used up. For more than one pass, give the loader "
            "something that can be iterated again."
        )

    def _iterator(self) -> Any:
        return aiter(self.source) if hasattr(self.source, "__aiter__") else iter(self.source)

    def _gives_same_iterator(self) -> bool:
        """A source that only wraps an iterator can't start again either."""
        if self._open is not None:
            self._opened_early = self._iterator()
            self.one_shot = self._opened_early is self._open
        return self.one_shot

    def _ranks_for_pass(self) -> Ranks:
        return self._placement.identity()

    def _goes_on(self) -> bool:
        consumed = bool(self._consumption) and not self.cut_off
        return self.one_shot or consumed or self._gives_same_iterator()

    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        self._scope, self.cut_off = ranks.scope, False
        return SamplerPass(self._position, start.epoch, self._read_here(start.epoch), ordered)

    def step(self, epoch: int, start: int, items: list[Any]) -> Step:
        stop = start + len(items)
        job = Job(range(start, stop), self._seed, epoch, start, self._scope, items)
        return Step(job, Point(epoch, stop))

    def _read_here(self, epoch: int) -> Iterator[Step]:
        """The steps of a pass that reads a sync source on demand, in the consumer's thread."""
        source, start = self.open(), 0
        while True:
            items: list[Any] = []
            try:
                items.extend(map(snapshot, itertools.islice(source, self.batch_size)))
            except Exception:
                if items and not self.drop_last:
                    yield self.step(epoch, start, items)
                raise
            if len(items) == self.batch_size or (items and not self.drop_last):
                yield self.step(epoch, start, items)
            if not (start or items) and (error := self.why_empty()) is not None:
                raise error
            if len(items) < self.batch_size:
                return
            start += len(items)


def _no_position() -> StateError:
    return StateError(
        "a live source has no position, so there is no state to save or load. For a stream that "
        "resumes, use aloader.Shards."
    )
