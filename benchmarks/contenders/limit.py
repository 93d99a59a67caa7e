"""The limit: bare processes that read samples into a reused buffer, and deliver nothing."""

import asyncio
import itertools
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import uvloop

from benchmarks.consumer import Stopwatch
from benchmarks.contenders.reading import Batches
from benchmarks.workloads import WORKERS, Workload


def processes(workload: Workload, dataset: Any, seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    workers = []
    for number in range(WORKERS):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(workload, dataset, seconds, number, sender))
        with sender:
            process.start()
        workers.append((process, receiver))
    rate = sum(receiver.recv() for _, receiver in workers)
    for process, _ in workers:
        process.join()
    return rate


def _work(
    workload: Workload, dataset: Any, seconds: float, number: int, result: Connection
) -> None:
    size = workload.batch_size
    data, labels = Batches(workload, dataset)[0]
    starts = itertools.count(number * size, WORKERS * size)
    stopwatch = Stopwatch(workload, seconds)
    if workload.in_flight:
        tasks = workload.in_flight // WORKERS
        uvloop.run(_fill_async(dataset, data, labels, starts, stopwatch, tasks))
    else:
        for start in starts:
            for row in range(size):
                data[row], labels[row] = dataset[start + row]
            if stopwatch.tick():
                break
    result.send(stopwatch.rate)


async def _fill_async(
    dataset: Any,
    data: np.ndarray,
    labels: np.ndarray,
    starts: Iterator[int],
    stopwatch: Stopwatch,
    tasks: int,
) -> None:
    size = len(labels)
    indices = (start + row for start in starts for row in range(size))

    async def fill() -> None:
        while True:
            index = next(indices)
            row = index % size
            data[row], labels[row] = await dataset[index]
            if row == 0 and stopwatch.tick():
                return

    running = [asyncio.create_task(fill()) for _ in range(tasks)]
    done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
