"""aloader, consumed with `async for` on the standard event loop."""

import asyncio
from typing import Any

from aloader import Loader
from benchmarks.consumer import Consumer
from benchmarks.workloads import Workload


def processes(workload: Workload, dataset: Any, seconds: float, **options: Any) -> float:
    consumer = Consumer(workload, dataset, seconds)

    async def consume() -> None:
        async with Loader(dataset, workload.batch_size, **options) as loader:
            async for batch in loader:
                if consumer.take(batch):
                    break

    asyncio.run(consume())
    return consumer.result()
