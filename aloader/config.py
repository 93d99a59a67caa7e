"""From the arguments of a loader or a batcher to a checked record and an engine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from aloader._util import checks
from aloader._util.environment import default_workers, usable_cpus, usable_memory
from aloader.batch import collation
from aloader.datasets.sources import SourceKind, is_async
from aloader.devices.base import Device
from aloader.devices.copier import Copier
from aloader.engine.engine import Engine
from aloader.engine.metrics import Metrics
from aloader.engine.recovery import Recovery
from aloader.engine.scheduler import Scheduler
from aloader.engine.tuner import LEAST_PREFETCH, Choice, Limits, Tuner
from aloader.executors.base import Executor
from aloader.executors.in_process import LocalWorker, OneThread, OnLoop
from aloader.executors.ray.settings import RayWorkers
from aloader.media.transforms import adapt
from aloader.offloading import Offload, offload
from aloader.order.ranks import as_launched, launched
from aloader.wire.messages import PROGRESS_SHARE
from aloader.wire.recipe import SHORTEST_LAP, Recipe, samples_await

_ASYNC_CONCURRENCY = 64
_MEMORY_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Config:
    recipe: Recipe
    workers: int
    ray: RayWorkers | None
    prefetch: int
    ordered: bool
    max_errors: int
    trace: str | None
    offload: Offload
    inherits: bool = False
    """Whether the workers come from a fork of the caller."""
    limits: Limits | None = None
    """Where there are any, ``workers`` and ``prefetch`` are only what the tuner starts from."""

    @property
    def most_workers(self) -> int:
        return (self.limits and self.limits.workers) or self.workers


def check_config(
    kind: SourceKind,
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
    device: Device | None = None,
    device_transform: Any = None,
    tuned: bool = False,
) -> Config:
    """``any_sample_will_do`` in a bad one's place, unless a sampler might not have chosen it.

    If ``tuned``, whichever of ``workers`` and ``prefetch`` is None follows the measured wait.
    """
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
    # A stream's lanes stay with their workers, so their number can't change.
    most_workers = usable_cpus() if workers is None and kind is SourceKind.INDEXED else None
    if workers is None:
        workers = _first_workers(kind, dataset)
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
    replaces = on_error == "replace" and kind is SourceKind.INDEXED and any_sample_will_do
    recipe = Recipe(
        kind,
        None if kind is SourceKind.LIVE else dataset,
        adapt(transform),
        *(collate, worker_init, batched, concurrency, serving, timeout, on_error),
        spares=len(dataset) if replaces else 0,
        shortest_lap=SHORTEST_LAP if trace is None else 0.0,
    )
    recipe, on_device = offload(recipe, device, device_transform)
    limits = None
    if tuned and workers:
        # What is read ahead of a live source is lost on closing, so that stays as little as it is.
        deepens = prefetch is None and kind is not SourceKind.LIVE
        bundles = recipe.runs_in_turn and kind is SourceKind.INDEXED
        limits = Limits(most_workers, deepens, bundles, int(usable_memory() * _MEMORY_SHARE))
    return Config(
        recipe,
        workers,
        ray,
        checks.integer("prefetch", LEAST_PREFETCH if tuned and prefetch is None else prefetch, 1),
        checks.boolean("ordered", ordered),
        checks.integer("max_errors", max_errors, 0),
        None if trace is None else _trace_path(trace),
        on_device,
        limits=limits,
    )


def _first_workers(kind: SourceKind, dataset: Any) -> int:
    if kind is SourceKind.SHARDS and dataset._lanes:  # By default a rank has no more lanes than 8.
        lanes = dataset._lanes // as_launched().world_size
        return max(default_workers(), min(usable_cpus(), lanes))
    return 1 if kind is SourceKind.ITERABLE else default_workers()


def _trace_path(trace: Any) -> str:
    if not isinstance(trace, (str, os.PathLike)):
        raise TypeError(f"trace must be the path of a file to write, not {trace!r}")
    path = os.path.abspath(os.path.expanduser(os.fsdecode(trace)))
    if os.path.isdir(path) or not os.access(os.path.dirname(path) + os.sep, os.W_OK):
        raise ValueError(f"trace must be a file in a folder that can be written to, not {path!r}")
    return path


def assemble(
    config: Config, local: LocalWorker | None, device: Device | None, metrics: Metrics
) -> Engine:
    """On the consumer's thread, whose current device counts."""
    recipe, timeout = config.recipe, None
    device = None if device is None else device._settled()
    executor: Executor
    if local is None:
        executor, timeout = _pool(config), recipe.timeout
        if timeout is not None and recipe.serving:
            timeout *= 1 + PROGRESS_SHARE
            if is_async(recipe.transform):
                timeout += 1  # The worker cancels it first, unless it blocks the loop.
    else:
        executor = (OneThread if recipe.runs_in_turn else OnLoop)(local)
    workers = config.workers or 1
    scheduler = Scheduler(workers, config.prefetch, recipe.concurrency, config.ordered)
    max_errors = None if recipe.on_error == "raise" else config.max_errors
    recovery = Recovery(timeout, max_errors, serving=recipe.serving)
    copier = None if device is None else Copier(device, config.offload.stages(device))
    tuner = config.limits and Tuner(Choice(workers, config.prefetch), config.limits)
    return Engine(executor, scheduler, copier, timeout, recovery, metrics, tuner)


def _variables(recipe: Recipe) -> dict[str, str]:
    """Defaults for the worker processes' environment."""
    # The order of a set of strings must not depend on which worker made the sample. But requests
    # come from strangers, who mustn't be able to choose keys that collide.
    variables = {"PYTHONHASHSEED": "random" if recipe.serving else "0"}
    if recipe.kind is SourceKind.ITERABLE and (ranks := launched()) is not None:
        variables |= {"RANK": str(ranks.rank), "WORLD_SIZE": str(ranks.world_size)}
    return variables


def _pool(config: Config) -> Executor:
    variables = _variables(config.recipe)
    if config.ray is not None:
        from aloader.executors.ray.pool import RayPool

        return RayPool(config.recipe, config.ray, variables)
    if config.inherits:
        from aloader.executors.inheriting import InheritingPool

        return InheritingPool(config.recipe, config.workers)
    from aloader.executors.processes import ProcessPool

    return ProcessPool(config.recipe, config.workers, variables, config.most_workers)
