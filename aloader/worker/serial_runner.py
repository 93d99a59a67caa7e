"""Running one job from start to finish on the calling thread, for sync code at concurrency 1.

Whatever the user's code raises ends up as a ``Failure``. ``runner`` runs jobs whose samples
overlap, and shares the pieces here that don't depend on that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple

from aloader import context
from aloader.batch.collation import Collator, collate
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.datasets.protocol import batch_reader_of
from aloader.datasets.sources import SourceKind, reading_awaits
from aloader.wire.failures import Failure, name_samples
from aloader.wire.recipe import Recipe, is_built_in
from aloader.worker.bad_samples import BadSamples
from aloader.worker.observers import COLLATING, Observer
from aloader.worker.regroup import regroup
from aloader.worker.stopwatch import READ, Stopwatch
from aloader.worker.streams.iterable_lane import IterableLane
from aloader.worker.streams.lanes import Fetched, Lanes, run_now
from aloader.worker.streams.shard_lane import ShardLane

Seed = Callable[[Job], None] | None
"""Seeds the global generators. None in the consumer's own process."""


class Result(NamedTuple):
    batch: Any = None
    failure: Failure | None = None
    report: Any = None
    """For the feed: a ``LaneReport`` or a ``Regrouping``."""
    samples: int = 0
    bad: tuple[Failure, ...] = ()
    """The samples that ``on_error`` left out."""


class SerialRunner:
    def __init__(
        self, recipe: Recipe, worker: WorkerInfo, seed: Seed, stopwatch: Stopwatch
    ) -> None:
        self._recipe, self._worker, self._seed, self._stopwatch = recipe, worker, seed, stopwatch
        self._read_many = recipe.read_many
        self._read_batch = batch_reader_of(recipe.dataset)
        self._lanes = open_lanes(recipe, worker, seed)
        self._hints = BlockHints(recipe)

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

    def run(self, job: Job, arena: Arena, observer: Observer | None = None) -> Result:
        recipe, report = self._recipe, None
        self._stopwatch.start()
        if job.ahead:
            self._hints.announce(job.ahead)
        if self._lanes is not None:
            fetched = self._lanes.fetch_now(job, observer)
            self._stopwatch.mark(READ)
            job, report, bad_samples = (
                fetched.job,
                fetched.report,
                bad_samples_of(recipe, fetched, observer),
            )
            if bad_samples.hopeless or not job.indices:
                return unmade(bad_samples, report)
        else:
            bad_samples = BadSamples(recipe, job, observer)
            if self._seed is not None:
                self._seed(job)
        cursor = Cursor(self._worker, job)
        token = context.cursor.set(cursor)
        try:
            builder = new_builder(recipe, job, arena)
            self._make_samples(bad_samples, cursor, builder)
            cursor.place = context.COLLATING
            return finish(recipe, builder, bad_samples, report)
        finally:
            context.cursor.reset(token)

    def close(self) -> None:
        if self._lanes is not None:
            self._lanes.close_now()

    def _make_samples(self, bad_samples: BadSamples, cursor: Cursor, builder: BatchBuilder) -> None:
        recipe, job = self._recipe, bad_samples.job
        source, keys = recipe.dataset, job.indices
        if job.cargo is not None:
            source, keys = job.cargo, range(len(keys))
        elif self._read_many is not None:
            again = reseeding(self._seed, job)
            source = run_now(bad_samples.read_many(self._call_read_many, cursor, again))
            self._stopwatch.mark(READ)
            keys = range(len(keys))
            if recipe.takes_any_batch or bad_samples.hopeless:
                builder.samples = source
                return
        elif self._read_batch and not bad_samples.observer and (found := self._read_batch(keys)):
            self._stopwatch.mark(READ)
            source, keys = found, range(len(keys))
            if recipe.transform is None and is_built_in(recipe.collate):
                builder.samples = found  # type: ignore[assignment]
                return
        unread = set(bad_samples.failures)
        todo: Iterable[tuple[int, Any]] = enumerate(keys)
        if unread:
            todo = [(place, key) for place, key in todo if place not in unread]
        transform, samples, observed = (
            recipe.transform,
            builder.samples,
            bad_samples.observer is not None,
        )
        if transform is not None:
            transform = self._stopwatch.timed(transform)
        staging = 0.0
        for cursor.place, key in todo:
            try:
                if observed:
                    bad_samples.enter(cursor.place)
                sample = source[key]
                if transform is not None:
                    sample = transform(sample)
                if type(sample) is CoroutineType:
                    raise _not_declared_async(sample)
                if builder.staging:
                    staging -= perf_counter()
                    try:
                        builder.add(cursor.place, sample)
                    finally:
                        staging += perf_counter()
                    del sample  # So that the next one is made in the same memory, still in cache.
                else:
                    samples[cursor.place] = sample
            except BaseException as error:
                bad_samples.fail(cursor.place, error)
                if bad_samples.hopeless:
                    break
            if observed:
                bad_samples.leave(cursor.place)
        if bad_samples.failures and recipe.spares:
            self._replace(bad_samples, cursor, builder)
        self._stopwatch.mark_samples(len(keys), staging)

    def _replace(self, bad_samples: BadSamples, cursor: Cursor, builder: BatchBuilder) -> None:
        dataset, transform, read_many = (
            self._recipe.dataset,
            self._recipe.transform,
            self._read_many,
        )

        async def make(place: int) -> None:
            index = bad_samples.index(place)
            sample = dataset[index] if read_many is None else read_many([index])[0]
            builder.add(place, sample if transform is None else transform(sample))

        for place in sorted(bad_samples.failures):
            run_now(bad_samples.replace(place, cursor, make))

    async def _call_read_many(self, indices: list[Any]) -> Any:
        assert self._read_many is not None
        return self._read_many(indices)


class BlockHints:
    """Tells the dataset which of its storage blocks are needed next, whenever that changes."""

    def __init__(self, recipe: Recipe) -> None:
        self._dataset = recipe.dataset
        self._announced: tuple[int, ...] = ()

    def announce(self, ahead: tuple[int, ...]) -> None:
        if ahead != self._announced:
            self._announced = ahead
            if (read_ahead := getattr(self._dataset, "_read_ahead", None)) is not None:
                read_ahead(ahead)


def open_lanes(recipe: Recipe, worker: WorkerInfo, seed: Seed) -> Lanes | None:
    if recipe.kind is SourceKind.SHARDS:
        awaits = reading_awaits(recipe.kind, recipe.dataset)
        return Lanes(lambda job: ShardLane(job, worker, awaits), seed)
    if recipe.kind is SourceKind.ITERABLE:
        return Lanes(
            lambda job: IterableLane(job, worker, seed is not None, recipe.like_torch), seed
        )
    return None


def reseeding(seed: Seed, job: Job) -> Callable[[], None]:
    return lambda: None if seed is None else seed(job)


def bad_samples_of(recipe: Recipe, fetched: Fetched, observer: Observer | None) -> BadSamples:
    bad_samples, unread = BadSamples(recipe, fetched.job, observer), fetched.unread
    bad_samples.size = fetched.size
    if fetched.failure is not None:
        bad_samples.give_up(0, fetched.failure)
    elif unread and recipe.on_error == "raise":
        bad_samples.give_up(0, Failure.of_all(list(unread.values())))
    else:
        for place, failure in unread.items():
            bad_samples.fail(place, failure)
    return bad_samples


def new_builder(recipe: Recipe, job: Job, arena: Arena) -> BatchBuilder:
    function = Collator() if recipe.collate is collate else recipe.collate
    return BatchBuilder(len(job.indices), function if recipe.batched else None, arena)


def unmade(bad_samples: BadSamples, report: Any) -> Result:
    """The result of a job that has no batch."""
    if bad_samples.hopeless:
        return Result(None, bad_samples.failures[min(bad_samples.failures)], report)
    return Result(None, None, report, 0, bad_samples.bad)


def finish(recipe: Recipe, builder: BatchBuilder, bad_samples: BadSamples, report: Any) -> Result:
    job, samples = bad_samples.job, builder.samples
    if recipe.serving:
        batches, report = regroup(
            samples,
            bad_samples.failures,
            lambda places: builder.collate([samples[at] for at in places], None),
            by_type=is_built_in(recipe.collate),
        )
        return Result(batches, None, report)
    names, bad = job.indices, bad_samples.bad
    if bad_samples.hopeless or (report is not None and not names):  # A lane that has run out.
        return unmade(bad_samples, report)
    if bad:
        if not (places := bad_samples.places()):
            return unmade(bad_samples, report)
        names = [bad_samples.index(place) for place in places]
        if recipe.read_many is None or not recipe.takes_any_batch:
            samples = [samples[place] for place in places]
    try:
        if bad_samples.observer is not None:
            bad_samples.observer.enter(COLLATING)
        if recipe.batched:
            batch = builder.collate(samples, names)
        else:
            batch = samples[0] if recipe.collate is None else recipe.collate(samples[0])
    except BaseException as error:
        return Result(None, Failure(error, f"while collating {name_samples(job)}"), report)
    return Result(batch, None, report, len(names), bad)


def _not_declared_async(coroutine: CoroutineType[Any, Any, Any]) -> TypeError:
    coroutine.close()
    return TypeError(
        f"the sample is a coroutine ({coroutine.__qualname__}). Declare the __getitem__ or "
        "transform that returns it with `async def`, and await it there."
    )
