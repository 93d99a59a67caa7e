"""The single measurements behind `benchmarks.latency`. Each runs in a fresh process."""

import asyncio
import subprocess
import sys
import time
from typing import Any

import numpy as np
import psutil
import uvloop

from aloader import Loader
from benchmarks import datasets
from benchmarks.workloads import WORKERS

TICK_SECONDS = 0.001
STEP_SECONDS = 0.020
BATCH_SECONDS = 0.015

BATCHES = {"large": (datasets.FreshImages, 64), "tiny": (datasets.Tokens, 32)}
LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run}

# A script of its own, so that none of the benchmark's imports count towards the launch.
FIRST_BATCH_SCRIPT = f"""
import asyncio, time
import numpy
from aloader import Loader

async def main():
    dataset = numpy.ones((1024, 128), numpy.float32)
    start = time.monotonic()
    async with Loader(dataset, 32, workers={WORKERS}) as loader:
        async for batch in loader:
            print(start, time.monotonic())
            assert batch.shape == (32, 128)
            break

asyncio.run(main())
"""


def import_numpy() -> float:
    """Return the seconds that `python -c "import numpy"` takes."""
    launch = time.monotonic()
    subprocess.run([sys.executable, "-c", "import numpy"], check=True)
    return time.monotonic() - launch


def first_batch() -> dict[str, float]:
    """Return the seconds to the first batch. All processes share the monotonic clock."""
    launch = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", FIRST_BATCH_SCRIPT])
    start, arrival = map(float, output.split())
    return {"from Loader(...)": arrival - start, "from launch": arrival - launch}


def loop_lag(loop: str, batches: str, seconds: float) -> dict[str, float]:
    """Return how late a 1 ms timer fires, from before a loader starts until it has closed.

    The consumer does nothing with the batches, so all the lag is the loader's or the machine's.
    With `batches="idle"` there is no loader.
    """
    lags: list[float] = []

    async def load(dataset: Any, batch_size: int) -> None:
        end = time.perf_counter() + seconds
        async with Loader(dataset, batch_size, workers=WORKERS) as loader:
            async for _ in loader:
                if time.perf_counter() >= end:
                    break

    async def watch() -> None:
        if batches == "idle":
            work = asyncio.create_task(asyncio.sleep(seconds))
        else:
            make, batch_size = BATCHES[batches]
            work = asyncio.create_task(load(make(), batch_size))
        while not work.done():
            start = time.perf_counter()
            await asyncio.sleep(TICK_SECONDS)
            lags.append(max(0.0, time.perf_counter() - start - TICK_SECONDS))
        await work

    LOOPS[loop](watch())
    return {"p99": float(np.percentile(lags, 99)), "worst": max(lags)}


def waiting_share(step: str, workers: int, seconds: float) -> float:
    """Return the share of its time that a consumer which blocks the loop spends on waiting."""
    batch_size, warm_up_steps = 32, 5
    dataset = datasets.PythonWork(datasets.spins_for(BATCH_SECONDS / batch_size))
    block = {"sleep": time.sleep, "busy": _keep_busy}[step]

    async def consume() -> float:
        async with Loader(dataset, batch_size, workers=workers) as loader:
            batches = aiter(loader)
            for _ in range(warm_up_steps):
                await anext(batches)
                block(STEP_SECONDS)
            waited, start = 0.0, time.perf_counter()
            while (asked := time.perf_counter()) - start < seconds:
                await anext(batches)
                waited += time.perf_counter() - asked
                block(STEP_SECONDS)
            return waited / (asked - start)

    return asyncio.run(consume())


def epoch_memory(batches: str, steps: int) -> int:
    """Return the highest PSS, in bytes, of this process and its workers in a shuffled epoch."""
    make, batch_size = BATCHES[batches]
    dataset = make(steps * batch_size)

    async def consume() -> int:
        peak = step = 0
        async with Loader(dataset, batch_size, shuffle=True, workers=WORKERS) as loader:
            async for data, _ in loader:
                data.reshape(-1)[::1024].sum()
                step += 1
                if step % (steps // 10) == 0:
                    peak = max(peak, _tree_pss())
        return peak

    return asyncio.run(consume())


def _keep_busy(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        datasets.spin(100)


def _tree_pss() -> int:
    root = psutil.Process()
    return sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
