"""Which slab each job writes to, from the job's start until the consumer has its batch.

A slab stays with its job until the job's reply or its worker's end, even if no one wants the
batch any more, so nothing is ever written to a slab that is free or leased.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from aloader.errors import LoaderError
from aloader.memory import segments, shortage
from aloader.memory.mapping import Segment
from aloader.memory.pool import Slab, SlabPool
from aloader.wire.messages import Done, Drop, Message, Settle

# After a slab couldn't be made, the seconds before another is tried.
_SHORTAGE = 1.0
_SHORTAGES = shortage.DESCRIPTORS + shortage.MEMORY

Reader = Callable[[Any, Any, np.ndarray | None, int, Callable[[], np.ndarray | None]], Any]
"""``layout.unpack``, or something that takes its arguments."""


class SlabUnreadable(Exception):
    """The batch is in a slab that can't be mapped, so its job must be run again."""


class JobSlabs(Protocol):
    pool: SlabPool
    largest: int
    """The size of the largest slab so far."""

    def lend(self, worker: int, job_id: int) -> tuple[Slab | None, bool]:
        """The job's slab, and whether its worker may make one."""

    def address(self, worker: int, slab: Slab) -> tuple[str, int] | None:
        """The slab's name and size, for a worker that hasn't been told them."""

    def read(
        self, worker: int, done: Done, reader: Reader, known: Any, limit: int
    ) -> tuple[Any, Segment | None]:
        """The batch, and the slab that it has views of. At most ``limit`` are leased."""

    def release(self, worker: int, job_id: int) -> None:
        """The job has ended without a batch."""

    def unmapped(self, worker: int, job_id: int, why: str) -> None:
        """Likewise, because its worker couldn't map its slab."""

    def go_short(self, why: str) -> None:
        """A slab couldn't be made, so send batches through the pipes for a while."""

    def reclaim(self, worker: int) -> None:
        """Take back what a worker held. It must have been reaped."""


class SharedSlabs:
    """For workers on this machine, which write to the parent's slabs directly."""

    def __init__(
        self,
        limit: Callable[[], int],
        tell: Callable[[int, Message], None],
        warn: Callable[[str], None],
        on_retire: Callable[[Segment], None],
    ) -> None:
        self.pool = SlabPool(self._retired)
        self.label = segments.new_label()
        self.largest = 0
        self._limit, self._tell, self._warn, self._on_retire = limit, tell, warn, on_retire
        self._lent: dict[tuple[int, int], Slab | None] = {}
        self._short_until: float | None = None
        self._by_pipe: set[int] = set()
        self._unread: deque[int] = deque(maxlen=256)

    def lend(self, worker: int, job_id: int) -> tuple[Slab | None, bool]:
        if job_id in self._by_pipe:
            self._by_pipe.remove(job_id)
            self._lent[worker, job_id] = None
            return None, False
        slab = self._lent[worker, job_id] = self.pool.acquire(worker, self._limit())
        return slab, self._short_until is None or time.monotonic() > self._short_until

    def address(self, worker: int, slab: Slab) -> tuple[str, int] | None:
        if worker in slab.mapped_by:
            return None
        assert slab.segment.name is not None
        slab.mapped_by.add(worker)
        return slab.segment.name, slab.segment.size

    def read(
        self, worker: int, done: Done, reader: Reader, known: Any, limit: int
    ) -> tuple[Any, Segment | None]:
        slab, leased = self._lent.pop((worker, done.id)), False

        def lease() -> np.ndarray | None:
            nonlocal leased
            view = None if slab is None else self.pool.lease(slab, limit)
            leased = view is not None
            return view

        if done.created is not None:
            if slab is not None:
                self.pool.retire(slab)
            slab = self._adopt(worker, done.id, *done.created)
        if slab is None:
            return reader(done.tree, known, None, done.used, lease), None
        try:
            self.pool.note_use(slab, done.used)
            batch = reader(done.tree, known, slab.segment.view(), done.used, lease)
            return batch, slab.segment if leased else None
        finally:
            if not leased:
                self.pool.release(slab)

    def release(self, worker: int, job_id: int) -> None:
        if (slab := self._lent.pop((worker, job_id))) is not None:
            self.pool.release(slab)

    def unmapped(self, worker: int, job_id: int, why: str) -> None:
        if (slab := self._lent.pop((worker, job_id))) is not None:
            self.pool.retire(slab)
        self.go_short(why)
        self._by_pipe.add(job_id)

    def go_short(self, why: str) -> None:
        if self._short_until is None:
            self._warn(f"Batches go through pipes for now, which is slower: {why}")
        self._short_until = time.monotonic() + _SHORTAGE

    def reclaim(self, worker: int) -> None:
        self.pool.forget(worker)
        for job_id in [job_id for holder, job_id in self._lent if holder == worker]:
            segments.sweep(f"{self.label}{job_id:x}")
            self.release(worker, job_id)

    def _adopt(self, worker: int, slab_id: int, name: str, size: int) -> Slab:
        try:
            segment = segments.attach(name, size)
        except LoaderError as error:
            self._tell(worker, Drop(slab_id))
            # Any other error may only mean that the worker has just died, taking its slab along.
            if getattr(error.__cause__, "errno", None) in _SHORTAGES or slab_id in self._unread:
                self.go_short(str(error))
                self._by_pipe.add(slab_id)
            self._unread.append(slab_id)
            raise SlabUnreadable from None
        self._tell(worker, Settle(slab_id))
        self.largest = max(self.largest, size)
        return self.pool.add(slab_id, segment, worker)

    def _retired(self, slab: Slab) -> None:
        self._on_retire(slab.segment)
        for number in slab.mapped_by:
            self._tell(number, Drop(slab.id))
