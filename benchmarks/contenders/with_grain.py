"""Grain, on threads and in processes.

With `collate="grain"` it reads single samples and batches them itself, in a worker straight into
shared memory. With `collate="numpy"` it reads whole batches, which spares it the per-sample work.
"""

import contextlib
from typing import Any

import grain

from benchmarks.consumer import Consumer
from benchmarks.contenders.reading import Batches
from benchmarks.workloads import WORKERS, Workload


def threads(workload: Workload, dataset: Any, seconds: float, **options: Any) -> float:
    return _measure(workload, dataset, seconds, _batches(workload, dataset, 1, **options))


def processes(
    workload: Workload, dataset: Any, seconds: float, *, worker_buffer: int, **options: Any
) -> float:
    spread = grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=worker_buffer)
    batches = _batches(workload, dataset, WORKERS, **options).mp_prefetch(spread)
    return _measure(workload, dataset, seconds, batches)


def _measure(workload: Workload, dataset: Any, seconds: float, batches: grain.IterDataset) -> float:
    consumer = Consumer(workload, dataset, seconds)
    with contextlib.closing(iter(batches)) as iterator:
        return consumer.drain(iterator)


def _batches(
    workload: Workload,
    dataset: Any,
    shares: int,
    *,
    collate: str = "numpy",
    threads: int = 0,
    ahead: int = 2,
) -> grain.IterDataset:
    """Build the pipeline for one of `shares` processes. `ahead` is batches for each thread."""
    if workload.in_flight:
        threads = workload.batches_at_once // shares
    if collate == "numpy":
        source, buffer = Batches(workload, dataset), threads * ahead
    else:
        source, buffer = dataset, threads * ahead * workload.batch_size
    items = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(threads, buffer))
    # By default even a batch's labels get a segment of their own, which is slower than the pipe.
    options = grain.experimental.DatasetOptions(min_shm_size=2**20)
    items = grain.experimental.WithOptionsIterDataset(items, options)
    return items if collate == "numpy" else items.batch(workload.batch_size)
