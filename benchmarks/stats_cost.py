"""Measure what statistics cost, as a share of the CPU time of a batch in all processes.

They have no switch, so this replaces the calls that keep them by ones that do nothing, in the
parent and in the workers. The cost is far below the difference between two runs, so one running
loader is switched on and off many times, and neighbouring slices are compared.
That gives the figure. The same calls are also timed alone, in a loop, which gives a floor.
"""

import ctypes
import functools
import math
import os
import pickle
import signal
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import psutil

from aloader import Loader
from aloader.engine import passes
from aloader.engine.metrics import Metrics
from aloader.engine.pass_monitor import PassMonitor
from aloader.executors.base import Outcome
from aloader.wire.recipe import SHORTEST_LAP
from aloader.worker import read
from aloader.worker.stopwatch import Stopwatch
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, print_table, run_parts
from benchmarks.workloads import WORKERS, WORKLOADS

GOAL = 0.02
# Each workload's prefetch, and the batches in a slice, which must outlast a worker's longest lap.
SETTINGS = {"tokens": (32, 8192), "fresh": (2, 128)}

_SIGNALS = {True: signal.SIGUSR1, False: signal.SIGUSR2}
# With no laps, the workers send none and the engine adds none up.
_STAND_INS = {
    (Stopwatch, "start"): lambda self: None,
    (Stopwatch, "mark"): lambda self, stage: None,
    (Stopwatch, "mark_samples"): lambda self, count, staging: None,
    (Stopwatch, "timed"): lambda self, transform: transform,
    (Stopwatch, "lap"): lambda self: None,
    (PassMonitor, "admit"): lambda self, outcome: outcome,
    (read, "perf_counter"): float,
    (passes, "perf_counter"): float,
}
_REAL = {place: getattr(*place) for place in _STAND_INS}


def switch(on: bool) -> None:
    for (owner, name), function in (_REAL if on else _STAND_INS).items():
        setattr(owner, name, function)


def listen(worker: int) -> None:
    for on, number in _SIGNALS.items():
        signal.signal(number, lambda *_, on=on: switch(on))


def slices(workload: str, seconds: float) -> list[tuple[float, float]]:
    """Pairs of CPU seconds per batch: with statistics, and without."""
    chosen, (prefetch, length) = WORKLOADS[workload], SETTINGS[workload]
    options = {"workers": WORKERS, "prefetch": prefetch, "worker_init": listen}

    def take(count: int) -> None:
        for _ in range(count):
            next(batches)

    def one_slice(on: bool) -> float:
        switch(on)
        for pid in workers:
            os.kill(pid, _SIGNALS[on])
        take(2 * WORKERS * prefetch)  # Those that were under way, and the interpreter's caches.
        read, began = loader.stats().read_seconds, cpu()
        take(length)
        spent = cpu() - began
        if (loader.stats().read_seconds != read) != on:
            raise RuntimeError("the workers' statistics weren't switched")
        return spent / length

    with Loader(chosen.dataset(2**40), chosen.batch_size, **options) as loader:
        batches: Iterator[Any] = iter(loader)
        take(4 * length)
        (template,) = psutil.Process().children()
        workers = [child.pid for child in template.children()]
        clocks = [*map(_cpu_clock, [os.getpid(), *workers])]

        def cpu() -> float:
            return sum(map(time.clock_gettime, clocks))

        pairs, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            spent = {on: one_slice(on) for on in (True, False)[:: -1 if len(pairs) % 2 else 1]}
            pairs.append((spent[True], spent[False]))
    return pairs


def calls_alone(workload: str, batch_seconds: float) -> float:
    """The CPU seconds of one batch's calls, where a worker makes one every `batch_seconds`."""
    size, count = WORKLOADS[workload].batch_size, 5000
    staged = range(size if workload == "fresh" else 1)  # Each is timed as it is written.
    metrics, outcome, clock = Metrics(), Outcome(samples=size), time.perf_counter
    monitor = PassMonitor(metrics, "raise", 0, False)

    def each(shortest_lap: float) -> float:
        stopwatch, began = Stopwatch(shortest_lap), time.thread_time()
        for _ in range(count):
            stopwatch.start()
            staging = 0.0
            for _ in staged:
                staging -= clock()
                staging += clock()
            stopwatch.mark_samples(size, staging)
            if lap := stopwatch.lap():
                metrics.worker_spent(0, pickle.loads(pickle.dumps(lap)))
            monitor.asked = clock()
            monitor.admit(outcome)
        return (time.thread_time() - began) / count

    lapping = min(1.0, batch_seconds / SHORTEST_LAP)
    return lapping * each(0.0) + (1 - lapping) * each(math.inf)


def _cpu_clock(pid: int) -> int:
    """One that counts nanoseconds, where psutil's count hundredths of a second."""
    clock = ctypes.c_int()
    if code := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(code, os.strerror(code))
    return clock.value


def cost(workload: str, repeats: int, seconds: float) -> list[Check]:
    trial = Trial(slices, {"workload": workload, "seconds": seconds})
    pairs = [pair for run in alternate({workload: trial}, repeats)[workload] for pair in run]
    shares = sorted(on / off - 1 for on, off in pairs)
    # The ranks between which the true median lies, 19 times in 20.
    low = max(0, math.floor(len(shares) / 2 - 0.98 * math.sqrt(len(shares))))
    title, batch = WORKLOADS[workload].title, median(off for _, off in pairs)
    alone = Trial(calls_alone, {"workload": workload, "batch_seconds": batch}).run()
    columns = {
        "Workload": title,
        "CPU per batch": f"{1e6 * batch:,.0f} µs",
        "Statistics add": f"{median(shares):.1%}",
        "95% interval": f"{shares[low]:.1%} to {shares[-1 - low]:.1%}",
        "Pairs": f"{len(pairs):,}",
        "The calls alone": f"{1e6 * alone:.1f} µs, {alone / batch:.1%}",
    }
    print_table([*columns], [[*columns.values()]])
    return [Check(f"Statistics: {title}", median(shares), at_most=GOAL, template="{:.1%}")]


if __name__ == "__main__":
    parts = {workload: functools.partial(cost, workload) for workload in SETTINGS}
    run_parts("stats_cost", __doc__, parts, repeats=5, seconds=15)
