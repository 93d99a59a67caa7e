"""What the scheduler asks of whatever gives it jobs."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any, NamedTuple

from aloader.context import Job
from aloader.order.position import Point


class Step(NamedTuple):
    job: Job
    after: Point
    """The position once this step is delivered: after an epoch's last, the next epoch's start."""
    lane: int | None = None
    """All steps with the same number go to the same worker."""
    alone: bool = False
    """Whether the worker must hold no other job, so that its death can be blamed on this one."""
    tag: Any = None
    """The feed's own."""


class Feed(abc.ABC):
    exhausted = False
    """There will be no more steps."""
    batch_size: int | None = None
    """The size of a full batch, where steps are often smaller."""
    lanes = 0
    """How many steps can be read side by side, where each is read a sample at a time."""
    bundles = False
    """Whether several steps may go in one message: they have no lane, and need no ``sift``."""
    foreseeable = False
    """Whether its steps can be known before it begins, and compared with ``==``."""

    @abc.abstractmethod
    def next_step(self, idle: bool = True) -> Step | None:
        """None if there is none for now, or none left. ``idle``: a worker is waiting for it."""

    def more_steps(self, count: int) -> list[Step]:
        """Up to so many, for a feed that ``bundles``."""
        steps: list[Step] = []
        while len(steps) < count and not self.exhausted and (step := self.next_step()) is not None:
            steps.append(step)
        return steps

    def following(self) -> Feed | None:
        """Once exhausted: a feed with the steps that the next pass will probably have."""
        return None

    def next_step_for(self, worker: int, workers: int) -> Step | None:
        """For a feed with ``lanes``, where order doesn't matter: a step of that worker's lanes."""
        raise NotImplementedError

    def hear(self, step: Step, outcome: Any) -> None:  # noqa: B027
        """A step's outcome has come, though it may not be due yet."""

    def again(self, step: Step) -> Step:
        """What to run in the place of a step that its worker didn't finish."""
        return step

    def sift(self, step: Step, outcome: Any) -> Iterable[tuple[Step, Any]]:
        """A step's outcome is due. The result is what the consumer is to get now."""
        return ((step, outcome),)

    def attend(self, loop: Any) -> None:  # noqa: B027
        """Called before each batch, with the loop that async code of the user's should run on."""

    def stop(self) -> None:  # noqa: B027
        """No more steps are wanted. Any thread may call this, and it doesn't wait."""

    async def settle(self) -> None:  # noqa: B027
        """After ``stop``, wait for whatever of the feed's runs on this loop or on a thread."""
