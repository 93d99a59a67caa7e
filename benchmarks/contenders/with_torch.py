"""torch's DataLoader, with and without workers.

`collate="numpy"` replaces torch's collation. Batches then travel pickled through a pipe and not
in a new shared-memory segment each, which is faster when they are small.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import uvloop
from torch.utils.data import DataLoader

from benchmarks.consumer import Consumer
from benchmarks.contenders.reading import gather, stack
from benchmarks.datasets import Sample
from benchmarks.workloads import WORKERS, Workload


def in_process(workload: Workload, dataset: Any, seconds: float, **options: Any) -> float:
    return _measure(workload, dataset, seconds, workers=0, **options)


def processes(workload: Workload, dataset: Any, seconds: float, **options: Any) -> float:
    return _measure(workload, dataset, seconds, workers=WORKERS, persistent_workers=True, **options)


def _measure(
    workload: Workload, dataset: Any, seconds: float, *, workers: int, collate: str, **options: Any
) -> float:
    consumer = Consumer(workload, dataset, seconds)
    options |= {"num_workers": workers, "collate_fn": stack if collate == "numpy" else None}
    if not workload.in_flight:
        return consumer.drain(DataLoader(dataset, workload.batch_size, **options))
    # A worker reads one batch at a time, so it takes a larger batch to have enough in flight.
    loader = DataLoader(_Gathering(dataset), workload.in_flight // max(workers, 1), **options)
    return consumer.drain(_split(loader, workload.batch_size))


class _Gathering:
    """Awaits all the samples of a batch side by side."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        return uvloop.run(gather(self._dataset, indices))


def _split(batches: Iterable[Sequence[Any]], size: int) -> Iterator[tuple[Any, Any]]:
    for data, labels in batches:
        for start in range(0, len(labels), size):
            yield data[start : start + size], labels[start : start + size]
