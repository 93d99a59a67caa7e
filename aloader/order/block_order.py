"""A shuffled order in which each rank stays with a few of the dataset's storage blocks at a time.

The blocks are shuffled and laid end to end. Each rank gets one stretch of that line, as long as its
share of the epoch, so only the blocks at the seams are read by two ranks. A stretch is cut into
windows of whole blocks, and the samples of each window are shuffled. Blocks that must be read in
turn aren't shuffled, and the line starts at a random one.

It is still one permutation of all positions, so any topology can finish an epoch that another one
began. The order for a seed and a ``BlockShape`` is a stored format.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from aloader.datasets.protocol import Blocks
from aloader.order.permutation import Permutation, derive_key


class BlockShape(NamedTuple):
    """What the order depends on, besides the blocks, the seed and the epoch."""

    window: int
    batch_size: int
    world_size: int


class _Stretch(NamedTuple):
    blocks: np.ndarray
    """Where each window starts, and the last one ends, among the shuffled blocks."""
    samples: np.ndarray
    """The same on the line of samples."""


class BlockOrder:
    def __init__(self, blocks: Blocks, shape: BlockShape, key: int) -> None:
        self._shape, self._key, self._arrange = shape, key, blocks.arrange
        ends, numbers = blocks.ends, np.arange(len(blocks.ends))
        if blocks.in_turn:
            self._blocks = np.roll(numbers, derive_key(key, 0) % len(ends))
        else:
            self._blocks = Permutation(len(ends), derive_key(key, 0))(numbers)
        self._line = np.diff(ends, prepend=0)[self._blocks].cumsum()
        self._shifts = ends[self._blocks] - self._line
        self._full, rest = divmod(int(ends[-1]), shape.batch_size * shape.world_size)
        self._share, self._extra = divmod(rest, shape.world_size)
        self._stretches: dict[int, _Stretch] = {}

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """The index at each position."""
        indices = np.empty_like(positions)
        for rank, window, chosen, offsets in self._by_window(positions):
            stretch = self._stretch(rank)
            start, stop = stretch.samples[window : window + 2].tolist()
            mixed = Permutation(stop - start, derive_key(self._key, 1, rank, window))
            places, blocks = start + mixed(offsets), slice(*stretch.blocks[window : window + 2])
            found = self._line[blocks].searchsorted(places, "right")
            indices[chosen] = places + self._shifts[blocks][found]
        return indices if self._arrange is None else self._arrange(indices)

    def at(self, position: int) -> int:
        return int(self(np.array([position]))[0])

    def ahead(self, positions: np.ndarray) -> list[tuple[int, ...]]:
        """For each position, the blocks of its window and of that rank's next one."""
        found: list[tuple[int, ...]] = [()] * len(positions)
        for rank, window, chosen, _ in self._by_window(positions):
            bounds = self._stretch(rank).blocks[window : window + 3]
            numbers = tuple(self._blocks[bounds[0] : bounds[-1]].tolist())
            for at in chosen.tolist():
                found[at] = numbers
        return found

    def _by_window(self, positions: np.ndarray) -> list[tuple[int, int, np.ndarray, np.ndarray]]:
        """A rank, a window of its stretch, which positions lie in it, and how far in they lie."""
        groups = []
        ranks, offsets = self._locate(positions)
        for rank in _distinct(ranks):
            bounds, mine = self._stretch(rank).samples, np.flatnonzero(ranks == rank)
            places = offsets[mine] + bounds[0]
            windows = bounds.searchsorted(places, "right") - 1
            for window in _distinct(windows):
                within = windows == window
                groups.append((rank, window, mine[within], places[within] - bounds[window]))
        return groups

    def _locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rank that takes each position, and how many it has taken before."""
        _, size, world_size = self._shape
        if world_size == 1:
            return np.zeros_like(positions), positions
        steps, within = np.divmod(positions, size * world_size)
        share, extra = self._share, self._extra
        in_short_step = np.maximum(within // (share + 1), (within - extra) // max(share, 1))
        ranks = np.where(steps < self._full, within // size, in_short_step)
        firsts = np.where(steps < self._full, ranks * size, ranks * share + ranks.clip(max=extra))
        return ranks, steps * size + within - firsts

    def _stretch(self, rank: int) -> _Stretch:
        if rank not in self._stretches:
            self._stretches[rank] = self._cut(rank)
        return self._stretches[rank]

    def _cut(self, rank: int) -> _Stretch:
        each = self._full * self._shape.batch_size + self._share
        start, stop = (at * each + min(at, self._extra) for at in (rank, rank + 1))
        first, last = self._line.searchsorted([start, stop - 1], "right").tolist()
        count = last + 1 - first
        windows = -(-count // self._shape.window)  # Of even sizes, so that none is a lone block.
        blocks = first + np.arange(windows + 1) * count // windows
        return _Stretch(blocks, np.array([start, *self._line[blocks[1:-1] - 1], stop]))


def _distinct(numbers: np.ndarray) -> list[int]:
    """For small numbers, this is many times quicker than ``np.unique``."""
    return np.flatnonzero(np.bincount(numbers)).tolist()


def next_in_turn(ends: np.ndarray, count: int, positions: np.ndarray) -> list[tuple[int, ...]]:
    """``BlockOrder.ahead`` for an epoch that isn't shuffled."""
    firsts = ends.searchsorted(positions, "right").tolist()
    return [tuple(range(first, min(first + 1 + count, len(ends)))) for first in firsts]
