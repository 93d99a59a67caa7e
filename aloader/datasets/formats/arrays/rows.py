"""Reading rows of the arrays that ``scan.py`` found, for ``Arrays`` and ``Tokens``.

A row is always a copy, so it is writable and outlives its file. Local files are mapped. Touching a
mapped page that a file has lost kills the process, so the file is checked before each copy.
"""

from __future__ import annotations

import functools
import mmap
import shutil
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from aloader.datasets.columns import Columns, copy_rows, parts_of
from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import npy
from aloader.datasets.formats.arrays.scan import Field, naming, seekable
from aloader.datasets.formats.base import (
    BLOCK_BYTES,
    FileOptions,
    Found,
    IndexedFiles,
    Source,
    Span,
)
from aloader.datasets.formats.column_values import whole_column, whole_lengths
from aloader.datasets.formats.columns import check_known
from aloader.datasets.index.scanner import Scanner
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.storage import File

_MAX_MAPPINGS = 32  # Each holds a descriptor.
_SMALL_SAMPLE = 16 << 10
_PIECE_BYTES = 1 << 20
_HEADERS = 1 << 16


class _Column(NamedTuple):
    field: Field
    layout: npy.Layout
    row: npy.Layout
    row_bytes: int
    step: int
    """The bytes from one row's start to the next one's. Windows of tokens may overlap."""


class ArrayRows(IndexedFiles):
    def __init__(self, source: Source | Found, scanner: Scanner, options: FileOptions) -> None:
        super().__init__(source, scanner, options)
        self._columns = [
            [_column(field, facts.get("step")) for field in facts["fields"]]
            for _, _, facts in self._index.summaries
        ]
        self._mappings: dict[tuple[int, str | None], np.ndarray] = {}
        first = self._columns[0]
        for file, columns in zip(self._files, self._columns, strict=True):
            if _kinds(columns) != _kinds(first):
                raise DataError(
                    f"the files' rows differ: {self._files[0].name!r} has {_described(first)}, and "
                    f"{file.name!r} has {_described(columns)}. Open each as a dataset of its own"
                )
            if (size := sum(column.row_bytes for column in columns)) > limits.MAX_RECORD_BYTES:
                raise DataError(
                    f"a row of {file.name!r} has {size:,} bytes, "
                    f"over the limit of {limits.MAX_RECORD_BYTES:,}"
                )
        # With more arrays than mappings, remapping all the time would cost more than plain reads.
        self._maps_all = len(self._files) * len(first) <= _MAX_MAPPINGS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mappings": {}}

    def _sample(self, number: int, row: int) -> Any:
        sample = {}
        for column in self._columns[number]:
            array, rows = self._holding(number, column, [row])
            sample[column.field.name] = array[rows[0]].copy()
        return sample.get(None, sample)

    def read_batch(self, indices: np.ndarray, out: Out) -> Any:
        """``Columns``, or the rows of a single array."""
        first = self._columns[0]
        if not out.is_direct and sum(column.row_bytes for column in first) > _SMALL_SAMPLE:
            return None  # One at a time, each is still in cache when it is transformed.
        order = indices.argsort()
        rising = indices[order]
        picks = [
            (number, rising[start:stop] - self._firsts[number], order[start:stop])
            for number, start, stop in parts_of(rising, self._firsts)
        ]
        columns: dict[Any, Any] = {}
        for field, _, row, *_ in first:
            if row.dtype.kind not in "biufc" or not row.dtype.isnative:
                columns[field.name] = self._listed(field.name, picks, len(indices))
                continue
            columns[field.name] = whole = out.empty((len(indices), *row.shape[1:]), row.dtype)
            for number, rows, places in picks:
                copy_rows(
                    *self._holding(number, self._named(number, field.name), rows), whole, places
                )
        return columns[None] if None in columns else Columns(columns, iter)

    def _listed(self, name: str | None, picks: list[Any], count: int) -> list[Any]:
        """For values whose batch's dtype isn't simply theirs, such as text."""
        values: list[Any] = [None] * count
        for number, rows, places in picks:
            array, rows = self._holding(number, self._named(number, name), rows)
            for place, row in zip(places.tolist(), rows, strict=True):
                values[place] = array[row].copy()
        return values

    def read_column(self, name: str) -> np.ndarray:
        self._known(name)
        dtypes = {self._named(number, name).row.dtype for number in range(len(self._files))}
        dtype = max(dtypes, key=lambda each: each.itemsize)  # Text may differ in width.
        return whole_column((p.astype(dtype, copy=False) for p in self._pieces(name)), len(self))

    def read_lengths(self, name: str) -> np.ndarray:
        if shape := self._known(name).row.shape[1:]:
            return np.full(len(self), shape[0], np.int64)
        return whole_lengths(name, self._pieces(name), len(self))

    def _pieces(self, name: str) -> Iterator[np.ndarray]:
        for number, (samples, _, _) in enumerate(self._index.summaries):
            column = self._named(number, name)
            step = max(1, _PIECE_BYTES // max(column.row_bytes, 1))
            for start in range(0, samples, step):
                count = min(step, samples - start)
                if (array := self._mapped(number, column)) is not None:
                    yield array[start : start + count]
                elif column.step != column.row_bytes:
                    yield self._holding(number, column, range(start, start + count))[0]
                else:
                    offset = column.field.offset + start * column.row_bytes
                    yield _rows(column, self._read(number, offset, count * column.row_bytes), count)

    def _known(self, name: str) -> _Column:
        names = [column.field.name for column in self._columns[0]]
        if names == [None] and name is not None:
            raise ValueError(f"there is no column {name!r}: each sample is a single array")
        check_known("name", [name], names)  # type: ignore[arg-type]
        return self._named(0, name)

    def _named(self, number: int, name: str | None) -> _Column:
        return next(column for column in self._columns[number] if column.field.name == name)

    def _holding(self, number: int, column: _Column, rows: Any) -> tuple[np.ndarray, Any]:
        """An array to copy those rows from at once, and where it has them."""
        if (array := self._mapped(number, column)) is not None:
            return array, rows
        offsets = [column.field.offset + int(row) * column.step for row in rows]
        data = b"".join(self._read_many(number, offsets, [column.row_bytes] * len(rows)))
        return _rows(column, data, len(rows)), np.arange(len(rows))

    def _mapped(self, number: int, column: _Column) -> np.ndarray | None:
        file, (field, layout, _, size, _) = self._files[number], column
        plain = not (file.remote or file.compression)
        if not size or not (field.member or layout.fortran or (plain and self._maps_all)):
            return None
        array = self._mapping(number, column)
        if plain:
            file.read(file.size - 1, 1)  # Raises if it has changed.
        return array

    def _mapping(self, number: int, column: _Column) -> np.ndarray:
        file, field, mappings = self._files[number], column.field, self._mappings
        if (array := mappings.get((number, field.name))) is None:
            if borrowed := self._index.borrowed.get(number):
                # A mapping skips the checks, so check what the index was made from: the array's
                # header, and an archive's directory, which has its members' checksums.
                for end in (0 if field.member else field.offset, borrowed.content):
                    self._read(number, end - min(end, _HEADERS), min(end, _HEADERS))
            if field.member:
                unpack = functools.partial(_unpack, file, field.member)
                with file.derived(f"member {field.member}", unpack) as path:
                    array = _map(file, path, column)
            else:
                array = _map(file, file.local_path(), column)
            # No lock, so that a fork can't inherit one. A thread keeps the array that it is using.
            for key in list(mappings)[: 1 - _MAX_MAPPINGS]:
                mappings.pop(key, None)
            mappings[number, field.name] = array
        return array

    def _spans(self, number: int) -> Iterator[Span]:
        """Offsets and lengths count rows, since the arrays of a ``.npz`` file aren't one range."""
        samples, size, _ = self._index.summaries[number]
        count = 1 if self._is_one_piece(number) else max(1, size // BLOCK_BYTES)
        for block in range(count):
            start, end = samples * block // count, samples * (block + 1) // count
            yield Span(end, start, end - start)

    def _fetch(self, number: int, offset: int, length: int) -> None:
        file = self._files[number]
        if self._is_one_piece(number):
            file.read_ahead(0, file.size)
        else:
            for field, _, _, size, step in self._columns[number]:
                file.read_ahead(field.offset + offset * step, (length - 1) * step + size)

    def _is_one_piece(self, number: int) -> bool:
        whole = (column.field.member or column.layout.fortran for column in self._columns[number])
        return bool(self._files[number].compression) or any(whole)

    def _is_dear(self) -> bool:
        packed = (column.field.member for columns in self._columns for column in columns)
        return super()._is_dear() or any(packed)


def _column(facts: list[Any], step: int | None) -> _Column:
    layout = npy.layout_of((field := Field(*facts)).header)
    row = npy.Layout(layout.dtype, (1, *layout.shape[1:]), False)
    return _Column(field, layout, row, row.nbytes, step or row.nbytes)


def _rows(column: _Column, data: bytes, count: int) -> np.ndarray:
    return column.row._replace(shape=(count, *column.row.shape[1:])).view(data)


def _kinds(columns: list[_Column]) -> dict[str | None, Any]:
    """What must agree between files. String widths needn't: NumPy fits them to each file."""
    return {
        field.name: (row.dtype.kind if row.dtype.kind in "SU" else row.dtype, row.shape)
        for field, _, row, *_ in columns
    }


def _described(columns: list[_Column]) -> str:
    return ", ".join(
        f"{field.name or ''} {row.dtype} {row.shape[1:]}".lstrip() for field, _, row, *_ in columns
    )


def _map(file: File, path: str, column: _Column) -> np.ndarray:
    try:
        with open(path, "rb") as stream:
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        if column.step == column.row_bytes:
            return column.layout.view(memory, column.field.offset)
        (dtype, (rows, length), _), step = column.layout, column.step // column.row.dtype.itemsize
        flat = np.frombuffer(memory, dtype, (rows - 1) * step + length, column.field.offset)
        return np.lib.stride_tricks.sliding_window_view(flat, length)[::step]
    except ValueError:
        raise DataError(f"{file.name!r} has changed since it was opened: it is shorter") from None
    except OSError as error:
        raise DataError(f"can't read {file.name!r}: {error.strerror}") from error


def _unpack(file: File, name: str, out: BinaryIO) -> None:
    """``zipfile`` checks the CRC, and never gives more than the size that the scan saw."""
    with (
        naming(file),
        seekable(file) as stream,
        zipfile.ZipFile(stream) as archive,
        archive.open(name) as member,
    ):
        shutil.copyfileobj(member, out, 1 << 20)
