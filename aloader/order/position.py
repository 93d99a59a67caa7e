"""Where a sampler stands, and where its next pass starts. A state machine with no I/O.

- The position is an epoch and the number of its samples delivered, over all ranks.
- Only delivery moves it. Delivering an epoch's last batch moves it to the next epoch's start.
- A pass starts where ``set_epoch`` or ``load`` chose. Failing that, it starts the next epoch if
  the last pass was left part of the way through, and otherwise at the position.
- Where there are peeks, the first pass, and the first after a load, is one if it is left after one
  batch. The next pass then starts where it did.
- A loaded position stands for the start of its epoch until that epoch has been completed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from aloader.errors import warn


class Point(NamedTuple):
    epoch: int
    offset: int = 0
    detail: Any = None
    """What else the sampler needs in order to go on from here."""


class Position:
    def __init__(self) -> None:
        self.point = Point(0)
        self.scattered = False
        """Whether batches were delivered out of order, so that no point describes what is left."""
        self.was_final = False
        """Whether the last batch delivered, in order or not, is the last of its epoch's order."""
        self.passes = 0
        """Rises with each new pass and each load, so that an older pass can tell."""
        self._chosen: Point | None = None
        self._loaded: Point | None = None
        self._midway = False
        self._warned = False
        self._peeks = self._may_peek = False
        self._peek: tuple[Point, Point | None] | None = None
        """The point and the loaded one, from before a batch that may turn out to be a peek."""
        self._left: list[int] = []

    @property
    def epoch(self) -> int:
        """A peek at an epoch's only or last batch doesn't count, once its iterator has gone."""
        return self._peek[0].epoch if self._peek and self._left else self.point.epoch

    @property
    def is_chosen(self) -> bool:
        """Whether ``set_epoch`` or ``load`` has said where the next pass starts."""
        return self._chosen is not None

    def allow_peeks(self) -> None:
        self._peeks = self._may_peek = True

    def on_leaving(self) -> Callable[[], None]:
        """To call when no one holds the current pass any more. It runs no Python code."""
        return functools.partial(self._left.append, self.passes)

    def ran_out(self) -> None:
        """The consumer has asked for more than the pass has, so it was no peek."""
        self._peek = None

    def set_epoch(self, epoch: int) -> None:
        loaded = self._loaded
        if loaded is not None and epoch < loaded.epoch:
            warn(
                f"set_epoch({epoch}) goes back before the loaded state, which is in epoch "
                f"{loaded.epoch}. To resume, loop over range(loader.epoch, epochs)."
            )
        if self._peek is not None and self._peek[0].epoch == epoch:
            self._undo_peek()
        self._aim(epoch)

    def load(self, point: Point) -> None:
        self._loaded, self._may_peek = point, self._peeks
        self._choose(point)
        self.passes += 1

    def begin(self, several_ranks: bool) -> Point:
        """Start a pass."""
        if self._chosen is None and self._peek is not None:
            self._undo_peek()
        if self._chosen is None and self._midway:
            resumed = self._loaded is not None and self._loaded.epoch == self.point.epoch
            if (resumed or several_ranks) and not self._warned:
                self._warned = True
                warn(
                    f"A new loop leaves the rest of epoch {self.point.epoch} unread and starts the "
                    "next. Keep the iterator to go on, or call set_epoch to choose the epoch."
                )
            self._choose(Point(self.point.epoch + 1))
        elif self._chosen is not None:
            self._choose(self._chosen)
        self._chosen, self._left = None, []
        self.passes += 1
        return self.point

    def stall(self) -> None:
        """A batch has failed. It leaves the point, and counts for where the next pass starts."""
        self._note_batch()
        self._midway = True

    def advance(self, point: Point, *, in_order: bool = True) -> None:
        self._note_batch()
        self.point, self.scattered, self._midway = point, not in_order, True

    def complete(self, next_epoch: Point) -> None:
        self._note_batch()
        if self._loaded is not None and self._loaded.epoch == next_epoch.epoch - 1:
            self._loaded = None
        self.point, self.scattered, self._midway = next_epoch, False, False
        if self._chosen is not None:  # During the pass. A state saved now must lead there too.
            self._aim(self._chosen.epoch)

    def _note_batch(self) -> None:
        self._peek = (self.point, self._loaded) if self._may_peek else None
        self._may_peek = False

    def _undo_peek(self) -> None:
        assert self._peek is not None
        point, self._loaded = self._peek
        self._choose(point)

    def _aim(self, epoch: int) -> None:
        if self._loaded is not None and self._loaded.epoch == epoch:
            self._choose(self._loaded)
        elif self.point[:2] == (epoch, 0) and not self.scattered:
            self._choose(self.point)  # With its detail.
        else:
            self._choose(Point(epoch))

    def _choose(self, point: Point) -> None:
        self.point = self._chosen = point
        self.scattered = self._midway = False
        self._peek = None
