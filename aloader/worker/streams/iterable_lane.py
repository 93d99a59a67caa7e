"""A worker's copy of a torch ``IterableDataset`` as a lane, in the surroundings that it expects.

A cursor's place is [a checksum of the last samples, the dataset's own state or None]. Without a
state of its own, the dataset is read again from the start, and the checksum tells whether it came
out the same. The checksum is a stored format.
"""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Iterator
from typing import Any

from aloader.batch.copying import snapshot
from aloader.context import Job, WorkerInfo
from aloader.errors import StateError
from aloader.order.lane_pass import LaneCursor
from aloader.order.permutation import derive_key
from aloader.order.state import own_states
from aloader.worker.streams import checksums
from aloader.worker.streams.lanes import END, Lane
from aloader.worker.torch_context import stand_in_for_torch

_CHECKED = 4
_FIRST_EPOCH = "_aloader_first_epoch"


class IterableLane(Lane):
    def __init__(
        self, job: Job, worker: WorkerInfo, in_own_process: bool, like_torch: bool
    ) -> None:
        super().__init__(job, worker, awaits=False)
        self._dataset, self._like_torch = worker.dataset, like_torch
        place: Any = self.order.cursor.place or (None, None)
        self._check, self._own = place
        self._at_start: dict[str, Any] | None = None
        self._resumes_at, self._ended = self.taken, False
        if self._own is None:
            self.taken = 0
        if in_own_process and not like_torch:
            # As in torch, the seed less the id is the same in every worker.
            stand_in_for_torch(worker, (derive_key(job.seed, job.epoch) >> 2) + worker.id)

    async def take(self, count: int) -> tuple[list[Any], LaneCursor | None]:
        if self._reader is None:
            self._open()
        self._read(count)
        samples = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        before, self.taken = self.taken, self.taken + len(samples)
        own = self._own_state(self._reader)
        place = [checksums.of_identity(samples[-_CHECKED:]) if own is None else None, own]
        self._read(1)
        at_the_seam = self.taken == self._resumes_at or not self._ahead
        if (
            before < self._resumes_at
            and at_the_seam
            and (not self._ahead or place[0] != self._check)
        ):
            raise StateError(
                "the dataset didn't repeat the samples that were delivered before the state was "
                "saved or its worker was lost. Seed its shuffling, or give it state_dict and "
                "load_state_dict."
            )
        if self._ahead:
            return samples, LaneCursor(self.taken, place)
        if (own := self._own_state(None)) is not None:
            self.final = [None, own]
        return samples, None

    async def close(self) -> None:
        await super().close()
        if self._at_start is not None and not (self._ended or self._like_torch):
            with contextlib.suppress(Exception):  # So that the next pass is a whole one.
                self._dataset.load_state_dict(self._at_start["dataset"])
        self._forget_loaded_state()

    def _forget_loaded_state(self) -> None:
        if hasattr(self._dataset, "_starting_state_dict"):
            # Hugging Face would start there again whenever this epoch is read.
            self._dataset._starting_state_dict = None

    def _open(self) -> None:
        self._draw_for(0, self.job.scope)
        self._at_start, own = self._own_state(None), copy.deepcopy(self._own or {})
        if "dataset" in own and (self.taken or pickle.dumps(own) != pickle.dumps(self._at_start)):
            self._dataset.load_state_dict(own["dataset"])
            if not self.taken:
                self._at_start = copy.deepcopy(self._own)
        if not self._like_torch:
            _tell_epoch(self._dataset, self.job.epoch)
        self._reader = iter(self._dataset)
        if "iterator" in own:
            self._reader.load_state_dict(own["iterator"])
        if self._at_start is not None and not self.taken:
            self._read(1)
            if self._ended:  # Its state is from when it had run out, and it took that literally.
                self._forget_loaded_state()
                self._reader, self._ended = iter(self._dataset), False

    def _read(self, count: int) -> None:
        while len(self._ahead) < count and not self._ended:
            try:
                sample = next(self._reader, END)
            except BaseException as error:
                sample = self._failure(error, "while iterating the dataset")
            if sample is END:
                self._ended = True
            else:
                self._ahead.append(snapshot(sample))

    def _own_state(self, iterator: Any) -> dict[str, Any] | None:
        holders = {"dataset": self._dataset}
        if iterator is not self._dataset:
            holders["iterator"] = iterator
        return own_states(holders)


def _tell_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    # webdataset's stages count their own iterations, which a new process would start again.
    for stage in _stages(dataset):
        if type(vars(stage).get("epoch")) is int:
            stage.epoch = vars(stage).setdefault(_FIRST_EPOCH, stage.epoch) + epoch


def _stages(stage: Any) -> Iterator[Any]:
    if any(kind.__module__.startswith("webdataset") for kind in type(stage).__mro__):
        yield stage
        for inner in getattr(stage, "pipeline", ()):
            yield from _stages(inner)
