"""The scan of a CSV file: its dialect, its header, where its rows are and what its cells hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

from aloader.datasets.formats.csv.cells import CellCounts
from aloader.datasets.formats.csv.dialect import Given, guess
from aloader.datasets.formats.csv.records import is_blank, records
from aloader.datasets.formats.text.lines import TextReader
from aloader.datasets.formats.text.rows import TextScanner
from aloader.datasets.index.scanner import Piece, Scan, Summary
from aloader.errors import DataError
from aloader.storage import File

_PIECE_BYTES = 256 << 10
_ROW_NAMES = ". If every row starts with a name of its own, as R writes, pass header={}"
_Record = tuple[int, int, int, list[str]]


@dataclasses.dataclass(frozen=True)
class CsvScanner(TextScanner):
    name: ClassVar = "csv"
    version: ClassVar = 4
    encoding: str | None
    delimiter: str | None
    header: int | list[str] | None
    quoted: bool | None
    missing: list[str]

    def scan(self, file: File) -> Scan:
        usual = "\t" if file.suffix == ".tsv" else ","
        given = Given(self.delimiter, self.header, self.quoted is not False, usual)
        with file.open() as stream:
            text = TextReader(stream, file.name, self.encoding)
            dialect, row_names, chunks = guess(text.chunks(), given, file.name)
            found = records(chunks, dialect, file.name)
            header_line, names = self._header(found, file)
            names = ["", *names] if row_names else names
            tallies, samples = [CellCounts(self.missing) for _ in names], 0
            for rows in _pieces(found, len(names), header_line, dialect.delimiter, file):
                if not rows:
                    yield Piece(text.size, {})
                    continue
                lines, offsets, lengths, cells = zip(*rows, strict=True)
                if dialect.delimiter == "\t" and self.quoted is None:
                    _check_for_swallowed_rows(rows, file)
                for counts, column in zip(tallies, zip(*cells, strict=True), strict=True):
                    counts.add(column, lines)
                samples += len(rows)
                yield Piece(text.size, {"offsets": offsets, "lengths": lengths})
        facts: dict[str, Any] = {"encoding": text.encoding, "dialect": dialect}
        facts |= {"line": header_line, "names": names, "kinds": [each.kinds for each in tallies]}
        facts["lists"] = [each.commas == "lists" for each in tallies]
        return Summary(samples, text.size, facts)

    def _header(self, found: Iterator[_Record], file: File) -> tuple[int | None, list[str]]:
        if isinstance(self.header, list):
            return None, self.header
        for line, _, _, cells in found:
            if not is_blank(cells):
                return line, [cell.strip() for cell in cells]
        if self.header is not None and self.header > 1:
            raise DataError(f"{file.name!r} ends before the header on line {self.header}")
        return None, []


def _pieces(
    found: Iterator[_Record], width: int, header_line: int | None, delimiter: str, file: File
) -> Iterator[list[_Record]]:
    """The rows that aren't blank, some at a time."""
    rows: list[_Record] = []
    stop = _PIECE_BYTES
    for record in found:
        line, offset, _, cells = record
        if offset >= stop:
            yield rows
            rows, stop = [], offset + _PIECE_BYTES
        if len(cells) == width and cells[0].strip():
            rows.append(record)
        elif is_blank(cells):
            if width == len(cells) == 1:  # It is in quotes, to tell it from a blank line.
                rows.append(record)
        elif len(cells) == width:
            rows.append(record)
        else:
            header = "header=" if header_line is None else f"the header on line {header_line}"
            raise DataError(
                f"{file.name!r}, line {line}: {delimiter.join(cells)[:80]!r} has {len(cells)} "
                f"{'cell' if len(cells) == 1 else 'cells'} between {delimiter!r}, but {header} "
                f"has {width}. If the file isn't damaged, set delimiter=, header= or quoted="
                + (
                    _ROW_NAMES.format(header_line)
                    if header_line and len(cells) == width + 1
                    else ""
                )
            )
    yield rows


def _check_for_swallowed_rows(rows: list[_Record], file: File) -> None:
    """Many TSV files are unquoted, and two stray quotes would join the rows between them."""
    for line, _, _, cells in rows:
        text, tabs = "\t".join(cells), len(cells) - 1
        if text.count("\t") > tabs > 0:
            parts = text.encode().splitlines()
            if len(parts) > 1 and all(part.count(b"\t") == tabs for part in parts if part):
                raise DataError(
                    f"{file.name!r}, line {line}: {text[:80]!r} could be one row with a quoted "
                    "line break, or several rows with stray quotes. "
                    "Say which with quoted=True or quoted=False"
                )
