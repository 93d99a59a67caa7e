"""The batcher that one would write by hand on `ProcessPoolExecutor`, in its two natural forms.

Both keep the workers busy while the handler runs, and give the handler one batch at a time.
"""

import asyncio
import contextlib
import multiprocessing
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self

import numpy as np

Request = tuple[Any, asyncio.Future[Any]]

# By default glibc gives large buffers back to the system, and faulting them in again costs the
# pool most of its throughput. These must be in the environment when the process starts.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class PoolBatcher:
    """Gathers requests into batches for an async handler.

    With `per_item`, each item is a task that starts as it arrives, and the samples are stacked
    here. Otherwise each batch is a task, and its worker stacks the samples.
    """

    def __init__(
        self,
        handler: Callable[[np.ndarray], Awaitable[Sequence[Any]]],
        *,
        transform: Callable[[Any], np.ndarray],
        batch_size: int,
        max_wait: float,
        workers: int,
        per_item: bool,
    ) -> None:
        self._handler, self._transform, self._per_item = handler, transform, per_item
        self._batch_size, self._max_wait = batch_size, max_wait
        self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        self._queue: asyncio.Queue[tuple[float, Request]] = asyncio.Queue()
        self._gathering, self._handling = asyncio.Lock(), asyncio.Lock()
        # Each worker has a batch to make and one waiting. Past that, batches go on filling.
        self._in_flight = 2 * workers

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._tasks = [asyncio.create_task(self._work()) for _ in range(self._in_flight)]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await asyncio.to_thread(self._pool.shutdown, cancel_futures=True)

    async def submit(self, item: Any) -> Any:
        deadline = self._loop.time() + self._max_wait
        if self._per_item:
            item = await self._loop.run_in_executor(self._pool, self._transform, item)
        answer = self._loop.create_future()
        self._queue.put_nowait((deadline, (item, answer)))
        return await answer

    async def _gather(self) -> list[Request]:
        async with self._gathering:
            deadline, first = await self._queue.get()
            requests = [first]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    while len(requests) < self._batch_size:
                        requests.append((await self._queue.get())[1])
            return requests

    async def _work(self) -> None:
        while True:
            items, answers = zip(*await self._gather(), strict=True)
            try:
                rows = await self._answer(items)
            except Exception as error:
                for answer in answers:
                    if not answer.done():
                        answer.set_exception(error)
            else:
                for answer, row in zip(answers, rows, strict=True):
                    if not answer.done():
                        answer.set_result(row)

    async def _answer(self, items: Sequence[Any]) -> Sequence[Any]:
        if self._per_item:
            batch = np.stack(items)
        else:
            batch = await self._loop.run_in_executor(self._pool, _make, self._transform, items)
        async with self._handling:
            return await self._handler(batch)


def _make(transform: Callable[[Any], np.ndarray], items: Sequence[Any]) -> np.ndarray:
    return np.stack([transform(item) for item in items])
