"""Batches of similar lengths under a budget of padded tokens. Their order is a stored format.

The samples are sorted once, longest first, into *slots*, and the slots are cut into *pools*. All
of a pool's batches have the size that its longest sample allows, so any of its samples may share
a batch. An epoch permutes the samples in each pool, and then the batches. So every epoch has the
same number of batches, and any one of them can be computed without a plan of the others.

Lengths that aren't integers are seconds, and are rounded to whole microseconds first.

Step ``k`` is batches ``[k * world_size, (k + 1) * world_size)`` of that order, one for each rank.
A point's detail counts the batches delivered. A sample's slot is its position for ``rng()``.
"""

from __future__ import annotations

import heapq
import numbers
import zlib
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from aloader._util import checks
from aloader.context import Job
from aloader.order import state as states
from aloader.order.batch_sampler import SplitSampler
from aloader.order.feed import Step
from aloader.order.permutation import Permutation, derive_key
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks

# A pool of one batch would hold the same samples in every epoch.
_FEWEST_BATCHES_IN_POOL = 2
# Batches are located up to this many at a time, to spread NumPy's cost per call.
_CHUNK = 1024
_MICROSECONDS = 10**6
_MOST_SECONDS = 10**12


class TokenBatches(SplitSampler):
    """This rank's batches of indices, where batch size times longest length fits ``max_tokens``.

    Pass it as ``batch_sampler``. ``len()`` is the same in every epoch. The state loads under any
    number of ranks, and gives the batches that were not yet delivered.

    Args:
        lengths: Each sample's number of tokens, or its seconds as a float. Floats count to six
            decimal places.
        max_tokens: The budget, in the unit of ``lengths``. A longer sample is a ``ValueError``.
        max_rows: The most samples in a batch, however short they are.
        shuffle: New batches, in a new order, in each epoch. Otherwise the longest come first.
        seed: Chooses that shuffle.
        distributed: Split among the ranks of ``torch.distributed`` or of the launcher. Where there
            are several, give this or ``rank``, here or to the ``Loader``.
        rank: This process's number, to split among ranks that you name.
        world_size: The number of those ranks.
        even: Give every rank the same number of steps, by splitting the last step's batches. Only
            where they hold fewer samples than there are ranks does that repeat any.
    """

    _kind = "tokens"

    def __init__(
        self,
        lengths: Sequence[float] | np.ndarray,
        max_tokens: float,
        *,
        max_rows: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
    ) -> None:
        self._max_tokens = _check_budget(max_tokens)
        self._max_rows = None if max_rows is None else checks.integer("max_rows", max_rows, 1)
        lengths, budget = _in_whole_units(lengths, self._max_tokens)
        placement = Placement(distributed, rank, world_size)
        super().__init__(len(lengths), placement, shuffle=shuffle, seed=seed, even=even)
        self._lengths_checksum = zlib.crc32(lengths.data)
        longest = int(lengths.max(initial=1))
        # NumPy sorts narrow integers in linear time.
        shortfalls = (longest - lengths).astype(np.min_scalar_type(longest))
        self._by_length = np.argsort(shortfalls, kind="stable")
        pools = _cut_into_pools(shortfalls[self._by_length], longest, budget, self._max_rows)
        self._pool_starts, self._pool_stops, self._batch_sizes = (
            np.array(pools, np.int64).reshape(-1, 3).T
        )
        counts = -((self._pool_starts - self._pool_stops) // self._batch_sizes)
        self._first_batches = np.cumsum(counts) - counts
        self._batch_count = int(counts.sum())

    def __len__(self) -> int:
        full, has_last = self._plan(0, self._placement.get())
        return full + has_last

    def _plan(self, done: int, ranks: Ranks) -> tuple[int, bool]:
        """After ``done`` batches: the full steps, and whether this rank is in a short one."""
        full, rest = divmod(self._batch_count - done, ranks.world_size)
        return full, rest > (0 if self._even else ranks.rank)

    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]:
        rank, world_size = ranks
        seed, epoch, offset, done = self._seed, start.epoch, start.offset, start.detail or 0
        full, has_last = self._plan(done, ranks)
        order = Permutation(self._batch_count, derive_key(seed, epoch)) if self._shuffle else None
        pool_orders: dict[int, Permutation] = {}

        def locate(first: int, stop: int) -> np.ndarray:
            """The pool, first slot and size of each of these batches of the epoch."""
            batches = np.arange(first, stop) if order is None else order(np.arange(first, stop))
            pools = np.searchsorted(self._first_batches, batches, side="right") - 1
            sizes = self._batch_sizes[pools]
            slots = self._pool_starts[pools] + (batches - self._first_batches[pools]) * sizes
            return np.stack([pools, slots, np.minimum(sizes, self._pool_stops[pools] - slots)], 1)

        def job(pool: int, slot: int, size: int) -> Job:
            slots = np.arange(slot, slot + size)
            if order is not None:
                first, stop = int(self._pool_starts[pool]), int(self._pool_stops[pool])
                if pool not in pool_orders:
                    pool_orders[pool] = Permutation(stop - first, derive_key(seed, epoch, pool))
                slots = first + pool_orders[pool](slots - first)
            return Job(self._by_length[slots].tolist(), seed, epoch, slot)

        while count := min(full, max(1, _CHUNK // world_size)):
            steps = locate(done, done + count * world_size).reshape(count, world_size, 3)
            totals = steps[:, :, 2].sum(axis=1).tolist()
            for batch, samples in zip(steps[:, rank].tolist(), totals, strict=True):
                full, done, offset = full - 1, done + world_size, offset + samples
                after = Point(epoch, offset, done) if full or has_last else Point(epoch + 1)
                yield Step(job(*batch), after)
        if has_last:
            last = locate(done, self._batch_count).tolist()
            if self._even:
                last = _split(last, world_size)
            yield Step(job(*last[rank % len(last)]), Point(epoch + 1))

    def _is_foreseeable(self, ordered: bool) -> bool:
        return True

    def _describe(self, point: Point) -> dict[str, Any]:
        given = {key: value for key, value in self._settings().items() if value is not None}
        return {"length": self._length, "batches": point.detail or 0, **given}

    def _restore(self, state: Mapping[str, Any]) -> Point:
        states.require_same(state, {"length": self._length})
        if state["offset"] == 0:
            return Point(state["epoch"])
        states.require_same(state, self._settings())
        return Point(state["epoch"], state["offset"], state["batches"])

    def _settings(self) -> dict[str, Any]:
        """What decides the batches, and so can change only between epochs."""
        return {
            "shuffle": self._shuffle,
            "max_tokens": self._max_tokens,
            "max_rows": self._max_rows,
            "lengths_checksum": self._lengths_checksum,
        }


def _check_budget(max_tokens: Any) -> float:
    if isinstance(max_tokens, numbers.Integral) or not isinstance(max_tokens, numbers.Real):
        return checks.integer("max_tokens", max_tokens, 1, checks.MAX_COUNT)
    if not 1 / _MICROSECONDS <= float(max_tokens) <= _MOST_SECONDS:
        raise ValueError(f"max_tokens must be positive and finite, not {max_tokens!r}")
    return float(max_tokens)


def _in_whole_units(lengths: Any, max_tokens: float) -> tuple[np.ndarray, int]:
    """The lengths and the budget, in tokens or in microseconds."""
    wanted = "lengths must be a flat sequence of numbers, one for each sample"
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise TypeError(wanted) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iuf"):
        raise TypeError(f"{wanted}, not {array.dtype} of shape {array.shape}")
    if array.size and array.min() < 0:
        raise ValueError(f"lengths can't be negative, but lengths[{array.argmin()}] is")
    whole, budget, unit = array, int(max_tokens), "tokens"
    if array.size and array.dtype.kind == "f":
        if np.isnan(array).any():
            raise ValueError(f"lengths[{np.isnan(array).argmax()}] is NaN. Leave that sample out")
        whole, unit = np.rint(array.astype(np.float64) * _MICROSECONDS), "seconds"
        budget = round(min(max_tokens, _MOST_SECONDS) * _MICROSECONDS)
    if array.size and budget < 1:
        raise ValueError(f"max_tokens must be at least 1 for integer lengths, not {max_tokens}")
    if array.size and whole.max().item() > budget:
        raise ValueError(
            f"sample {array.argmax()} has {array.max()} {unit}, which is more than "
            f"max_tokens={max_tokens}. Raise max_tokens, or shorten or leave out such samples."
        )
    return np.ascontiguousarray(whole, "<i8"), budget


def _cut_into_pools(
    shortfalls: np.ndarray, longest: int, max_tokens: int, max_rows: int | None
) -> list[tuple[int, int, int]]:
    """Each pool's first slot, stop and batch size, given how far each slot is from ``longest``.

    A pool takes all the samples that allow no larger batch than its first does, and then as many
    more as fill its last batch. Where ``max_rows`` binds, the pool's budget is what that many of
    its first sample take, so that its lengths are still alike.
    """
    pools, start, count = [], 0, len(shortfalls)
    while start < count:
        length = max(1, longest - int(shortfalls[start]))
        budget = max_tokens if max_rows is None else min(max_tokens, max_rows * length)
        size = budget // length
        fits_more = budget // (size + 1)
        # With a Python integer to look for, NumPy would convert the whole array.
        bound = shortfalls.dtype.type(longest - fits_more)
        alike = (int(np.searchsorted(shortfalls, bound)) if fits_more else count) - start
        stop = min(count, start + size * max(_FEWEST_BATCHES_IN_POOL, -(-alike // size)))
        pools.append((start, stop, size))
        start = stop
    return pools


def _split(batches: list[list[int]], wanted: int) -> list[list[int]]:
    """The batches in ``wanted`` parts, or one for each sample. A part is within the budget too."""
    parts = [1] * len(batches)
    largest = [(-Fraction(size), number) for number, (_, _, size) in enumerate(batches)]
    heapq.heapify(largest)
    for _ in range(min(wanted, sum(size for _, _, size in batches)) - len(batches)):
        number = largest[0][1]
        parts[number] += 1
        heapq.heapreplace(largest, (-Fraction(batches[number][2], parts[number]), number))
    return [
        [pool, slot + size * part // count, size * (part + 1) // count - size * part // count]
        for (pool, slot, size), count in zip(batches, parts, strict=True)
        for part in range(count)
    ]
