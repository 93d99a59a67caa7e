"""The standard order: an epoch's positions cut into steps, and each step shared among the ranks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from aloader import checks
from aloader.context import Job
from aloader.order.permutation import Permutation, derive_key
from aloader.order.position import Point
from aloader.order.sampler import Sampler, Step

# Indices are computed for about this many samples at a time, to spread NumPy's cost per call.
_CHUNK = 4096


class BatchSampler(Sampler):
    def __init__(
        self,
        length: int,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        self._length = checks.integer("length", length, 0, checks.MAX_COUNT)
        self._batch_size = checks.integer("batch_size", batch_size, 1, checks.MAX_COUNT)
        self._shuffle = checks.boolean("shuffle", shuffle)
        self._seed = checks.seed(seed)
        self._drop_last = checks.boolean("drop_last", drop_last)

    def __len__(self) -> int:
        full, rest = divmod(self._length, self._batch_size)
        return full + (rest > 0 and not self._drop_last)

    def _steps(self, start: Point) -> Iterator[Step]:
        size, seed, epoch = self._batch_size, self._seed, start.epoch
        order = Permutation(self._length, derive_key(seed, epoch)) if self._shuffle else None
        stop = min(len(self) * size, self._length)
        chunk = max(1, _CHUNK // size) * size
        for base in range(start.offset, stop, chunk):
            positions = np.arange(base, min(base + chunk, stop))
            indices = (positions if order is None else order(positions)).tolist()
            for at in range(0, len(indices), size):
                after = Point(epoch, base + at + size) if base + at + size < stop else None
                yield Step(Job(indices[at : at + size], seed, epoch, base + at), after)
