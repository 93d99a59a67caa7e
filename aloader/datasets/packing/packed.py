"""The dataset that ``pack`` gives. A row is found by arithmetic on its plan, and read by itself."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.dataset import Dataset
from aloader.datasets.packing.documents import Documents, PackedField
from aloader.datasets.packing.plan import PackPlan, Portion
from aloader.datasets.packing.rows import MASK, TOKENS, Row, columns_of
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


class PackedRows(Dataset):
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
        self._paddings.pop(MASK, None)
        shapes = [(name, like.dtype.str, like.shape) for name, like in self._paddings.items()]
        self._form = shapes, ignored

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
        return Columns(columns_of(self._rows(indices.tolist(), out), self._ignored, out))

    def _read_with(
        self, parts: Sequence[Any], numbers: list[int], indices: np.ndarray, out: Out
    ) -> Columns | None:
        places: dict[int, list[int]] = {}
        for at, number in enumerate(numbers):
            places.setdefault(number, []).append(at)
        for number in places:
            if type(parts[number]) is not PackedRows or parts[number]._form != self._form:
                return None
        rows: list[Any] = indices.tolist()
        for number, mine in sorted(places.items()):
            read = parts[number]._rows([rows[at] for at in mine], out._apart(mine))
            for at, row in zip(mine, read, strict=True):
                rows[at] = row
        return Columns(columns_of(rows, self._ignored, out))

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
        facts = [self._whole, self._plan.facts(), repr(self._form), pads]
        return (inner := version_of(self._inner)) and digest([inner, facts])

    @functools.cached_property
    def _by_first(self) -> Selection:
        return Selection(self._inner, self._plan)

    def _rows(self, indices: list[int], out: Out) -> list[Row]:
        pieces: list[Portion] = []
        numbers, bounds = [], []
        for number, own in enumerate(map(self._plan.pieces, indices)):
            bounds.append(slice(len(pieces), len(pieces) + len(own)))
            pieces += own
            numbers += [number] * len(own)
        parts = self._documents.read(pieces, numbers, out)
        return [(parts[row], self._paddings) for row in bounds]
