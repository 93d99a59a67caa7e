"""What all samplers share: one position, and passes over an epoch's steps that move it."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import NamedTuple

from aloader import checks
from aloader.context import Job
from aloader.errors import LoaderError
from aloader.order.position import Point, Position


class Step(NamedTuple):
    job: Job
    after: Point | None
    """The position once this step is delivered. None for the epoch's last step."""


class Sampler(abc.ABC):
    def __init__(self) -> None:
        self._position = Position()

    @property
    def epoch(self) -> int:
        """The epoch that the position is in."""
        return self._position.point.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self._position.set_epoch(checks.integer("epoch", epoch, 0, checks.MAX_COUNT))

    def _begin(self, *, ordered: bool = True) -> Walk:
        start = self._position.begin(self._several_ranks())
        return Walk(self._position, start.epoch, self._steps(start), ordered)

    def _several_ranks(self) -> bool:
        return False

    @abc.abstractmethod
    def _steps(self, start: Point) -> Iterator[Step]:
        """This rank's steps from ``start`` to the end of its epoch."""


class Walk:
    """One pass. One thread takes its steps, ahead of time; another reports their delivery."""

    def __init__(
        self, position: Position, epoch: int, steps: Iterator[Step], ordered: bool
    ) -> None:
        self.exhausted = False
        self._position, self._epoch, self._steps, self._ordered = position, epoch, steps, ordered
        self._number = position.passes
        self._taken = self._delivered = 0
        self._complete = False

    @property
    def undelivered(self) -> int:
        return self._taken - self._delivered

    def next_step(self) -> Step | None:
        step = next(self._steps, None)
        self._taken += step is not None
        self.exhausted = step is None or step.after is None
        return step

    def check_current(self) -> None:
        if self._position.passes != self._number:
            raise LoaderError(
                "this iterator was replaced by a newer pass or a loaded state: a loader runs "
                "one pass at a time. For two at once, make two loaders."
            )

    def delivered(self, step: Step) -> None:
        self._delivered += 1
        if self.exhausted and self._delivered == self._taken:
            self.finish()
        elif self._ordered:
            assert step.after is not None
            self._position.advance(step.after)
        else:
            self._position.advance(Point(self._epoch), in_order=False)

    def finish(self) -> None:
        """Every step has been delivered, if there were any."""
        if not self._complete:
            self._complete = True
            self._position.complete(self._epoch)
