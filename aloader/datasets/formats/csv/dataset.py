"""A dataset of CSV and TSV files.

The index holds what each column's cells look like, and the types are decided from that on opening,
so ``columns``, ``dtypes`` and ``decimal`` can change without another scan.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from aloader._util import checks
from aloader.datasets.columns import Columns, joined, parts_of
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.column_values import python_values
from aloader.datasets.formats.columns import check_known, check_names, choose, repeated
from aloader.datasets.formats.csv import column_types
from aloader.datasets.formats.csv.cells import (
    GROUPING,
    PADDING,
    CellKind,
    Seen,
    count_filled,
    is_number,
)
from aloader.datasets.formats.csv.column_types import Column
from aloader.datasets.formats.csv.records import Dialect
from aloader.datasets.formats.csv.scan import CsvScanner
from aloader.datasets.formats.text.lines import check_encoding
from aloader.datasets.formats.text.rows import TextRows
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.storage import File

_Fields = tuple[tuple[str, int, type, Callable[[str], Any] | None], ...]
"""Each column's name, its place in a file's rows, its type, and what converts its cells."""


class Csv(TextRows):
    """The rows of CSV or TSV files, as dicts. Each column has one type: int, float, bool or str.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        columns: The columns to keep, in this order.
        dtypes: One of those types for every column, or a dict that gives some columns theirs.
        missing: Cells besides ``NA`` and ``null``, such as ``"-"``, that are NaN among numbers.
        header: The number of the header's line, from 1. Or the names, for files with no header. By
            default, the first line that isn't blank or a title.
        delimiter: One character. By default a comma, semicolon, tab or bar, whichever fits a file's
            first 200 lines, or what Excel's ``sep=`` line says.
        decimal: ``"."`` or ``","``. By default a point, unless a cell such as ``1,05`` or
            ``1.234,5`` can only have a decimal comma.
        quoted: False if quotes are ordinary characters, as in many TSV files. By default cells are
            quoted as the ``csv`` module does, and can hold line breaks.
        encoding: Such as ``"cp1252"`` or ``"utf-16"``, for files that aren't UTF-8.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".csv", ".tsv"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        dtypes: type | Mapping[str, type] | None = None,
        missing: Iterable[str] = (),
        header: int | Iterable[str] | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quoted: bool | None = None,
        encoding: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        chosen = check_names("columns", columns)
        _check_dtypes(dtypes)
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
        scanner = CsvScanner(
            check_encoding(encoding),
            _check_delimiter(delimiter),
            _check_header(header),
            None if quoted is None else checks.boolean("quoted", quoted),
            _check_missing(missing),
        )
        super().__init__(source, scanner, options)
        pairs = enumerate(zip(self._files, self._index.summaries, strict=True))
        tables = {n: _table(file, each.facts, chosen) for n, (file, each) in pairs if each.samples}
        chosen = choose(chosen, [(table.file, table.columns) for table in tables.values()])
        if isinstance(dtypes, Mapping):
            known = {name: None for table in tables.values() for name in table.columns}
            check_known("dtypes", dtypes, known)
        wanted = {n: dtypes.get(n) if isinstance(dtypes, Mapping) else dtypes for n in chosen}
        if header is None:
            for table in tables.values():
                _check_header_is_no_row(table)
        self._options = repr([wanted, decimal])
        self._readers = _plan(tables, wanted, decimal, scanner.missing)

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        dialect, fields = self._readers[number]
        try:
            cells = dialect.split(self._text(number, row))
            return {
                name: cells[place] if convert is None else convert(cells[place])
                for name, place, _, convert in fields
            }
        except (ValueError, IndexError) as error:
            raise self._changed(number, row, error) from None

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns | None:
        order, alike = indices.argsort(), collections.defaultdict(list)
        for number, start, stop in parts_of(indices[order], self._firsts):
            alike[self._readers[number]].append(order[start:stop])
        if len(alike) == 1:
            return _columns(self._stored(indices), *next(iter(alike)))
        places = [*map(np.concatenate, alike.values())]
        rows = (self._stored(indices[each]) for each in places)
        parts = [_columns(each, *reader) for each, reader in zip(rows, alike, strict=True)]
        return joined(parts, places, out)

    def _settings(self) -> Any:
        return self._options

    def _names(self) -> list[str]:
        _, fields = next(iter(self._readers.values()))
        return [name for name, *_ in fields]

    def _column(self, name: str, number: int, rows: list[bytes]) -> Any:
        dialect, fields = self._readers[number]
        return _columns(rows, dialect, [f for f in fields if f[0] == name]).columns[name]


def _columns(rows: list[bytes], dialect: Dialect, fields: Iterable[Any]) -> Columns:
    cells = [*zip(*map(dialect.split, map(bytes.decode, rows)), strict=True)]
    columns = {name: column_types.converted(cells[place], *how) for name, place, *how in fields}
    return Columns(columns, python_values)  # type: ignore[arg-type]


class _Table(NamedTuple):
    file: File
    dialect: Dialect
    header_line: int | None
    places: dict[str, int]
    columns: dict[str, Column]


def _table(file: File, facts: dict[str, Any], chosen: list[str] | None) -> _Table:
    table = _Table(file, Dialect(*facts["dialect"]), facts["line"], {}, {})
    where, names = f"{file.name!r}, line {table.header_line}", []
    fix = "If the names are on another line, give its number with header=. Or choose columns="
    for place, (name, stored) in enumerate(zip(facts["names"], facts["kinds"], strict=True)):
        kinds = {mark: {k: Seen(*seen) for k, seen in ks.items()} for mark, ks in stored.items()}
        if not name and kinds["."].keys() <= {CellKind.EMPTY}:
            continue  # Left by a delimiter at the end of each line.
        if not name and 0 < place < len(facts["names"]) - 1 and chosen is None:
            raise DataError(f"{where}: the header has no name for column {place + 1}. {fix}")
        names.append(name)
        table.places[name] = place
        table.columns[name] = Column(file.name, name, kinds, facts["lists"][place])
    if (twice := repeated(name for name in names if chosen is None or name in chosen)) is not None:
        raise DataError(f"{where}: the header has {twice!r} twice. {fix}")
    return table


def _check_header_is_no_row(table: _Table) -> None:
    """If every column of numbers has a number for a name, the file may have no header."""
    names = [
        name
        for name, column in table.columns.items()
        if name and count_filled(column.kinds["."]) and any(map(column.is_numeric, GROUPING))
    ]
    if names and all(map(is_number, names)):
        raise DataError(
            f"{table.file.name!r}, line {table.header_line}: {names[0]!r} could be a column's "
            f"name or one of its numbers. If that line is the header, pass "
            f"header={table.header_line}. If there is none, give the names with header=[...]"
        )


def _plan(
    tables: dict[int, _Table], wanted: dict[str, Any], decimal: str | None, missing: list[str]
) -> dict[int, tuple[Dialect, _Fields]]:
    marks = {}
    numeric = [
        name
        for name, kind in wanted.items()
        if kind is not str
        and all(any(map(table.columns[name].is_numeric, GROUPING)) for table in tables.values())
    ]
    for number, table in tables.items():
        columns = [table.columns[name] for name in numeric]
        # A column that the user calls numbers holds no lists.
        columns = [c._replace(may_be_lists=False) if wanted[c.name] else c for c in columns]
        marks[number] = decimal or column_types.decimal_mark(columns, table.dialect.delimiter)
    converters = {}
    for name, given in wanted.items():
        parts = [(table.columns[name], marks[number]) for number, table in tables.items()]
        kind = column_types.column_type(parts, given)
        if kind is str and given is None:
            column_types.check_text(parts)
        for mark in set(marks.values()):
            converters[name, mark] = kind, column_types.converter(kind, mark, missing)
    readers, shared = {}, dict[_Fields, _Fields]()  # Most files can use the same one.
    for number, table in tables.items():
        fields = tuple((n, table.places[n], *converters[n, marks[number]]) for n in wanted)
        readers[number] = table.dialect, shared.setdefault(fields, fields)
    return readers


def _check_dtypes(dtypes: Any) -> None:
    if dtypes is not None:
        for kind in dtypes.values() if isinstance(dtypes, Mapping) else [dtypes]:
            if not any(kind is known for known in (int, float, bool, str)):
                raise TypeError(f"dtypes takes the types int, float, bool and str, not {kind!r}")


def _check_delimiter(delimiter: Any) -> str | None:
    if delimiter is None or (
        isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n\0'
    ):
        return delimiter
    raise ValueError(f"delimiter must be one character, and no quote or line end: {delimiter!r}")


def _check_header(header: Any) -> int | list[str] | None:
    if header is None or isinstance(header, Iterable):
        return check_names("header", header)
    try:
        return checks.integer("header", header, 1)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "header must be a line's number, counting from 1, or a list of names for files "
            f"with no header, not {header!r}"
        ) from None


def _check_missing(missing: Any) -> list[str]:
    cells = list(missing) if isinstance(missing, Iterable) else [missing]
    if isinstance(missing, str) or not all(isinstance(cell, str) for cell in cells):
        raise TypeError(f"missing must be a list of strings, such as ['-'], not {missing!r}")
    return sorted({cell.strip(PADDING) for cell in cells})
