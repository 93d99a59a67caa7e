"""The jobs that are run for the next pass before it begins. A state machine with no I/O.

- They are only a guess. A pass takes them over if its own first jobs are equal to them all, since a
  batch depends on nothing but its job and the recipe. Otherwise they are dropped.
- Workers finish dropped jobs before they begin the right ones. So after a wrong guess, the next is
  only noted, until one has been right.
"""

from __future__ import annotations

from typing import Any

from aloader.context import Job
from aloader.order.feed import Feed, Step


class Lookahead:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        """By their ids, which follow one another."""
        self.outcomes: dict[int, Any] = {}
        self._feed: Feed | None = None
        self._has_asked = False
        self._trusted = True
        self._noted: Step | None = None

    def feed_after(self, current: Feed) -> Feed | None:
        """What to take steps from, now that ``current`` has no more."""
        if not self._has_asked:
            self._has_asked, self._feed = True, current.following()
            if self._feed is not None and not self._trusted:
                self._noted = None if self._feed.exhausted else self._feed.next_step()
                self._feed = None
        return None if self._feed is None or self._feed.exhausted else self._feed

    def drop(self) -> None:
        """Do no more until the next pass has begun."""
        self.jobs, self.outcomes, self._feed, self._has_asked = {}, {}, None, True

    def begin(self, feed: Feed | None) -> tuple[list[Step], list[int], dict[int, Any]]:
        """The steps that were taken from ``feed`` to check the guess. If it was right, also the ids
        of their jobs, and the outcomes so far.
        """
        steps, right = self._check(feed)
        taken_over = (list(self.jobs), self.outcomes) if right else ([], {})
        self.drop()
        self._has_asked, self._noted = False, None
        return steps, *taken_over

    def _check(self, feed: Feed | None) -> tuple[list[Step], bool]:
        guessed = [self._noted.job] if self._noted is not None else list(self.jobs.values())
        steps: list[Step] = []
        if not guessed:
            return steps, False
        self._trusted = False
        for job in guessed:
            if feed is None or feed.exhausted or not feed.foreseeable:
                return steps, False
            if (step := feed.next_step()) is None:
                return steps, False
            steps.append(step)
            if step.job != job:
                return steps, False
        self._trusted = True
        return steps, True
