"""A loader's arguments, checked once."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from aloader import checks
from aloader.batch import collation
from aloader.environment import default_workers
from aloader.workers.recipe import Recipe, is_async, samples_await

_ASYNC_CONCURRENCY = 64


@dataclass(frozen=True, slots=True)
class Options:
    recipe: Recipe
    workers: int
    prefetch: int
    ordered: bool


def check_options(
    dataset: Any,
    *,
    batched: bool,
    transform: Any,
    collate: Any,
    workers: Any,
    concurrency: Any,
    prefetch: Any,
    ordered: Any,
    worker_init: Any,
) -> Options:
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
        concurrency = _ASYNC_CONCURRENCY if samples_await(dataset, transform) else 1
    concurrency = checks.integer("concurrency", concurrency, 1)
    workers = default_workers() if workers is None else checks.integer("workers", workers, 0)
    if workers and sys.platform == "win32":
        raise ValueError("workers must be 0 on Windows, where worker processes aren't supported")
    return Options(
        Recipe(dataset, transform, collate, worker_init, batched, concurrency),
        workers,
        checks.integer("prefetch", prefetch, 1),
        checks.boolean("ordered", ordered),
    )
