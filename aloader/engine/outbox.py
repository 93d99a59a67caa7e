"""Where one pass's outcomes wait for the consumer: the one place where their two threads meet.

The engine only adds, and the consumer only takes. Waiting takes nothing, so a wait that is
cancelled or interrupted loses nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable

from aloader._util.threads import Waiters
from aloader.executors.base import Outcome
from aloader.order.feed import Step


class Outbox:
    def __init__(self) -> None:
        self.ready: deque[tuple[Step, Outcome]] = deque()
        self.ended = False
        """Nothing more will be added."""
        self.error: Exception | None = None
        """Why, unless the pass simply ran out."""
        self._waiters = Waiters()
        self.wake = self._waiters.wake

    def end(self, error: Exception | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
        self.wake()

    def wait(self) -> Awaitable[None]:
        return self._waiters.wait(self._has_news)

    def wait_blocking(self) -> None:
        self._waiters.wait_blocking(self._has_news)

    def _has_news(self) -> bool:
        return bool(self.ready) or self.ended
