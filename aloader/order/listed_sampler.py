"""A plain sequence of indices as ``sampler``: the standard order, over the places in that sequence.

The sequence is read again for each pass, so the user may change it between epochs.
"""

from __future__ import annotations

import copy
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Blocks
from aloader.errors import StateError
from aloader.order import state as states
from aloader.order.batch_sampler import BatchSampler
from aloader.order.feed import Step
from aloader.order.index_source import checksum, plain
from aloader.order.position import Point
from aloader.order.ranks import ALONE, Ranks
from aloader.order.sampler import SamplerPass

Layout = Callable[[np.ndarray], tuple[Blocks, np.ndarray] | None]
"""The blocks that some indices lie in, and their numbers in the dataset."""


def is_plain_sequence(source: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(source, (np.ndarray, tensor)):
        return bool(source.ndim)
    own_ways = any(hasattr(source, name) for name in ("num_replicas", "set_epoch", "state_dict"))
    return isinstance(source, Sequence) and not (own_ways or isinstance(source, (str, bytes)))


class ListedSampler(BatchSampler):
    _kind = "indices"
    _unsplit: int | None = None
    """An epoch that began under version 1, in which every rank went through the whole sequence."""

    def __init__(
        self, source: Any, batch_size: int, samples: int | None, layout: Layout, **options: Any
    ) -> None:
        super().__init__(len(source), batch_size, **options)
        self._source, self._samples, self._layout_of = source, samples, layout
        self._read()

    def __len__(self) -> int:
        now = copy.copy(self)
        now._length = len(self._source)
        return BatchSampler.__len__(now)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._read()
        if isinstance(state, Mapping) and state.get("kind") == "sampler":
            state = self._migrated(states.unseal(state, "sampler"))
        super().load_state_dict(state)
        self._unsplit = state["epoch"] if state.get("unsplit") else None

    def _read(self) -> None:
        source = self._source
        self._length = len(source)
        self._layout: tuple[Blocks | None, np.ndarray | None] | None = None
        if type(source) is range:
            self._indices: Any = source
            self._checksum = checksum([source.start, source.step, len(source)], 0)
            return
        is_array = getattr(source, "ndim", 0) == 1
        indices = (
            np.asarray(source.cpu() if hasattr(source, "cpu") else source) if is_array else None
        )
        if indices is None or indices.dtype.kind not in "iu":
            keys = plain(source)
            if not all(type(key) is int and abs(key) < 1 << 63 for key in keys):
                self._indices, self._checksum = np.fromiter(keys, object), checksum(keys, 0)
                return
            indices = np.array(keys)
        self._indices = indices.astype("<i8")
        self._checksum = zlib.crc32(self._indices.data)

    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        before = self._checksum
        self._read()
        if start.offset and before != self._checksum:
            raise StateError("the sampler's indices have changed since the state was loaded")
        return super()._new_pass(start, ranks, ordered)

    def _is_foreseeable(self, ordered: bool) -> bool:
        # Other keys than integers may be changed in place, or be equal without being the same.
        return type(self._indices) is range or not self._indices.dtype.hasobject

    def _rehearse(self, ranks: Ranks, ordered: bool, start: Point) -> SamplerPass:
        return super()._new_pass(start, ranks, ordered)  # With the sequence as it was last read.

    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]:
        if start.offset and start.epoch == self._unsplit:
            steps = super()._steps(start, ALONE)
            return (step._replace(job=step.job._replace(scope=ranks.scope)) for step in steps)
        self._unsplit = None
        return super()._steps(start, ranks)

    def _listed(self, indices: np.ndarray) -> Any:
        if type(source := self._indices) is range:
            return (source.start + indices * source.step).tolist()
        return source[indices].tolist()

    def _stored(self) -> tuple[Blocks | None, np.ndarray | None]:
        if self._layout is None:
            self._layout = self._layout_of(self._indices) or (None, None)
        return self._layout

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "indices": self._length, "indices_checksum": self._checksum}

    def _describe(self, point: Point) -> dict[str, Any]:
        unsplit = bool(point.offset) and point.epoch == self._unsplit
        return super()._describe(point) | {"length": self._samples_now(), "unsplit": unsplit}

    def _restore(self, state: Mapping[str, Any]) -> Point:
        self._require_samples(state)
        return super()._restore({**state, "length": self._length})

    def _migrated(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Version 1 treated a sequence as any other sampler, and checked only what it delivered."""
        offset, fields = state["offset"], {**state, "kind": self._kind}
        delivered = self._listed(np.arange(min(offset, self._length)))
        if checksum(delivered, 0) != state["drawn"]:
            raise StateError(
                f"the sampler doesn't begin with the {offset} indices that were delivered before "
                "the state was saved"
            )
        del fields["checksum"]
        return states.seal(
            self._kind, fields | self._settings() | {"shuffle": False, "unsplit": True}
        )
