"""Guessing a CSV file's delimiter and the line of its header, from its first lines.

Only lines that can't be rows of the table are passed over as titles. Where two readings fit
equally well, that is an error. The scan then checks the whole file against the guess.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aloader.datasets.formats.csv.cells import is_number
from aloader.datasets.formats.csv.records import Dialect, is_blank
from aloader.datasets.formats.text.lines import Chunk
from aloader.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 20
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)


class Given(NamedTuple):
    """What the options and the file's name say."""

    delimiter: str | None
    header: int | list[str] | None
    quoted: bool
    usual: str
    """The delimiter that the file's suffix stands for."""


class _Reading(NamedTuple):
    """The first lines, as one delimiter splits them."""

    delimiter: str
    start: int
    """How many lines are above the table."""
    rows: list[list[str]]
    """From the header on, without blank ones."""
    fitting: int
    """How many of them are as wide as the header."""
    titled: bool
    bare_title: bool
    """Whether the lines above could as well be the start of a table of one column."""


def guess(chunks: Iterable[Chunk], given: Given, name: str) -> tuple[Dialect, Iterator[Chunk]]:
    """The dialect, and the chunks from the table's first line on."""
    first = given.header if isinstance(given.header, int) else 1
    sample, chunks = _peek(_from_line(chunks, first))
    if first == 1 and sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        given = given._replace(delimiter=given.delimiter or hint[1])
        first, sample = 2, sample[1:]
    reading = _choose(sample, given, name, first)
    dialect = Dialect(reading.delimiter, given.quoted)
    rows = dialect.reader(sample[reading.start :], strict=False)
    after: list[str] = next((cells[1:] for cells in rows if not is_blank(cells)), [])
    if not is_blank(after) and all(cell[:1] in ("", " ") for cell in after):
        dialect = dialect._replace(spaced=True)
    return dialect, _from_line(chunks, first + reading.start)


def _from_line(chunks: Iterable[Chunk], line: int) -> Iterator[Chunk]:
    for chunk in chunks:
        skip = max(0, line - chunk.first)
        if skip < len(chunk.lines):
            yield Chunk(chunk.first + skip, chunk.lines[skip:], chunk.bounds[skip:])


def _peek(chunks: Iterator[Chunk]) -> tuple[list[str], Iterator[Chunk]]:
    """The first lines, and all the chunks again."""
    taken, sample, size, filled = [], [], 0, 0
    for chunk in chunks:
        taken.append(chunk)
        for line in map(bytes.decode, chunk.lines):
            sample.append(line)
            size, filled = size + len(line), filled + bool(line.strip())
            if filled == _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
                return sample, itertools.chain(taken, chunks)
    return sample, iter(taken)


def _choose(sample: list[str], given: Given, name: str, first: int) -> _Reading:
    if given.delimiter is not None:
        return _read(sample, given.delimiter, given)
    readings = {delimiter: _read(sample, delimiter, given) for delimiter in _DELIMITERS}
    usual = readings[given.usual]
    split = [each for each in readings.values() if each.rows and len(each.rows[0]) > 1]
    if isinstance(given.header, list):
        split = [each for each in split if len(each.rows[0]) == len(given.header)]
    if not split or (usual in split and usual.delimiter == "\t"):
        return usual
    best, *others = sorted(split, key=_rank)
    where = f"{name!r}, line {first + best.start}: {sample[best.start].strip()[:80]!r}"
    for other in others:
        if _rank(other) == _rank(best):
            raise DataError(
                f"{where} and the lines below split as well at {best.delimiter!r} as at "
                f"{other.delimiter!r}. Say which with delimiter="
            )
    one_column = all(len(cells) == 1 for cells in usual.rows)
    if one_column and best.bare_title and not _names_numbers(*best.rows[:2]):
        if best.fitting < len(best.rows):
            return usual
        raise DataError(
            f"{where} could be a header below a title, or a row of a table of one column. "
            f"Give the header's line with header={first + best.start} or header={first}"
        )
    return best


def _rank(reading: _Reading) -> tuple[int, int, int]:
    """Lower is better. An even table beats more rows, which a wrong delimiter can make up."""
    rows = reading.rows[:-1] if len(reading.rows) > 2 else reading.rows  # The last may be cut.
    if not reading.titled and all(len(cells) == len(rows[0]) for cells in rows):
        return 0, 0, 0
    return 1, len(reading.rows) - 2 * reading.fitting, reading.start


def _read(sample: list[str], delimiter: str, given: Given) -> _Reading:
    # Spaces are skipped so that a quote after one counts, in case delimiters have spaces.
    reader = Dialect(delimiter, given.quoted, delimiter != " ").reader(sample, strict=False)
    starts, rows = [0], []
    for cells in reader:
        rows.append(cells)
        starts.append(reader.line_num)
    top = _titles(rows) if given.header is None else 0
    table = [cells for cells in rows[top:] if not is_blank(cells)]
    fitting = sum(len(cells) == len(table[0]) for cells in table)
    titles = [cells for cells in rows[:top] if not is_blank(cells)]
    bare = sum(len(cells) == 1 and not cells[0].startswith("#") for cells in titles)
    if bare >= fitting > 0 or (bare and 2 * fitting <= len(table)):
        return _read(sample, delimiter, given._replace(header=1))  # Too few rows for a table.
    return _Reading(
        delimiter, starts[top], table, fitting, bool(titles), bool(bare and rows[top - 1])
    )


def _titles(rows: list[list[str]]) -> int:
    """How many rows are above the header."""
    used = [
        max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0) for cells in rows
    ]
    wide = [cells for cells, count in zip(rows, used, strict=True) if count > 1]
    if not wide:
        return 0
    width = collections.Counter(map(len, reversed(wide))).most_common(1)[0][0]
    full = max(count for cells, count in zip(rows, used, strict=True) if len(cells) == width)
    first_full = used.index(full)
    for place, cells in enumerate(rows):
        comment = bool(cells) and cells[0].startswith("#") and len(cells) != width
        set_apart = used[place] < full and 0 in used[place:first_full]
        if not (used[place] <= 1 or comment or set_apart):
            return place
    return 0


def _names_numbers(header: list[str], row: list[str]) -> bool:
    pairs = zip(header, row, strict=False)
    return any(is_number(cell) and not is_number(name) for name, cell in pairs)
