"""How the work of ``prepare`` is cut into jobs, which follow the source's order of storage."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aloader.context import Job
from aloader.datasets.protocol import Indexed, blocks_of, checksum
from aloader.order.batch_sampler import SplitSampler
from aloader.order.block_order import next_in_turn
from aloader.order.feed import Step
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks

PROBE_ROWS = 2
_PROBES = 8
_MOST_ROWS = 1024
_BLOCK_BYTES = 4 << 20
_FEWEST_BLOCKS = 256  # So that a small dataset of slow samples keeps many workers busy.


class JobPlan:
    """It depends on the data alone, so any number of workers makes the same blocks."""

    def __init__(self, source: Indexed) -> None:
        blocks = blocks_of(source)
        self.length = len(source)
        is_dear = blocks is not None and (blocks.windowed if blocks.arrange else blocks.window)
        self._blocks = blocks if is_dear else None
        self.arranged = self._blocks is not None and self._blocks.arrange is not None
        """Whether the samples are read in another order than their own."""

    def probes(self) -> list[list[int]]:
        """Pairs of samples from all over, or from only two blocks where those are dear to fetch."""
        if self._blocks is None:
            stretches = [(0, self.length)]
        else:
            ends = [0, *self._blocks.ends.tolist()]
            stretches = sorted({(0, ends[1]), (ends[-2], ends[-1])})
        count = _PROBES // len(stretches)
        starts = {a + (b - a) * n // count for a, b in stretches for n in range(count) if b > a}
        return [self._indices(start, PROBE_ROWS) for start in sorted(starts)]

    def block_rows(self, samples: int, size: int) -> int:
        """Given that so many ``samples`` took ``size`` bytes."""
        fitting = _BLOCK_BYTES * samples // max(size, 1)
        return max(1, min(_MOST_ROWS, fitting, self.length // _FEWEST_BLOCKS))

    def facts(self) -> Any:
        """What decides which samples a block holds, besides its number of rows."""
        return checksum(self._blocks.ends.tolist()) if self._blocks and self.arranged else None

    def jobs(self, numbers: np.ndarray, rows: int) -> Iterator[Job]:
        for start in numbers * rows:
            ahead: Sequence[int] = ()
            if (blocks := self._blocks) is not None:
                ahead = next_in_turn(blocks.ends, blocks.window or 1, start[None])[0]
            yield Job(self._indices(int(start), rows), 0, 0, int(start), ahead=ahead)

    def _indices(self, start: int, count: int) -> list[int]:
        places = np.arange(start, min(start + count, self.length))
        arrange = self._blocks and self._blocks.arrange
        return (arrange(places) if arrange else places).tolist()


class GivenJobs(SplitSampler):
    """Each pass of the loader runs the jobs that it was last given, all on this rank."""

    _kind = "prepare"

    def __init__(self, length: int) -> None:
        super().__init__(length, Placement(False, None, None), shuffle=False, seed=0, even=True)
        self.jobs: Iterable[Job] = ()

    def __len__(self) -> int:
        raise TypeError("the jobs aren't counted")

    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]:
        return (Step(job, Point(start.epoch, n)) for n, job in enumerate(self.jobs, 1))

    def _describe(self, point: Point) -> dict[str, Any]:
        return {}

    def _restore(self, state: Mapping[str, Any]) -> Point:
        raise NotImplementedError
