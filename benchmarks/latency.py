"""Measure aloader's start-up, event-loop lag, overlap with a blocking consumer, and memory."""

from collections.abc import Iterator
from itertools import product
from statistics import median

from benchmarks import probes
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, run_parts
from benchmarks.workloads import WORKERS

MILLISECONDS = "{:.1f} ms"

SHORT_EPOCH_STEPS = {"large": 50, "tiny": 5_000}
FLAT_MEMORY = 1.05


def start(repeats: int, seconds: float) -> Iterator[Check]:
    trials = {"numpy": Trial(probes.import_numpy), "loader": Trial(probes.first_batch)}
    runs = alternate(trials, repeats)
    baseline = median(runs["numpy"])
    yield Check('python -c "import numpy"', 1000 * baseline, template=MILLISECONDS)
    for origin, bound in (("from Loader(...)", 3), ("from launch", None)):
        taken = median(run[origin] for run in runs["loader"])
        yield Check(f"First batch, {origin}", 1000 * taken, template=MILLISECONDS)
        yield Check(f"First batch, {origin}, against the import", taken / baseline, at_most=bound)


def lag(repeats: int, seconds: float) -> Iterator[Check]:
    trials = {
        (loop, kind): Trial(probes.loop_lag, {"loop": loop, "batches": kind, "seconds": seconds})
        for loop, kind in product(probes.LOOPS, ["idle", *probes.BATCHES])
    }
    for (loop, kind), runs in alternate(trials, repeats).items():
        idle = kind == "idle"
        name = f"Loop lag, {loop}, {'no loader' if idle else f'{kind} batches'}"
        for figure, combine, bound in (("p99", median, 5), ("worst", max, 50)):
            value = 1000 * combine(run[figure] for run in runs)
            yield Check(
                f"{name}: {figure}", value, at_most=None if idle else bound, template=MILLISECONDS
            )


def overlap(repeats: int, seconds: float) -> Iterator[Check]:
    # One worker is the hard case: only then does a batch take most of a step to arrive.
    trials = {
        (step, n): Trial(probes.waiting_share, {"step": step, "workers": n, "seconds": seconds})
        for step, n in product(["sleep", "busy"], [1, WORKERS])
    }
    for (step, workers), runs in alternate(trials, repeats).items():
        name = f"Time spent waiting, 20 ms {step} step, 15 ms batch, workers={workers}"
        yield Check(name, median(runs), at_most=0.05, template="{:.1%}")


def memory(repeats: int, seconds: float) -> Iterator[Check]:
    for kind, short in SHORT_EPOCH_STEPS.items():
        trials = {
            steps: Trial(probes.epoch_memory, {"batches": kind, "steps": steps})
            for steps in (short, 10 * short)
        }
        peaks = {steps: median(runs) for steps, runs in alternate(trials, repeats).items()}
        for steps, peak in peaks.items():
            yield Check(f"PSS, epoch of {steps:,} {kind} batches", peak / 1e6, template="{:.0f} MB")
        growth = peaks[10 * short] / peaks[short]
        yield Check(f"PSS, ten times as many {kind} batches", growth, at_most=FLAT_MEMORY)


PARTS = {"start": start, "lag": lag, "overlap": overlap, "memory": memory}


if __name__ == "__main__":
    run_parts("latency", __doc__, PARTS, repeats=5, seconds=1.5)
