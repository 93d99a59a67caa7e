"""The slab pool: which slab a job writes to, and when it may be written to again.

A slab is always in one of three states:

    free --acquire--> with a job --lease--> leased --last view dies--> free
                          '------release-----------------------------> free

A leased slab is never handed out, so a delivered batch never changes. The pool makes no segment
itself: a job without a slab, or with one too small, comes back with a new one to ``add``.
One thread uses the pool. Views may die on any thread.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from aloader.memory.mapping import Segment

# A name costs a descriptor. Further slabs serve only the worker that made them.
MAX_NAMED = 64
# A slab is retired after this many jobs in a row have done without it,
IDLE_JOBS = 512
# or after this many batches in a row have each filled less than a quarter of it.
SPARSE_BATCHES = 32
_ALWAYS_WORTH_KEEPING = 1 << 20


@dataclass(eq=False, slots=True)
class Slab:
    id: int
    segment: Segment
    mapped_by: set[int]
    """The workers that have the slab mapped."""
    freed_at: int = 0
    sparse_batches: int = 0
    reusable: bool = True


class SlabPool:
    def __init__(self, on_retire: Callable[[Slab], None]) -> None:
        self._on_retire = on_retire
        self._slabs: set[Slab] = set()
        self._free: list[Slab] = []
        self._leases: dict[int, tuple[weakref.ref[np.ndarray], Slab]] = {}
        self._ended: deque[weakref.ref[np.ndarray]] = deque()
        self._jobs = 0

    def __len__(self) -> int:
        return len(self._slabs)

    def usage(self) -> tuple[int, int]:
        """From any thread: how many slabs there are, and their bytes."""
        slabs = self._slabs.copy()
        return len(slabs), sum(slab.segment.size for slab in slabs)

    def acquire(self, worker: int, limit: int) -> Slab | None:
        """A slab for ``worker``'s next job, or None if the worker should make one.

        With ``limit`` slabs or more, a free one that this worker can't map makes way for it.
        """
        self._collect()
        self._jobs += 1
        free = self._free
        if free and self._jobs - free[0].freed_at > IDLE_JOBS + len(self._slabs):
            self.retire(free.pop(0))
        for place in range(len(free) - 1, -1, -1):  # The last one freed is likeliest in cache.
            if worker in free[place].mapped_by or free[place].segment.name is not None:
                return free.pop(place)
        if free and len(self._slabs) >= limit:
            self.retire(free.pop(0))
        return None

    def add(self, slab_id: int, segment: Segment, worker: int) -> Slab:
        """Take in a slab that ``worker`` made. It is with that worker's job."""
        if sum(slab.segment.name is not None for slab in self._slabs) >= MAX_NAMED:
            segment.withdraw()
        slab = Slab(slab_id, segment, {worker})
        self._slabs.add(slab)
        return slab

    def note_use(self, slab: Slab, used: int) -> None:
        sparse = slab.segment.size > max(4 * used, _ALWAYS_WORTH_KEEPING)
        slab.sparse_batches = slab.sparse_batches + 1 if sparse else 0

    def lease(self, slab: Slab, limit: int) -> np.ndarray | None:
        """The slab's bytes, to make views of. None if ``limit`` slabs are leased already."""
        self._collect()
        if len(self._leases) >= limit:
            return None
        view = slab.segment.view()
        # The callback runs no Python code: it needs no lock, and can't swallow a Ctrl-C.
        reference = weakref.ref(view, self._ended.append)
        self._leases[id(reference)] = reference, slab
        return view

    def release(self, slab: Slab) -> None:
        if slab.reusable and slab.sparse_batches < SPARSE_BATCHES:
            slab.freed_at = self._jobs
            self._free.append(slab)
        else:
            self.retire(slab)

    def retire(self, slab: Slab) -> None:
        """Give up a slab that is neither free nor leased."""
        self._slabs.remove(slab)
        slab.segment.withdraw()
        self._on_retire(slab)

    def forget(self, worker: int) -> None:
        """The worker has ended, and its mappings with it."""
        for slab in self._slabs:
            slab.mapped_by.discard(worker)

    def spend_leases(self) -> None:
        """Never reuse the slabs now leased: a forked child has views that can't be tracked.

        Any thread may call this.
        """
        for reference, slab in self._leases.copy().values():
            if reference() is not None:  # One that has ended may not have been collected yet.
                slab.reusable = False

    def disown(self) -> None:
        """In a forked child: keep no slab alive, but for those that its arrays may be views of."""
        leased = {slab for reference, slab in self._leases.values() if reference() is not None}
        for slab in self._slabs:
            slab.segment.withdraw()
            if slab not in leased:
                slab.segment.unmap()

    def close(self) -> None:
        """Let go of every slab. A leased one stays mapped until its last view dies."""
        for slab in self._slabs:
            slab.segment.withdraw()
        self._slabs.clear()
        self._free.clear()
        self._leases.clear()
        self._ended.clear()

    def _collect(self) -> None:
        while self._ended:
            self.release(self._leases.pop(id(self._ended.popleft()))[1])
