"""The arguments that loaders and batchers share, checked once."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from aloader._util import checks
from aloader._util.environment import default_workers
from aloader.batch import collation
from aloader.datasets.sources import Kind, is_async
from aloader.executors.ray.settings import RayWorkers
from aloader.wire.recipe import Recipe, samples_await
from aloader.worker.stopwatch import SHORTEST_LAP

_ASYNC_CONCURRENCY = 64


@dataclass(frozen=True, slots=True)
class Options:
    recipe: Recipe
    workers: int
    ray: RayWorkers | None
    prefetch: int
    ordered: bool
    max_errors: int
    trace: str | None


def check_options(
    kind: Kind,
    dataset: Any,
    *,
    transform: Any,
    collate: Any,
    workers: Any,
    concurrency: Any,
    ordered: Any,
    batched: bool = True,
    prefetch: Any = 2,
    worker_init: Any = None,
    serving: bool = False,
    timeout: Any = None,
    on_error: Any = "raise",
    max_errors: Any = 100,
    trace: Any = None,
    any_sample_will_do: bool = False,
) -> Options:
    """``any_sample_will_do`` in a bad one's place, unless a sampler might not have chosen it."""
    checks.function("transform", transform)
    checks.function("collate", collate)
    checks.function("worker_init", worker_init)
    if is_async(collate):
        raise TypeError("collate must be a sync function. Do what needs awaiting in transform.")
    if collate is collation.pad_collate:
        raise TypeError("collate=pad_collate needs calling: pass collate=aloader.pad_collate()")
    if collate is None and batched:
        collate = collation.collate
    if concurrency is None:
        concurrency = _ASYNC_CONCURRENCY if samples_await(kind, dataset, transform) else 1
    concurrency = checks.integer("concurrency", concurrency, 1)
    if workers is None:
        workers = 1 if kind is Kind.ITERABLE else default_workers()
    ray = workers if isinstance(workers, RayWorkers) else None
    workers = checks.integer("workers", workers, 0) if ray is None else ray._count
    if timeout is not None:
        if (timeout := checks.seconds("timeout", timeout)) == 0:
            raise ValueError("timeout must be more than 0, or None for no limit")
        if not workers and not serving:
            raise ValueError("timeout needs workers: what runs in this process can't be ended")
        if not workers and not is_async(transform):
            raise ValueError("timeout needs workers or an async transform: threads can't be ended")
    if not isinstance(on_error, str) or on_error not in ("raise", "skip", "replace"):
        raise ValueError(f"on_error must be 'raise', 'skip' or 'replace', not {on_error!r}")
    replaces = on_error == "replace" and kind is Kind.INDEXED and any_sample_will_do
    recipe = Recipe(
        kind,
        None if kind is Kind.LIVE else dataset,
        *(transform, collate, worker_init, batched, concurrency, serving, timeout, on_error),
        spares=len(dataset) if replaces else 0,
        shortest_lap=SHORTEST_LAP if trace is None else 0.0,
    )
    return Options(
        recipe,
        workers,
        ray,
        checks.integer("prefetch", prefetch, 1),
        checks.boolean("ordered", ordered),
        checks.integer("max_errors", max_errors, 0),
        None if trace is None else _trace_path(trace),
    )


def _trace_path(trace: Any) -> str:
    if not isinstance(trace, (str, os.PathLike)):
        raise TypeError(f"trace must be the path of a file to write, not {trace!r}")
    path = os.path.abspath(os.path.expanduser(os.fsdecode(trace)))
    if os.path.isdir(path) or not os.access(os.path.dirname(path) + os.sep, os.W_OK):
        raise ValueError(f"trace must be a file in a folder that can be written to, not {path!r}")
    return path
