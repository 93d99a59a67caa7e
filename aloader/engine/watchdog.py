"""Kills a worker that spends too long on one job.

Only a worker's oldest job is timed, from when it became the oldest or last made progress, so
queueing doesn't count. Time is counted in ticks of the engine's loop, so neither does a spell in
which this process was suspended, or another thread held the GIL, and replies lay unread.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

_TICKS = 16
_LONGEST_TICK = 0.25


class Watchdog:
    def __init__(
        self, seconds: float, kill: Callable[[int], None], grace: Callable[[int], float]
    ) -> None:
        """``grace`` gives a job's extra seconds."""
        self._seconds, self._kill, self._grace = seconds, kill, grace
        self._tick = min(seconds / _TICKS, _LONGEST_TICK)
        self._oldest: Mapping[int, int] = {}
        self._spent: dict[int, tuple[int, float]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def progressed(self, worker: int, job_id: int) -> None:
        if worker in self._spent and self._spent[worker][0] == job_id:
            del self._spent[worker]

    def forget(self, worker: int) -> None:
        self._spent.pop(worker, None)

    def watch(self, oldest: Mapping[int, int]) -> None:
        """``oldest`` gives the oldest job of each worker that holds any."""
        self._oldest = oldest
        if oldest and self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._tick, self._count, loop.time())

    def _count(self, since: float) -> None:
        passed = min(asyncio.get_running_loop().time() - since, 2 * self._tick)
        before, self._spent, self._timer = self._spent, {}, None
        for worker, job_id in self._oldest.items():
            timed, spent = before.get(worker, (None, 0.0))
            spent = spent + passed if timed == job_id else 0.0
            self._spent[worker] = job_id, spent
            if spent >= self._seconds + self._grace(job_id):
                self._kill(worker)
        self.watch(self._oldest)
