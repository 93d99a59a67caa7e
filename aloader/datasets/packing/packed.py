"""The dataset that ``pack`` gives. A row is found by arithmetic on its plan, and read by itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.dataset import Dataset
from aloader.datasets.packing.documents import Documents, PackedField
from aloader.datasets.packing.plan import START, STOP, PackPlan
from aloader.datasets.packing.rows import TOKENS, Row, filled
from aloader.datasets.protocol import (
    Blocks,
    Fingerprint,
    Indexed,
    Out,
    blocks_of,
    digest,
    version_of,
)
from aloader.datasets.views.selection import Selection


class Packed(Dataset):
    _changes_labels = True

    def __init__(
        self,
        inner: Indexed,
        plan: PackPlan,
        whole: bool,
        fields: Sequence[PackedField],
        chosen: bool,
        ignored: Any,
    ) -> None:
        self._inner, self._plan, self._whole, self._ignored = inner, plan, whole, ignored
        self._documents, self._length = Documents(inner, fields, chosen), plan.length
        self._paddings = {TOKENS if name is None else name: like for name, like in fields}
        self._form = [(name, like.dtype.str, like.shape) for name, like in self._paddings.items()]

    def __len__(self) -> int:
        return self._plan.count

    def __repr__(self) -> str:
        full = self._plan.tokens / (len(self) * self._length)
        return f"<{len(self):,} rows of {self._length:,}, {full:.1%} full, from {self._inner!r}>"

    @property
    def _inners(self) -> Sequence[Indexed]:
        return (self._inner,)

    def read_sample(self, index: int) -> Any:
        columns = self.read_batch(np.array([index]), Out.here()).columns
        return {name: column[0] for name, column in columns.items()}

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns:
        return filled(self._rows(indices, out), self._paddings, out)

    def _read_with(
        self, parts: Sequence[Any], places: Sequence[np.ndarray], indices: np.ndarray, out: Out
    ) -> Columns | None:
        if any(type(part) is not Packed or part._form != self._form for part in parts):
            return None
        rows: list[Any] = [None] * len(indices)
        for part, mine in zip(parts, places, strict=True):
            chosen = mine.tolist()
            for at, row in zip(chosen, part._rows(indices[mine], out._apart(chosen)), strict=True):
                rows[at] = row
        return filled(rows, self._paddings, out)

    def read_lengths(self, name: str) -> np.ndarray | None:
        return np.full(len(self), self._length, np.int64) if name in self._paddings else None

    def blocks(self) -> Blocks | None:
        """A row is in the block of its first document."""
        stored = blocks_of(self._inner)
        if stored is None or stored.window is None or (blocks := self._by_first.blocks()) is None:
            return None
        return blocks._replace(size=stored.size)

    def read_ahead(self, numbers: Sequence[int]) -> None:
        self._by_first.read_ahead(numbers)

    def fingerprint(self) -> Fingerprint:
        facts = ["pack", self._whole, self._plan.facts()]
        return Fingerprint.of(facts, [self._inner.fingerprint()])

    def version(self) -> str | None:
        pads = [repr(like.flat[0].item()) for like in self._paddings.values() if like.size]
        facts = [self._whole, self._plan.facts(), repr(self._form), pads, repr(self._ignored)]
        return (inner := version_of(self._inner)) and digest([inner, facts])

    @functools.cached_property
    def _by_first(self) -> Selection:
        return Selection(self._inner, self._plan)

    def _rows(self, indices: np.ndarray, out: Out) -> list[Row]:
        by_row = [*map(self._plan.pieces, indices.tolist())]
        pieces = np.array(
            [(*piece, at) for at, own in enumerate(by_row) for piece in own], np.int64
        )
        values, length = self._documents.read(pieces, out), self._length
        sizes = ([piece[STOP] - piece[START] for piece in own] for own in by_row)
        rows, first = [], 0
        for own in sizes:
            room, stop, fields = length - sum(own), first + len(own), {}
            for (name, padding), column in zip(self._paddings.items(), values, strict=True):
                fields[name] = [*column[first:stop], padding[:room]] if room else column[first:stop]
            rows.append(Row(own, room, fields, self._ignored))
            first = stop
        return rows
