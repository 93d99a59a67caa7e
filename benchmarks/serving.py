"""Measure `Batcher` beside a hand-written one on `ProcessPoolExecutor`, and a live source's memory.

A request is 16 KB, and the transform makes a 3x224x224 float32 sample of it in one pass. The
handler reads every page of its batch. Both are cheap, so the figures are the batchers' own costs:
a slow transform or model narrows the gap. Everything runs on uvloop, and every answer is checked.
The pool runs with glibc's allocator tuned for it, and aloader with the defaults.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from statistics import median
from typing import Any

import numpy as np
import psutil
import uvloop

import aloader
from benchmarks.harness import Trial, alternate
from benchmarks.pool_batcher import TUNED_MALLOC, PoolBatcher
from benchmarks.report import Check, run_parts

WORKERS = 2
BATCH_SIZE = 32  # The best of 2, 8 and 32 for the pool.
MAX_WAIT = 0.005
CLIENTS = 256
WARM_UP_REQUESTS = CLIENTS
LONE_REQUESTS = 100
SHORT_STREAM_STEPS = 80
STEP_SECONDS = 0.004
FLAT_MEMORY = 1.05

OURS, PER_ITEM, PER_BATCH = "aloader", "pool, task per item", "pool, task per batch"
MILLISECONDS = "{:.2f} ms"

PADDING = bytes(16_000)
PATTERN = np.resize(np.arange(251, dtype=np.uint8), (3, 224, 224))
PAGE = 1024  # In float32 values.
PROBED = PATTERN.reshape(-1)[::PAGE]
PROBED_SUM = int(PROBED.sum())


def request(number: int) -> bytes:
    return number.to_bytes(4) + PADDING


def transform(body: bytes) -> np.ndarray:
    return np.add(PATTERN, int.from_bytes(body[:4]), dtype=np.float32)


def model(batch: np.ndarray) -> np.ndarray:
    """Recover each request's number, from one value in every page of its sample."""
    sums = batch.reshape(len(batch), -1)[:, ::PAGE].sum(axis=1, dtype=np.float64)
    return (sums - PROBED_SUM) / len(PROBED)


async def async_model(batch: np.ndarray) -> np.ndarray:
    return model(batch)


def check(answer: float, number: int) -> None:
    if answer != number:
        raise AssertionError(f"request {number} got the answer {answer}")


async def ask(batcher: Any, number: int) -> None:
    check(await batcher.submit(request(number)), number)


def make_batcher(contender: str) -> Any:
    options = {"batch_size": BATCH_SIZE, "max_wait": MAX_WAIT, "workers": WORKERS}
    if contender == OURS:
        # The pool refuses nothing, so here too a stall must show as latency.
        return aloader.Batcher(async_model, transform=transform, max_pending=1 << 20, **options)
    return PoolBatcher(async_model, transform=transform, per_item=contender == PER_ITEM, **options)


def capacity(contender: str, seconds: float) -> float:
    """Return the requests answered in a second, when each client asks again at once."""
    numbers, warm, answered = itertools.count(), asyncio.Event(), 0

    async def client(batcher: Any) -> None:
        nonlocal answered
        for number in numbers:
            await ask(batcher, number)
            answered += 1
            if answered == WARM_UP_REQUESTS:
                warm.set()

    async def measure() -> float:
        async with make_batcher(contender) as batcher, asyncio.TaskGroup() as group:
            clients = [group.create_task(client(batcher)) for _ in range(CLIENTS)]
            await warm.wait()
            before, start = answered, time.perf_counter()
            await asyncio.sleep(seconds)
            rate = (answered - before) / (time.perf_counter() - start)
            for task in clients:
                task.cancel()
        return rate

    return uvloop.run(measure())


def open_loop(contender: str, rate: float, seconds: float) -> dict[str, float]:
    """Return the latency of Poisson arrivals, from when each was due, so that a stall counts."""
    count = max(1, round(rate * seconds))
    arrivals = np.random.default_rng(0).exponential(1 / rate, count).cumsum().tolist()
    latencies = []

    async def client(batcher: Any, number: int, due: float) -> None:
        await ask(batcher, number)
        latencies.append(time.perf_counter() - due)

    async def measure() -> None:
        async with make_batcher(contender) as batcher, asyncio.TaskGroup() as group:
            await asyncio.gather(*(ask(batcher, number) for number in range(WARM_UP_REQUESTS)))
            start = time.perf_counter()
            for number, arrival in enumerate(arrivals):
                while (early := start + arrival - time.perf_counter()) > 0:
                    await asyncio.sleep(max(early, 0.001))  # With less, uvloop would spin.
                group.create_task(client(batcher, number, start + arrival))

    uvloop.run(measure())
    return percentiles(latencies)


def timed_transform(body: bytes) -> tuple[np.ndarray, float]:
    start = time.perf_counter()
    return transform(body), time.perf_counter() - start


def timed_model(batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    start, (samples, spent) = time.perf_counter(), batch
    return model(samples), spent + (time.perf_counter() - start)


async def async_timed_model(batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return timed_model(batch)


def lone_request(handler: str, max_wait: float) -> dict[str, float]:
    """Return a lone request's latency, less `max_wait`, its transform and its handler."""
    added = []

    async def measure() -> None:
        async with aloader.Batcher(
            {"async": async_timed_model, "sync": timed_model}[handler],
            transform=timed_transform,
            batch_size=BATCH_SIZE,
            max_wait=max_wait,
            workers=WORKERS,
        ) as batcher:
            for number in range(10 + LONE_REQUESTS):
                await asyncio.sleep(0.002)  # Every thread and worker goes back to sleep.
                start = time.perf_counter()
                answer, own = await batcher.submit(request(number))
                added.append(time.perf_counter() - start - max_wait - float(own))
                check(answer, number)

    uvloop.run(measure())
    return percentiles(added[-LONE_REQUESTS:])


def stream_memory(steps: int) -> dict[str, int]:
    """Return the highest PSS, with the workers', and the most items read but not yet delivered."""
    batch_size, read = 8, 0

    async def endless() -> AsyncIterator[bytes]:
        nonlocal read
        while True:
            read += 1
            yield request(read - 1) + PATTERN.tobytes()

    async def consume() -> dict[str, int]:
        peak = ahead = delivered = 0
        root = psutil.Process()
        loader = aloader.Loader(endless(), batch_size, transform=transform, workers=WORKERS)
        async with loader:
            batches = aiter(loader)
            for step in range(1, steps + 1):
                for answer in model(await anext(batches)):
                    check(answer, delivered)
                    delivered += 1
                await asyncio.sleep(STEP_SECONDS)
                ahead = max(ahead, read - delivered)
                if step % (steps // 10) == 0:
                    tree = [root, *root.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in tree))
        return {"pss": peak, "ahead": ahead}

    return uvloop.run(consume())


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{n}": 1000 * float(np.percentile(seconds, n)) for n in (50, 99)}


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {figure: median(run[figure] for run in runs) for figure in runs[0]}


def load(repeats: int, seconds: float) -> Iterator[Check]:
    def trial(function: Any, contender: str, **more: float) -> Trial:
        env = {} if contender == OURS else TUNED_MALLOC
        return Trial(function, {"contender": contender, "seconds": seconds, **more}, env)

    trials = {name: trial(capacity, name) for name in (OURS, PER_ITEM, PER_BATCH)}
    rates = {name: median(runs) for name, runs in alternate(trials, repeats).items()}
    for name, rate in rates.items():
        yield Check(f"Requests a second: {name}", rate, template="{:,.0f}")
    peer = max(rates[PER_ITEM], rates[PER_BATCH])
    yield Check("Throughput, against the better pool", rates[OURS] / peer, at_least=2)

    loads = [(OURS, peer / 2), *((name, rate / 2) for name, rate in rates.items())]
    trials = {(name, rate): trial(open_loop, name, rate=rate) for name, rate in loads}
    for (name, rate), runs in alternate(trials, repeats).items():
        for figure, value in medians(runs).items():
            title = f"Latency at {rate:,.0f} a second: {name}: {figure}"
            yield Check(title, value, template=MILLISECONDS)


def lone(repeats: int, seconds: float) -> Iterator[Check]:
    # A batch may leave up to a millisecond before `max_wait`. With no wait, that hides nothing.
    trials = {
        (handler, wait): Trial(lone_request, {"handler": handler, "max_wait": wait})
        for wait in (MAX_WAIT, 0)
        for handler in ("async", "sync")
    }
    for (handler, wait), runs in alternate(trials, repeats).items():
        for figure, value in medians(runs).items():
            name = f"Added to a lone request, max_wait={wait}, {handler} handler: {figure}"
            yield Check(name, value, at_most=2 if figure == "p50" else None, template=MILLISECONDS)


def memory(repeats: int, seconds: float) -> Iterator[Check]:
    short, long = SHORT_STREAM_STEPS, 10 * SHORT_STREAM_STEPS
    trials = {steps: Trial(stream_memory, {"steps": steps}) for steps in (short, long)}
    found = {steps: medians(runs) for steps, runs in alternate(trials, repeats).items()}
    for steps, figures in found.items():
        name = f"Endless source, slow consumer, {steps} batches"
        yield Check(f"{name}: PSS", figures["pss"] / 1e6, template="{:.0f} MB")
        yield Check(f"{name}: items read ahead", figures["ahead"], template="{:.0f}")
    growth = found[long]["pss"] / found[short]["pss"]
    yield Check("PSS, ten times as many batches", growth, at_most=FLAT_MEMORY)


PARTS = {"load": load, "lone": lone, "memory": memory}


if __name__ == "__main__":
    run_parts("serving", __doc__, PARTS, repeats=3, seconds=1.0)
