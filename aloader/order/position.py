"""Where a sampler stands, and where its next pass starts. A state machine with no I/O.

- The position is an epoch and the number of its samples delivered, over all ranks.
- Only delivery moves it. Delivering an epoch's last batch moves it to the next epoch's start.
- A pass starts where ``set_epoch`` or ``load`` chose. Failing that, it starts the next epoch if
  the last pass was left part of the way through, and otherwise at the position.
- A loaded position stands for the start of its epoch until that epoch has been completed.
"""

from __future__ import annotations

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
        self.passes = 0
        """Rises with each new pass and each load, so that an older pass can tell."""
        self._chosen: Point | None = None
        self._loaded: Point | None = None
        self._midway = False
        self._warned = False

    def set_epoch(self, epoch: int) -> None:
        loaded = self._loaded
        if loaded is not None and epoch < loaded.epoch:
            warn(
                f"set_epoch({epoch}) goes back before the loaded state, which is in epoch "
                f"{loaded.epoch}. To resume, loop over range(loader.epoch, epochs)."
            )
        self._aim(epoch)

    def load(self, point: Point) -> None:
        self._loaded = point
        self._choose(point)
        self.passes += 1

    def begin(self, several_ranks: bool) -> Point:
        """Start a pass."""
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
        self._chosen = None
        self.passes += 1
        return self.point

    def advance(self, point: Point, *, in_order: bool = True) -> None:
        self.point, self.scattered, self._midway = point, not in_order, True

    def complete(self, next_epoch: Point) -> None:
        if self._loaded is not None and self._loaded.epoch == next_epoch.epoch - 1:
            self._loaded = None
        self.point, self.scattered, self._midway = next_epoch, False, False
        if self._chosen is not None:  # During the pass. A state saved now must lead there too.
            self._aim(self._chosen.epoch)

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
