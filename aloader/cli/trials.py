"""Timing a loader's settings, and the search among them."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aloader.cli.output import CommandError
from aloader.loader import Loader
from aloader.stats import Stats

# Runs differ by this much anyway, so a costlier setting must gain more.
_WORTHWHILE = 1.1
_STEP = 4
_MOST_THREADS, _MOST_TASKS = 64, 1024


@dataclasses.dataclass(frozen=True)
class Settings:
    workers: int
    concurrency: int


class Trial(NamedTuple):
    settings: Settings
    rate: float
    """Samples per second, after the warm-up."""
    passes: int
    """How many were begun."""
    stats: Stats


def timed(dataset: Any, fixed: Mapping[str, Any], settings: Settings, seconds: float) -> Trial:
    """Run one loader for as many epochs as it takes. The time between them counts.

    A round is the batches that are made side by side. They tend to arrive together, so only whole
    rounds are timed.
    """
    round_size = max(1, settings.workers) * -(settings.concurrency // -fixed["batch_size"])
    passes = 0

    def batches() -> Iterator[None]:
        nonlocal passes
        while True:
            passes, empty = passes + 1, True
            for _ in loader:
                empty = False
                yield
            if empty:
                again = " in a second pass" if passes > 1 else ""
                raise CommandError(f"the dataset gave no samples{again}")

    def run_for(rounds: int, seconds: float) -> float:
        began = time.perf_counter()
        while rounds > 0 or time.perf_counter() - began < seconds:
            rounds -= 1
            for _ in range(round_size):
                next(stream)
        return time.perf_counter() - began

    with Loader(dataset, **fixed, **dataclasses.asdict(settings), distributed=False) as loader:
        stream = batches()
        run_for(1, 0)  # Every worker has started.
        run_for(1, seconds / 4)
        before = loader.stats().samples
        elapsed = run_for(2, seconds)
        stats = loader.stats()
    return Trial(settings, (stats.samples - before) / elapsed, passes, stats)


def search(
    measure: Callable[[Settings], Trial], counts: Sequence[int], concurrency: int
) -> tuple[list[Trial], Trial]:
    """Every trial, and the one to use. ``concurrency`` is the loader's default for the dataset."""
    trials = [measure(Settings(workers, concurrency)) for workers in counts]
    with_workers = [trial for trial in trials if trial.settings.workers] or trials
    fastest = max(trial.rate for trial in with_workers)
    best = next(trial for trial in with_workers if trial.rate * _WORTHWHILE >= fastest)

    most_in_flight = _MOST_THREADS if concurrency == 1 else _MOST_TASKS
    while "concurrency" in best.stats.advice and best.settings.concurrency < most_in_flight:
        trials.append(measure(Settings(best.settings.workers, best.settings.concurrency * _STEP)))
        if trials[-1].rate < best.rate * _WORTHWHILE:
            break
        best = trials[-1]
    # With no workers, loading doesn't overlap the user's step, so it has to win outright.
    alone = trials[0]
    return trials, alone if alone.rate > best.rate * _WORTHWHILE else best
