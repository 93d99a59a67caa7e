"""Where samples run on threads, one thread takes a whole job for as long as they are quick.

Handing a sample to a thread costs far more than a row of a table does. The other threads take over
what is left of a job as soon as it proves slow, so samples that wait still overlap.
"""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from types import CoroutineType
from typing import Any

from aloader.batch.copying import snapshot
from aloader.context import Cursor
from aloader.worker.read import Made

PATIENCE = 0.005
"""Seconds between looks at how a whole job is getting on."""
_QUICK = 200e-6  # Seconds for a sample: about twice what handing it over costs.
_SLACK = 0.002
_LONGEST_PAUSE, _FORGIVING = 256, 16  # In jobs.


class Pace:
    """Which jobs go whole. After each slow one, twice as many as last time don't. No I/O."""

    def __init__(self) -> None:
        self._pause, self._streak = 1, 0
        self._waits: float = 0

    def takes_next(self) -> bool:
        self._waits -= 1
        return self._waits < 0

    @property
    def is_steady(self) -> bool:
        """Whether to risk reading a batch in one call, which no other thread can take over."""
        return self._streak >= self._pause

    def note(self, quick: bool) -> None:
        if not quick:
            self._pause, self._streak = min(2 * self._pause, _LONGEST_PAUSE), 0
            self._waits = max(self._waits, self._pause)
            return
        self._streak += 1
        if self._streak % _FORGIVING == 0:
            self._pause = max(1, self._pause // 2)

    def give_up(self) -> None:
        self._waits = math.inf


def is_quick(samples: int, began: float) -> bool:
    return perf_counter() - began <= samples * _QUICK + _SLACK


class WholeJob:
    """A thread takes its places from the front. The loop may take the rest away at any moment."""

    def __init__(self, places: Sequence[int], cursor: Cursor) -> None:
        self.made, self.began = Made(cursor.generators), perf_counter()
        self.quick = self.is_sync = True
        self.transforming = 0.0
        self._places, self._cursor = deque(places), cursor

    def run(self, read: Callable[[int], Any], transform: Any) -> None:
        samples, cursor = self.made.samples, self._cursor
        self.began = perf_counter()
        while True:
            try:
                place = cursor.place = self._places.popleft()
            except IndexError:
                break
            try:
                sample = read(place)
                if transform is not None and type(sample) is not CoroutineType:
                    began = perf_counter()
                    sample = transform(sample)
                    self.transforming += perf_counter() - began
                if type(sample) is CoroutineType:  # Only a task of its own can await it.
                    sample.close()
                    cursor.generators.pop(place, None)
                    self._places.appendleft(place)
                    self.is_sync = False
                    break
                samples[place] = snapshot(sample)
            except BaseException as error:
                samples[place], self.made.errors[place] = None, error
        self.quick &= is_quick(len(samples), self.began)

    def is_on_time(self) -> bool:
        self.quick &= is_quick(len(self.made.samples), self.began)
        return self.quick

    def take_rest(self) -> list[int]:
        rest = []
        with contextlib.suppress(IndexError):
            while True:
                rest.append(self._places.pop())
        return rest[::-1]
