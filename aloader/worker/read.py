"""The steps of one job: read its batch or its samples, transform them, and collate them.

Both runners take these steps, and differ only in where and when. The code is written once, as
coroutines. Under the serial runner they never suspend, and are called like functions. Whatever the
user's code raises ends up as a ``Failure``.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from types import CoroutineType
from typing import Any, NamedTuple, Protocol

import numpy as np

from aloader import context
from aloader.batch.collation import Collator, collate
from aloader.batch.copying import IMMUTABLE
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.datasets.columns import Columns
from aloader.datasets.protocol import Indexed, Out, Singly, batch_reader_of
from aloader.datasets.sources import SourceKind, is_async, reading_awaits
from aloader.wire.failures import Failure, name_samples
from aloader.wire.recipe import Recipe, is_built_in
from aloader.worker.bad_samples import BadSamples
from aloader.worker.held_generators import HeldGenerators
from aloader.worker.observers import COLLATING, Observer
from aloader.worker.regroup import regroup
from aloader.worker.stopwatch import READ, Stopwatch
from aloader.worker.streams.iterable_lane import IterableLane
from aloader.worker.streams.lanes import Fetched, Lanes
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


@dataclass(slots=True)
class Made:
    """Samples of a job that have been read and transformed already, by place."""

    generators: dict[int, Any]
    samples: dict[int, Any] = field(default_factory=dict)
    """With None where there is an error."""
    errors: dict[int, BaseException] = field(default_factory=dict)

    def __getitem__(self, place: int) -> Any:
        if place in self.errors:
            raise self.errors.pop(place)
        return self.samples[place]


@dataclass(slots=True)
class Work:
    """A job in progress."""

    job: Job
    arena: Arena
    bad_samples: BadSamples
    builder: BatchBuilder
    fetched: Any
    """The samples before their transform, by place. None where each is read singly."""
    report: Any = None
    generators: dict[int, Any] = field(default_factory=dict)
    seeded: bool = False


class LaneSource(Protocol):
    async def fetch(self, job: Job, observer: Observer | None) -> Fetched: ...


class JobReader:
    def __init__(
        self,
        recipe: Recipe,
        worker: WorkerInfo,
        seed: Seed,
        stopwatch: Stopwatch,
        lanes: LaneSource | None,
        awaitable: Callable[[Any, bool], Callable[[Any], Awaitable[Any]]],
        going_on: Callable[[], bool] = lambda: True,
    ) -> None:
        """``awaitable`` wraps a function of the user's, so that it runs where the runner wants.

        It is also told whether the result is still needed when other samples have had their turn.
        """
        self._recipe, self._worker, self._stopwatch = recipe, worker, stopwatch
        self._seed, self._own_process = seed or (lambda job: None), seed is not None
        self._lanes, self._awaitable, self._going_on = lanes, awaitable, going_on
        self._serial = recipe.runs_in_turn
        self._announced: Sequence[int] = ()
        waits = is_async(recipe.transform) or recipe.on_threads
        self._getitem = awaitable(getattr(recipe.dataset, "__getitem__", None), waits)
        self._getitems = recipe.read_many and awaitable(recipe.read_many, True)
        by_sample = reading_awaits(recipe.kind, recipe.dataset)
        read_batch = None if by_sample else batch_reader_of(recipe.dataset)
        self._read_batch = read_batch and awaitable(lambda given: read_batch(*given), False)
        self.may_read_batches = bool(lanes or self._getitems or self._read_batch)
        # Threads were asked for because reads wait, and the batch reader would wait for each.
        self.reads_batches = self.may_read_batches
        """Whether a job must start with ``read_batch``. Without, all its places are to be made."""
        if recipe.on_threads:
            self.reads_batches = bool(lanes or self._getitems)
        self._copies = _builder_copies(recipe)
        self._held = HeldGenerators(recipe, self._own_process)

    async def initialise(self) -> Failure | None:
        token = context.cursor.set(Cursor(self._worker))
        try:
            if self._recipe.worker_init is not None:
                await self._awaitable(self._recipe.worker_init, False)(self._worker.id)
        except BaseException as error:
            return Failure(error, "while running worker_init")
        finally:
            context.cursor.reset(token)
        return None

    def begin(self, job: Job, arena: Arena, observer: Observer | None) -> Work:
        self._prepare(job)
        bad_samples = BadSamples(self._recipe, job, observer)
        return Work(job, arena, bad_samples, self._new_builder(job, arena), job.cargo)

    def enter(self, job: Job) -> None:
        """For a caller that makes the samples itself. It ends with ``leave`` or ``take_over``."""
        self._prepare(job)
        self._held.enter(job)

    def leave(self) -> None:
        self._held.leave()

    def take_over(self, job: Job, arena: Arena, made: Made) -> Work:
        """``begin``, for a job that was entered."""
        bad_samples, builder = BadSamples(self._recipe, job, None), self._new_builder(job, arena)
        return Work(job, arena, bad_samples, builder, None, None, made.generators, seeded=True)

    def source_of(self, work: Work) -> Callable[[int], Any]:
        """From a place to its sample before the transform, to call on another thread."""
        self._seed_held(work)
        dataset, indices = self._recipe.dataset, work.job.indices
        if work.fetched is not None:
            return work.fetched.__getitem__  # type: ignore[no-any-return]
        return lambda place: dataset[indices[place]]

    def _prepare(self, job: Job) -> None:
        if job.ahead and job.ahead != self._announced:
            self._announced = job.ahead
            if isinstance(self._recipe.dataset, Indexed):
                token = context.cursor.set(Cursor(self._worker, job))
                try:
                    self._recipe.dataset.read_ahead(job.ahead)
                finally:
                    context.cursor.reset(token)
        if self._lanes is None:  # A lane seeds each of its reads itself.
            self._seed(job)

    async def read_batch(self, work: Work, cursor: Cursor) -> Sequence[int]:
        """Read the samples together. The result is the places that ``make_samples`` must make."""
        recipe, job, began, is_ready = self._recipe, work.job, perf_counter(), False
        if self._lanes is None:
            self._seed_held(work)
        if self._lanes is not None:
            self._take_lane(work, await self._lanes.fetch(job, work.bad_samples.observer))
            cursor.job = work.job
        elif self._getitems is not None:
            again = functools.partial(self._seed_again, job)
            reading = work.bad_samples.read_many(self._getitems, cursor, again, self._going_on)
            work.fetched, is_ready = await reading, recipe.takes_any_batch
        elif self._read_batch is not None and job.retry is None:  # A retry watches each sample.
            plain = recipe.transform is None and is_built_in(recipe.collate)
            # A user's function never sees the slab, since it could keep a part of it.
            out = Out(range(len(job.indices)), work.arena.allocate if plain else np.empty)
            again = functools.partial(self._seed_again, job)
            work.fetched = await work.bad_samples.read_batch(self._read_batch, out, cursor, again)
            is_ready = plain and type(work.fetched) in (Columns, list, np.ndarray)
        self._stopwatch.ended(READ, began)
        if is_ready or work.bad_samples.hopeless:
            work.builder.samples = work.fetched
            return ()
        places, unread = range(len(work.job.indices)), work.bad_samples.failures
        return [place for place in places if place not in unread] if unread else places

    async def make_samples(
        self,
        work: Work,
        cursor: Cursor,
        places: Sequence[int],
        transform: Any,
        made: Made | None = None,
    ) -> None:
        """Read and transform these samples in turn, and then replace the bad ones among them.

        ``made`` has the first of them.
        """
        bad_samples, stopwatch = work.bad_samples, self._stopwatch
        self._seed_held(work)
        transform = None if transform is None else stopwatch.timed(transform)
        staging, rest = 0.0, places
        if made is not None:
            staging = await self._make(work, cursor, places[: len(made.samples)], None, made)
            rest = () if bad_samples.hopeless else places[len(made.samples) :]
        staging += await self._make(work, cursor, rest, transform, work.fetched)
        if bad_samples.failures:
            for place in places:
                while self._going_on() and bad_samples.choose_spare(place, cursor):
                    staging += await self._make(work, cursor, [place], transform, None)
        stopwatch.mark_samples(len(places), staging)

    def finish(self, work: Work) -> Result:
        recipe, builder, bad_samples = self._recipe, work.builder, work.bad_samples
        job, samples, report = work.job, builder.samples, work.report
        if bad_samples.failures or bad_samples.bad or recipe.serving:
            builder.spill()
        if recipe.serving:
            batches, report = regroup(
                samples,
                bad_samples.failures,
                lambda places: builder.collate([samples[at] for at in places], None),
                by_type=is_built_in(recipe.collate),
            )
            return Result(batches, None, report)
        if bad_samples.hopeless:
            return Result(None, bad_samples.failures[min(bad_samples.failures)], report)
        names, bad = job.indices, bad_samples.bad
        if bad:
            places = bad_samples.places()
            names = [bad_samples.indices[place] for place in places]
            if self._getitems is None or not recipe.takes_any_batch:
                samples = [samples[place] for place in places]
        if not names and (bad or report is not None):  # All are bad, or a lane has run out.
            return Result(None, None, report, 0, bad)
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

    def end(self, work: Work) -> None:
        """After ``finish``, or in its place."""
        if work.seeded:
            self._held.leave()

    def _seed_held(self, work: Work) -> None:
        """Not in ``begin``: an earlier job may still be in the queue, or a lane yet to be read."""
        if not work.seeded:
            self._held.enter(work.job)
            work.seeded = True

    def _seed_again(self, job: Job) -> None:
        self._seed(job)
        self._held.seed(job)

    async def _make(
        self, work: Work, cursor: Cursor, places: Sequence[int], transform: Any, fetched: Any
    ) -> float:
        """The result is the seconds that went to writing samples into the batch."""
        bad_samples, builder, serial = work.bad_samples, work.builder, self._serial
        dataset, indices, samples = self._recipe.dataset, bad_samples.indices, builder.samples
        add_quickly = builder.add_quickly
        lazy = not serial and type(fetched) is Singly  # Reading these runs the user's code.
        later = self._awaitable(fetched.__getitem__, True) if lazy else None
        direct, observed, staging = serial and not self._getitems, bad_samples.observer, 0.0
        for place in places:
            cursor.place = place
            try:
                if observed:
                    bad_samples.enter(place)
                if fetched is not None:
                    sample = await later(place) if later else fetched[place]
                else:
                    sample = dataset[indices[place]] if direct else await self._read(indices[place])
                if transform is not None:
                    sample = transform(sample) if serial else await transform(sample)
                if add_quickly is not None and add_quickly(place, sample):
                    pass
                elif type(sample) is CoroutineType:
                    raise _not_declared_async(sample)
                elif builder.staging:
                    began = perf_counter()
                    builder.add(place, sample)
                    del sample  # So that the next one is made in the same memory, still in cache.
                    staging += perf_counter() - began
                    add_quickly = builder.add_quickly
                elif builder.add_quickly or (builder.copies and type(sample) not in IMMUTABLE):
                    builder.add(place, sample)
                else:
                    samples[place] = sample
            except BaseException as error:
                bad_samples.fail(place, error)
                if bad_samples.hopeless:
                    bad_samples.leave(place)
                    break
            if observed:
                bad_samples.leave(place)
        return staging

    async def _read(self, index: Any) -> Any:
        began, many = perf_counter(), self._getitems
        sample = await self._getitem(index) if many is None else (await many([index]))[0]
        self._stopwatch.ended(READ, began)
        return sample

    def _take_lane(self, work: Work, fetched: Fetched) -> None:
        """A lane's job becomes one that carries its samples, and the reader's errors among them."""
        job, observer = fetched.job, work.bad_samples.observer
        work.job, work.report, work.fetched = job, fetched.report, job.cargo
        work.builder = self._new_builder(job, work.arena)
        bad_samples = work.bad_samples = BadSamples(self._recipe, job, observer)
        bad_samples.size = fetched.size
        if fetched.failure is not None:
            bad_samples.give_up(0, fetched.failure)
        elif fetched.unread:  # Whatever on_error says, since more than one sample is lost.
            bad_samples.give_up(0, Failure.of_all(list(fetched.unread.values())))

    def _new_builder(self, job: Job, arena: Arena) -> BatchBuilder:
        recipe = self._recipe
        function = Collator() if recipe.collate is collate else recipe.collate
        function = function if recipe.batched else None
        builder = BatchBuilder(len(job.indices), function, arena, self._copies)
        builder.staging &= self._serial or self._own_process  # Never on the consumer's loop.
        return builder


def _builder_copies(recipe: Recipe) -> bool:
    """Whether a sample that is waiting for its batch could be changed by the making of another."""
    if not recipe.batched or recipe.on_threads:  # A thread copies what it has made.
        return False
    if recipe.transform is None and (recipe.kind is not SourceKind.INDEXED or recipe.read_many):
        return False  # The samples were all there before the first was added.
    # A function of the user's gets the samples themselves, as in torch.
    torchs = getattr(sys.modules.get("torch.utils.data"), "default_collate", collate)
    return isinstance(recipe.collate, Collator) or any(
        recipe.collate is f for f in (collate, torchs)
    )


def open_lanes(recipe: Recipe, worker: WorkerInfo, seed: Seed) -> Lanes | None:
    if recipe.kind is SourceKind.SHARDS:
        awaits = reading_awaits(recipe.kind, recipe.dataset)
        return Lanes(lambda job: ShardLane(job, worker, awaits), seed)
    if recipe.kind is SourceKind.ITERABLE:
        own_process = seed is not None
        return Lanes(lambda job: IterableLane(job, worker, own_process, recipe.like_torch), seed)
    return None


def _not_declared_async(coroutine: CoroutineType[Any, Any, Any]) -> TypeError:
    coroutine.close()
    return TypeError(
        f"the sample is a coroutine ({coroutine.__qualname__}). Declare the __getitem__ or "
        "transform that returns it with `async def`, and await it there."
    )
