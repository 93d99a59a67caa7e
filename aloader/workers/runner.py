"""Running one job from start to finish on the calling thread, for sync code at concurrency 1.

Everything here raises ``Failure``, whatever the user's code raised. ``overlap`` runs jobs whose
samples overlap, and shares the pieces that don't depend on that.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from types import CoroutineType
from typing import Any

from aloader import context
from aloader.batch.collation import Collator, collate
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.errors import LoaderError
from aloader.workers.failures import Failure, name_samples
from aloader.workers.recipe import Recipe


def initialise(recipe: Recipe, worker: WorkerInfo) -> None:
    token = context.cursor.set(Cursor(worker))
    try:
        if recipe.worker_init is not None:
            recipe.worker_init(worker.id)
    except BaseException as error:
        raise Failure(error, "while running worker_init") from None
    finally:
        context.cursor.reset(token)


def run_job(
    recipe: Recipe, job: Job, worker: WorkerInfo, arena: Arena, stop: threading.Event | None = None
) -> Any:
    """The job's batch. Once ``stop`` is set, the job fails at its next sample."""
    cursor = Cursor(worker, job)
    token = context.cursor.set(cursor)
    try:
        builder = new_builder(recipe, job, arena)
        source, keys = recipe.dataset, job.indices
        if recipe.read_many is not None:
            source, keys = _read_many(recipe, job, cursor), range(len(keys))
            if takes_any_batch(recipe):
                builder.samples, keys = source, ()
        transform, samples = recipe.transform, builder.samples
        try:
            for cursor.place, key in enumerate(keys):
                if stop is not None and stop.is_set():
                    raise LoaderError("the loader was closed")
                sample = source[key]
                if transform is not None:
                    sample = transform(sample)
                if type(sample) is CoroutineType:
                    raise _not_declared_async(sample)
                if builder.staging:
                    builder.add(cursor.place, sample)
                    del sample  # So that the next one is made in the same memory, still in cache.
                else:
                    samples[cursor.place] = sample
        except BaseException as error:
            raise sample_failure(error, job, cursor.place) from None
        cursor.place = context.COLLATING
        return finish(recipe, job, builder)
    finally:
        context.cursor.reset(token)


def new_builder(recipe: Recipe, job: Job, arena: Arena) -> BatchBuilder:
    function = Collator() if recipe.collate is collate else recipe.collate
    return BatchBuilder(len(job.indices), function if recipe.batched else None, arena)


def takes_any_batch(recipe: Recipe) -> bool:
    """Whether only the user's ``collate`` sees what ``__getitems__`` returns, list or not."""
    built_in = recipe.collate is collate or type(recipe.collate) is Collator
    return recipe.transform is None and not built_in


def check_many(recipe: Recipe, samples: Any, count: int) -> Any:
    if takes_any_batch(recipe) or (isinstance(samples, Sequence) and len(samples) == count):
        return samples
    if hasattr(samples, "shape") and len(samples) == count:
        return samples
    found = f"{len(samples)} samples" if isinstance(samples, Sequence) else type(samples).__name__
    raise LoaderError(f"__getitems__ must give a list of {count} samples here, but gave {found}")


def finish(recipe: Recipe, job: Job, builder: BatchBuilder) -> Any:
    try:
        if recipe.batched:
            return builder.finish(job.indices)
        return builder.samples[0] if recipe.collate is None else recipe.collate(builder.samples[0])
    except BaseException as error:
        raise Failure(error, f"while collating {name_samples(job)}") from None


def sample_failure(error: BaseException, job: Job, place: int) -> Failure:
    return Failure(error, f"while making sample {job.indices[place]!r}", job.indices[place])


def many_failure(error: BaseException, job: Job) -> Failure:
    return Failure(error, f"in __getitems__ for {name_samples(job)}, none of which fails alone")


def _read_many(recipe: Recipe, job: Job, cursor: Cursor) -> Any:
    read = recipe.read_many
    assert read is not None
    try:
        return check_many(recipe, read(list(job.indices)), len(job.indices))
    except BaseException as error:
        failure = many_failure(error, job)
    if isinstance(failure.error, KeyboardInterrupt):
        raise failure
    for cursor.place, index in enumerate(job.indices):
        try:
            read([index])
        except BaseException as error:
            raise sample_failure(error, job, cursor.place) from None
    raise failure


def _not_declared_async(coroutine: CoroutineType[Any, Any, Any]) -> TypeError:
    coroutine.close()
    return TypeError(
        f"the sample is a coroutine ({coroutine.__qualname__}). Declare the __getitem__ or "
        "transform that returns it with `async def`, and await it there."
    )
