"""What the engine asks of whatever runs its jobs. Calls are on its loop, unless they say not."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from aloader._util.interpreter import Surroundings
from aloader.context import Job
from aloader.memory.mapping import Segment
from aloader.wire.recipe import Recipe


class Outcome(NamedTuple):
    batch: Any = None
    error: Exception | None = None
    slab: Segment | None = None
    """What the batch's large arrays are views of."""
    report: Any = None
    """For the feed: a ``LaneReport`` or a ``Regrouping``."""
    samples: int = 0
    bad: tuple[Exception, ...] = ()
    """The errors of the samples that ``on_error`` left out. With no samples, there is no batch."""


class Death(NamedTuple):
    how: str
    """Reads like "worker 1 (process 70) was killed by SIGSEGV"."""
    timed_out: bool = False
    by_sigkill: bool = False
    """Whether it was a SIGKILL that the loader didn't send."""
    last_words: str = ""
    """What ``faulthandler`` wrote."""


class Listener(Protocol):
    """What an executor reports. A job ends in ``job_done``, ``job_undone`` or ``worker_lost``."""

    warn: Callable[[str], None]
    fail: Callable[[Exception], None]
    """Report an error after which no more jobs can be run."""

    @property
    def capacity(self) -> int:
        """The most batches that may be undelivered at once."""

    between_passes: bool
    """Whether any job that a worker holds is for a pass that hasn't begun."""

    def cannot_add(self, worker: int) -> None:
        """A worker that ``want`` asked for couldn't be started. Those before it will have to do."""

    def worker_ready(self, worker: int) -> None: ...

    def job_done(self, worker: int, job_id: int, outcome: Outcome) -> None: ...

    def bundle_done(self, worker: int, first: int, outcomes: Sequence[Outcome]) -> None:
        """Jobs beyond the outcomes must be run again."""

    def job_progressed(self, worker: int, job_id: int) -> None: ...

    def job_undone(self, worker: int, job_id: int) -> None:
        """The job must be run again, as when its slab couldn't be mapped."""

    def sample_entered(self, job_id: int, mark: tuple[int, int], name: str, stack: str) -> None: ...

    def sample_left(self, job_id: int, mark: tuple[int, int]) -> None: ...

    def worker_spent(self, worker: int, lap: tuple[float, ...]) -> None: ...

    def worker_lost(self, worker: int, death: Death | None) -> None:
        """``death`` is None if it didn't die, and its jobs only have to be run again."""

    def slab_retired(self, slab: Segment) -> None: ...

    def rouse(self) -> None:
        """Wake the consumer, if it is waiting for a batch."""

    def advance(self) -> None:
        """Act on what has been reported. Called once after a run of reports."""


class Executor(abc.ABC):
    largest_batch = 0
    """In bytes, since the last call of ``sizes``."""

    @abc.abstractmethod
    async def start(self, listener: Listener) -> None:
        """Start the workers. Each takes jobs once it has been reported ready."""

    @abc.abstractmethod
    def run(self, worker: int, job_id: int, job: Job) -> None:
        """The job may wait for the next ``flush``."""

    def run_bundle(self, worker: int, first: int, jobs: Sequence[Job]) -> None:
        """Jobs whose ids follow ``first``. To the other calls they are one job, with that id."""
        raise NotImplementedError

    def want(self, workers: int) -> None:
        """Start whichever of the first so many workers aren't running."""
        raise NotImplementedError

    def let_go(self, worker: int) -> None:
        """End a worker that holds no job. It isn't reported lost."""
        raise NotImplementedError

    def sizes(self) -> tuple[int, int]:
        """The bytes of the largest batch since the last call, and of a worker on this machine."""
        raise NotImplementedError

    def flush(self) -> None:  # noqa: B027
        pass

    def time_out(self, worker: int) -> None:
        """End a worker that is too slow, where that is possible. It is then reported lost."""
        raise NotImplementedError

    def renew(self, recipe: Recipe | None) -> None:  # noqa: B027
        """End the workers, and run their jobs and all later ones with ``recipe`` as it now is.

        With None, there are no workers until the next call.
        """

    def follow(self, earlier: Surroundings, now: Surroundings) -> None:  # noqa: B027
        """The program's have changed, and all later jobs are to see that."""

    def renewal(self, recipe: Recipe) -> Callable[[], None]:
        """From the consumer's thread, which may have a part in it: the call that will ``renew``."""
        return functools.partial(self.renew, recipe)

    def dismiss(self, then: Callable[[], object]) -> None:
        """Have no workers until the next ``renew``. ``then`` is called once they have gone."""
        then()

    def attend_to(self, recipe: Recipe) -> None:  # noqa: B027
        """From the consumer's thread, after ``rouse``: do what only that thread can."""

    def slabs(self) -> tuple[int, int]:
        """From any thread: how many slabs there are, and their bytes."""
        return 0, 0

    def attend(self, loop: Any) -> None:  # noqa: B027
        """From the consumer's thread, before each batch: the loop for the user's async code."""

    async def settle(self) -> None:  # noqa: B027
        """On the consumer's loop, after closing: wait for what was running there."""

    def cost_of_new_slab(self) -> float:
        """Roughly the seconds that it takes to make room for one more undelivered batch."""
        return 0.005

    @abc.abstractmethod
    async def aclose(self) -> None:
        """Stop the workers and release everything, however far ``start`` came."""

    def before_fork(self) -> None:  # noqa: B027
        """The user is about to fork. Called on the forking thread."""

    def after_fork(self) -> None:  # noqa: B027
        """Called in the user's forked child, which must not keep the workers alive."""
