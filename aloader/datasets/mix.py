"""Several datasets as one, in given proportions. Which sample an index gives is a stored format.

Every epoch takes the same whole number of samples from each source. The indices are dealt evenly
between two halves of the sources, then between the halves of each half, and so on. A source is
read in a seeded order, round and round, and each epoch goes on from its cursor.

In version 1 that order is one permutation. In version 2 a source that is stored in blocks is read
a window of them at a time, in a new order each round. Reading the mix from front to back then
shuffles every source and fetches each block once, so a loader only shuffles within short runs.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from aloader import context
from aloader._util import checks
from aloader._util.threads import ThreadPool
from aloader.context import MixStart
from aloader.datasets.dataset import Dataset
from aloader.datasets.protocol import Blocks, Fingerprint, Indexed, Out, blocks_of, checksum
from aloader.datasets.reading import awaits, read_from_parts
from aloader.datasets.views.concat import check_same_classes
from aloader.datasets.views.split import apportion, fractions, listed
from aloader.datasets.views.wrapped import check_indexed
from aloader.order.block_order import BlockOrder, BlockShape
from aloader.order.mix_position import Mixing
from aloader.order.permutation import Permutation, derive_key, scaled

_LONGEST_RUN = 1 << 15
_MOST_RUNS = 1 << 20
# Locating many indices at once costs NumPy little more than a few, so neighbours are kept.
_TABLE = 1 << 13
_TABLES = 32
_FEW = 128


def mix(
    datasets: Iterable[Any], weights: Iterable[float], *, length: int | None = None, seed: int = 0
) -> Mix:
    """An indexed dataset that draws from ``datasets`` in proportion to ``weights``.

    A small source repeats, and a large one is read further in each of a loader's epochs. By the end
    of any epoch, the samples of a source have been used equally often, give or take one. The result
    is async if any source is.

    Args:
        datasets: The sources, which may be mixes themselves.
        weights: A source's share of the samples is its weight over their sum, whatever its size.
        length: Samples in an epoch. By default, as many as the sources with any weight hold.
        seed: Chooses the order in which each source is read.
    """
    sources, shares = listed("datasets", datasets), fractions("weights", weights)
    seed = checks.seed(seed)
    if len(sources) != len(shares):
        raise ValueError(f"there are {len(sources)} datasets but {len(shares)} weights")
    for number, source in enumerate(sources):
        check_indexed(source, f"datasets[{number}]")
    sources = [each if isinstance(each, Dataset) else Dataset(each) for each in sources]
    used = [number for number, share in enumerate(shares) if share]
    if not used:
        raise ValueError("weights must have at least one that is above zero")
    check_same_classes([sources[number] for number in used])
    if length is None:
        length = sum(len(sources[number]) for number in used)
    length = checks.integer("length", length, 0, checks.MAX_COUNT)
    counts = apportion(length, shares)
    for number in used:
        if not len(sources[number]):
            raise ValueError(f"datasets[{number}] has no samples, so its weight must be 0")
        if length and not counts[number]:
            raise ValueError(
                f"weights[{number}] gives datasets[{number}] none of an epoch's {length} samples. "
                "Raise that weight or length, or make the weight 0."
            )
    return _mixed(sources, counts, seed)


def _mixed(sources: list[Dataset], counts: list[int], seed: int) -> Mix:
    kind = AsyncMix if any(map(awaits, itertools.compress(sources, counts))) else Mix
    return kind(sources, counts, seed)


class Mix(Dataset, Mixing):
    """What ``mix`` returns."""

    def __init__(self, sources: list[Dataset], counts: list[int], seed: int) -> None:
        self._sources, self._counts, self._seed = sources, counts, seed
        self._sizes = tuple(map(len, sources))
        self._used = [number for number, count in enumerate(counts) if count]
        self._before = [0, *itertools.accumulate(counts[number] for number in self._used)]
        # The datasets that samples come from, with those of inner mixes in their places.
        leaves = [s._leaves if isinstance(s, Mix) else [s] for s in sources]
        self._leaves: list[Indexed] = [*itertools.chain(*leaves)]
        self._first_leaves = [0, *itertools.accumulate(map(len, leaves))]
        self._stored = [None if isinstance(s, Mix) else blocks_of(s) for s in sources]
        self._windows = tuple(
            blocks.window or 0 if blocks and blocks.windowed and not blocks.in_turn else 0
            for blocks in self._stored
        )
        self._identity = checksum([seed, self._sizes, counts])
        self._moves = any(
            counts[n] % self._sizes[n] or self._windows[n] or getattr(sources[n], "_moves", False)
            for n in self._used
        )
        self._recent: dict[Any, Any] = {}

    def __len__(self) -> int:
        return self._before[-1]

    def __repr__(self) -> str:
        return f"<mix of {len(self._sources):,} datasets: {len(self):,} samples>"

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "_thread"}
        return kept | {"_recent": {}}

    def map(self, function: Callable[[Any], Any], *, batched: bool = False) -> Mix:
        sources = [source.map(function, batched=batched) for source in self._sources]
        return _mixed(sources, self._counts, self._seed)

    def with_decode(self, spec: Any) -> Mix:
        sources: Any = [source.with_decode(spec) for source in self._sources]
        return _mixed(sources, self._counts, self._seed)

    def read_sample(self, index: int) -> Any:
        leaf, index = self._locate_one(index, self._start())
        return self._leaves[leaf][index]

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        start, wanted = self._start(), indices.tolist()
        first, last = min(wanted) // _TABLE, max(wanted) // _TABLE
        is_near = last - first < _TABLES // 4 and len(indices) > 1
        if is_near and len(indices) < 4 * (last - first + 1):
            items = [(self._table(i // _TABLE, start).item, i % _TABLE) for i in wanted]
            found = np.array([[item(row, at) for item, at in items] for row in (0, 1)])
        elif is_near:
            found, tables = np.empty((2, len(indices)), np.int64), indices // _TABLE
            for table in range(first, last + 1):
                if (mine := tables == table).any():
                    found[:, mine] = self._table(table, start)[:, indices[mine] % _TABLE]
        elif len(indices) < _FEW:
            found = np.array([self._locate_one(index, start) for index in wanted]).T
        else:
            found = self._locate(indices, start)
        return read_from_parts(self._leaves, found[0], found[1], out)

    def blocks(self) -> Blocks | None:
        return self.blocks_from(self._start())

    def read_ahead(self, numbers: Sequence[int]) -> None:
        start = self._start()
        if (blocks := self.blocks_from(start)) is not None:
            ends, runs = blocks.ends, np.array(numbers)
            bounds = np.stack([np.where(runs, ends[runs - 1], 0), ends[runs] - 1], 1)
            self._locate(bounds.ravel(), start, ahead=True)

    def fingerprint(self) -> Fingerprint:
        parts = [self._sources[number].fingerprint() for number in self._used]
        return Fingerprint.of(self._identity, parts)

    def start_of(self, version: int, epoch: int) -> MixStart:
        windows = self._windows if version > 1 else (0,) * len(self._windows)
        cursors = tuple(epoch * count for count in self._counts)
        return MixStart(version, epoch, self._identity, cursors, windows)

    def source_marks(self) -> list[int]:
        marks = []
        for source, size in zip(self._sources, self._sizes, strict=True):
            known = None if isinstance(source, Mix) else source.fingerprint()
            marks.append(checksum([self._seed, size, known and known.shape]))
        return marks

    def blocks_from(self, start: MixStart) -> Blocks | None:
        if not (run := self._run(start)):
            return None
        ends = self._kept(
            ("runs", run), lambda: np.append(np.arange(run, len(self) - run // 2, run), len(self))
        )
        return Blocks(ends, 1, in_turn=True)

    @property
    def _inners(self) -> Sequence[Indexed]:
        return self._sources

    def _start(self) -> MixStart:
        start = context.current_mix()
        mine = start.identity == self._identity
        return start if mine else self.start_of(start.version, start.epoch)

    def _run(self, start: MixStart) -> int:
        """How many indices take at most a quarter of a window from each source. 0 for any."""
        runs = []
        for number in self._used:
            source, blocks = self._sources[number], self._stored[number]
            if isinstance(source, Mix):
                samples = source._run(source.start_of(start.version, 0))
            elif window := start.windows[number]:
                assert blocks is not None
                samples = max(1, len(source) * window // (4 * len(blocks.ends)))
            else:
                samples = 0
            if samples:
                runs.append(samples * len(self) // self._counts[number])
        return max(min(*runs, _LONGEST_RUN), len(self) // _MOST_RUNS) if runs else 0

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        """There is no lock, so that a forked child can't inherit a held one."""
        if (value := self._recent.get(key)) is None:
            for old in list(self._recent)[: -_TABLES - 4 * len(self._sources)]:
                self._recent.pop(old, None)
            value = self._recent[key] = make()
        return value

    def _table(self, table: int, start: MixStart) -> Any:
        if (known := self._recent.get((table, start))) is not None:
            return known
        first, stop = table * _TABLE, min(table * _TABLE + _TABLE, len(self))
        return self._kept((table, start), lambda: self._locate(np.arange(first, stop), start))

    def _order(self, number: int, window: int, rounds: int) -> Any:
        key, blocks = derive_key(self._seed, number), self._stored[number]
        if not window or blocks is None:
            return self._kept(number, lambda: Permutation(self._sizes[number], key))
        shape, key = BlockShape(window, 1, 1), derive_key(key, rounds)
        return self._kept((number, window, rounds), lambda: BlockOrder(blocks, shape, key))

    def _locate_one(self, index: int, start: MixStart) -> tuple[int, int]:
        """The leaf and its index. ``_locate`` does the same for many."""
        before, low, high = self._before, 0, len(self._used)
        while high - low > 1:
            middle = (low + high) // 2
            first_half, total = before[middle] - before[low], before[high] - before[low]
            # How many of the earlier indices went to the first half, and whether this one does.
            earlier, rest = divmod(index * first_half + total // 2, total)
            if rest + first_half >= total:
                high, index = middle, earlier
            else:
                low, index = middle, index - earlier
        number = self._used[low]
        rounds, position = divmod(start.cursors[number] + index, self._sizes[number])
        leaf, source = self._first_leaves[number], self._sources[number]
        if not isinstance(source, Mix):
            return leaf, self._order(number, start.windows[number], rounds).at(position)
        # A mix within a mix is even over any run of its indices, but not over a scattered few.
        inner, index = source._locate_one(position, source.start_of(start.version, rounds))
        return leaf + inner, index

    def _locate(self, indices: np.ndarray, start: MixStart, ahead: bool = False) -> np.ndarray:
        """A row of leaves and a row of their indices. ``ahead`` has their windows fetched."""
        found = np.empty((2, len(indices)), np.int64)
        for number, places, draws in self._deal(
            np.arange(len(indices)), indices, 0, len(self._used)
        ):
            source, size, window = self._sources[number], self._sizes[number], start.windows[number]
            first_round, first = divmod(start.cursors[number], size)
            rounds, positions = np.divmod(draws - (size - first), size)  # This can't overflow.
            if not (window or isinstance(source, Mix)):
                rounds[:] = 0  # They are all alike.
            for each in np.unique(rounds).tolist():
                mine, each = rounds == each, first_round + 1 + each
                if isinstance(source, Mix):
                    inner = source.start_of(start.version, each)
                    found[:, places[mine]] = source._locate(positions[mine], inner, ahead)
                    found[0, places[mine]] += self._first_leaves[number]
                    continue
                order = self._order(number, window, each)
                found[0, places[mine]] = self._first_leaves[number]
                found[1, places[mine]] = order(positions[mine])
                if ahead and window:
                    blocks = itertools.chain(*order.ahead(positions[mine]))
                    source.read_ahead(list(dict.fromkeys(blocks)))
        return found

    def _deal(
        self, places: np.ndarray, indices: np.ndarray, low: int, high: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each source, with the places that it fills and how far into its share they are."""
        if not len(places):
            return
        if high - low == 1:
            yield self._used[low], places, indices
            return
        before, middle = self._before, (low + high) // 2
        first_half, total = before[middle] - before[low], before[high] - before[low]
        earlier = scaled(indices, first_half, total // 2, total)
        first = scaled(indices, first_half, total // 2 + first_half, total) > earlier
        yield from self._deal(places[first], earlier[first], low, middle)
        yield from self._deal(places[~first], (indices - earlier)[~first], middle, high)


class AsyncMix(Mix):
    """Its sync sources take turns on one thread, so that they block neither loop nor async ones."""

    async def __getitem__(self, index: Any) -> Any:
        index = self._checked(index)
        leaf, index = self._locate_one(index, self._start())
        if self._leaves_await[leaf]:
            sample = self._leaves[leaf][index]  # One that was joined may hold both kinds.
            return await sample if inspect.iscoroutine(sample) else sample
        return await self._thread.run(operator.getitem, self._leaves[leaf], index)

    @functools.cached_property
    def _leaves_await(self) -> list[bool]:
        return [*map(awaits, self._leaves)]

    @functools.cached_property
    def _thread(self) -> ThreadPool:
        thread = ThreadPool(1, "aloader-mix")
        weakref.finalize(self, _dismiss, thread)
        return thread


def _dismiss(thread: ThreadPool) -> None:
    with contextlib.suppress(RuntimeError):  # This may be that very thread, which can't be joined.
        thread.close(0)
