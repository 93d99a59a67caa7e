"""Measure how well copies to a simulated device overlap the consumer's step."""

import argparse
import asyncio
import time
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

import aloader
from aloader.testing import SimulatedDevice
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, machine, print_checks, save_json

COPY = STEP = 0.010
TARGET = 0.0115
WARM_UP = 20
CONSUMERS = {"await": "awaits", "sleep": "blocks in time.sleep", "busy": "blocks in busy Python"}


class Batches:
    """One array a batch, which is large enough to be copied straight from a slab."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full((128, 256), index, np.float32)


async def step(consumer: str) -> None:
    if consumer == "await":
        await asyncio.sleep(STEP)
    elif consumer == "sleep":
        time.sleep(STEP)
    else:
        ends = time.perf_counter() + STEP
        while time.perf_counter() < ends:
            pass


def mean_step(consumer: str, workers: int, steps: int) -> float:
    """Seconds from one batch to the next. A median would hide a stall in every third step."""

    async def train(device: SimulatedDevice) -> float:
        async with aloader.Loader(Batches(), None, workers=workers, device=device) as loader:
            batches = aiter(loader)
            for number in range(WARM_UP + steps):
                if number == WARM_UP:
                    began = time.perf_counter()
                await anext(batches)
                await step(consumer)
            return (time.perf_counter() - began) / steps

    with SimulatedDevice(copy_time=COPY) as device:
        return asyncio.run(train(device))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    add = parser.add_argument
    add("--repeats", type=int, default=5, help="runs to take the median of (default: 5)")
    add("--steps", type=int, default=200, help="steps in a run (default: 200)")
    add("--workers", type=int, nargs="+", default=[2], help="worker counts (default: 2)")
    add("--json", type=Path, metavar="PATH", help="save the figures")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.steps < 1 or min(arguments.workers) < 0:
        parser.error("--repeats and --steps must be positive, and --workers 0 or more")

    print(machine(), end="\n\n", flush=True)
    trials = {
        (kind, n): Trial(mean_step, {"consumer": kind, "workers": n, "steps": arguments.steps})
        for n, kind in product(arguments.workers, CONSUMERS)
    }
    checks = [
        Check(
            f"10 ms copy, 10 ms step that {CONSUMERS[kind]}, workers={workers}",
            1000 * median(runs),
            at_most=1000 * TARGET,
            template="{:.2f} ms",
        )
        for (kind, workers), runs in alternate(trials, arguments.repeats).items()
    ]
    print_checks(checks)
    if arguments.json:
        save_json(arguments.json, checks, repeats=arguments.repeats, steps=arguments.steps)


if __name__ == "__main__":
    main()
