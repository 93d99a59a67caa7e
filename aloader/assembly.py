"""Putting an engine together from checked options, with only the parts that they need."""

from __future__ import annotations

from aloader.config import Options
from aloader.datasets.sources import is_async
from aloader.devices.base import Device
from aloader.devices.copier import Copier
from aloader.engine.engine import Engine
from aloader.engine.metrics import Meter
from aloader.engine.recovery import Recovery
from aloader.engine.scheduler import Scheduler
from aloader.executors.base import Executor
from aloader.executors.in_process import LocalWorker, OneThread, OnLoop
from aloader.wire.messages import PROGRESS_SHARE


def assemble(
    options: Options,
    local: LocalWorker | None,
    device: Device | None,
    variables: dict[str, str],
    meter: Meter,
) -> Engine:
    """``variables`` are defaults for the worker processes' environment."""
    recipe, timeout = options.recipe, None
    executor: Executor
    if local is None:
        executor, timeout = _pool(options, variables), recipe.timeout
        if timeout is not None and recipe.serving:
            timeout *= 1 + PROGRESS_SHARE
            if is_async(recipe.transform):
                timeout += 1  # The worker cancels it first, unless it blocks the loop.
    else:
        executor = (OneThread if local.runs_in_turn else OnLoop)(local)
    workers = options.workers or 1
    scheduler = Scheduler(workers, options.prefetch, recipe.concurrency, options.ordered)
    max_errors = None if recipe.on_error == "raise" else options.max_errors
    recovery = None if recipe.serving else Recovery(timeout, max_errors)
    copier = None if device is None else Copier(device)
    return Engine(executor, scheduler, copier, timeout, recovery, meter)


def _pool(options: Options, variables: dict[str, str]) -> Executor:
    if options.ray is not None:
        from aloader.executors.ray.pool import RayPool

        return RayPool(options.recipe, options.ray, variables)
    from aloader.executors.processes import ProcessPool

    return ProcessPool(options.recipe, options.workers, variables)
