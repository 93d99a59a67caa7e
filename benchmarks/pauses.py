"""Measure the wait at an epoch's start, and what threads cost where samples are quick."""

import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, run_parts
from benchmarks.workloads import WORKERS

BATCH_SIZE, STEPS, STEP_SECONDS = 32, 8, 0.020
ROWS, THREADS = 32_768, 8
SAME = 1.05


def waits(library: str, spins: int, seconds: float) -> dict[str, float]:
    """The median wait for an epoch's first batch and for any other, under a step that sleeps."""
    dataset = datasets.PythonWork(spins)
    dataset.length = STEPS * BATCH_SIZE
    loader: Any
    if library == "torch":
        from torch.utils.data import DataLoader

        options = {"num_workers": WORKERS, "persistent_workers": True}
        loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, **options)
        return _medians(loader, seconds)
    from aloader import Arrays, Loader

    if library == "aloader":
        return _medians(Loader(dataset, BATCH_SIZE, shuffle=True, across_epochs=True), seconds)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/rows.npy", np.zeros((len(dataset), 128), np.int32))
        with Loader(Arrays(path), BATCH_SIZE, shuffle=True) as loader:
            return _medians(loader, seconds)


def _medians(loader: Any, seconds: float) -> dict[str, float]:
    list(loader)
    found: dict[str, list[float]] = {"first": [], "other": []}
    asked = began = time.perf_counter()
    while asked - began < seconds:
        for number, _ in enumerate(loader):
            found["other" if number else "first"].append(time.perf_counter() - asked)
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
    return {kind: median(each) for kind, each in found.items()}


def cpu_seconds(concurrency: int) -> float:
    from aloader import Loader

    with Loader(datasets.Tokens(ROWS), 256, workers=0, concurrency=concurrency) as loader:
        began = time.process_time()
        if sum(len(labels) for _, labels in loader) != ROWS:
            raise ValueError("samples are missing")
        return time.process_time() - began


def epochs(repeats: int, seconds: float) -> Iterator[Check]:
    given = {"spins": datasets.spins_for(2 * datasets.PYTHON_SECONDS), "seconds": seconds}
    names = "aloader over Arrays", "aloader", "torch"
    trials = {name: Trial(waits, {"library": name, **given}) for name in names}
    for name, runs in alternate(trials, repeats).items():
        first, other = (median(run[kind] for run in runs) for kind in ("first", "other"))
        yield Check(f"{name}: wait for an epoch's first batch", 1e3 * first, template="{:.2f} ms")
        yield Check(f"{name}: wait for any other", 1e3 * other, template="{:.2f} ms")
        ratio = (first + STEP_SECONDS) / (other + STEP_SECONDS)
        goal = None if name == "torch" else SAME
        yield Check(f"{name}: an epoch's first step, against any other", ratio, at_most=goal)


def threads(repeats: int, seconds: float) -> Iterator[Check]:
    trials = {count: Trial(cpu_seconds, {"concurrency": count}) for count in (1, THREADS)}
    spent = {count: median(runs) for count, runs in alternate(trials, repeats).items()}
    for count, cpu in spent.items():
        yield Check(f"CPU for {ROWS:,} rows, concurrency={count}", cpu, template="{:.3f} s")
    yield Check("CPU on threads, against none", spent[THREADS] / spent[1])


if __name__ == "__main__":
    run_parts("pauses", __doc__, {"epochs": epochs, "threads": threads}, repeats=5, seconds=1.5)
