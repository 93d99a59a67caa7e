"""Measure `split`, `+` and `mix` over Parquet that is ten times the cache, beside the plain data.

Each run reads one whole shuffled epoch with 2 workers and an empty cache, after they have started.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aloader
from benchmarks.report import Check, print_table, run_parts

FILES, ROWS, GROUP, TEXT = 16, 32_000, 1000, 1000
CACHE = FILES * ROWS * TEXT // 10
VIEWS = {
    "plain": lambda whole, halves: whole,
    "split": lambda whole, halves: whole.split([0.99, 0.01])[0],
    "+": lambda whole, halves: halves[0] + halves[1],
    "mix of one": lambda whole, halves: aloader.mix([whole], [1]),
    "mix of two": lambda whole, halves: aloader.mix(halves, [1, 1]),
}


def write(folder: Path) -> list[Path]:
    random, paths = np.random.default_rng(0), [folder / f"{n:02}.parquet" for n in range(FILES)]
    for path in paths:
        texts = [random.bytes(TEXT // 2).hex() for _ in range(ROWS)]
        pq.write_table(pa.table({"text": texts, "id": range(ROWS)}), path, GROUP)
    return paths


def rate(paths: list[Path], view: Any) -> float:
    with tempfile.TemporaryDirectory() as cache:
        options = {"cache_dir": cache, "cache_size": CACHE, "window": 8}
        whole, *halves = (aloader.Parquet(p, **options) for p in (paths, paths[::2], paths[1::2]))
        with aloader.Loader(
            view(whole, halves), 256, shuffle=True, workers=2, prefetch=8
        ) as loader:
            batches = iter(loader)
            for _ in range(32):
                next(batches)
            began = time.perf_counter()
            return sum(len(batch["id"]) for batch in batches) / (time.perf_counter() - began)


def views(repeats: int, seconds: float) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as folder:
        paths = write(Path(folder))
        runs = [{name: rate(paths, view) for name, view in VIEWS.items()} for _ in range(repeats)]
    rates = {name: median(run[name] for run in runs) for name in VIEWS}
    print_table(["Dataset", "Rows/s"], ([name, f"{rate:,.0f}"] for name, rate in rates.items()))
    for name in list(VIEWS)[1:]:
        yield Check(
            f"{name}, against the plain dataset", rates[name] / rates["plain"], at_least=0.8
        )


if __name__ == "__main__":
    run_parts("views", __doc__, {"views": views}, repeats=3, seconds=1)
