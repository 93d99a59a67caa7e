"""What the engine asks of whatever runs its jobs. Every call is made on the engine's loop."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple, Protocol

from aloader.context import Job
from aloader.memory.mapping import Segment


class Outcome(NamedTuple):
    batch: Any = None
    error: Exception | None = None
    slab: Segment | None = None
    """What the batch's large arrays are views of."""


class Listener(Protocol):
    """What an executor reports. Each job ends in one ``job_done``, or in its ``worker_lost``."""

    @property
    def capacity(self) -> int:
        """The most batches that may be undelivered at once."""

    def worker_ready(self, worker: int) -> None: ...

    def job_done(self, worker: int, job_id: int, outcome: Outcome) -> None: ...

    def worker_lost(self, worker: int, how: str | None) -> None:
        """``how`` it died, or None if its jobs are not to blame."""

    def slab_retired(self, slab: Segment) -> None: ...

    def warn(self, message: str) -> None: ...

    def fail(self, error: Exception) -> None:
        """Nothing more can be run."""

    def advance(self) -> None:
        """Act on what has been reported. Called once after a run of reports."""


class Executor(abc.ABC):
    @abc.abstractmethod
    async def start(self, listener: Listener) -> None:
        """Start the workers. Each takes jobs once it has been reported ready."""

    @abc.abstractmethod
    def run(self, worker: int, job_id: int, job: Job) -> None:
        """The job may wait for the next ``flush``."""

    def flush(self) -> None:  # noqa: B027
        pass

    def cost_of_room(self) -> float:
        """Roughly the seconds that it takes to make room for one more undelivered batch."""
        return 0.005

    @abc.abstractmethod
    async def aclose(self) -> None:
        """Stop the workers and release everything, however far ``start`` came."""

    def before_fork(self) -> None:  # noqa: B027
        """The user is about to fork. Called on the forking thread."""

    def after_fork(self) -> None:  # noqa: B027
        """Called in the user's forked child, which must not keep the workers alive."""
