"""What becomes of a job whose worker was lost while running it. A state machine with no I/O.

- The job is run again, alone in its worker, which then announces each sample.
- If the worker held many jobs, running each alone would take the sum of their latencies. So all but
  the oldest few are first run again together.
- If several samples were running at the next loss, they are run one at a time.
- A sample is blamed once it alone was running at a second timeout, or at deaths in a row. SIGKILL
  needs one more of those, because it is as likely to come from outside.
- The blame becomes the batch's error, or a verdict that the job carries, so that the worker
  treats the sample as one that raised.
- Every job ends: it is given up after ``MAX_LOSSES`` that found no culprit, or ``max_errors`` that
  did.

A batcher's items belong to different callers. When one of its jobs fails as a whole, as when its
worker dies, each item is run again alone in a worker, and only a failure there is that item's own.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from aloader.errors import WorkerDied, WorkerTimeout
from aloader.executors.base import Death
from aloader.executors.restarts import OUT_OF_MEMORY
from aloader.order.feed import Step
from aloader.wire.failures import Failure, name_samples
from aloader.worker.observers import COLLATING, READING, STUCK_SHARE, Mark, Retry

MAX_LOSSES = 10
MAX_SUSPECTS = 4


class _Sighting(NamedTuple):
    name: str
    since: float
    stack: str


@dataclass(slots=True)
class _Case:
    verdicts: dict[Mark, Exception] = field(default_factory=dict)
    running: dict[Mark, _Sighting] = field(default_factory=dict)
    strikes: dict[Mark, int] = field(default_factory=dict)
    """How many of the latest deaths each sample was running at."""
    losses: int = 0
    timed_out: bool = False
    serial: bool = False
    failure: Failure | None = None
    """The error of a lane's batch. The job runs once more, only to report the lane's cursor."""


class Recovery:
    def __init__(
        self, timeout: float | None, max_errors: int | None, serving: bool = False
    ) -> None:
        """``max_errors`` is None where a bad sample fails its batch."""
        self._timeout, self._max_errors = timeout or 0.0, max_errors
        self.serving = serving
        self._cases: dict[int, _Case] = {}

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._cases

    def clear(self) -> None:
        self._cases.clear()

    def done(self, job_id: int) -> None:
        self._cases.pop(job_id, None)

    def undone(self, job_id: int, step: Step) -> Step:
        """The batch couldn't be read. It runs alone, so that no other job can kill its worker."""
        if (case := self._cases.get(job_id)) is not None:
            case.running.clear()
        return step._replace(alone=True)

    def entered(self, job_id: int, mark: Mark, name: str, stack: str, now: float) -> None:
        if (case := self._cases.get(job_id)) is not None:
            since = case.running[mark].since if mark in case.running else now
            case.running[mark] = _Sighting(name, since, stack)

    def left(self, job_id: int, mark: Mark) -> None:
        if (case := self._cases.get(job_id)) is not None:
            case.running.pop(mark, None)

    def lost(
        self, job_id: int, step: Step, older: int, death: Death, now: float
    ) -> Step | Exception:
        """The step to run in its place, or the error to raise in the place of its batch.

        ``older`` counts the jobs that its worker was given before this one.
        """
        if self.serving:
            kind = WorkerTimeout if death.timed_out else WorkerDied
            return kind(f"{death.how} while it held the batch of {name_samples(step.job)}")
        if older >= MAX_SUSPECTS and job_id not in self._cases:
            self._cases[job_id] = _Case(losses=1)
            return step
        case = self._cases.setdefault(job_id, _Case())
        running, case.running = case.running, {}
        case.losses += 1
        if death.timed_out:
            found = self._after_timeout(case, step, death, running, now)
        else:
            found = self._after_death(case, step, death, running)
        if found is None and case.losses >= MAX_LOSSES:
            found = _error(
                death,
                f"{case.losses} workers were lost with the batch of {name_samples(step.job)}, and "
                "no one sample is to blame",
            )
        if found is not None:
            del self._cases[job_id]
            return found
        job = step.job._replace(retry=Retry(case.serial, dict(case.verdicts), case.failure))
        return step._replace(job=job, alone=True)

    def split(self, step: Step) -> list[Step]:
        """The steps to run in the place of one that has failed. With none, the failure stands."""
        job = step.job
        if not self.serving or (step.alone and len(job.indices) == 1):
            return []
        jobs = (
            job._replace(indices=[index], start=job.start + place, cargo=[job.cargo[place]])
            for place, index in enumerate(job.indices)
        )
        return [
            step._replace(job=part, alone=True, tag=[tag])
            for part, tag in zip(jobs, step.tag, strict=True)
        ]

    def _after_timeout(
        self, case: _Case, step: Step, death: Death, running: dict[Mark, _Sighting], now: float
    ) -> Exception | None:
        again, case.timed_out = case.timed_out, True
        if not (again and running):
            return None
        limit = self._timeout * STUCK_SHARE
        stuck = [mark for mark, seen in running.items() if now - seen.since >= limit]
        if len(stuck) == 1:
            return self._blame(case, step, death, stuck[0], running[stuck[0]])
        if not stuck and self._max_errors is None:
            last = min(running)
            return _error(
                death,
                f"the batch of {name_samples(step.job)} took longer than timeout={self._timeout:g} "
                f"twice. Its time ran out in {_what(step, last, running[last])}, which wasn't "
                "stuck for long, so raise timeout or lower batch_size",
            )
        case.serial = True
        return None

    def _after_death(
        self, case: _Case, step: Step, death: Death, running: dict[Mark, _Sighting]
    ) -> Exception | None:
        case.strikes = {mark: case.strikes.get(mark, 0) + 1 for mark in running}
        if len(running) == 1:
            ((mark, seen),) = running.items()
            if case.strikes[mark] >= 2 + death.by_sigkill:
                return self._blame(case, step, death, mark, seen)
        case.serial |= len(running) > 1
        return None

    def _blame(
        self, case: _Case, step: Step, death: Death, mark: Mark, seen: _Sighting
    ) -> Exception | None:
        if mark == READING and step.lane is None and not case.serial:
            case.serial = True  # __getitems__ is then called for each sample.
            return None
        does = "kills its worker"
        if death.timed_out and mark == READING:  # It reads many samples, and may be only slow.
            less = "batch_size" if step.lane is None else "batch_size or shuffle_buffer"
            does = (
                f"took longer than timeout={self._timeout:g} again. If it is only slow, raise "
                f"timeout or lower {less}"
            )
        elif death.timed_out:
            does = f"is stuck, for over {self._timeout:g} s"
        error = _error(death, f"{_what(step, mark, seen)} {does}", seen.stack)
        if (failure := self._failure(case, step, mark, seen, error)) is not None:
            if step.lane is None or mark == READING:
                return failure.for_consumer()
            case.failure = failure
        case.verdicts[mark] = error
        case.strikes, case.losses, case.timed_out, case.serial = {}, 0, False, False
        return None

    def _failure(
        self, case: _Case, step: Step, mark: Mark, seen: _Sighting, error: Exception
    ) -> Failure | None:
        """None if the batch can be made without what is to blame."""
        if mark in (READING, COLLATING):
            return Failure(error, f"while making {name_samples(step.job)}")
        if self._max_errors is not None:
            if len(case.verdicts) < self._max_errors:
                return None
            error.add_note(f"Its batch alone has more than max_errors={self._max_errors}.")
        place, is_spare = mark  # A spare's index is known only to the worker.
        index = None if is_spare else step.job.indices[place]
        return Failure(error, f"while making sample {seen.name}", index)


def _what(step: Step, mark: Mark, seen: _Sighting) -> str:
    if mark == COLLATING:
        return f"collating {name_samples(step.job)}"
    if mark != READING:
        return f"sample {seen.name}"
    if step.lane is None:
        return f"__getitems__ for {name_samples(step.job)}"
    return f"reading {name_samples(step.job)} of lane {step.job.cargo.lane}"


def _error(death: Death, finding: str, stack: str = "") -> Exception:
    if death.timed_out:
        kind, text = WorkerTimeout, f"{finding}. Its worker was replaced."
    else:
        kind, text = WorkerDied, f"{finding}: {death.how}."  # type: ignore[assignment]
        text += OUT_OF_MEMORY if death.by_sigkill else ""
    error = kind("\n".join(part.strip() for part in (text, stack, death.last_words) if part))
    vars(error)["sample_index"] = None
    return error
