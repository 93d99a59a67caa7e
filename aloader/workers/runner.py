"""Running one job from start to finish on the calling thread, for sync code at concurrency 1.

Whatever the user's code raises ends up as a ``Failure``. ``overlap`` runs jobs whose samples
overlap, and shares the pieces here that don't depend on that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, NamedTuple

from aloader import context
from aloader.batch.collation import Collator, collate
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.errors import LoaderError
from aloader.sources import Kind
from aloader.workers.failures import Failure, name_samples
from aloader.workers.iterable_lane import IterableLane
from aloader.workers.lanes import Lanes
from aloader.workers.recipe import Recipe, reading_awaits
from aloader.workers.salvage import salvage
from aloader.workers.shard_lane import ShardLane

Seed = Callable[[Job], None] | None
"""Seeds the global generators. None in the consumer's own process."""


class Result(NamedTuple):
    batch: Any = None
    failure: Failure | None = None
    report: Any = None
    """For the feed: a ``LaneReport`` or a ``Salvage``."""


class Runner:
    def __init__(self, recipe: Recipe, worker: WorkerInfo, seed: Seed) -> None:
        self._recipe, self._worker, self._seed = recipe, worker, seed
        self._read_many = recipe.read_many
        self._lanes = open_lanes(recipe, worker, seed)

    def initialise(self) -> Failure | None:
        token = context.cursor.set(Cursor(self._worker))
        try:
            if self._recipe.worker_init is not None:
                self._recipe.worker_init(self._worker.id)
        except BaseException as error:
            return Failure(error, "while running worker_init")
        finally:
            context.cursor.reset(token)
        return None

    def run(self, job: Job, arena: Arena, between: Callable[[], None] | None = None) -> Result:
        """``between`` is called before each sample. If it raises, that sample fails."""
        report = None
        if self._lanes is not None:
            job, failure, report = self._lanes.fetch_now(job)
            if failure is not None or not job.indices:
                return Result(None, failure, report)
        elif self._seed is not None:
            self._seed(job)
        cursor = Cursor(self._worker, job)
        token = context.cursor.set(cursor)
        try:
            builder = new_builder(self._recipe, job, arena)
            failures = self._make_samples(job, cursor, builder, between)
            cursor.place = context.COLLATING
            return finish(self._recipe, job, builder, failures, report)
        finally:
            context.cursor.reset(token)

    def close(self) -> None:
        if self._lanes is not None:
            self._lanes.close_now()

    def _make_samples(
        self, job: Job, cursor: Cursor, builder: BatchBuilder, between: Callable[[], None] | None
    ) -> dict[int, Failure]:
        recipe = self._recipe
        source, keys = recipe.dataset, job.indices
        if job.cargo is not None:
            source, keys = job.cargo, range(len(keys))
        elif self._read_many is not None:
            try:
                source, keys = _read_many(recipe, job, cursor), range(len(keys))
            except Failure as failure:
                return {0: failure}
            if takes_any_batch(recipe):
                builder.samples, keys = source, ()
        transform, samples, failures = recipe.transform, builder.samples, {}
        for cursor.place, key in enumerate(keys):
            try:
                if between is not None:
                    between()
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
                failures[cursor.place] = sample_failure(error, job, cursor.place)
                if not recipe.serving:
                    break
        return failures


def open_lanes(recipe: Recipe, worker: WorkerInfo, seed: Seed) -> Lanes | None:
    if recipe.kind is Kind.SHARDS:
        awaits = reading_awaits(recipe.kind, recipe.dataset)
        return Lanes(lambda job: ShardLane(job, worker, awaits), seed)
    if recipe.kind is Kind.ITERABLE:
        return Lanes(lambda job: IterableLane(job, worker, seed is not None), seed)
    return None


def new_builder(recipe: Recipe, job: Job, arena: Arena) -> BatchBuilder:
    function = Collator() if recipe.collate is collate else recipe.collate
    return BatchBuilder(len(job.indices), function if recipe.batched else None, arena)


def takes_any_batch(recipe: Recipe) -> bool:
    """Whether only the user's ``collate`` sees what ``__getitems__`` returns, list or not."""
    return recipe.transform is None and not is_built_in(recipe.collate)


def is_built_in(function: Any) -> bool:
    return function is collate or type(function) is Collator


def check_many(recipe: Recipe, samples: Any, count: int) -> Any:
    if takes_any_batch(recipe) or (isinstance(samples, Sequence) and len(samples) == count):
        return samples
    if hasattr(samples, "shape") and len(samples) == count:
        return samples
    found = f"{len(samples)} samples" if isinstance(samples, Sequence) else type(samples).__name__
    raise LoaderError(f"__getitems__ must give a list of {count} samples here, but gave {found}")


def finish(
    recipe: Recipe, job: Job, builder: BatchBuilder, failures: dict[int, Failure], report: Any
) -> Result:
    samples = builder.samples
    if recipe.serving:
        batches, report = salvage(
            samples,
            failures,
            lambda places: builder.collate([samples[at] for at in places], None),
            by_type=is_built_in(recipe.collate),
        )
        return Result(batches, None, report)
    if failures:
        return Result(None, failures[min(failures)], report)
    try:
        if recipe.batched:
            return Result(builder.collate(samples, job.indices), None, report)
        batch = samples[0] if recipe.collate is None else recipe.collate(samples[0])
        return Result(batch, None, report)
    except BaseException as error:
        return Result(None, Failure(error, f"while collating {name_samples(job)}"), report)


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
