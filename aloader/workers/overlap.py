"""Running jobs whose samples overlap: as tasks for async code, and on threads for sync code.

At most ``concurrency`` samples are in flight, taken in order across batch boundaries. Each has
its own task, so its context and its cancellation are its own. A job ends once all its samples
have, with the failure of the first in the batch that failed, so timing never picks the error.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aloader import context
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.context import Cursor, Job, WorkerInfo
from aloader.errors import WorkerTimeout
from aloader.threads import Threads
from aloader.workers import runner
from aloader.workers.failures import Failure
from aloader.workers.lane_readers import LaneReaders
from aloader.workers.recipe import Recipe, is_async, reading_awaits
from aloader.workers.runner import Result

_WHOLE_BATCH = -2
"""In the queue, in the place of a sample: reading a lane, or the call to ``__getitems__``."""


@dataclass(slots=True)
class _Work:
    job: Job
    arena: Arena
    done: Callable[[Result], object]
    progress: Callable[[], None] | None
    builder: BatchBuilder
    read: Any = None
    """The samples before their transform, where they aren't read one by one."""
    report: Any = None
    unfinished: int = 0
    generators: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)


class Overlap:
    def __init__(
        self, recipe: Recipe, worker: WorkerInfo, threads: Threads | None, seed: runner.Seed
    ) -> None:
        """Sync samples run on ``threads``, if any. In the consumer's process, so does collation."""
        self._recipe, self._worker, self._threads, self._seed = recipe, worker, threads, seed
        self._own_loop = seed is not None
        self._queue: deque[tuple[_Work, int]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._server: asyncio.Task[Any] | None = None
        self._read_many = recipe.read_many
        lanes = runner.open_lanes(recipe, worker, seed)
        on_threads = threads is not None and not reading_awaits(recipe.kind, recipe.dataset)
        self._lanes = None if lanes is None else LaneReaders(lanes, on_threads=on_threads)
        self._read = self._caller(getattr(recipe.dataset, "__getitem__", None))
        self._transform = None if recipe.transform is None else self._caller(recipe.transform)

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
        progress: Callable[[], None] | None = None,
    ) -> None:
        """``progress`` is called as each of the job's samples ends."""
        if self._seed is not None:
            self._seed(job)
        work = _Work(job, arena, done, progress, self._new_builder(job, arena), job.cargo)
        whole = self._lanes is not None or self._read_many is not None
        places = [_WHOLE_BATCH] if whole else range(len(job.indices))
        work.unfinished = len(places)
        self._queue.extend((work, place) for place in places)
        self._start_samples()

    def _new_builder(self, job: Job, arena: Arena) -> BatchBuilder:
        builder = runner.new_builder(self._recipe, job, arena)
        builder.staging &= self._own_loop
        return builder

    def _serving(self) -> bool:
        return self._server is not None and not self._server.cancelling()

    def _start_samples(self) -> None:
        while self._queue and self._in_flight < self._recipe.concurrency and self._serving():
            self._in_flight += 1
            task = asyncio.create_task(self._run(*self._queue.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, work: _Work, place: int) -> None:
        cursor = Cursor(self._worker, work.job, max(place, 0), work.generators)
        context.cursor.set(cursor)
        try:
            if place != _WHOLE_BATCH:
                await self._one(work, place)
            elif self._lanes is not None:
                await self._from_lane(work)
            else:
                await self._many(work, cursor)
        except Failure as failure:
            if isinstance(failure.error, KeyboardInterrupt) and not self._own_loop:
                if self._server is not None:
                    self._server.cancel()  # Should the user go on, the jobs are run again.
                raise failure.error from None
            work.failures[place] = failure
        if work.progress is not None:
            work.progress()
        self._in_flight -= 1
        self._start_samples()
        work.unfinished -= 1
        if work.unfinished == 0 and self._serving():
            cursor.place = context.COLLATING
            work.done(await self._finish(work))

    async def _one(self, work: _Work, place: int) -> None:
        try:
            if work.read is None:
                sample = await self._read(work.job.indices[place])
            else:
                sample = work.read[place]
            if self._transform is not None:
                making = self._transform(sample)
                sample = await (making if self._recipe.timeout is None else self._in_time(making))
            work.builder.add(place, sample)
        except BaseException as error:
            raise runner.sample_failure(error, work.job, place) from None

    async def _in_time(self, making: Any) -> Any:
        """An async transform can be cancelled, which spares its worker. A sync one can't."""
        seconds = self._recipe.timeout if is_async(self._recipe.transform) else None
        try:
            async with asyncio.timeout(seconds) as limit:
                return await making
        except TimeoutError as error:
            if limit.expired():
                raise WorkerTimeout(f"the transform took more than {seconds:g} s") from error
            raise

    async def _from_lane(self, work: _Work) -> None:
        assert self._lanes is not None
        work.job, failure, work.report = await self._lanes.fetch(work.job)
        if failure is not None:
            raise failure
        work.read, work.builder = work.job.cargo, self._new_builder(work.job, work.arena)
        self._queue_samples(work)

    async def _many(self, work: _Work, cursor: Cursor) -> None:
        job, read = work.job, self._caller(self._read_many)
        try:
            work.read = runner.check_many(
                self._recipe, await read(list(job.indices)), len(job.indices)
            )
        except BaseException as error:
            failure = runner.many_failure(error, job)
        else:
            if runner.takes_any_batch(self._recipe):
                work.builder.samples = work.read
            else:
                self._queue_samples(work)
            return
        for cursor.place, index in enumerate(job.indices):
            if not self._serving():
                break
            try:
                await read([index])
            except BaseException as error:
                raise runner.sample_failure(error, job, cursor.place) from None
        raise failure

    def _queue_samples(self, work: _Work) -> None:
        count = len(work.job.indices)
        work.unfinished += count
        self._queue.extendleft((work, place) for place in reversed(range(count)))

    async def _finish(self, work: _Work) -> Result:
        if not work.job.indices and not work.failures:
            return Result(None, None, work.report)
        arguments = self._recipe, work.job, work.builder, work.failures, work.report
        if self._own_loop or self._threads is None:
            return runner.finish(*arguments)
        return await self._threads.run(runner.finish, *arguments)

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
