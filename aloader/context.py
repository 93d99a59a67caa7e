"""Which sample is being made, and by which worker: what ``rng`` and ``worker_info`` read."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

COLLATING = -1
"""The place of code that works on the whole batch."""


class MixStart(NamedTuple):
    """Where mixes stand at the start of an epoch."""

    version: int
    """Of their order."""
    epoch: int
    identity: int | None = None
    """The one mix that the rest is about. Any other has gone evenly through its epochs."""
    cursors: tuple[int, ...] = ()
    """How many samples each source has given."""
    windows: tuple[int, ...] = ()
    """The blocks that each source's order mixes at once, or 0 for all its samples."""


MIX_VERSION = 2


class Job(NamedTuple):
    """All that a batch depends on. Any worker can run it, at any time, with the same result."""

    indices: Sequence[Any]
    seed: int
    epoch: int
    start: int
    """The first sample's position in the epoch. The others follow it."""
    scope: int = 0
    """0 where all ranks share the positions. Otherwise it tells apart those that count alone."""
    cargo: Any = None
    """The samples themselves, or the lane to read them from. ``indices`` then only number them."""
    ahead: Sequence[int] = ()
    """The dataset's storage blocks that are needed now and next."""
    retry: Any = None
    """A ``Retry``, once a worker has been lost with this job."""
    mix: MixStart | None = None
    """None where the epoch says it all."""


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    """From 0 to ``num_workers - 1``."""
    num_workers: int
    dataset: Any = field(repr=False)
    """This worker's own copy. None for a live source, which stays with the consumer."""
    _asked: set[str] = field(default_factory=set, repr=False, compare=False)
    """Not empty once the user's code has asked which worker it is in."""


@dataclass(slots=True)
class Cursor:
    worker: WorkerInfo
    job: Job | None = None
    place: int = 0
    """The current sample's place in the job."""
    generators: dict[int, np.random.Generator] = field(default_factory=dict)
    """By place. All of a job's cursors share them, so a sample has one from read to transform."""


cursor: ContextVar[Cursor | None] = ContextVar("aloader.cursor", default=None)
_this_worker: WorkerInfo | None = None


def become_worker(worker: WorkerInfo) -> None:
    global _this_worker
    _this_worker = worker


def worker_info() -> WorkerInfo | None:
    """The worker that runs this code, with ``id``, ``num_workers`` and ``dataset``.

    With ``workers=0``, the loader's own process counts as worker 0 of 1 while it makes samples.
    Anywhere else the result is None.
    """
    current = cursor.get()
    worker = _this_worker if current is None else current.worker
    if worker is not None:
        worker._asked.add("worker_info")
    return worker


def current_mix() -> MixStart:
    """Outside a loader, mixes are in epoch 0."""
    current = cursor.get()
    job = None if current is None else current.job
    return (job and job.mix) or MixStart(MIX_VERSION, job.epoch if job else 0)


def rng() -> np.random.Generator:
    """The current sample's own random generator, keyed by seed, epoch and position.

    It gives the same draws for any number of workers, any concurrency, and after a resume.
    Outside a loader, as in a plain ``dataset[0]``, each call gives a new unseeded generator.
    """
    import numpy as np

    current = cursor.get()
    if current is None or current.job is None:
        return np.random.default_rng()
    job, place = current.job, current.place
    generator = current.generators.get(place)
    if generator is None:
        # This key is a stored format: a saved state must lead to the same draws in any release.
        key = [job.seed, job.epoch, job.start + max(place, 0), job.scope, place == COLLATING]
        words = np.array(key, "<u8").view("<u4").astype(np.uint32)
        generator = current.generators[place] = np.random.Generator(np.random.PCG64(words))
    return generator
