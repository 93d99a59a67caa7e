"""Which of a batcher's waiting requests go together. It has no lock, clock or I/O.

Requests are *alike* if the longer is at most twice as long as the shorter. A batch is a run of
the requests in order of length, all alike, within the batch size and the budget of padded tokens.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

SHORT = 32
"""Lengths up to this are all alike: another call of the handler costs more than their padding."""


@dataclass(eq=False, slots=True)
class Request:
    item: Any
    answer: asyncio.Future[Any]
    length: int = 0
    arrived: float = field(default_factory=time.monotonic)


class Waiting:
    def __init__(self, batch_size: int, max_tokens: int | None) -> None:
        self._batch_size, self._max_tokens = batch_size, max_tokens
        self._turns: OrderedDict[Request, int] = OrderedDict()
        self._counter = itertools.count()
        # By length, and then by arrival. Two lists, so that searches compare plain numbers.
        self._requests: list[Request] = []
        self._lengths: list[int] = []

    def __len__(self) -> int:
        return len(self._turns)

    @property
    def oldest(self) -> Request:
        return next(iter(self._turns))

    def add(self, request: Request) -> None:
        place = bisect_right(self._lengths, request.length)
        self._requests.insert(place, request)
        self._lengths.insert(place, request.length)
        self._turns[request] = next(self._counter)

    def discard(self, request: Request) -> None:
        if request in self._turns:
            place = self._place(request)
            self._remove(place, place + 1)

    def may_fill(self, request: Request) -> bool:
        """Quickly, and never False if a full batch could hold ``request``."""
        stop = self._stop_of_alike(request.length)
        return stop - self._first_alike(request.length) >= self._rows(self._lengths[stop - 1])

    def full_batch(self) -> int | None:
        """The longest length in some full batch, if there is one."""
        for last in reversed(range(len(self._lengths))):
            longest = self._lengths[last]
            if (first := last + 1 - self._rows(longest)) < 0:
                break
            if longest <= max(SHORT, 2 * self._lengths[first]):
                return longest
        return None

    def oldest_under(self, longest: int) -> Request:
        """Of the requests that are alike to ``longest``, and no longer."""
        shortest = self._lengths[self._first_alike(longest)]
        return next(request for request in self._turns if shortest <= request.length <= longest)

    def take_with(self, request: Request) -> list[Request]:
        """Remove the largest batch that holds ``request``, and of those the most even."""
        lengths, place = self._lengths, self._place(request)
        best, span = (0, 0), (place, place + 1)
        for last in range(place, min(place + self._batch_size, len(lengths))):
            longest = lengths[last]
            first = max(last + 1 - self._rows(longest), self._first_alike(longest))
            if first > place:
                break
            if (merit := (last - first, lengths[first] - longest)) >= best:
                best, span = merit, (first, last + 1)
        batch = sorted(self._requests[slice(*span)], key=self._turns.__getitem__)
        self._remove(*span)
        return batch

    def _rows(self, longest: int) -> int:
        if self._max_tokens is None or not longest:
            return self._batch_size
        return min(self._batch_size, self._max_tokens // longest)

    def _first_alike(self, longest: int) -> int:
        return 0 if longest <= SHORT else bisect_left(self._lengths, -(-longest // 2))

    def _stop_of_alike(self, shortest: int) -> int:
        return bisect_right(self._lengths, max(SHORT, 2 * shortest))

    def _place(self, request: Request) -> int:
        first = bisect_left(self._lengths, request.length)
        stop = bisect_right(self._lengths, request.length)
        turn = self._turns.__getitem__
        return bisect_left(self._requests, turn(request), first, stop, key=turn)

    def _remove(self, first: int, stop: int) -> None:
        for request in self._requests[first:stop]:
            del self._turns[request]
        del self._requests[first:stop], self._lengths[first:stop]
