"""Datasets one after the other, with all their storage blocks."""

from __future__ import annotations

import bisect
import functools
import itertools
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import (
    Blocks,
    Fingerprint,
    Indexed,
    Out,
    blocks_of,
    digest,
    version_of,
)
from aloader.datasets.reading import awaits, column_of, end_to_end, lengths_of, read_from_parts
from aloader.order.permutation import Permutation

_MOST_PIECES = 1 << 16


class Concat(Indexed):
    def __init__(self, parts: Sequence[Indexed]) -> None:
        self._parts: list[Indexed] = []
        for part in parts:
            self._parts += part._parts if isinstance(part, Concat) else [part]
        self._firsts = [0, *itertools.accumulate(map(len, self._parts))]
        self._awaits = any(map(awaits, self._parts))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __repr__(self) -> str:
        more = len(self._parts) - 1
        return f"<{self._parts[0]!r} + {more:,} more: {len(self):,} samples>"

    @property
    def _inners(self) -> Sequence[Indexed]:
        return self._parts

    @property
    def classes(self) -> Any:
        return self._parts[0].classes  # type: ignore[attr-defined]

    @property
    def decoding(self) -> Any:
        """A random one if any part has one."""
        found = filter(None, (getattr(part, "decoding", None) for part in self._parts))
        return max(found, key=lambda decoding: decoding.is_random, default=None)

    def read_sample(self, index: int) -> Any:
        number = bisect.bisect_right(self._firsts, index) - 1
        return self._parts[number][index - self._firsts[number]]

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        if self._awaits:
            return None
        numbers = self._starts.searchsorted(indices, "right") - 1
        return read_from_parts(self._parts, numbers, indices - self._starts[numbers], out)

    def read_column(self, name: str) -> np.ndarray:
        return end_to_end([column_of(part, name) for part in self._parts])

    def read_lengths(self, name: str) -> np.ndarray:
        return np.concatenate([lengths_of(part, name) for part in self._parts])

    def blocks(self) -> Blocks | None:
        pieces = self._pieces
        if not pieces:
            return None
        dear = [blocks for _, blocks in pieces if blocks.window is not None]
        sizes = [blocks.size for blocks in dear]
        return Blocks(
            np.concatenate([blocks.ends + self._firsts[number] for number, blocks in pieces]),
            max((blocks.window or 0 for blocks in dear), default=None),
            None if None in sizes else sum(filter(None, sizes)),
            self._arrange if any(blocks.arrange for _, blocks in pieces) else None,
        )

    def read_ahead(self, numbers: Sequence[int]) -> None:
        firsts = [0, *itertools.accumulate(len(blocks.ends) for _, blocks in self._pieces)]
        for at, run in itertools.groupby(numbers, lambda n: bisect.bisect_right(firsts, n) - 1):
            number, blocks = self._pieces[at]
            if blocks.window is not None:
                self._parts[number].read_ahead([block - firsts[at] for block in run])

    def fingerprint(self) -> Fingerprint:
        return Fingerprint.of(self._firsts, [part.fingerprint() for part in self._parts])

    def version(self) -> str | None:
        versions = [*map(version_of, self._parts)]
        return None if None in versions else digest(versions)

    def with_decode(self, spec: Any) -> Concat:
        return Concat([part.with_decode(spec) for part in self._parts])

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.array(self._firsts)

    @functools.cached_property
    def _pieces(self) -> list[tuple[int, Blocks]]:
        """The number and the blocks of each part that has samples.

        Beside parts that need windows, one that doesn't is dealt at random into blocks like theirs.
        Otherwise a folder that is sorted by class would come a few classes at a time.
        """
        stored = {number: blocks_of(part) for number, part in enumerate(self._parts) if len(part)}
        dear = [b.ends for b in stored.values() if b is not None and b.window is not None]
        usual = sum(int(ends[-1]) for ends in dear) // max(1, sum(map(len, dear)))
        pieces = []
        for number, blocks in stored.items():
            length = len(self._parts[number])
            if dear and (blocks is None or blocks.window is None):
                step = max(usual, length // _MOST_PIECES)
                ends = np.append(np.arange(step, length, step), length)
                blocks = Blocks(ends, None, arrange=Permutation(length, number))
            pieces.append((number, blocks or Blocks(np.array([length]), None)))
        return pieces

    def _arrange(self, places: np.ndarray) -> np.ndarray:
        indices = places.copy()
        for number, blocks in self._pieces:
            if blocks.arrange is not None:
                first, stop = self._firsts[number : number + 2]
                mine = (places >= first) & (places < stop)
                indices[mine] = first + blocks.arrange(places[mine] - first)
        return indices


def check_same_classes(datasets: Sequence[Indexed]) -> None:
    found = [classes for dataset in datasets for classes in _stored_classes(dataset)]
    if other := next((classes for classes in found if classes != found[0]), None):
        raise ValueError(
            f"the datasets have different classes, {reprlib.repr(found[0])} and "
            f"{reprlib.repr(other)}, so one label would mean two things. Open them with the same "
            "classes=, or use map to change or drop their labels."
        )


def _stored_classes(dataset: Indexed) -> Iterator[list[Any]]:
    if dataset._changes_labels:
        return
    for inner in dataset._inners:
        yield from _stored_classes(inner)
    classes = None if dataset._inners else getattr(dataset, "classes", None)
    if isinstance(classes, (list, tuple, np.ndarray)) and len(classes):
        yield list(classes)
