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
from aloader.wire.failures import Failure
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
        self._stateful = not _shuffles_in_a_buffer(self._dataset)
        self._check, self._own = place[0], place[1] if self._stateful else None
        self._digest = 0 if self.order.lanes > 1 and not like_torch else None
        self._is_first = True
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
        ahead = self._ahead
        samples = [ahead.popleft() for _ in range(min(count, len(ahead)))]
        failed = self._like_torch and bool(samples) and type(samples[-1]) is Failure
        before, self.taken = self.taken, self.taken + (count if failed else len(samples))
        own = self._own_state(self._reader)
        place = [checksums.of_identity(samples[-_CHECKED:]) if own is None else None, own]
        self._read(self.looks_ahead)
        if self._ended and len(ahead) < self.looks_ahead:
            ahead.clear()
        more = bool(ahead) or not self._ended
        if before < self._resumes_at:
            differs = self._check is not None and place[0] != self._check
            if differs if self.taken == self._resumes_at else not more:
                raise StateError(
                    "the dataset didn't repeat the samples that were delivered before the state "
                    "was saved or its worker was lost. Seed its shuffling, or give it state_dict "
                    "and load_state_dict."
                )
        if self._digest is not None:
            self._digest = (self._digest + sum(map(checksums.of_everything, samples))) % 2**128
        self.digest = self._digest_to_compare(samples, more)
        if more:
            return samples, LaneCursor(self.taken, place)
        if (own := self._own_state(None)) is not None:
            self.final = [None, own]
        return samples, None

    def _digest_to_compare(self, samples: list[Any], more: bool) -> bytes | None:
        """Of the first batch and, for a dataset that never asks which worker it is in, of all."""
        digest, first, asked = self._digest, self._is_first, bool(self._worker._asked)
        self._is_first, self._digest = False, None if asked else digest
        if digest is None or not samples or (more and not first):
            return None
        # A dataset that splits itself may still make one sample over and over.
        if asked and len({*map(checksums.of_everything, samples)}) == 1:
            return None
        return f"{self.taken} {digest}".encode()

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
        ahead = self._ahead
        while len(ahead) < count and not self._ended:
            if self._like_torch and ahead and type(ahead[-1]) is Failure:
                break  # As in torch, an error ends its batch, and the next starts after it.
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
        return own_states(holders) if self._stateful else None


def _shuffles_in_a_buffer(dataset: Any) -> bool:
    """Hugging Face's state leaves out its buffer, so such a dataset is read again to resume."""
    stages = [getattr(dataset, "_ex_iterable", None)]
    for stage in stages:
        if stage is not None:
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(type(stage).__name__ == "BufferShuffledExamplesIterable" for stage in stages)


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
