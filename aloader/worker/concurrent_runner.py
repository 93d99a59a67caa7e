"""Running jobs whose samples overlap: as tasks for async code, and on threads for sync code.

At most ``concurrency`` samples are in flight, taken in order across batch boundaries. Each has
its own task, so its context and its cancellation are its own, unless a thread takes the whole job.
A job ends once all its samples have, with the failure of the first in the batch that failed, so
timing never picks the error.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aloader import context
from aloader._util.threads import ThreadPool
from aloader.batch.copying import snapshot
from aloader.batch.layout import Arena
from aloader.context import Cursor, Job, WorkerInfo
from aloader.datasets.sources import is_async, reading_awaits
from aloader.errors import WorkerTimeout, is_interruption
from aloader.wire.failures import Failure
from aloader.wire.recipe import Recipe
from aloader.worker.observers import Observer
from aloader.worker.read import JobReader, Result, Seed, Work, open_lanes
from aloader.worker.stopwatch import ConcurrentStopwatch
from aloader.worker.streams.lane_tasks import LaneTasks
from aloader.worker.whole_jobs import PATIENCE, Pace, WholeJob, is_quick

_WHOLE_BATCH = -2
"""In the queue, in the place of a sample: reading the job's samples together."""


@dataclass(slots=True)
class _Submitted:
    work: Work
    done: Callable[[Result], object]
    whole: bool
    """Whether one thread is to try all its samples."""
    unfinished: int = 0


class ConcurrentRunner:
    def __init__(
        self, recipe: Recipe, worker: WorkerInfo, threads: ThreadPool | None, seed: Seed
    ) -> None:
        """Sync samples run on ``threads``, if any. In the consumer's process, so does collation."""
        self.stopwatch = ConcurrentStopwatch(recipe.shortest_lap)
        self._recipe, self._worker, self._threads = recipe, worker, threads
        self._own_loop = seed is not None
        self._queue: deque[tuple[_Submitted, int]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = self._jobs = 0
        self._limit = recipe.concurrency
        self._server: asyncio.Task[Any] | None = None
        lanes = open_lanes(recipe, worker, seed)
        on_threads = threads is not None and not reading_awaits(recipe.kind, recipe.dataset)
        self._lanes = None if lanes is None else LaneTasks(lanes, on_threads=on_threads)
        self._reader = JobReader(
            recipe, worker, seed, self.stopwatch, self._lanes, self._awaitable, self._serving
        )
        # A batcher's items belong to different callers, so none should wait for another.
        self._pace = Pace() if recipe.on_threads and not recipe.serving else None
        self._transform = None
        if recipe.transform is not None:
            self._transform = self._awaitable(recipe.transform, threads is not None)
        # A batcher cancels an async transform, which spares its worker. A sync one can't be.
        if recipe.timeout is not None and recipe.serving and is_async(recipe.transform):
            self._transform = functools.partial(_in_time, recipe.transform, recipe.timeout)

    async def initialise(self) -> Failure | None:
        failure, task = await self._reader.initialise(), asyncio.current_task()
        if failure is not None and task is not None and task.cancelling():
            raise failure.error
        return failure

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
        # A job that is to run serially has the worker to itself.
        self._limit = 1 if observer is not None and observer.serial else self._recipe.concurrency
        whole = self._pace is not None and job.retry is None and self._pace.takes_next()
        submitted = _Submitted(self._reader.begin(job, arena, observer), done, whole)
        places = [_WHOLE_BATCH] if whole or self._reader.reads_batches else range(len(job.indices))
        submitted.unfinished = len(places)
        self._queue.extend((submitted, place) for place in places)
        self._start_samples()

    def _serving(self) -> bool:
        return self._server is not None and not self._server.cancelling()

    def _start_samples(self) -> None:
        while self._queue and self._in_flight < self._limit and self._serving():
            self._in_flight += 1
            task = asyncio.create_task(self._run(*self._queue.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, submitted: _Submitted, place: int) -> None:
        reader, work = self._reader, submitted.work
        cursor = Cursor(self._worker, work.job, max(place, 0), work.generators)
        context.cursor.set(cursor)
        if place == _WHOLE_BATCH and submitted.whole:
            await self._run_whole(submitted, cursor)
        elif place == _WHOLE_BATCH:
            self._share_out(submitted, await reader.read_batch(work, cursor))
        else:
            await reader.make_samples(work, cursor, (place,), self._transform)
        if work.bad_samples.failures and not self._own_loop:
            self._pass_on_ctrl_c(work.bad_samples.failures.values())
        self._in_flight -= 1
        self._start_samples()
        submitted.unfinished -= 1
        if submitted.unfinished == 0 and self._serving():
            cursor.place = context.COLLATING
            if self._own_loop or self._threads is None:
                result = reader.finish(work)
            else:
                result = await self._threads.run(reader.finish, work)
            reader.end(work)
            submitted.done(result)
            self._jobs -= 1

    def _share_out(self, submitted: _Submitted, places: Sequence[int]) -> None:
        submitted.unfinished += len(places)
        self._queue.extendleft((submitted, place) for place in reversed(places))

    async def _run_whole(self, submitted: _Submitted, cursor: Cursor) -> None:
        reader, work, pace = self._reader, submitted.work, self._pace
        assert pace is not None and self._threads is not None
        places: Sequence[int] = range(len(work.job.indices))
        quick, began = True, perf_counter()
        if reader.reads_batches:
            places = await reader.read_batch(work, cursor)
        elif reader.may_read_batches and pace.is_steady:
            places = await reader.read_batch(work, cursor)
            quick = is_quick(len(work.job.indices), began)
        if not places:
            return pace.note(quick)
        whole, loop = WholeJob(places, cursor), asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if whole.is_on_time():
                timer = loop.call_later(PATIENCE, look)
            else:
                self._share_out(submitted, whole.take_rest())
                self._start_samples()

        timer = loop.call_later(PATIENCE, look)
        try:
            await self._threads.run(whole.run, reader.source_of(work), self._recipe.transform)
        finally:
            timer.cancel()
            self._share_out(submitted, whole.take_rest())  # If cancelled, that stops the thread.
        self.stopwatch.ended_both(whole.began, whole.transforming)
        pace.note(quick and whole.quick) if whole.is_sync else pace.give_up()
        await reader.make_samples(work, cursor, [*whole.made.samples], self._transform, whole.made)

    def _pass_on_ctrl_c(self, failures: Iterable[Failure]) -> None:
        for failure in failures:
            if is_interruption(failure.error) and self._serving():
                assert self._server is not None
                self._server.cancel()  # Should the user go on, the jobs are run again.
                raise failure.error from None

    def _awaitable(self, function: Any, refills: bool) -> Callable[[Any], Any]:
        """``function`` as something to await, run where its kind of code belongs.

        With ``refills``, its result is copied before any other call can change it.
        """
        threads = None if is_async(function) else self._threads
        if is_async(function) and not refills:
            return function  # type: ignore[no-any-return]

        def call_here(argument: Any) -> Any:
            return snapshot(function(argument)) if refills else function(argument)

        async def call(argument: Any) -> Any:
            if threads is None:
                result = call_here(argument)
            else:
                result = await threads.run(call_here, argument)
            if not inspect.iscoroutine(result):
                return result
            return snapshot(await result) if refills else await result

        return call


async def _in_time(transform: Any, seconds: float, sample: Any) -> Any:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await transform(sample)
    except TimeoutError as error:
        if limit.expired():
            raise WorkerTimeout(f"the transform took more than {seconds:g} s") from error
        raise
