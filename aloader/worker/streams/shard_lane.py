"""One lane of ``Shards``: its shards read one after another, and shuffled in windows.

A cursor's place is [the shard's number in the lane, the offset in it, a check]. It is where the
next sample's window starts; without windows, where that sample is. The check is where the window
ended and how many errors it held, which tells whether reading it again gave the same.
The dealing of shards and the order in a window are stored formats.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from aloader.batch.copying import snapshot
from aloader.context import Job, WorkerInfo
from aloader.datasets.sources import Shards
from aloader.errors import StateError
from aloader.order.lane_pass import LaneCursor
from aloader.order.permutation import Permutation, derive_key
from aloader.wire.failures import Failure
from aloader.worker.streams.lanes import END, Lane

_dealing = functools.lru_cache(4)(Permutation)  # All of a cycle's lanes share one.


class ShardLane(Lane):
    def __init__(self, job: Job, worker: WorkerInfo, awaits: bool) -> None:
        super().__init__(job, worker, awaits)
        source: Shards = worker.dataset
        self._source, order = source, self.order
        numbers = np.arange(order.lane, len(source._shards), order.lanes)
        self._key = derive_key(job.seed, job.epoch, order.cycle)
        if order.shuffle:
            numbers = _dealing(len(source._shards), self._key)(numbers)
        self._numbers: list[int] = numbers.tolist()
        self._window = source._shuffle_buffer if order.shuffle else 0
        place: Any = order.cursor.place or (0, 0, None)
        self._shard, self._skip, self._check = place
        self._offset = 0
        self._windows, self._delivered = divmod(self.taken, self._window or 1)

    async def take(self, count: int) -> tuple[list[Any], LaneCursor | None]:
        ahead = self._ahead
        await self._fill(count)
        samples = [ahead.popleft()[1] for _ in range(min(count, len(ahead)))]
        await self._fill(1)
        self.taken += len(samples)
        return samples, LaneCursor(self.taken, list(ahead[0][0])) if ahead else None

    def next_sample(self) -> Any:
        return self._ahead[0][1]

    async def _fill(self, count: int) -> None:
        while len(self._ahead) < count and self._shard < len(self._numbers):
            if self._window:
                self._add_window(await self._read(self._window))
            else:
                self._ahead.extend(await self._read(count - len(self._ahead)))

    def _add_window(self, read: list[tuple[Any, Any]]) -> None:
        check = None
        if read:
            check = [*read[-1][0][:2], sum(type(sample) is Failure for _, sample in read)]
        if self._delivered and check != self._check:
            raise self._changed("gives other samples than it did")
        if read:
            place = *read[0][0][:2], check
            key = derive_key(self._key, self.order.lane, self._windows)
            order = Permutation(len(read), key)(np.arange(self._delivered, len(read)))
            self._ahead.extend((place, read[at][1]) for at in order.tolist())
        self._windows, self._delivered = self._windows + 1, 0

    async def _read(self, count: int) -> list[tuple[Any, Any]]:
        """The next samples, each with its place."""
        read: list[tuple[Any, Any]] = []
        while len(read) < count and self._shard < len(self._numbers):
            try:
                if self._reader is None:
                    self._open_shard()
                if self._reader_awaits:
                    sample = await anext(self._reader, END)
                else:
                    sample = next(self._reader, END)
            except BaseException as error:
                sample = self._failure(error, f"while reading {self._name()}")
            over = sample is END or type(sample) is Failure
            if over and self._offset < self._skip:
                if type(sample) is Failure:
                    raise sample.error
                raise self._changed(f"ends after {self._offset} samples, and was longer")
            if self._offset < self._skip:
                self.observer.catching_up()
            elif sample is not END:
                read.append(((self._shard, self._offset, None), snapshot(sample)))
            self._offset += 1
            if over:
                await self.close()
                self._shard, self._offset, self._skip = self._shard + 1, 0, 0
        return read

    def _open_shard(self) -> None:
        number = self._numbers[self._shard]
        self._draw_for(number, self.order.cycle)
        samples: Any = self._source._read(self._source._shards[number])
        self._reader_awaits = hasattr(samples, "__aiter__")
        if self._reader_awaits and not self._awaits:
            raise TypeError("read gave an async iterable, so declare it with `async def` and yield")
        self._reader = aiter(samples) if self._reader_awaits else iter(samples)

    def _name(self) -> str:
        number = self._numbers[min(self._shard, len(self._numbers) - 1)]
        return f"shard {self._source._shards[number]!r:.200}"

    def _changed(self, how: str) -> StateError:
        return StateError(f"can't resume the lane: {self._name()}, or one before it, {how}")
