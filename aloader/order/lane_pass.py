"""One pass over a rank's lanes. A state machine with no I/O.

- The lanes take turns. No one knows when a lane will end, so it is asked until it says so, and the
  empty answers are dropped. The batches' order doesn't depend on how far ahead that ran.
- Where order doesn't matter, each worker's lanes take turns among themselves, and one that is still
  busy is passed over.
- A batch that might be the epoch's last is held until that is known. But a lane that is read on
  demand reads nothing ahead, and only a ``probe`` finds its end early.
- With ``steps``, once all lanes have ended they start again, in a new cycle.
- A job that comes back without word of its lane ends the pass, and moves nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from aloader.context import Job
from aloader.errors import DataError, LoaderError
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
    ahead: int = 1
    """Samples to read past the job's own. With fewer left, the lane counts as ended."""


class LaneReport(NamedTuple):
    samples: int
    cursor: LaneCursor | None
    """After these samples. None if the lane has no more."""
    final: Any
    """If it has just ended, the place from which its next epoch starts. Usually None."""
    check: int | None
    """A checksum of the next sample, for a worker that has to read the lane again."""
    digest: bytes | None = None
    """Of all the lane's samples so far, where another lane with the same would be a copy of it."""


class LaneProgress(NamedTuple):
    """A point's detail. Its offset counts this rank's steps."""

    cycle: int
    turn: int
    cursors: tuple[LaneCursor | None, ...]
    finals: tuple[Any, ...]
    changes: Sequence[tuple[int, LaneCursor | None, Any]] = ()
    """Lanes that have moved since. Copying all cursors for each batch would cost too much."""
    moves: int = 0
    """How many of ``changes`` had happened. The list goes on growing."""

    def settled(self) -> LaneProgress:
        cursors, finals = list(self.cursors), list(self.finals)
        for slot, cursor, final in self.changes[: self.moves]:
            cursors[slot], finals[slot] = cursor, final
        return LaneProgress(self.cycle, self.turn, tuple(cursors), tuple(finals))


class LanePlan(NamedTuple):
    mine: range
    lanes: int
    first_scope: int
    seed: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    steps: int | None
    on_demand: bool = False


class LanePass(SamplerPass):
    _cycle: int
    _cursors: list[LaneCursor | None]
    _finals: list[Any]
    _asked: list[int]
    """Where each lane's next job starts."""
    _by_worker: list[tuple[deque[int], deque[int]]]
    """Each worker's lanes in turn, and those of them that have no job."""

    def __init__(self, position: Position, start: Point, plan: LanePlan, ordered: bool) -> None:
        super().__init__(position, start.epoch, iter(()), ordered)
        self.batch_size, self.lanes = plan.batch_size, len(plan.mine)
        self._plan, self._reading = plan, self.number
        self._made = start.offset
        self._outstanding = 0
        self._held: tuple[Step, Any] | None = None
        self._checks: dict[tuple[int, int], int | None] = {}  # By the scope and start of a job.
        self._digests: dict[bytes, int] = {}
        self._begin_cycle(start.detail or self._fresh(0))
        self._barren = 0  # Cycles begun since the last batch.
        self._after_last_answer()

    def next_step(self, idle: bool = True) -> Step | None:
        return self._step_among(self._turns, deque())

    def next_step_for(self, worker: int, workers: int) -> Step | None:
        if not self._by_worker:
            shares = [range(each, len(self._cursors), workers) for each in range(workers)]
            self._by_worker = [(deque(share), deque(share)) for share in shares]
        return self._step_among(*self._by_worker[worker])

    @property
    def at_end(self) -> bool:
        return self._end is not None

    def probe(self) -> Step | None:
        """A step of no samples, which tells whether the last delivered batch ended the epoch."""
        idle = not self._outstanding and self.deliveries == self._taken > 0
        current = self.number == self._position.passes and not self._position.is_chosen
        if not (self._plan.on_demand and idle and current) or self.exhausted:
            return None
        return self._step(0, 0, self._plan.batch_size if self._plan.drop_last else 1)

    def _step_among(self, turns: deque[int], unasked: deque[int]) -> Step | None:
        plan = self._plan
        if plan.steps is not None and self._made + self._outstanding >= plan.steps:
            return None
        while unasked or turns:
            queue = unasked or turns
            if self._cursors[slot := queue.popleft()] is not None:
                if queue is turns:
                    turns.append(slot)
                return self._step(slot, plan.batch_size, int(not plan.on_demand))
        return None

    def _step(self, slot: int, size: int, ahead: int) -> Step:
        plan, cursor, start = self._plan, self._cursors[slot], self._asked[slot]
        assert cursor is not None
        self._asked[slot] += size
        self._busy[slot] += 1
        self._outstanding += 1
        scope = plan.first_scope + self._cycle * plan.lanes + plan.mine[slot]
        how = plan.shuffle, plan.drop_last, self._checks.setdefault((scope, start), None), ahead
        cargo = LaneJob(plan.mine[slot], plan.lanes, self._cycle, self._reading, cursor, *how)
        job = Job(range(start, start + size), plan.seed, self.epoch, start, scope, cargo)
        return Step(job, Point(self.epoch), lane=slot)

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
        slot = step.lane
        assert slot is not None
        if report is None or (
            report.digest and self._digests.setdefault(report.digest, slot) != slot
        ):
            due = self._release()
            self.end(outcome.error if report is None else _same_batches())
            return due
        self._busy[slot] -= 1
        if self._by_worker and not self._busy[slot]:
            self._by_worker[slot % len(self._by_worker)][1].append(slot)
        self._move(slot, report)
        due = []
        if report.samples:
            due = self._release()
            self._made += 1
            self._barren = 0
            progress = self._base._replace(turn=slot + 1, moves=len(self._changes))
            self._held = step._replace(after=Point(self.epoch, self._made, progress)), outcome
        due += self._after_last_answer()
        # A lane that has been read from has a cursor only if it has seen another sample.
        more_is_certain = self._begun and not self._plan.drop_last
        if self._plan.steps is not None or self._plan.on_demand or more_is_certain:
            due += self._release()
        return due

    def _move(self, slot: int, report: LaneReport) -> None:
        known, cursor = self._cursors[slot], report.cursor
        if known is not None and (cursor is None or cursor.taken > known.taken):
            self._cursors[slot] = cursor
            self._open -= cursor is None
            self._begun += (cursor is not None) - bool(known.taken)
        self._finals[slot] = report.final or self._finals[slot]
        self._changes.append((slot, self._cursors[slot], self._finals[slot]))
        if len(self._changes) >= len(self._cursors):
            self._rebase()

    def _rebase(self) -> None:
        self._changes: list[tuple[int, LaneCursor | None, Any]] = []
        cursors, finals = tuple(self._cursors), tuple(self._finals)
        self._base = LaneProgress(self._cycle, 0, cursors, finals, self._changes)

    def _after_last_answer(self) -> list[tuple[Step, Any]]:
        """End the epoch or the cycle, if it is over."""
        steps = self._plan.steps
        ended = not (self._outstanding or self._open)
        if ended if steps is None else self._made >= steps:
            carried = self._fresh(0, self._finals) if any(self._finals) else None
            due = self._release(end := Point(self.epoch + 1, 0, carried))
            self._end = end
            self.end()
            return due
        # Shuffling deals the shards again for each cycle, so a later one may do better.
        if ended and self._barren < (_MAX_BARREN_CYCLES if self._plan.shuffle else 1):
            self._begin_cycle(self._fresh(self._cycle + 1))
            self._barren += 1
        elif ended:
            self.end(DataError(f"this rank's shards hold no batch, so it can't take {steps} steps"))
        return []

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
        progress = progress.settled()
        self._cycle = progress.cycle
        self._cursors, self._finals = list(progress.cursors), list(progress.finals)
        self._asked = [0 if cursor is None else cursor.taken for cursor in self._cursors]
        self._busy = [0] * len(self._cursors)
        self._open = sum(cursor is not None for cursor in self._cursors)
        self._begun = sum(map(bool, self._asked))
        self._turns = deque(range(len(self._cursors)))
        self._turns.rotate(-progress.turn)
        self._by_worker = []
        self._rebase()


def _same_batches() -> LoaderError:
    return LoaderError(
        "two workers gave the same samples, so the dataset doesn't split itself among them. Have "
        "its __iter__ take a share by torch.utils.data.get_worker_info(), or use one worker."
    )
