"""Running jobs whose samples overlap: as tasks for async code, and on threads for sync code.

At most ``concurrency`` samples are in flight, taken in order across batch boundaries. Each has
its own task, so its context and its cancellation are its own. A job ends once all its samples
have, with the failure of the first in the batch that failed, so timing never picks the error.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from aloader import context
from aloader._util.threads import ThreadPool
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.datasets.sources import is_async, reading_awaits
from aloader.errors import WorkerTimeout, is_interruption
from aloader.wire.failures import Failure
from aloader.wire.recipe import Recipe
from aloader.worker import serial_runner
from aloader.worker.bad_samples import BadSamples
from aloader.worker.observers import Observer
from aloader.worker.serial_runner import Result
from aloader.worker.stopwatch import COLLATE, READ, TRANSFORM, OverlapStopwatch
from aloader.worker.streams.lane_tasks import LaneReaders

_WHOLE_BATCH = -2
"""In the queue, in the place of a sample: reading a lane, or the call to ``__getitems__``."""


@dataclass(slots=True)
class _Work:
    bad_samples: BadSamples
    arena: Arena
    done: Callable[[Result], object]
    builder: BatchBuilder
    read: Any = None
    """The samples before their transform, where they aren't read one by one."""
    report: Any = None
    unfinished: int = 0
    generators: dict[int, Any] = field(default_factory=dict)


class ConcurrentRunner:
    def __init__(
        self,
        recipe: Recipe,
        worker: WorkerInfo,
        threads: ThreadPool | None,
        seed: serial_runner.Seed,
    ) -> None:
        """Sync samples run on ``threads``, if any. In the consumer's process, so does collation."""
        self.stopwatch = OverlapStopwatch(recipe.shortest_lap)
        self._recipe, self._worker, self._threads, self._seed = recipe, worker, threads, seed
        self._own_loop = seed is not None
        self._queue: deque[tuple[_Work, int]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = self._jobs = 0
        self._limit = recipe.concurrency
        self._server: asyncio.Task[Any] | None = None
        self._hints = serial_runner.BlockHints(recipe)
        self._read_many = None if recipe.read_many is None else self._caller(recipe.read_many)
        lanes = serial_runner.open_lanes(recipe, worker, seed)
        on_threads = threads is not None and not reading_awaits(recipe.kind, recipe.dataset)
        self._lanes = None if lanes is None else LaneReaders(lanes, on_threads=on_threads)
        self._read = self._caller(getattr(recipe.dataset, "__getitem__", None))
        self._transform = None if recipe.transform is None else self._caller(recipe.transform)
        # A batcher cancels an async transform, which spares its worker. A sync one can't be.
        self._patience = recipe.timeout if recipe.serving and is_async(recipe.transform) else None

    async def initialise(self) -> Failure | None:
        context.cursor.set(Cursor(self._worker))
        try:
            if self._recipe.worker_init is not None:
                await self._caller(self._recipe.worker_init)(self._worker.id)
        except BaseException as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return Failure(error, "while running worker_init")
        return None

    async def serve(self) -> None:
        """Run the submitted jobs until cancelled. Those unfinished by then never end."""
        self._server = asyncio.current_task()
        self._start_samples()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            self._server = None
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
            if self._lanes is not None:
                await self._lanes.close()
            raise

    def submit(
        self,
        job: Job,
        arena: Arena,
        done: Callable[[Result], object],
        observer: Observer | None = None,
    ) -> None:
        if not self._jobs:
            self.stopwatch.start()
        self._jobs += 1
        if job.ahead:
            self._hints.announce(job.ahead)
        if self._seed is not None:
            self._seed(job)
        # A job that is to run serially has the worker to itself.
        self._limit = 1 if observer is not None and observer.serial else self._recipe.concurrency
        bad_samples = BadSamples(self._recipe, job, observer)
        work = _Work(bad_samples, arena, done, self._new_builder(job, arena), job.cargo)
        whole = self._lanes is not None or self._read_many is not None
        self._add(work, [_WHOLE_BATCH] if whole else range(len(job.indices)))
        self._start_samples()

    def _add(self, work: _Work, places: Sequence[int], *, first: bool = False) -> None:
        work.unfinished += len(places)
        if first:
            self._queue.extendleft((work, place) for place in reversed(places))
        else:
            self._queue.extend((work, place) for place in places)

    def _new_builder(self, job: Job, arena: Arena) -> BatchBuilder:
        builder = serial_runner.new_builder(self._recipe, job, arena)
        builder.staging &= self._own_loop
        return builder

    def _serving(self) -> bool:
        return self._server is not None and not self._server.cancelling()

    def _start_samples(self) -> None:
        while self._queue and self._in_flight < self._limit and self._serving():
            self._in_flight += 1
            task = asyncio.create_task(self._run(*self._queue.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, work: _Work, place: int) -> None:
        cursor = Cursor(self._worker, work.bad_samples.job, max(place, 0), work.generators)
        context.cursor.set(cursor)
        if place == _WHOLE_BATCH:
            await self._read_all(work, cursor)
        else:
            make = functools.partial(self._one, work)
            await work.bad_samples.attempt(place, make)
            if place in work.bad_samples.failures:
                make = functools.partial(self._one, work, spare=True)
                await work.bad_samples.replace(place, cursor, make, self._serving)
        if work.bad_samples.failures and not self._own_loop:
            self._pass_on_ctrl_c(work.bad_samples.failures.values())
        self._in_flight -= 1
        self._start_samples()
        work.unfinished -= 1
        if work.unfinished == 0 and self._serving():
            cursor.place = context.COLLATING
            arguments = self._recipe, work.builder, work.bad_samples, work.report
            if self._own_loop or self._threads is None:
                work.done(serial_runner.finish(*arguments))
            else:
                work.done(await self._threads.run(serial_runner.finish, *arguments))
            self._jobs -= 1

    def _pass_on_ctrl_c(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            if is_interruption(failure.error) and self._serving():
                assert self._server is not None
                self._server.cancel()  # Should the user go on, the jobs are run again.
                raise failure.error from None

    async def _one(self, work: _Work, place: int, spare: bool = False) -> None:
        now = perf_counter()
        if work.read is None or spare:
            index = work.bad_samples.index(place)
            if self._read_many is None:
                sample = await self._read(index)
            else:
                sample = (await self._read_many([index]))[0]
            now = self.stopwatch.ended(READ, now)
        else:
            sample = work.read[place]
        if self._transform is not None:
            making = self._transform(sample)
            sample = await (making if self._patience is None else self._in_time(making))
            self.stopwatch.ended(TRANSFORM, now)
        work.builder.add(place, sample)
        if work.builder.staging:
            self.stopwatch.mark(COLLATE)

    async def _in_time(self, making: Any) -> Any:
        try:
            async with asyncio.timeout(self._patience) as limit:
                return await making
        except TimeoutError as error:
            if limit.expired():
                raise WorkerTimeout(f"the transform took more than {self._patience:g} s") from error
            raise

    async def _read_all(self, work: _Work, cursor: Cursor) -> None:
        began, job, observer = perf_counter(), work.bad_samples.job, work.bad_samples.observer
        if self._lanes is not None:
            fetched = await self._lanes.fetch(job, observer)
            job, work.report, work.read = fetched.job, fetched.report, fetched.job.cargo
            work.bad_samples = serial_runner.bad_samples_of(self._recipe, fetched, observer)
            work.builder = self._new_builder(job, work.arena)
        else:
            assert self._read_many is not None
            again = serial_runner.reseeding(self._seed, job)
            work.read = await work.bad_samples.read_many(
                self._read_many, cursor, again, self._serving
            )
        self.stopwatch.ended(READ, began)
        if self._lanes is None and self._recipe.takes_any_batch:
            work.builder.samples = work.read
        elif not work.bad_samples.hopeless:
            unread = work.bad_samples.failures
            self._add(work, [at for at in range(len(job.indices)) if at not in unread], first=True)

    def _caller(self, function: Any) -> Callable[[Any], Any]:
        """``function`` as something to await, run where its kind of code belongs."""
        if is_async(function):
            return function  # type: ignore[no-any-return]
        threads = self._threads

        async def call(argument: Any) -> Any:
            result = (
                function(argument) if threads is None else await threads.run(function, argument)
            )
            return await result if inspect.iscoroutine(result) else result

        return call
