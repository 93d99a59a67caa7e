"""Some of a dataset's samples, in any order, with the storage blocks that they lie in."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Blocks, Fingerprint, Indexed, Out, digest
from aloader.datasets.views.forwarding import Forwarding
from aloader.datasets.views.picks import ListedPicks, Picks

_STEP = 1 << 16


class Selection(Forwarding):
    def __init__(self, inner: Indexed, picks: Picks) -> None:
        super().__init__(inner)
        self._picks = picks

    def __len__(self) -> int:
        return self._picks.count

    def __repr__(self) -> str:
        return f"<{len(self):,} samples of {self._inner!r}>"

    def read_sample(self, index: int) -> Any:
        return self._inner[self._picks.at(index)]

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        return super().read_batch(self._picks(indices), out)

    def read_column(self, name: str) -> np.ndarray | None:
        return self._picked(super().read_column(name))

    def read_lengths(self, name: str) -> np.ndarray | None:
        return self._picked(super().read_lengths(name))

    def blocks(self) -> Blocks | None:
        return self.layout and self.layout[0]

    def read_ahead(self, numbers: Sequence[int]) -> None:
        if self.layout is not None:
            self._inner.read_ahead(self.layout[1][list(numbers)].tolist())

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self._picks.facts(), [super().fingerprint()])

    def version(self) -> str | None:
        return (inner := super().version()) and digest([inner, self._picks.facts()])

    def _picked(self, column: np.ndarray | None) -> np.ndarray | None:
        if column is None:
            return None
        picked = np.empty((len(self), *column.shape[1:]), column.dtype)
        for start in range(0, len(self), _STEP):
            places = np.arange(start, min(start + _STEP, len(self)))
            picked[start : start + _STEP] = column[self._picks(places)]
        return picked

    @functools.cached_property
    def layout(self) -> tuple[Blocks, np.ndarray] | None:
        """The blocks, and the number that each has in the inner dataset."""
        if (inner := super().blocks()) is None or not len(self):
            return None
        arrange = None
        if self._picks.rising and inner.arrange is None:
            ends = self._picks.before(inner.ends)
        elif inner.window is None:
            return None
        else:
            places = self._picks(np.arange(len(self)))
            if inner.arrange is not None:
                places = inner.arrange(np.arange(len(self._inner))).argsort()[places]
            order = places.argsort(kind="stable")
            ends, arrange = places[order].searchsorted(inner.ends), ListedPicks(order)
        kept = np.flatnonzero(np.diff(ends, prepend=0))
        size = inner.size and inner.size * len(kept) // len(ends)
        return Blocks(ends[kept], inner.window, size, arrange), kept
