"""The dataset that ``prepare`` gives. Its pickle holds only where the files are, and a manifest."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aloader._util.typed_numbers import NUMBERS, marked_list
from aloader.batch import tensors
from aloader.datasets.columns import Column, Columns, Ragged
from aloader.datasets.protocol import Blocks, Fingerprint, Indexed, Out, digest, within
from aloader.datasets.reading import as_array
from aloader.media.decoding import Decoding
from aloader.prepare.encoding import RAGGED
from aloader.prepare.folder import Manifest
from aloader.prepare.pixels import Cropped
from aloader.prepare.table import Spans, Table
from aloader.prepare.values import Kind

_STEP = 1 << 14


class Prepared(Indexed):
    def __init__(self, folder: Path, manifest: Manifest, source: Indexed) -> None:
        self.folder, self._manifest = folder, manifest
        self._fingerprint = Fingerprint.of(["prepared", len(self)], [source.fingerprint()])
        if hasattr(source, "classes"):
            self.classes = source.classes
        self._changes_labels = any(each._changes_labels for each in within(source))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "table"}

    def __len__(self) -> int:
        return self._manifest.samples

    def __repr__(self) -> str:
        return f"<Prepared {str(self.folder)!r}: {len(self):,} samples>"

    @functools.cached_property
    def table(self) -> Table:
        return Table(self.folder, self._manifest)

    def read_sample(self, index: int) -> Any:
        return self.table.sample(index)

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        table = self.table
        if not table.fields:
            return None
        located, columns, values = table.locate(indices), dict[Any, Column](), {}
        for name, field in table.fields.items():
            spans = table.spans(field, *located)
            if name is None:
                return table.values(spans)
            if field.kind is None or not field.kind.is_numeric:
                columns[name] = table.values(spans)
                continue
            column = self._numbers(field.kind, field.length, spans, out)
            if field.kind.form == "tensor":
                columns[name] = [*_as_values(field.kind, column)]
            else:
                columns[name], values[id(column)] = column, field.kind
        return Columns(columns, lambda c: _as_values(values[id(c)], c) if id(c) in values else c)

    def read_column(self, name: str) -> np.ndarray | None:
        table = self.table
        if name is None or (field := table.fields.get(name)) is None:
            return None
        kind, parts = field.kind, (table.spans(field, *located) for located in self._in_steps())
        if kind and _is_foreign(kind):
            return None
        if kind is None or not kind.is_numeric or field.length == RAGGED:
            return as_array([value for spans in parts for value in table.values(spans)])
        column = np.empty(_shape(kind, len(self), field.length), kind.dtype)
        for start, spans in zip(range(0, len(self), _STEP), parts, strict=True):
            table.copy(spans, column[start : start + _STEP].reshape(-1))
        return column

    def read_lengths(self, name: str) -> np.ndarray | None:
        if (field := self.table.fields.get(name)) is None:
            return None
        lengths = np.empty(len(self), np.int64)
        for start, located in zip(range(0, len(self), _STEP), self._in_steps(), strict=True):
            lengths[start : start + _STEP] = self.table.lengths(field, *located)
        return lengths if lengths.min() >= 0 else None

    def ranged_fields(self) -> dict[Any, np.dtype[Any] | None]:
        return {name: _flat_dtype(field.kind) for name, field in self.table.fields.items()}

    def read_ranges(
        self, name: Any, ranges: Sequence[tuple[int, int, int]]
    ) -> tuple[list[np.ndarray], list[int]]:
        return self.table.parts(name, ranges)

    def blocks(self) -> Blocks | None:
        """As in any plain local file, one sample is as near as another."""
        is_in_order = len(self) and self._manifest.order is None
        return Blocks(self.table.firsts[1:], None) if is_in_order else None

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    def version(self) -> str:
        return digest([self.folder.name, self._manifest.content])

    def with_decode(self, spec: Any) -> Indexed:
        decoding = Decoding.of(spec)
        return self if decoding is None else Cropped(self, decoding)

    def _in_steps(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(self), _STEP):
            yield self.table.locate(np.arange(start, min(start + _STEP, len(self))))

    def _numbers(self, kind: Kind, length: int, spans: Spans, out: Out) -> np.ndarray | Ragged:
        count, lengths = len(spans.lengths), spans.lengths
        if length != RAGGED:
            column = out.empty(_shape(kind, count, length), kind.dtype)
            self.table.copy(spans, column.reshape(-1))
            return column
        ends = np.append(0, lengths.cumsum())
        # Rows of one length are the batch as they lie. Others are copied again to be padded.
        empty = out.empty if (lengths == lengths[:1]).all() else np.empty
        values = empty((ends.item(-1), *(kind.shape or ())), kind.dtype)
        self.table.copy(spans, values.reshape(-1))
        return Ragged(values, ends)


def _is_foreign(kind: Kind) -> bool:
    """Whether it is a tensor of a dtype that NumPy lacks."""
    return bool(kind.torch) and kind.torch != np.dtype(kind.dtype).name


def _flat_dtype(kind: Kind | None) -> np.dtype[Any] | None:
    is_flat = kind and kind.is_numeric and kind.shape == () and not _is_foreign(kind)
    return np.dtype(kind.dtype) if kind and is_flat else None


def _shape(kind: Kind, rows: int, length: int) -> tuple[int, ...]:
    return (rows,) if kind.shape is None else (rows, length, *kind.shape)


def _as_values(kind: Kind, column: Any) -> Iterable[Any]:
    """A numeric column's rows, as single samples hold them."""
    if kind.form == "python":
        return column.tolist() if isinstance(column, np.ndarray) else (r.tolist() for r in column)
    if kind.form == "marked":
        is_flat = kind.shape is None
        return map(NUMBERS[column.dtype], column.tolist()) if is_flat else map(marked_list, column)
    if kind.form == "numpy":
        return column if kind.shape is None else map(list, column)
    rows = column if kind.shape is not None else (column[n, ...] for n in range(len(column)))
    return rows if kind.form == "array" else (tensors.from_array(row, kind.torch) for row in rows)
