"""What all samplers share: one position, its saved state, and passes that move it."""

from __future__ import annotations

import abc
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from aloader._util import checks
from aloader.datasets.protocol import Fingerprint
from aloader.errors import LoaderError, StateError, deliverable, is_interruption
from aloader.order import state as states
from aloader.order.feed import Feed, Step
from aloader.order.mix_position import MixPosition
from aloader.order.position import Point, Position
from aloader.order.ranks import Placement, Ranks


class Sampler(abc.ABC):
    _kind: str
    """What its states call this kind of order."""
    _may_block: ClassVar[bool] = False
    """Whether taking a step runs the user's code."""
    _keeps_pass = False
    """Whether the last pass is needed once its iterator has gone."""

    def __init__(self, seed: int, placement: Placement) -> None:
        self._seed = checks.seed(seed)
        self._placement = placement
        self._position = Position()
        self._last: SamplerPass | None = None
        self._mix = MixPosition()
        self._find_fingerprint: Callable[[], Fingerprint | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    @property
    def epoch(self) -> int:
        """The epoch that the position is in."""
        return self._position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        Args:
            epoch: Its number, from 0.
        """
        self._position.set_epoch(checks.integer("epoch", epoch, 0, checks.MAX_COUNT))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was delivered."""
        if self._position.scattered:
            raise StateError(
                "with ordered=False there is a state only between epochs, and part of epoch "
                f"{self.epoch} has been delivered"
            )
        point = self._position.point
        fields = {"seed": self._seed, "epoch": point.epoch, "offset": point.offset}
        data = {"data": list(self._fingerprint)} if point.offset and self._fingerprint else {}
        mix = self._mix.describe(point.epoch)
        return states.seal(self._kind, fields | self._describe(point) | data | mix)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from ``state``, with its seed. A failure changes nothing.

        Args:
            state: What ``state_dict`` gave.
        """
        state = states.unseal(state, self._kind)
        self._forget_fingerprint()
        if "data" in state:
            states.require_same_data(state, self._fingerprint)
        before, self._mix = self._mix, self._mix.restored(state)
        try:
            point = self._restore(state)
        except BaseException:
            self._mix = before
            raise
        self._seed, self._last = state["seed"], None
        self._position.load(point)

    @abc.abstractmethod
    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""

    def _begin(self, *, ordered: bool = True) -> SamplerPass:
        last = self._last
        if last is not None and not last.finished and self._goes_on():
            last.renew()
            return last
        self._forget_fingerprint()
        ranks = self._ranks_for_pass()
        start = self._position.begin(ranks.world_size > 1)
        new = self._new_pass(start, ranks, ordered)
        self._last = new if self._keeps_pass else None
        return new

    def _foresee(self, current: SamplerPass) -> None:
        """Let a pass that has just begun tell the steps of the next, if this order knows them."""
        if self._is_foreseeable(current._ordered):
            twin, ranks = copy.copy(self), self._placement.get()
            twin._position = Position()
            twin._position.passes = self._position.passes + 1
            current.foreseeable = True
            current.sequel = functools.partial(twin._rehearse, ranks, current._ordered)

    def _is_foreseeable(self, ordered: bool) -> bool:
        return False

    def _rehearse(self, ranks: Ranks, ordered: bool, start: Point) -> SamplerPass:
        """``_new_pass`` on a copy of the sampler, on the engine's thread."""
        return self._new_pass(start, ranks, ordered)

    def _goes_on(self) -> bool:
        """Whether a pass that was left must go on, because what it read ahead won't come again."""
        return False

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint | None:
        return None if self._find_fingerprint is None else self._find_fingerprint()

    def _forget_fingerprint(self) -> None:
        """The dataset may change between passes."""
        vars(self).pop("_fingerprint", None)

    def _close(self) -> None:  # noqa: B027
        """Close what a pass has opened in the consumer's own thread."""

    async def _aclose(self) -> None:  # noqa: B027
        """Close an async source that no pass has read."""

    def _ranks_for_pass(self) -> Ranks:
        self._placement.require_answer()
        return self._placement.get()

    @abc.abstractmethod
    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        """This rank's pass from ``start`` to the end of its epoch."""

    @abc.abstractmethod
    def _describe(self, point: Point) -> dict[str, Any]:
        """What a state holds besides the seed, the epoch and the offset."""

    @abc.abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> Point:
        """Where an undamaged state goes on from, or ``StateError`` if it doesn't fit."""


class IndexSampler(Sampler):
    """A sampler whose steps are lists of indices, known before any sample is read."""

    _samples: int | None = None
    """Where the indices are the user's, the dataset's length when the loader was made."""
    _count_samples: Callable[[], int] | None = None

    def _samples_now(self) -> int | None:
        return self._samples if self._count_samples is None else self._count_samples()

    def _require_samples(self, state: Mapping[str, Any]) -> None:
        # Earlier releases saved the first length, also once the dataset had grown.
        if state.get("length") != self._samples:
            states.require_same(state, {"length": self._samples_now()})

    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        steps = self._steps(start, ranks)
        if (mix := self._mix.for_jobs(start.epoch)) is not None:
            steps = (step._replace(job=step.job._replace(mix=mix)) for step in steps)
        new = SamplerPass(self._position, start.epoch, steps, ordered)
        new.bundles = True
        return new

    @abc.abstractmethod
    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]: ...


class SamplerPass(Feed):
    """One pass. One thread takes its steps, ahead of time; another reports their delivery."""

    sequel: Callable[[Point], Feed] | None = None

    def __init__(
        self, position: Position, epoch: int, steps: Iterator[Step], ordered: bool
    ) -> None:
        self.epoch, self.number = epoch, position.passes
        self.offset = 0
        """Where the last step taken ends."""
        self.finished = False
        self._position, self._steps, self._ordered = position, steps, ordered
        self._taken = self.deliveries = 0
        self._end: Point | None = None
        self._error: Exception | None = None
        self._failed: Step | None = None

    def next_step(self, idle: bool = True) -> Step | None:
        try:
            step = next(self._steps, None)
        except BaseException as error:
            self.end(deliverable(error, "while reading what the next batch is to hold"))
            if is_interruption(error):
                raise
            return None
        if step is not None:
            self.note(step)
        if step is None or self._end is not None:
            self.end()
        return step

    def following(self) -> Feed | None:
        return None if self.sequel is None or self._end is None else self.sequel(self._end)

    def note(self, step: Step) -> None:
        """``step`` will be delivered."""
        self._taken += 1
        self.offset = step.after.offset
        if step.after.epoch != self.epoch:
            self._end = step.after

    def end(self, error: Exception | None = None) -> None:
        """There are no more steps. ``finish`` raises the error that is the reason, if any."""
        self._error, self.exhausted = error, True

    def renew(self) -> None:
        """Hand this pass to a new iterator. The old one can no longer be used."""
        self._position.passes += 1
        self.number = self._position.passes

    def check_current(self, number: int | None = None) -> None:
        if self._position.passes != (self.number if number is None else number):
            raise LoaderError(
                "this iterator was replaced by a newer pass or a loaded state: a loader runs "
                "one pass at a time. For two at once, make two loaders."
            )

    def on_leaving(self) -> Callable[[], None]:
        """To call when the iterator that now has this pass has gone."""
        return self._position.on_leaving()

    def failed(self, step: Step) -> None:
        """Its error is being raised. A state stays before it until the consumer goes on."""
        self._position.stall()
        self._failed = step

    def go_on(self) -> None:
        if self._failed is not None:
            try:
                self.delivered(self._failed)
            finally:
                self._failed = None

    def delivered(self, step: Step) -> None:
        self._position.was_final = step.after.epoch != self.epoch
        if self._end is not None and self.deliveries + 1 == self._taken:
            self._complete()
        elif self._ordered:
            self._position.advance(step.after)
        else:
            self._position.advance(Point(self.epoch), in_order=False)
        self.deliveries += 1  # Last, so that a call which is interrupted can be made again.

    def finish(self) -> None:
        """Every step has been delivered, if there were any, and the consumer has asked for more."""
        try:
            self._complete()
        finally:
            self._position.ran_out()

    def _complete(self) -> None:
        if self.finished:
            return
        if self._error is None:
            self._position.complete(self._end or Point(self.epoch + 1))
        self.finished = True
        if self._error is None:
            return
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback holds this pass, and the loader with it.
