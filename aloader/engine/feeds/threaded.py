"""A feed whose steps come from code that may block, such as the user's own sampler.

That code runs on a helper thread, a few steps ahead, so that it stalls neither loop.
"""

from __future__ import annotations

from collections import deque
from time import perf_counter

from aloader.engine.engine import Engine
from aloader.order.feed import Feed, Step

_AHEAD = 8


class ThreadedFeed(Feed):
    def __init__(self, feed: Feed, engine: Engine) -> None:
        self._feed, self._engine = feed, engine
        self.bundles = feed.bundles
        self._steps: deque[Step] = deque()
        self._reading = self._ended = self._stopped = False

    def next_step(self, idle: bool = True) -> Step | None:
        ended = self._ended  # Read first: once it is true, `_steps` has all that it ever will.
        step = self._steps.popleft() if self._steps else None
        self.exhausted = ended and not self._steps
        if len(self._steps) <= self._ahead // 2 and not (self._reading or self._ended):
            self._reading = True
            self._engine.reader().post(self._read)
        return step

    def stop(self) -> None:
        self._stopped = True

    @property
    def _ahead(self) -> int:
        return max(_AHEAD, 2 * self._engine.driver.bundle)

    def _read(self) -> None:
        while len(self._steps) < self._ahead and not (self._ended or self._stopped):
            began = perf_counter()
            if (step := self._feed.next_step()) is not None:
                self._steps.append(step)
            self._engine.metrics.source += perf_counter() - began
            self._ended = self._feed.exhausted
            if len(self._steps) == 1 or self._ahead == _AHEAD:
                self._engine.wake()
        self._reading = False
        self._engine.wake()
