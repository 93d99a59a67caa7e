"""When to stop replacing a worker. A state machine with no I/O.

Only deaths while starting or idle are counted here. Recovery limits the others, job by job.
"""

from __future__ import annotations

from collections import Counter

OUT_OF_MEMORY = (
    " That is what the kernel's out-of-memory killer sends: look in `dmesg`, or at the container's "
    "memory limit, and use smaller samples or fewer workers."
)
_FIRST_STARTS = 3
"""Tries for a worker that has never been ready."""
_IN_A_ROW = 10
_LONG_LIFE = 10.0
"""A worker that has been ready for this many seconds has started successfully."""


class Restarts:
    def __init__(self) -> None:
        self._ready_at: dict[int, float] = {}
        self._fruitless: Counter[int] = Counter()

    def ready(self, worker: int, now: float) -> None:
        self._ready_at[worker] = now

    def worked(self, worker: int) -> None:
        self._fruitless[worker] = 0

    def refusal(self, worker: int, ready: bool, busy: bool, now: float) -> str | None:
        """The worker has died. The result says why it is not to be replaced, if it isn't."""
        if ready and (busy or now - self._ready_at[worker] > _LONG_LIFE):
            self._fruitless[worker] = 0
            return None
        self._fruitless[worker] += 1
        count = self._fruitless[worker]
        if count < (_IN_A_ROW if worker in self._ready_at else _FIRST_STARTS):
            return None
        return (
            f"while it was {'idle' if ready else 'starting'}, and was given up after {count} tries"
        )
