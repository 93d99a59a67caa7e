"""From the arguments of a loader or a batcher to a checked record, a sampler and an engine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from aloader._util import checks
from aloader._util.environment import default_workers
from aloader.batch import collation
from aloader.datasets.protocol import blocks_of
from aloader.datasets.sources import SourceKind, is_async
from aloader.devices.base import Device
from aloader.devices.copier import Copier
from aloader.engine.engine import Engine
from aloader.engine.metrics import Metrics
from aloader.engine.recovery import Recovery
from aloader.engine.scheduler import Scheduler
from aloader.executors.base import Executor
from aloader.executors.in_process import LocalWorker, OneThread, OnLoop
from aloader.executors.ray.settings import RayWorkers
from aloader.media.transforms import adapt
from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.lane_order import IterableOrder, ShardOrder
from aloader.order.live_order import LiveOrder
from aloader.order.ranks import Placement
from aloader.order.sampler import Sampler
from aloader.order.token_batches import TokenBatches
from aloader.order.user_sampler import UserSampler
from aloader.wire.messages import PROGRESS_SHARE
from aloader.wire.recipe import SHORTEST_LAP, Recipe, samples_await

_ASYNC_CONCURRENCY = 64


@dataclass(frozen=True, slots=True)
class Config:
    recipe: Recipe
    workers: int
    ray: RayWorkers | None
    prefetch: int
    ordered: bool
    max_errors: int
    trace: str | None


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
) -> Config:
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
        workers = 1 if kind is SourceKind.ITERABLE else default_workers()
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
    return Config(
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


def choose_sampler(
    kind: SourceKind,
    dataset: Any,
    batch_size: Any,
    placement: Placement,
    *,
    shuffle: Any,
    seed: Any,
    drop_last: Any,
    even: Any,
    sampler: Any,
    batch_sampler: Any,
    max_wait: Any,
    workers: int,
) -> Sampler:
    shuffle, even = checks.boolean("shuffle", shuffle), checks.boolean("even", even)
    drop_last, seed = checks.boolean("drop_last", drop_last), checks.seed(seed)
    size = 1 if batch_size is None else checks.integer("batch_size", batch_size, 1)
    if batch_size is None:
        refuse("batch_size=None", drop_last=drop_last)
    refuse(kind.value, max_wait=max_wait is not None and kind is not SourceKind.LIVE)
    if kind is not SourceKind.INDEXED:
        refuse(kind.value, sampler=sampler is not None, batch_sampler=batch_sampler is not None)
        common = {"drop_last": drop_last, "seed": seed, "placement": placement}
        if kind is SourceKind.SHARDS:
            return ShardOrder(dataset, size, shuffle=shuffle, even=even, **common)
        split = {"distributed, rank or world_size": placement.asks_for_split}
        refuse(f"{kind.value}, which is read as it comes", shuffle=shuffle, even=not even, **split)
        if kind is SourceKind.ITERABLE:
            return IterableOrder(dataset, size, workers=workers, **common)
        if max_wait is not None:
            max_wait = checks.seconds("max_wait", max_wait)
            refuse("max_wait, which asks for short batches", drop_last=drop_last)
        return LiveOrder(dataset, size, max_wait=max_wait, **common)

    length = len(dataset) if hasattr(dataset, "__len__") else None
    if sampler is None and batch_sampler is None:
        assert length is not None
        own = BatchSampler(length, size, shuffle=shuffle, seed=seed, drop_last=drop_last, even=even)
        own._placement, own._blocks = placement, blocks_of(dataset)
        return own

    name, source = (
        ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
    )
    if isinstance(source, (str, bytes)) or not hasattr(source, "__iter__"):
        raise TypeError(f"{name} must be iterable, and {type(source).__name__} is not")
    refuse(f"a {name}, which chooses the order", shuffle=shuffle, even=not even)
    if batch_sampler is not None:
        refuse(
            "a batch_sampler, which chooses the batches",
            sampler=sampler is not None,
            batch_size=batch_size != 1,
            drop_last=drop_last,
        )
    if not isinstance(source, SplitSampler) or batch_size is None:
        return UserSampler(
            source,
            size if batch_sampler is None else None,
            drop_last=drop_last,
            length=length,
            seed=seed,
            placement=placement,
        )
    if batch_sampler is None:
        raise TypeError(
            f"sampler gives indices, so pass a {type(source).__name__} as batch_sampler"
        )
    refuse(
        f"a {type(source).__name__}, which takes that argument itself",
        seed=seed not in (0, source._seed),
        **{
            "distributed, rank or world_size": placement.asks_for_split and source._placement.chosen
        },
    )
    if isinstance(source, TokenBatches) and getattr(dataset, "_moves", False):
        raise ValueError(
            "batch_sampler can't be TokenBatches over this mix: its indices give other samples in "
            "each epoch, so the lengths and the budget wouldn't hold"
        )
    if length is not None and source._length != length:
        raise ValueError(f"batch_sampler is for {source._length} samples, but there are {length}")
    if placement.chosen and not source._placement.chosen:
        source._placement = placement
    return source


def refuse(context: str, **given: bool) -> None:
    """An option that can't be honoured is an error, and never ignored."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} can't be used with {context}")


def assemble(
    config: Config,
    local: LocalWorker | None,
    device: Device | None,
    variables: dict[str, str],
    metrics: Metrics,
) -> Engine:
    """``variables`` are defaults for the worker processes' environment."""
    recipe, timeout = config.recipe, None
    executor: Executor
    if local is None:
        # The order of a set of strings must not depend on which worker made the sample.
        executor, timeout = _pool(config, {"PYTHONHASHSEED": "0"} | variables), recipe.timeout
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
    copier = None if device is None else Copier(device)
    return Engine(executor, scheduler, copier, timeout, recovery, metrics)


def _pool(config: Config, variables: dict[str, str]) -> Executor:
    if config.ray is not None:
        from aloader.executors.ray.pool import RayPool

        return RayPool(config.recipe, config.ray, variables)
    from aloader.executors.processes import ProcessPool

    return ProcessPool(config.recipe, config.workers, variables)
