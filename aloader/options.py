"""The arguments that loaders and batchers share, checked once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aloader import checks
from aloader.batch import collation
from aloader.environment import default_workers
from aloader.sources import Kind
from aloader.workers.recipe import Recipe, is_async, samples_await

_ASYNC_CONCURRENCY = 64


@dataclass(frozen=True, slots=True)
class Options:
    recipe: Recipe
    workers: int
    prefetch: int
    ordered: bool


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
        concurrency = _ASYNC_CONCURRENCY if samples_await(kind, dataset, transform) else 1
    concurrency = checks.integer("concurrency", concurrency, 1)
    if workers is None:
        workers = 1 if kind is Kind.ITERABLE else default_workers()
    workers = checks.integer("workers", workers, 0)
    if timeout is not None:
        if (timeout := checks.seconds("timeout", timeout)) == 0:
            raise ValueError("timeout must be more than 0, or None for no limit")
        if not workers and not is_async(transform):
            raise ValueError("timeout needs workers or an async transform: threads can't be ended")
    shipped = None if kind is Kind.LIVE else dataset
    return Options(
        Recipe(
            kind, shipped, transform, collate, worker_init, batched, concurrency, serving, timeout
        ),
        workers,
        checks.integer("prefetch", prefetch, 1),
        checks.boolean("ordered", ordered),
    )
