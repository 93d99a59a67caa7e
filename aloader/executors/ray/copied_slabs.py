"""``JobSlabs`` for batches that come from other machines.

Ray's own buffers are read-only, so a large batch is copied to a slab here. Those are reused like
any others, which spares the page faults and lets a device pin them once.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from aloader.batch.layout import address_of
from aloader.executors.job_slabs import Reader
from aloader.memory.mapping import Segment
from aloader.memory.pool import Slab, SlabPool
from aloader.wire.messages import Done

_HERE = 0  # To the slab pool, this process is the one worker.


class CopiedSlabs:
    def __init__(self, on_retire: Callable[[Segment], None]) -> None:
        self.pool = SlabPool(lambda slab: on_retire(slab.segment))
        self.largest = 0
        self.arrived: dict[int, np.ndarray] = {}
        """By job, the bytes of the batches whose replies are being read."""

    def read(
        self, worker: int, done: Done, reader: Reader, known: Any, limit: int
    ) -> tuple[Any, Segment | None]:
        source, segment = self.arrived.pop(done.id, None), None

        def lease() -> np.ndarray | None:
            nonlocal segment
            assert source is not None
            slab = self._slab_for(done.id, source.size, limit)
            if (view := self.pool.lease(slab, limit)) is None:
                self.pool.release(slab)
            else:
                view[: source.size], segment = source, slab.segment
            return view

        return reader(done.tree, known, source, done.used, lease), segment

    def _slab_for(self, job_id: int, size: int, limit: int) -> Slab:
        slab = self.pool.acquire(_HERE, limit)
        if slab is not None and slab.segment.size < size:
            self.pool.retire(slab)
            slab = None
        if slab is None:
            memory = np.frombuffer(mmap.mmap(-1, size + size // 16), np.uint8)
            segment = Segment(address_of(memory), memory.size, lambda: memory)
            slab = self.pool.add(job_id, segment, _HERE)
            self.largest = max(self.largest, memory.size)
        self.pool.note_use(slab, size)
        return slab

    # The slabs that workers write to are their relays' concern.

    def lend(self, worker: int, job_id: int) -> tuple[Slab | None, bool]:
        return None, True

    def address(self, worker: int, slab: Slab) -> tuple[str, int] | None:
        return None

    def release(self, worker: int, job_id: int) -> None:
        pass

    def unmapped(self, worker: int, job_id: int, why: str) -> None:
        pass

    def go_short(self, why: str) -> None:
        pass

    def reclaim(self, worker: int) -> None:
        pass
