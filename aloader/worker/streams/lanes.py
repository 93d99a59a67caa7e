"""The lanes that a worker has open, which turn a lane's job into one that carries its samples.

A lane is kept open from job to job, but that is only a cache: from a job's cursor, any worker can
open it and read on to the job's start. The code is written once, as coroutines. With a sync reader
they never suspend, and are called like functions.
"""

from __future__ import annotations

import abc
import contextlib
import sys
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from aloader import context
from aloader.context import Cursor, Job, WorkerInfo
from aloader.errors import StateError, is_interruption
from aloader.order.lane_pass import LaneCursor, LaneJob, LaneReport
from aloader.wire.failures import Failure
from aloader.worker.observers import READING, Observer
from aloader.worker.streams import checksums

T = TypeVar("T")
END = object()
# Keeps the keys of readers' random generators apart from those of samples.
_READING = 1 << 63


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("the coroutine of sync code was suspended")


class Lane(abc.ABC):
    """A reader's error takes one position in its lane, as a ``Failure`` among the samples."""

    def __init__(self, job: Job, worker: WorkerInfo, awaits: bool) -> None:
        self.job, self.order = job, LaneJob._make(job.cargo)
        self.taken = self.order.cursor.taken
        self._worker, self._awaits = worker, awaits
        self._reader: Any = None
        self._ahead: deque[Any] = deque()
        self._reading = Cursor(worker)
        self.observer = Observer()
        self.final: Any = None
        """Once it has ended, the place from which the next epoch starts, if that matters."""
        self.looks_ahead = 1
        self.digest: bytes | None = None
        """See ``LaneJob.ahead`` and ``LaneReport.digest``."""

    @abc.abstractmethod
    async def take(self, count: int) -> tuple[list[Any], LaneCursor | None]:
        """Up to ``count`` samples, and the cursor after them if there is another."""

    def next_sample(self) -> Any:
        """After a ``take`` that gave a cursor, the sample that it points to."""
        return self._ahead[0]

    async def close(self) -> None:
        reader, self._reader = self._reader, None
        with contextlib.suppress(Exception):  # It may be running on a thread, or object to this.
            if hasattr(reader, "asend"):
                await reader.aclose()
            elif hasattr(reader, "send"):
                reader.close()

    def _draw_for(self, number: int, scope: int) -> None:
        """Give the reader an ``aloader.rng()`` that starts again whenever the reading does."""
        job = Job((), self.job.seed, self.job.epoch, number, _READING + scope)
        self._reading = Cursor(self._worker, job)
        context.cursor.set(self._reading)

    def _failure(self, error: BaseException, where: str) -> Failure:
        task = sys.modules["asyncio"].current_task() if self._awaits else None
        if is_interruption(error) or (task is not None and task.cancelling()):
            raise error
        return Failure(error, where)


class Fetched(NamedTuple):
    job: Job
    """With the samples as its cargo."""
    report: LaneReport | None
    unread: dict[int, Failure]
    """The reader's errors, by their places among the samples."""
    size: int
    """How many samples the batch should have."""
    failure: Failure | None = None
    """Why there will be no batch. Without a report, the lane can't be read at all."""


class Lanes:
    def __init__(
        self, open_lane: Callable[[Job], Lane], seed: Callable[[Job], None] | None
    ) -> None:
        self._open_lane, self._seed = open_lane, seed
        self._open: dict[int, Lane] = {}
        self._ended: dict[int, tuple[int, int, int, int]] = {}

    async def fetch(self, job: Job, observer: Observer | None) -> Fetched:
        """One call at a time for each lane, in the order of the jobs."""
        order: LaneJob = job.cargo
        observer, token = observer or Observer(), context.cursor.set(None)
        try:
            observer.enter(READING)
            samples, cursor, final, digest = await self._read(job, order, observer)
            # In this process no worker can be lost.
            check = None if cursor is None or self._seed is None else self._check(order.lane)
        except BaseException as error:
            await self.close(order.lane)
            return Fetched(job, None, {}, 0, Failure(error, f"while reading lane {order.lane}"))
        finally:
            context.cursor.reset(token)
            observer.leave(READING)
        unread = {at: sample for at, sample in enumerate(samples) if type(sample) is Failure}
        if order.drop_last and len(samples) < len(job.indices) and not unread:
            samples = []
        size = len(job.indices) if order.drop_last else len(samples)
        job = job._replace(indices=job.indices[: len(samples)], cargo=samples)
        report = LaneReport(len(samples), cursor, final, check, digest)
        return Fetched(job, report, unread, size, observer.failure)

    async def close(self, only: int | None = None) -> None:
        for number in list(self._open) if only is None else [only]:
            if (lane := self._open.pop(number, None)) is not None:
                await lane.close()

    def fetch_now(self, job: Job, observer: Observer | None) -> Fetched:
        return run_now(self.fetch(job, observer))

    def close_now(self, only: int | None = None) -> None:
        run_now(self.close(only))

    def _check(self, lane: int) -> int:
        return checksums.of_content(self._open[lane].next_sample())

    async def _read(
        self, job: Job, order: LaneJob, observer: Observer
    ) -> tuple[list[Any], LaneCursor | None, Any, bytes | None]:
        # With the epoch, since jobs that were run ahead of a pass may have guessed another.
        now = order.pass_number, job.epoch, order.cycle
        ended = self._ended.get(order.lane)
        if ended is not None and ended[:3] == now and job.start > ended[3]:
            return [], None, None, None
        lane, replayed = self._open.get(order.lane), False
        if (
            lane is None
            or (lane.order.pass_number, lane.job.epoch, lane.order.cycle) != now
            or lane.taken > job.start
        ):
            if lane is not None:
                await lane.close()
            self._ended.pop(order.lane, None)  # A job that was run ahead may have found less.
            lane = self._open[order.lane] = self._open_lane(job)
            replayed = True
        lane.observer, lane.looks_ahead, size = observer, order.ahead, len(job.indices)
        while True:
            # Skipped batches are seeded as they were, for a reader that uses a global generator.
            start = lane.taken
            if self._seed is not None:
                self._seed(job._replace(start=start))
            context.cursor.set(lane._reading)
            samples, cursor = await lane.take(min(size, job.start - start) or size)
            if cursor is None:
                self._ended[order.lane] = *now, start
                await self.close(order.lane)
            if start == job.start or cursor is None:
                break
            replayed = True
            observer.catching_up()
        samples = samples if start == job.start else []
        if replayed and order.check is not None:
            _require_same(samples, order)
        return samples, cursor, lane.final, lane.digest


def _require_same(samples: list[Any], order: LaneJob) -> None:
    if not samples or checksums.of_content(samples[0]) != order.check:
        raise StateError(
            f"a worker was lost, and lane {order.lane} gave other samples when it was read again, "
            "so the pass can't go on exactly. Have the reader take its randomness from "
            "aloader.rng(), or move that into transform."
        )
