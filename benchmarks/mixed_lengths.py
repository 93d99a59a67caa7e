"""Serve texts of mixed lengths: `Batcher(length=...)` beside two batchers routed by hand.

A tenth of the texts have 300 to 512 tokens, and the rest 10 to 50. The model is a small network
whose cost grows with the padded tokens. It takes one batch at a time, as a device would, whichever
batcher calls it. The hand-routed pair knows where the gap between the two kinds lies. Each client
asks again as soon as it has its answer, and every answer is checked.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import uvloop

import aloader
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, run_parts
from benchmarks.serving import MILLISECONDS, medians, percentiles

OURS, BY_HAND, PLAIN = "length=", "two batchers routed by hand", "one batcher"
BATCH_SIZE, MAX_TOKENS, WIDTH, GAP = 32, 8192, 128, 128
CLIENTS = 16, 256
REQUESTS_A_SECOND = 4000
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Model:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._embedding = random.standard_normal((256, WIDTH), np.float32)
        self._layers = random.standard_normal((4, WIDTH, WIDTH), np.float32) / WIDTH
        self._lock = threading.Lock()
        self.tokens = self.padded_tokens = 0

    def __call__(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            hidden = self._embedding[batch.ravel()]
            for layer in self._layers:
                hidden = np.maximum(hidden @ layer, 0)
            lengths = np.count_nonzero(batch, axis=1)
            self.tokens += int(lengths.sum())
            self.padded_tokens += batch.size
            return hidden.reshape(*batch.shape, WIDTH).mean(axis=1), lengths


def tokenise(text: bytes) -> np.ndarray:
    return np.frombuffer(text, np.uint8).astype(np.int64)


def texts(count: int) -> list[bytes]:
    random = np.random.default_rng(0)
    long, short = random.integers(300, 513, count), random.integers(10, 51, count)
    return [b"x" * length for length in np.where(random.random(count) < 0.1, long, short)]


def batchers_for(contender: str, model: Model) -> list[aloader.Batcher]:
    def batcher(batch_size: int = BATCH_SIZE, **options: Any) -> aloader.Batcher:
        options |= {"transform": tokenise, "collate": aloader.pad_collate()}
        return aloader.Batcher(model, batch_size=batch_size, **options)

    if contender == BY_HAND:
        return [batcher(workers=1), batcher(MAX_TOKENS // 512, workers=1)]
    limits = {"length": len, "max_tokens": MAX_TOKENS} if contender == OURS else {}
    return [batcher(workers=2, **limits)]


def cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def serve(contender: str, clients: int, requests: int) -> dict[str, float]:
    model, latencies = Model(), []
    batchers = batchers_for(contender, model)

    async def client(queue: Iterator[bytes]) -> None:
        for text in queue:
            start = time.perf_counter()
            _, length = await batchers[-1 if len(text) > GAP else 0].submit(text)
            latencies.append(time.perf_counter() - start)
            if length != len(text):
                raise AssertionError(f"a text of {len(text)} got the answer {length}")

    async def measure() -> tuple[float, float]:
        async with contextlib.AsyncExitStack() as stack:
            for batcher in batchers:
                await stack.enter_async_context(batcher)
            for count in (max(CLIENTS), requests):  # The first round warms up.
                queue, cpu, start = iter(texts(count)), cpu_seconds(), time.perf_counter()
                await asyncio.gather(*(client(queue) for _ in range(clients)))
            return time.perf_counter() - start, cpu_seconds() - cpu

    seconds, cpu = uvloop.run(measure())
    figures = {"rate": requests / seconds, "cpu": cpu, "real": model.tokens / model.padded_tokens}
    return figures | percentiles(latencies[-requests:])


def compare(repeats: int, seconds: float) -> Iterator[Check]:
    requests = max(1, round(REQUESTS_A_SECOND * seconds))
    for clients in CLIENTS:
        load = {"clients": clients, "requests": requests}
        trials = {
            name: Trial(serve, {"contender": name, **load}, ONE_THREAD)
            for name in (OURS, BY_HAND, PLAIN)
        }
        found = {name: medians(runs) for name, runs in alternate(trials, repeats).items()}
        for name, figures in found.items():
            title = f"{clients} clients, {name}"
            yield Check(f"{title}: requests a second", figures["rate"], template="{:,.0f}")
            yield Check(f"{title}: CPU time", figures["cpu"], template="{:.2f} s")
            yield Check(f"{title}: real tokens", figures["real"], template="{:.0%}")
            yield Check(f"{title}: p99", figures["p99"], template=MILLISECONDS)
        ours, by_hand = found[OURS], found[BY_HAND]
        title = f"{clients} clients, against routing by hand"
        yield Check(f"{title}: requests a second", ours["rate"] / by_hand["rate"], at_least=1)
        yield Check(f"{title}: CPU time", ours["cpu"] / by_hand["cpu"], at_most=1)


if __name__ == "__main__":
    run_parts("mixed_lengths", __doc__, {"compare": compare}, repeats=3, seconds=1.0)
