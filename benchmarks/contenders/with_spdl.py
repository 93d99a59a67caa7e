"""SPDL, as a pipeline on threads and as subprocesses with a pool of shared-memory segments.

A task is a whole batch, and the per-task statistics are off: both cut SPDL's overhead.
"""

import functools
import itertools
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from spdl.pipeline import (
    AsyncQueue,
    PipelineBuilder,
    SharedMemorySegmentPool,
    iterate_in_subprocess,
)

from benchmarks.consumer import Consumer
from benchmarks.contenders.reading import Batch, Batches
from benchmarks.workloads import WORKERS, Workload


def threads(workload: Workload, dataset: Any, seconds: float, **options: Any) -> float:
    consumer = Consumer(workload, dataset, seconds)
    batches = Batches(workload, dataset)
    awaited = workload.in_flight // workload.batch_size
    return consumer.drain(_pipeline(batches, range(len(batches)), awaited, **options))


def processes(
    workload: Workload, dataset: Any, seconds: float, *, buffer: int, pool: bool
) -> float:
    consumer = Consumer(workload, dataset, seconds)
    batches = Batches(workload, dataset)
    awaited = workload.in_flight // workload.batch_size // WORKERS
    segment_size = sum(array.nbytes for array in batches[0]) + 4096
    workers = [
        iterate_in_subprocess(
            functools.partial(_share, batches, range(worker, len(batches), WORKERS), awaited),
            buffer_size=buffer,
            # Beyond those queued, one segment is being written and one is being read.
            arena=SharedMemorySegmentPool(segment_size, buffer + 2) if pool else None,
        )
        for worker in range(WORKERS)
    ]
    return consumer.drain(map(next, itertools.cycle([iter(worker) for worker in workers])))


def _share(batches: Batches, numbers: range, awaited: int) -> Iterator[Batch]:
    """Make one subprocess's batches. A pipeline inside it pays only if there is awaiting to do."""
    if awaited:
        return _pipeline(batches, numbers, awaited)
    return map(batches.__getitem__, numbers)


def _pipeline(
    batches: Batches,
    numbers: range,
    awaited: int,
    *,
    threads: int = 1,
    buffer: int = 16,
    order: str = "completion",
    thread_queue: bool = True,
) -> Iterator[Batch]:
    """Await `awaited` batches at once, or else read on `threads`; with none, in the source."""
    closing = threading.Event()
    source = itertools.takewhile(lambda _: not closing.is_set(), numbers)
    builder = PipelineBuilder()
    if awaited or threads:
        read = batches.read_async if awaited else batches.__getitem__
        builder.add_source(_count(source))
        builder.pipe(read, concurrency=awaited or threads, output_order=order)
    else:
        builder.add_source(map(batches.__getitem__, source))
    pipeline = builder.add_sink(buffer).build(
        num_threads=max(threads, 1),
        max_failures=0,
        queue_class=AsyncQueue,
        task_hook_factory=lambda _: [],
        use_thread_output_queue=thread_queue,
    )
    with pipeline.auto_stop():
        try:
            yield from pipeline
        finally:
            # Stopping a pipeline that is still full waits for a timeout of several seconds.
            closing.set()
            for _ in pipeline:
                pass


async def _count(numbers: Iterator[int]) -> AsyncIterator[int]:
    # A sync source would get a thread of its own, and cost a hand-over for each number.
    for number in numbers:
        yield number
