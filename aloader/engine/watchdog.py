"""Kills a worker that spends too long on one sample.

Only a worker's oldest job is timed, from when it became the oldest or last made progress, so
queueing doesn't count.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping


class Watchdog:
    def __init__(self, seconds: float, kill: Callable[[int], None]) -> None:
        self._seconds, self._kill = seconds, kill
        self._timers: dict[int, tuple[int, asyncio.TimerHandle]] = {}

    def progressed(self, worker: int, job_id: int) -> None:
        """The next ``watch`` starts the job's time again."""
        if worker in self._timers and self._timers[worker][0] == job_id:
            self._timers.pop(worker)[1].cancel()

    def watch(self, oldest: Mapping[int, int]) -> None:
        """``oldest`` gives the oldest job of each worker that holds any."""
        for worker, (job_id, timer) in list(self._timers.items()):
            if oldest.get(worker) != job_id:
                timer.cancel()
                del self._timers[worker]
        for worker in oldest.keys() - self._timers.keys():
            timer = asyncio.get_running_loop().call_later(self._seconds, self._kill, worker)
            self._timers[worker] = oldest[worker], timer
