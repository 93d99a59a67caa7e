"""Finding a CSV file's delimiter and the line of its header, from its first lines.

The first line is the header, unless it can't be. Where two readings fit, that is an error. The
scan then checks the whole file against what was found.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aloader.datasets.formats.csv.cells import MISSING_WORDS, is_number
from aloader.datasets.formats.csv.records import Dialect, is_blank
from aloader.datasets.formats.text.lines import Chunk
from aloader.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 1 << 20
_NO_NAMES = MISSING_WORDS | {"nan", "inf", "-inf"}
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
    titled: bool = False
    in_doubt: bool = False
    """Whether the first line could be the header after all."""
    row_names: bool = False
    """Whether each row starts with its name, for which the header has no cell, as R writes."""

    @property
    def fitting(self) -> int:
        """How many rows are as wide as the header."""
        return sum(len(cells) == len(self.rows[0]) for cells in self.rows)


def guess(
    chunks: Iterable[Chunk], given: Given, name: str
) -> tuple[Dialect, bool, Iterator[Chunk]]:
    """The dialect, whether rows start with their names, and the chunks from the header on."""
    first = given.header if isinstance(given.header, int) else 1
    sample, chunks = _peek(_from_line(chunks, first))
    if first == 1 and sample and (hint := _EXCEL_HINT.fullmatch(sample[0])):
        given = given._replace(delimiter=given.delimiter or hint[1])
        first, sample = 2, sample[1:]
    reading = _choose(sample, given, name, first)
    if reading.in_doubt:
        top = next(place for place, line in enumerate(sample) if line.strip())
        raise DataError(
            f"{name!r}, line {first + reading.start}: {sample[reading.start].strip()[:80]!r} "
            f"could be a header below a title, or a row below {sample[top].strip()[:80]!r}. Give "
            f"the header's line with header={first + reading.start} or header={first + top}"
        )
    dialect = Dialect(reading.delimiter, given.quoted)
    rows = dialect.reader(sample[reading.start :], strict=False)
    after: list[str] = next((cells[1:] for cells in rows if not is_blank(cells)), [])
    if not is_blank(after) and all(cell[:1] in ("", " ") for cell in after):
        dialect = dialect._replace(spaced=True)
    return dialect, reading.row_names, _from_line(chunks, first + reading.start)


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
    return usual if one_column and best.in_doubt and best.fitting < len(best.rows) else best


def _rank(reading: _Reading) -> tuple[int, int, int]:
    """Lower is better. An even table beats more rows, which a wrong delimiter can make up."""
    rows = reading.rows[:-1] if len(reading.rows) > 2 else reading.rows  # The last may be cut.
    if not reading.titled and all(len(cells) == len(rows[0]) for cells in rows):
        return 0, reading.row_names, 0
    return 1, len(reading.rows) - 2 * reading.fitting, reading.start


def _read(sample: list[str], delimiter: str, given: Given) -> _Reading:
    # Spaces are skipped so that a quote after one counts, in case delimiters have spaces.
    reader = Dialect(delimiter, given.quoted, delimiter != " ").reader(sample, strict=False)
    starts, rows = [0], []
    for cells in reader:
        rows.append(cells)
        starts.append(reader.line_num)
    filled = [place for place, cells in enumerate(rows) if not is_blank(cells)]
    whole = _Reading(delimiter, 0, [rows[place] for place in filled])
    if isinstance(given.header, list) or len(filled) < 2:
        return whole
    head, *below = whole.rows
    named = whole._replace(rows=[["", *head], *below], row_names=True)
    if not _lacks_first_name(head, below):
        named = whole
    if given.header is not None:
        is_sure = len(head) > 1 or delimiter in (given.delimiter, given.usual)
        return named if is_sure else whole
    top = _titles(rows)
    table = [rows[place] for place in filled if place >= top]
    titles = [rows[place] for place in filled if place < top]
    titled = _Reading(delimiter, starts[top], table, titled=True)
    is_numbered = len(table) > 1 and _names_numbers(*table[:2])
    if titles and _are_titles(titles, rows[top - 1 : top + 2], is_numbered):
        bare = sum(len(cells) == 1 and not cells[0].startswith("#") for cells in titles)
        is_too_short = bare >= titled.fitting or (bare and 2 * titled.fitting <= len(table))
        return whole if is_too_short else titled
    if titles and is_numbered:
        return titled._replace(in_doubt=True)
    is_quoted = all(sample[starts[place]].startswith('"') for place in filled)
    if named.row_names and (is_quoted or (delimiter == "\t" and len(head) > 1)):
        return named
    last = [cells[-1] for cells in below]
    is_apart = last[0] not in last[1:] and len(set(last)) < len(last)  # As a name above labels is.
    lacks_last_name = len(head) == len(below[0]) == 2 and not is_apart
    if not titles or lacks_last_name or 2 * titled.fitting <= len(table) + len(titles) - 1:
        return whole
    return titled._replace(in_doubt=True)


def _lacks_first_name(head: list[str], below: list[list[str]]) -> bool:
    """Whether each row has one cell more, and the first cells could be the rows' names."""
    return (
        (len(head) > 1 or set(head[0]).isdisjoint(_DELIMITERS))
        and all(len(cells) == len(head) + 1 for cells in below)
        and len({cells[0] for cells in below}) == len(below)
        and any(cells[-1].strip() for cells in below)
    )


def _are_titles(titles: list[list[str]], around: list[list[str]], is_numbered: bool) -> bool:
    """Whether the first of those lines can't be the header. ``around`` is the likelier header,
    between the rows above and below it, and ``is_numbered`` whether it names numbers."""
    above, header, *below = around
    if all(cells[0].startswith("#") and len(cells) != len(header) for cells in titles):
        return True
    if is_blank(above) and not any(map(is_blank, below)):
        return True
    return is_numbered and _used(titles[0]) + 1 < _used(header)


def _used(cells: list[str]) -> int:
    """The number of the last cell that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _titles(rows: list[list[str]]) -> int:
    """How many rows are above the likeliest header."""
    used = [*map(_used, rows)]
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
    names = (cell.strip().lower() for cell in header)
    return any(
        is_number(cell) and name and not is_number(name) and name not in _NO_NAMES
        for name, cell in zip(names, row, strict=False)
    )
