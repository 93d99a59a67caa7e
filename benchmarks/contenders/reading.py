"""Plain batch reading, for the loaders that leave collation or awaiting to their user."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
import uvloop

from benchmarks.datasets import Sample
from benchmarks.workloads import Workload

Batch = tuple[np.ndarray, np.ndarray]


def stack(samples: Sequence[Sample]) -> Batch:
    arrays, labels = zip(*samples, strict=True)
    # `np.array` gives what `np.stack` does, and is several times faster on short rows.
    return np.array(arrays), np.array(labels)


def read_batch(dataset: Any, indices: Sequence[int]) -> Batch:
    return stack([dataset[index] for index in indices])


async def gather(dataset: Any, indices: Sequence[int]) -> list[Sample]:
    return await asyncio.gather(*(dataset[index] for index in indices))


async def read_batch_async(dataset: Any, indices: Sequence[int]) -> Batch:
    return stack(await gather(dataset, indices))


class Batches:
    """A dataset of whole batches, so that a loader pays its per-item cost once a batch.

    Indexing it runs an async dataset's samples side by side, on a loop in the calling thread.
    """

    def __init__(self, workload: Workload, dataset: Any) -> None:
        self._dataset = dataset
        self._size = workload.batch_size
        self._awaits = bool(workload.in_flight)

    def __len__(self) -> int:
        return len(self._dataset) // self._size

    def __getitem__(self, number: int) -> Batch:
        if self._awaits:
            return uvloop.run(self.read_async(number))
        return read_batch(self._dataset, self._indices(number))

    async def read_async(self, number: int) -> Batch:
        return await read_batch_async(self._dataset, self._indices(number))

    def _indices(self, number: int) -> range:
        return range(number * self._size, (number + 1) * self._size)
