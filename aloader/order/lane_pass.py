"""One pass over a rank's lanes. A state machine with no I/O.

- The lanes take turns. No one knows when a lane will end, so it is asked until it says so, and the
  empty answers are dropped. The batches' order doesn't depend on how far ahead that ran.
- A batch that might be the epoch's last is held until that is known.
- With ``steps``, once all lanes have ended they start again, in a new cycle.
- A job that comes back without word of its lane ends the pass, and moves nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from aloader.context import Job
from aloader.errors import DataError
from aloader.order.feed import Step
from aloader.order.position import Point, Position
from aloader.order.sampler import SamplerPass

_MAX_BARREN_CYCLES = 100


class LaneCursor(NamedTuple):
    taken: int = 0
    """How many of the lane's samples have gone into batches."""
    place: Any = None
    """Where to start reading again. Only the lane's reader knows what it means."""


class LaneJob(NamedTuple):
    """A job's cargo: read the lane's samples at the job's positions."""

    lane: int
    lanes: int
    """Over all ranks."""
    cycle: int
    pass_number: int
    cursor: LaneCursor
    """At or before the job's start, for a worker that doesn't have the lane open there."""
    shuffle: bool
    drop_last: bool
    check: int | None = None
    """What the last job reported of this one's first sample, if that is known."""


class LaneReport(NamedTuple):
    samples: int
    cursor: LaneCursor | None
    """After these samples. None if the lane has no more."""
    final: Any
    """If it has just ended, the place from which its next epoch starts. Usually None."""
    check: int | None
    """A checksum of the next sample, for a worker that has to read the lane again."""


class LaneProgress(NamedTuple):
    """A point's detail. Its offset counts this rank's steps."""

    cycle: int
    turn: int
    cursors: tuple[LaneCursor | None, ...]
    finals: tuple[Any, ...]


class LanePlan(NamedTuple):
    mine: range
    lanes: int
    first_scope: int
    seed: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    steps: int | None


class LanePass(SamplerPass):
    _cycle: int
    _turn: int
    _cursors: list[LaneCursor | None]
    _finals: list[Any]
    _asked: list[int]
    """Where each lane's next job starts."""

    def __init__(self, position: Position, start: Point, plan: LanePlan, ordered: bool) -> None:
        super().__init__(position, start.epoch, iter(()), ordered)
        self.batch_size, self.lanes = plan.batch_size, len(plan.mine)
        self._plan = plan
        self._made = start.offset
        self._outstanding = 0
        self._held: tuple[Step, Any] | None = None
        self._checks: dict[tuple[int, int], int | None] = {}  # By the scope and start of a job.
        self._begin_cycle(start.detail or self._fresh(0))
        self._barren = 0  # Cycles begun since the last batch.
        self._after_last_answer()

    def next_step(self, idle: bool = True) -> Step | None:
        plan, count = self._plan, len(self._cursors)
        if plan.steps is not None and self._made + self._outstanding >= plan.steps:
            return None
        for slot in (turn % count for turn in range(self._turn, self._turn + count)):
            if (cursor := self._cursors[slot]) is None:
                continue
            lane, start = plan.mine[slot], self._asked[slot]
            self._turn, self._asked[slot] = slot + 1, start + plan.batch_size
            self._outstanding += 1
            scope = plan.first_scope + self._cycle * plan.lanes + lane
            check = self._checks.setdefault((scope, start), None)
            how = plan.shuffle, plan.drop_last, check
            cargo = LaneJob(lane, plan.lanes, self._cycle, self.number, cursor, *how)
            indices = range(start, start + plan.batch_size)
            job = Job(indices, plan.seed, self.epoch, start, scope, cargo)
            return Step(job, Point(self.epoch), lane=slot)
        return None

    def hear(self, step: Step, outcome: Any) -> None:
        job, report = step.job, outcome.report
        self._checks.pop((job.scope, job.start), None)
        if step.lane is not None and report is not None and report.check is not None:
            after = job.scope, job.start + len(job.indices)
            if after in self._checks or after[1] == self._asked[step.lane]:
                self._checks[after] = report.check

    def again(self, step: Step) -> Step:
        job = step.job
        cargo = job.cargo._replace(check=self._checks.get((job.scope, job.start)))
        return step._replace(job=job._replace(cargo=cargo))

    def sift(self, step: Step, outcome: Any) -> Iterable[tuple[Step, Any]]:
        self._outstanding -= 1
        if self.exhausted:
            return ()
        report: LaneReport | None = outcome.report
        if report is None:
            due = self._release()
            self.end(outcome.error)
            return due
        assert step.lane is not None
        known = self._cursors[step.lane]
        if known is not None and (report.cursor is None or report.cursor.taken > known.taken):
            self._cursors[step.lane] = report.cursor
        self._finals[step.lane] = report.final or self._finals[step.lane]
        due = []
        if report.samples:
            due = self._release()
            self._made += 1
            self._barren = 0
            progress = LaneProgress(
                self._cycle, step.lane + 1, tuple(self._cursors), tuple(self._finals)
            )
            self._held = step._replace(after=Point(self.epoch, self._made, progress)), outcome
        due += self._after_last_answer()
        if self._plan.steps is not None or self._more_is_certain():
            due += self._release()
        return due

    def _after_last_answer(self) -> list[tuple[Step, Any]]:
        """End the epoch or the cycle, if it is over."""
        steps = self._plan.steps
        ended = not self._outstanding and all(cursor is None for cursor in self._cursors)
        if ended if steps is None else self._made >= steps:
            carried = self._fresh(0, self._finals) if any(self._finals) else None
            due = self._release(Point(self.epoch + 1, 0, carried))
            self.end()
            return due
        # Shuffling deals the shards again for each cycle, so a later one may do better.
        if ended and self._barren < (_MAX_BARREN_CYCLES if self._plan.shuffle else 1):
            self._begin_cycle(self._fresh(self._cycle + 1))
            self._barren += 1
        elif ended:
            self.end(DataError(f"this rank's shards hold no batch, so it can't take {steps} steps"))
        return []

    def _more_is_certain(self) -> bool:
        """A lane that has been read from has a cursor only if it has seen another sample."""
        return not self._plan.drop_last and any(c is not None and c.taken for c in self._cursors)

    def _release(self, after: Point | None = None) -> list[tuple[Step, Any]]:
        if self._held is None:
            return []
        (step, outcome), self._held = self._held, None
        step = step if after is None else step._replace(after=after)
        self.note(step)
        return [(step, outcome)]

    def _fresh(self, cycle: int, places: Iterable[Any] = ()) -> LaneProgress:
        nothing = (None,) * len(self._plan.mine)
        return LaneProgress(cycle, 0, tuple(LaneCursor(0, at) for at in places or nothing), nothing)

    def _begin_cycle(self, progress: LaneProgress) -> None:
        self._cycle, self._turn = progress.cycle, progress.turn
        self._cursors, self._finals = list(progress.cursors), list(progress.finals)
        self._asked = [0 if cursor is None else cursor.taken for cursor in self._cursors]
