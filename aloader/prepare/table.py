"""Finding and reading rows of a prepared dataset's files, in one process.

Everything lies in one mapping, so a batch takes the same few array operations from any number of
blocks. A row's *place* is its number in the order of storage.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as hash_of

from aloader.prepare.encoding import RAGGED
from aloader.prepare.folder import Manifest
from aloader.prepare.pages import Pages
from aloader.prepare.records import read_record, to_text
from aloader.prepare.values import Kind, restore


class FieldPlaces(NamedTuple):
    """A field that every block has. The arrays have an entry for each block."""

    kinds: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    kind: Kind | None
    """What all blocks have in common, if they differ only in how narrow their integers are."""
    length: int
    """Of every row, or ``RAGGED``."""


class Spans(NamedTuple):
    """Where some rows of a field lie."""

    kinds: np.ndarray
    starts: np.ndarray
    """In bytes."""
    lengths: np.ndarray
    """Along the first axis, or in bytes where the values aren't numbers."""


class Table:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._manifest, self._pages = manifest, Pages(folder / manifest.name, manifest.size)
        start, rows, columns, checksum = manifest.table
        data = self._pages.read(start, start + 8 * rows * columns)
        if hash_of(data.data) != checksum:
            raise self._pages.damage("it isn't what this dataset was opened on")
        self._cells = data.view("<i8").reshape(rows, columns)
        self.firsts = np.append(0, self._cells[:, 0])
        self._firsts: list[int] = self.firsts.tolist()
        self.kinds = [*map(Kind.from_json, manifest.kinds)]
        self._words = self._pages.data.view("<i8")
        self._typed = [self._pages.data.view(kind.stored) for kind in self.kinds]
        self._sizes = [np.dtype(kind.stored).itemsize * kind.items for kind in self.kinds]
        self._size_array = np.array(self._sizes, np.int64)

    @functools.cached_property
    def fields(self) -> dict[str | None, FieldPlaces]:
        """Empty unless all samples have the same keys."""
        keys, fields = self._manifest.keys, {}
        for name in keys[0] if len(set(map(frozenset, keys))) == 1 else ():
            first = np.array([2 + 4 * names.index(name) for names in keys])[self._cells[:, 1]]
            cells = [self._cells[np.arange(len(first)), first + n] for n in range(4)]
            kinds = {self.kinds[number]._replace(stored="") for number in np.unique(cells[0])}
            kind = kinds.pop() if len(kinds) == 1 else None
            length = cells[3].item(0) if (cells[3] == cells[3][0]).all() else RAGGED
            fields[name] = FieldPlaces(cells[0], cells[1], cells[2], cells[3], kind, length)
        return fields

    @functools.cached_property
    def _viewed(self) -> dict[str | None, list[memoryview]]:
        """Each field's arrays, as what Python indexes soonest."""
        return {name: [cells.data for cells in field[:4]] for name, field in self.fields.items()}

    def sample(self, index: int, copy: bool = True) -> Any:
        block, row = self._locate_one(index)
        cells, sample = self._cells[block].tolist(), {}
        for at, name in enumerate(self._manifest.keys[cells[1]]):
            kind, start, offsets, length = cells[2 + 4 * at : 6 + 4 * at]
            first, stop = row * length, (row + 1) * length
            if length == RAGGED:
                first, stop = self._integers(offsets + 8 * row, 2)
            size = self._sizes[kind]
            data = self._pages.read(start + first * size, start + stop * size)
            sample[name] = _value(self.kinds[kind], data, stop - first, copy)
        return sample.get(None, sample)

    def parts(
        self, name: str | None, ranges: Iterable[tuple[int, int, int]]
    ) -> tuple[list[np.ndarray], list[int]]:
        """Views of parts of flat lists of numbers, as they are stored, and the lists' lengths.

        A batch has few, so plain Python beats NumPy.
        """
        kinds, starts, offsets, all_lengths = self._viewed[name]
        words, check, locate = self._words.data, self._pages.check_one, self._locate_one
        sizes, typed = self._sizes, self._typed
        parts, lengths = [], []
        for index, start, stop in ranges:
            block, row = locate(index)
            if (length := all_lengths[block]) == RAGGED:
                check(at := offsets[block] + 8 * row, at + 16)
                first = words[at >> 3]
                length = words[(at >> 3) + 1] - first
            else:
                first = row * length
            size = sizes[kind := kinds[block]]
            first += starts[block] // size
            start, stop = first + start, first + (stop if stop < length else length)
            check(start * size, stop * size)
            parts.append(typed[kind][start:stop])
            lengths.append(length)
        return parts, lengths

    def _locate_one(self, index: int) -> tuple[int, int]:
        if (order := self._manifest.order) is not None:
            index = self._integers(order + 8 * index, 1)[0]
        block = bisect.bisect_right(self._firsts, index) - 1
        return block, index - self._firsts[block]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The block of each sample, and its row there."""
        if (order := self._manifest.order) is not None:
            indices = self._words_at(order + 8 * indices)
        blocks = self.firsts.searchsorted(indices, "right") - 1
        return blocks, indices - self.firsts[blocks]

    def spans(self, field: FieldPlaces, blocks: np.ndarray, rows: np.ndarray) -> Spans:
        kinds, lengths = field.kinds[blocks], field.lengths[blocks]
        firsts = rows * lengths
        if field.length == RAGGED:
            ragged = lengths == RAGGED
            at = (field.offsets[blocks] + 8 * rows)[ragged]
            self._pages.check(at, at + 16)
            firsts[ragged] = starts = self._words[at // 8]
            lengths[ragged] = self._words[at // 8 + 1] - starts
        return Spans(kinds, field.starts[blocks] + firsts * self._size_array[kinds], lengths)

    def lengths(self, field: FieldPlaces, blocks: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """What ``len`` gives for each value, or -1."""
        kinds, _, lengths = self.spans(field, blocks, rows)
        lengths[np.array([kind.shape is None for kind in self.kinds])[kinds]] = -1
        listed = np.array([not kind.is_numeric for kind in self.kinds])[kinds]
        blocks, rows = blocks[listed], rows[listed]
        skipped = self.firsts[blocks + 1] - self.firsts[blocks] + 1
        lengths[listed] = self._words_at(field.offsets[blocks] + 8 * (skipped + rows))
        return lengths

    def values(self, spans: Spans) -> list[Any]:
        data, stops = self._pages.data, self._checked_stops(spans)
        rows = zip(*(column.tolist() for column in (*spans, stops)), strict=True)
        return [_value(self.kinds[k], data[start:stop], n, True) for k, start, n, stop in rows]

    def copy(self, spans: Spans, out: np.ndarray) -> None:
        """Put numeric spans end to end in ``out``, which is flat."""
        stops = self._checked_stops(spans)
        if not out.size:
            return
        first = spans.kinds.item(0)
        if len(out) == len(stops) and (spans.lengths == 1).all() and (spans.kinds == first).all():
            out[:] = self._typed[first][spans.starts // self._sizes[first]]
            return
        typed, sizes = self._typed, self._size_array[spans.kinds] // self.kinds[first].items
        rows = spans.kinds.tolist(), (spans.starts // sizes).tolist(), (stops // sizes).tolist()
        pieces = [typed[kind][start:stop] for kind, start, stop in zip(*rows, strict=True)]
        np.concatenate(pieces, out=out, casting="unsafe")

    def _checked_stops(self, spans: Spans) -> np.ndarray:
        stops: np.ndarray = spans.starts + spans.lengths * self._size_array[spans.kinds]
        self._pages.check(spans.starts, stops)
        return stops

    def _integers(self, start: int, count: int) -> Any:
        return self._pages.read(start, start + 8 * count).view("<i8").tolist()

    def _words_at(self, starts: np.ndarray) -> np.ndarray:
        self._pages.check(starts, starts + 8)
        words: np.ndarray = self._words[starts // 8]
        return words


def _value(kind: Kind, data: np.ndarray, length: int, copy: bool) -> Any:
    if kind.form == "text":
        return to_text(data)
    if kind.form == "bytes":
        return data.tobytes()
    if kind.form == "record":
        return read_record(data, copy)
    return restore(kind, data.view(kind.stored), length, copy)
