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
from aloader.threads import Threads
from aloader.workers import runner
from aloader.workers.failures import Failure
from aloader.workers.recipe import Recipe, is_async

Done = Callable[[Any, Failure | None], object]
"""Takes a job's batch, or its failure."""
_WHOLE_BATCH = -2
"""In the queue, in the place of a sample: the call to ``__getitems__``."""


@dataclass(slots=True)
class _Work:
    job: Job
    builder: BatchBuilder
    done: Done
    unfinished: int
    read: Any = None
    """What ``__getitems__`` gave."""
    generators: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)


class Overlap:
    def __init__(
        self, recipe: Recipe, worker: WorkerInfo, threads: Threads | None, *, own_loop: bool
    ) -> None:
        """Sync samples run on ``threads``, if any. So does collation, unless it's our own loop."""
        self._recipe, self._worker, self._threads = recipe, worker, threads
        self._own_loop = own_loop
        self._queue: deque[tuple[_Work, int]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_flight = 0
        self._server: asyncio.Task[Any] | None = None
        self._read_many = recipe.read_many
        self._read = self._caller(recipe.dataset.__getitem__)
        self._transform = recipe.transform and self._caller(recipe.transform)

    async def initialise(self) -> None:
        if self._recipe.worker_init is None:
            return
        context.cursor.set(Cursor(self._worker))
        try:
            await self._caller(self._recipe.worker_init)(self._worker.id)
        except BaseException as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            raise Failure(error, "while running worker_init") from None

    async def serve(self) -> None:
        """Run the submitted jobs until cancelled. Those unfinished by then never end."""
        self._server = asyncio.current_task()
        self._start_samples()
        try:
            await asyncio.Event().wait()
        finally:
            self._server = None
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)

    def submit(self, job: Job, arena: Arena, done: Done) -> None:
        builder = runner.new_builder(self._recipe, job, arena)
        builder.staging &= self._own_loop
        places = range(len(job.indices)) if self._read_many is None else [_WHOLE_BATCH]
        work = _Work(job, builder, done, len(places))
        self._queue.extend((work, place) for place in places)
        self._start_samples()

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
            await (self._many(work, cursor) if place == _WHOLE_BATCH else self._one(work, place))
        except Failure as failure:
            work.failures[place] = failure
        self._in_flight -= 1
        self._start_samples()
        work.unfinished -= 1
        if work.unfinished == 0 and self._serving():
            cursor.place = context.COLLATING
            await self._finish(work)

    async def _one(self, work: _Work, place: int) -> None:
        try:
            if self._read_many is None:
                sample = await self._read(work.job.indices[place])
            else:
                sample = work.read[place]
            if self._transform is not None:
                sample = await self._transform(sample)
            work.builder.add(place, sample)
        except BaseException as error:
            raise runner.sample_failure(error, work.job, place) from None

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
                work.unfinished += len(job.indices)
                self._queue.extendleft((work, place) for place in reversed(range(len(job.indices))))
            return
        for cursor.place, index in enumerate(job.indices):
            if not self._serving():
                break
            try:
                await read([index])
            except BaseException as error:
                raise runner.sample_failure(error, job, cursor.place) from None
        raise failure

    async def _finish(self, work: _Work) -> None:
        batch, failure = None, None
        try:
            if work.failures:
                raise work.failures[min(work.failures)]
            if self._own_loop or self._threads is None:
                batch = runner.finish(self._recipe, work.job, work.builder)
            else:
                batch = await self._threads.run(runner.finish, self._recipe, work.job, work.builder)
        except Failure as error:
            failure = error
        work.done(batch, failure)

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
