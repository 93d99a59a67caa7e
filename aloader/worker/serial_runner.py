"""Running one job from start to finish on the calling thread, for sync code at concurrency 1."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from aloader import context
from aloader.batch.layout import Arena
from aloader.context import Cursor, Job, WorkerInfo
from aloader.wire.failures import Failure
from aloader.wire.recipe import Recipe
from aloader.worker.observers import Observer
from aloader.worker.read import JobReader, Made, Result, Seed, open_lanes
from aloader.worker.stopwatch import Stopwatch
from aloader.worker.streams.lanes import run_now


class SerialRunner:
    def __init__(
        self, recipe: Recipe, worker: WorkerInfo, seed: Seed, stopwatch: Stopwatch
    ) -> None:
        self._transform, self._worker, self._stopwatch = recipe.transform, worker, stopwatch
        self._lanes = open_lanes(recipe, worker, seed)
        self.reader = JobReader(recipe, worker, seed, stopwatch, self._lanes, _called_here)

    def initialise(self) -> Failure | None:
        return run_now(self.reader.initialise())

    def run(
        self, job: Job, arena: Arena, observer: Observer | None = None, made: Made | None = None
    ) -> Result:
        """With ``made``, the job has been entered, and has those samples already."""
        self._stopwatch.start()
        reader = self.reader
        work = reader.take_over(job, arena, made) if made else reader.begin(job, arena, observer)
        cursor = Cursor(self._worker, job, 0, work.generators)
        token = context.cursor.set(cursor)
        try:
            places = range(len(job.indices))
            todo = run_now(reader.read_batch(work, cursor)) if reader.reads_batches else places
            if todo:
                run_now(reader.make_samples(work, cursor, todo, self._transform, made))
            cursor.place = context.COLLATING
            return reader.finish(work)
        finally:
            reader.end(work)
            context.cursor.reset(token)

    def close(self) -> None:
        if self._lanes is not None:
            self._lanes.close_now()


def _called_here(function: Any, refills: bool) -> Callable[[Any], Awaitable[Any]]:
    async def call(argument: Any) -> Any:
        return function(argument)

    return call
