"""Running a bundle: several jobs that came in one message, and whose batches leave in one.

Each batch, bad sample and error is what its job would have given alone. The reply may leave out the
last jobs, which the parent then sends again one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from aloader import context
from aloader.batch.columns import sample_in
from aloader.batch.layout import Arena
from aloader.batch.stacking import Misfit
from aloader.batch.tape import Tape
from aloader.context import Cursor, Job, WorkerInfo
from aloader.wire.messages import BUNDLE_SECONDS, Bundled, JobReply
from aloader.wire.recipe import Recipe
from aloader.worker import system
from aloader.worker.read import Made, Result
from aloader.worker.seeding import Seeder
from aloader.worker.serial_runner import SerialRunner
from aloader.worker.stopwatch import COLLATE, Stopwatch

# Batches were small when the bundle was made. If they have grown, it ends at this many bytes.
_MOST_BYTES = 8 << 20
_TURN = 0.0004  # Seconds of work, after which another thread may have this CPU.


class BundleRunner:
    def __init__(
        self,
        recipe: Recipe,
        worker: WorkerInfo,
        runner: SerialRunner,
        seeder: Seeder,
        stopwatch: Stopwatch,
        pack: Callable[[Job, Result, Arena], JobReply],
    ) -> None:
        self._recipe, self._worker, self._runner = recipe, worker, runner
        self._seeder, self._stopwatch, self._pack = seeder, stopwatch, pack
        self._tapes = recipe.collates_plainly and not runner.reader.reads_batches
        self._heap: np.ndarray | None = None
        self._turn_ends = 0.0

    def run(self, jobs: Sequence[Job]) -> Bundled:
        deadline, tape = perf_counter() + BUNDLE_SECONDS, Tape()
        # Not the slab, which may be replaced as it grows, or turn out not to be had.
        heap = Arena(self._heap, lambda size: np.empty(2 * size, np.uint8))
        self._seeder.begin_bundle()
        sizes, made = self._record(jobs, tape, deadline) if self._tapes else ([], None)
        parts: list[tuple[Any, ...]] = []
        for job in jobs[len(sizes) :]:
            is_full = perf_counter() > deadline or heap.used > _MOST_BYTES
            if is_full and made is None and (sizes or parts):
                break
            # At once, since the user's collate may use the same arrays for the next batch.
            parts.append(self._pack(job, self._runner.run(job, heap, None, made), heap)[:])
            self._stopwatch.mark(COLLATE)
            made = None
            self._give_way()
        self._heap = heap.buffer if heap.used <= _MOST_BYTES else None
        written = None if heap.buffer is None else heap.buffer[: heap.used]
        try:
            if self._seeder.end_bundle():
                return Bundled(tape.joined(sum(sizes)) if sizes else None, sizes, parts, written)
        except Misfit:  # As for an integer that is too large. Alone, its job will name it.
            pass
        return Bundled(None, [], [], None)

    def _record(
        self, jobs: Sequence[Job], tape: Tape, deadline: float
    ) -> tuple[list[int], Made | None]:
        """The sizes of the batches now on the tape, and what has been made of the next job."""
        reader, stopwatch, cursor = self._runner.reader, self._stopwatch, Cursor(self._worker)
        dataset, transform = self._recipe.dataset, self._recipe.transform
        sizes: list[int] = []
        stopwatch.start()
        transform = None if transform is None else stopwatch.timed(transform)
        token = context.cursor.set(cursor)
        try:
            for job in jobs:
                if not job.indices or (sizes and perf_counter() > deadline):
                    break
                reader.enter(job)
                cursor.job, cursor.place, cursor.generators = job, 0, {}
                places, error = enumerate(job.indices), None
                odd: tuple[Any, ...] = ()
                try:
                    if not sizes:
                        first = dataset[next(places)[1]]
                        first = first if transform is None else transform(first)
                        odd = () if tape.begin(first, cursor) else (first,)
                    odd = odd or tape.record(places, dataset, transform, cursor)
                except BaseException as raised:
                    error = raised
                if odd or error is not None:
                    return sizes, _unwound(tape, sum(sizes), cursor, odd, error)
                reader.leave()
                sizes.append(len(job.indices))
                self._give_way()
        finally:
            context.cursor.reset(token)
            stopwatch.mark_samples(sum(sizes), 0.0)
        return sizes, None

    def _give_way(self) -> None:
        """On busy CPUs the consumer's loop would otherwise wait for the system's next tick.

        A long pause earns a longer turn, so that a busy neighbour can't starve this worker.
        """
        if (began := perf_counter()) > self._turn_ends:
            system.give_way()
            now = perf_counter()
            self._turn_ends = now + max(_TURN, (now - began) / 4)


def _unwound(
    tape: Tape, start: int, cursor: Cursor, odd: tuple[Any, ...], error: BaseException | None
) -> Made:
    """Take a job's samples off the tape again, so that none has to be read twice."""
    made, count = Made(cursor.generators), cursor.place
    columns = tape.take(start, count)
    made.samples.update((place, sample_in(columns, place)) for place in range(count))
    made.samples[count] = odd[0] if odd else None
    if error is not None:
        made.errors[count] = error
    return made
