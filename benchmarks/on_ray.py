"""What a batch from `RayWorkers` costs the parent process, on a local Ray that reaches no host."""

import json
import sys
import time
from typing import Any

from benchmarks import datasets
from benchmarks.report import machine, print_table
from tests.executors.ray.isolation import run_isolated, start_ray

SECONDS = 3.0
CASES = {"16 KB": (datasets.Tokens, 32), "38.5 MB": (datasets.ReadyImages, 64)}


def measure(dataset: Any, batch_size: int) -> list[float]:
    """Batches a second, and the parent's CPU seconds for each: all its threads, Ray's included."""
    import aloader

    with aloader.Loader(dataset, batch_size, workers=aloader.RayWorkers(2)) as loader:
        batches, count = iter(loader), 0
        for _ in range(30):
            next(batches)
        began, cpu = time.perf_counter(), time.process_time()
        while (seconds := time.perf_counter() - began) < SECONDS:
            next(batches)
            count += 1
        return [count / seconds, (time.process_time() - cpu) / count]


def main() -> None:
    if sys.argv[1:] == ["--isolated"]:
        start_ray()
        print(json.dumps({name: measure(make(), size) for name, (make, size) in CASES.items()}))
        return
    status, out, err = run_isolated([sys.executable, "-m", __spec__.name, "--isolated"], 300)
    if status:
        sys.exit(err)
    print(machine(), end="\n\n")
    rows = json.loads(out.splitlines()[-1]).items()
    print_table(
        ["Batch", "Batches/s", "Parent's CPU for each"],
        ([name, f"{rate:,.0f}", f"{cpu * 1e3:.2f} ms"] for name, (rate, cpu) in rows),
    )


if __name__ == "__main__":
    main()
