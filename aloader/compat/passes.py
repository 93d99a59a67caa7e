"""A ``DataLoader``'s passes: what each has delivered, and how it feeds a runner's engine.

A pass holds no iterator and no workers, so the loader can keep the latest one for its state.
"""

from __future__ import annotations

import abc
import copy
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aloader.compat.runners import PassRunner
from aloader.compat.sampler_run import DrawPosition, SamplerRun
from aloader.context import Job, MixStart
from aloader.errors import StateError
from aloader.order.feed import Step
from aloader.order.permutation import derive_key
from aloader.order.position import Point, Position
from aloader.order.sampler import SamplerPass


class Seeds(NamedTuple):
    base: int
    """torch's base seed: worker ``n`` starts from ``base + n``."""
    reuse: int = 0
    """How many earlier passes had the same one, as those of persistent workers do."""

    @property
    def for_jobs(self) -> int:
        return derive_key(*self)


class Pass(abc.ABC):
    def __init__(self, seeds: Seeds) -> None:
        self.seeds = seeds
        self.counted = False
        """Whether the loader has counted it as an epoch."""

    @property
    @abc.abstractmethod
    def finished(self) -> bool:
        """Whether the last batch has been delivered."""

    @abc.abstractmethod
    def attach(self, runner: PassRunner) -> SamplerPass | None:
        """Make this ``runner``'s next pass. The result is its steps, unless the runner has them."""

    def detach(self) -> None:  # noqa: B027
        """The runner is about to run another pass."""

    def find_end(self) -> None:  # noqa: B027
        """Before a state is taken, make sure that ``finished`` is right."""

    def prepare(self, wake: Callable[[], object]) -> None:  # noqa: B027
        """Called before each batch. ``wake`` tells the engine that there is something new."""

    @abc.abstractmethod
    def describe(self) -> tuple[dict[str, Any], Any]:
        """For a state: plain fields, and what holds the user's own states."""


class _SuppliedSteps(SamplerPass):
    """Steps that the consumer adds, and the engine takes."""

    def __init__(self, position: Position, owner: IndexedPass) -> None:
        super().__init__(position, 0, iter(()), True)
        self._owner = owner

    def next_step(self, idle: bool = True) -> Step | None:
        owner = self._owner
        owner.starved = True  # First, so that a step which is added meanwhile wakes the engine.
        ended = owner.complete
        step = owner.steps.popleft() if owner.steps else None
        owner.starved = step is None
        self.exhausted = ended and not owner.steps
        return step

    def delivered(self, step: Step) -> None:
        owner = self._owner
        owner.mark, owner.delivered = step.after.detail, owner.first + self.deliveries + 1
        self.deliveries += 1

    def finish(self) -> None:
        pass


class IndexedPass(Pass):
    """``window`` batches are drawn ahead of the one that is being waited for."""

    def __init__(
        self, seeds: Seeds, run: SamplerRun, mix: MixStart, *, window: int, pinned: bool, scope: int
    ) -> None:
        super().__init__(seeds)
        self.run, self._window, self._pinned, self._scope = run, window, pinned, scope
        self._seed, self.mix = seeds.for_jobs, mix
        self.steps: deque[Step] = deque()
        self.mark: DrawPosition = run.mark
        """After the last batch that was delivered."""
        self.first = self.delivered = run.mark.batches
        self.complete = self.starved = False

    @property
    def finished(self) -> bool:
        return self.complete and self.delivered == self.run.mark.batches

    def attach(self, runner: PassRunner) -> SamplerPass:
        return _SuppliedSteps(Position(), self)

    def fill(self, ahead: int | None = None) -> None:
        run, goal = self.run, self.delivered + (self._window if ahead is None else ahead)
        while not self.complete and (before := run.mark).batches < goal:
            if (indices := run.draw()) is None:
                self.complete = True
            else:
                # Batch k goes to worker k % n, as in torch, or a generator that a worker keeps
                # for itself would give other draws in each run.
                lane = before.batches if self._pinned else None
                job = Job(indices, self._seed, 0, before.offset, self._scope, mix=self.mix)
                self.steps.append(Step(job, Point(0, run.mark.offset, run.mark), lane))

    def prepare(self, wake: Callable[[], object]) -> None:
        try:
            self.fill(self._window + 1)
            if not self._window and self.run.mark.batches == self.run.length:
                self.fill(2)  # To know that this batch ends the epoch.
        finally:
            if self.starved:
                wake()

    def describe(self) -> tuple[dict[str, Any], Any]:
        if self.delivered != self.first and self._window and not self._pinned:
            raise StateError("with in_order=False there is a state only between epochs")
        return copy.deepcopy(
            (self.run.describe(self.mark) | {"mix_epoch": self.mix.epoch}, self.mark.own)
        )


class IterablePass(Pass):
    """Every pass is its runner's epoch 0, with a seed of its own."""

    def __init__(self, seeds: Seeds, saved: Mapping[str, Any] | None) -> None:
        super().__init__(seeds)
        self._saved = saved
        """A state of the runner's order: the one to start from, and later the last."""
        self._order: Any = None
        self._runner: Callable[[], PassRunner | None] = lambda: None
        self._finished = False

    @property
    def finished(self) -> bool:
        return self._finished or (self._order is not None and self._order.epoch > 0)

    def attach(self, runner: PassRunner) -> None:
        order, start = runner.order, Point(0)
        if order is self._order:  # It goes on.
            return
        order._last, self._runner = None, weakref.ref(runner)
        if self._saved is not None:
            order.load_state_dict(self._saved)
            start = order._position.point._replace(epoch=0)
        order._seed = self.seeds.for_jobs
        order._position.load(start)
        order._position._warned = True  # torch's loader is left in the middle without a word.
        self._order = order

    @property
    def is_consumed(self) -> bool:
        return self._order is not None and self._order._goes_on()

    def find_end(self) -> None:
        if self._order is not None and (runner := self._runner()) is not None:
            runner.find_end()

    def detach(self) -> None:
        if self._order is not None and self.finished:
            self._saved, self._order, self._finished = self._order.state_dict(), None, True

    def describe(self) -> tuple[dict[str, Any], Any]:
        return {}, copy.deepcopy(self._saved) if self._order is None else self._order.state_dict()
