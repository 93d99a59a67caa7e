"""Which samples of an epoch's last step only repeat others, to give each rank a share of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import BatchSamplerShard, IterableDatasetShard
from torch.utils import data

from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.position import Point
from aloader.order.ranks import ALONE, Ranks
from aloader.order.token_batches import TokenBatches


class MarkedBatch(NamedTuple):
    batch: Any
    last: bool = False
    real: int = -1
    """Accelerate's remainder: how many samples of all ranks come before the step's repeats."""
    kept: int | None = None
    """How many of this batch's samples come before its own."""


def last_step(source: Any, start: Point, ranks: Ranks) -> tuple[int, int | None]:
    """``real`` and ``kept``, for a pass from ``start`` over a source of batches of indices."""
    if isinstance(source, CountedShard):
        return source.last_step()
    if isinstance(source, SplitSampler) and source._placement.get() == ranks:
        return _of_own(source, start, ranks)
    if isinstance(source, data.DistributedSampler):  # Each sample is a batch.
        kept = last_step(data.BatchSampler(source, 1, drop_last=False), start, ranks)[1]
        return -1, 0 if kept == 0 else None
    if type(source) is not data.BatchSampler or not hasattr(source.sampler, "__len__"):
        return -1, None
    sampler: Any = source.sampler
    rows = len(sampler) % source.batch_size
    if rows and source.drop_last:
        return -1, None
    if ranks.world_size == 1:  # Programs gather a batch's mean, repeated to the full size.
        return rows, rows or None
    if type(sampler).__iter__ is data.DistributedSampler.__iter__ and not sampler.drop_last:  # noqa: SIM102
        if rest := len(sampler.dataset) % sampler.num_replicas:
            return -1, (rows or source.batch_size) - (sampler.rank >= rest)
    return -1, None


def _of_own(sampler: SplitSampler, start: Point, ranks: Ranks) -> tuple[int, int | None]:
    (rank, world_size), rest = ranks, 0
    if isinstance(sampler, BatchSampler) and not sampler._drop_last:
        rest = (sampler._length - start.offset) % (sampler._batch_size * world_size)
        if rest and sampler._pads:
            return rest, _kept(rest, -(-rest // world_size), rank)
    elif isinstance(sampler, TokenBatches):
        count = sampler._batch_count
        last = start._replace(detail=count - (count - (start.detail or 0)) % world_size)
        rest = sum(len(step.job.indices) for step in sampler._steps(last, ALONE))
    return -1, 0 if sampler._even and 0 < rest <= rank else None


def _kept(real: int, size: int, rank: int) -> int:
    return min(max(real - rank * size, 0), size)


class _Tally:
    """Stands for an iterable, and counts what is taken from it."""

    def __init__(self, source: Any, size_of: Callable[[Any], int]) -> None:
        self._source, self._size_of, self.total = source, size_of, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_source"), name)

    def __iter__(self) -> Iterator[Any]:
        for item in self._source:
            self.total += self._size_of(item)
            yield item


class CountedShard(BatchSamplerShard):  # type: ignore[misc]
    """It counts what its sampler gives, which the dataset's length may not tell."""

    _tally: _Tally

    @property
    def rows(self) -> int | None:
        """In each of a rank's batches, if they have one size."""
        size: int | None = self.batch_size
        return size and size // (self.num_processes if self.split_batches else 1)

    def __iter__(self) -> Iterator[Any]:
        twin, size_of = copy.copy(self), len if self.batch_size else _one
        twin.batch_sampler = self._tally = _Tally(self.batch_sampler, size_of)
        yield from BatchSamplerShard.__iter__(twin)

    def last_step(self) -> tuple[int, int | None]:
        rest = self._tally.total % ((self.rows or 1) * self.num_processes)
        if self.drop_last or not (self.even_batches and rest):
            return -1, None
        if self.rows is None:
            return -1, 0 if self.process_index >= rest else None
        return rest, _kept(rest, self.rows, self.process_index)


class UnbatchedShard(CountedShard):
    """For ``batch_size=None``, where each sample is a batch."""

    rows = None

    def __iter__(self) -> Iterator[Any]:
        return (index for [index] in super().__iter__())


class _Repeat:
    def __init__(self, sample: Any) -> None:
        self.sample = sample


class MarkingShard(IterableDatasetShard):  # type: ignore[misc]
    """A rank's share of a stream. Only its worker knows the repeats, so it marks them."""

    def __iter__(self) -> Iterator[Any]:
        twin = copy.copy(self)
        twin.dataset = tally = _Tally(self.dataset, _one)
        size = self.batch_size // (self.num_processes if self.split_batches else 1)
        for number, sample in enumerate(IterableDatasetShard.__iter__(twin)):
            step, row = divmod(number, size)
            place = (step * self.num_processes + self.process_index) * size + row
            yield sample if place < tally.total else _Repeat(sample)


def collate_marked(collate: Callable[[Any], Any], batched: bool, given: Any) -> tuple[Any, Any]:
    """The batch of a ``MarkingShard``'s samples, and its ``kept``."""
    marked = given if batched else [given]
    samples = [each.sample if isinstance(each, _Repeat) else each for each in marked]
    kept = sum(not isinstance(each, _Repeat) for each in marked)
    return collate(samples if batched else samples[0]), kept if kept < len(marked) else None


def _one(item: Any) -> int:
    return 1
