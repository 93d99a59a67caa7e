"""Giving each CSV column one type, from the kinds of cell that the scans of all files found.

A guess never loses anything: a column that no number type holds exactly stays text.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.formats.csv.cells import (
    GROUPING,
    MINUS,
    MISSING_WORDS,
    NO_VALUE,
    PADDING,
    CellKind,
    Kinds,
    Seen,
    count_filled,
)
from aloader.errors import DataError, warn

_INTEGERS = frozenset({CellKind.INT, CellKind.LONG, CellKind.GROUPED})
_FLOATS = frozenset({CellKind.FRACTION, CellKind.EXPONENT})
_ALLOWED = {
    bool: frozenset({CellKind.BOOL}),
    int: _INTEGERS | {CellKind.HUGE, CellKind.CODE},
    float: frozenset(CellKind) - {CellKind.BOOL, CellKind.MARKED, CellKind.TEXT},
}
_GUESSED_AS_FLOAT = _ALLOWED[float] - {CellKind.CODE, CellKind.CODE_FRACTION}
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(groups), mark: ".", MINUS: "-"})
    for mark, groups in GROUPING.items()
}


class Column(NamedTuple):
    """One column of one file."""

    file: str
    name: str
    kinds: Mapping[str, Kinds]
    """The kinds of its cells, for each decimal mark."""
    may_be_lists: bool
    """Whether it has commas, and only in cells that could be lists of labels, such as 3,100."""

    def at(self, seen: Seen) -> str:
        return f"{self.file!r}, line {seen.line}: column {self.name!r} has {seen.value!r}"

    def is_numeric(self, mark: str) -> bool:
        return self.kinds[mark].keys() <= _ALLOWED[float]


def decimal_mark(columns: Sequence[Column], delimiter: str) -> str:
    """A point, unless a cell such as 1,05 or 1.234,5 can only be a number with a decimal comma."""
    proofs: dict[str, str] = {}
    doubts: list[tuple[Collection[str], str]] = []  # Each with the marks whose proof settles it.
    for column in columns:
        fitting = [mark for mark in GROUPING if column.is_numeric(mark)]
        for mark in fitting:
            fraction, grouped = map(column.kinds[mark].get, (CellKind.FRACTION, CellKind.GROUPED))
            if column.may_be_lists and (seen := grouped if mark == "." else fraction):
                # Beside points, 6,22 is text, but 3,100 could still be either.
                settling = "," if "." in fitting else ",."
                doubts.append((settling, f"{column.at(seen)}, which could be a number or a list"))
            elif fraction and len(fitting) == 1:
                proofs.setdefault(mark, column.at(fraction))
            # Semicolons are written where 1.234 is a thousand, so the point isn't taken on trust.
            elif grouped and (mark == "." or (delimiter == ";" and len(fitting) == 2)):
                doubts.append(
                    (",.", f"{column.at(grouped)}, which could be thousands or a fraction")
                )
    fix = "Give the decimal mark with decimal='.' or decimal=',', or make it str in dtypes="
    if len(proofs) > 1:
        raise DataError(f"{proofs[',']}, but {proofs['.']}. {fix}")
    for marks, doubt in doubts:
        if proofs.keys().isdisjoint(marks):
            raise DataError(f"{doubt}. {fix}")
    return next(iter(proofs), ".")


def column_type(parts: Sequence[tuple[Column, str]], wanted: type | None) -> type:
    """``parts`` are the column in each file, with that file's decimal mark."""
    if wanted is not None:
        if wanted is not str:
            for column, kind, seen in _misfits(parts, _ALLOWED[wanted]):
                fix = "Correct the cell, or choose another type"
                if wanted is float:
                    fix = "Correct the cell, set decimal=, or list the value in missing="
                elif wanted is int and kind in NO_VALUE:
                    fix = "Use float, where an empty or missing cell is NaN"
                raise DataError(f"{column.at(seen)}, but dtypes makes it {wanted.__name__}. {fix}")
        return wanted
    kinds = {kind for column, mark in parts for kind in column.kinds[mark]}
    if kinds == {CellKind.BOOL}:
        return bool
    if kinds <= _INTEGERS:
        return int
    if not kinds <= _GUESSED_AS_FLOAT or kinds <= NO_VALUE | {CellKind.NOT_FINITE}:
        return str
    would_round = kinds & {CellKind.LONG, CellKind.HUGE} and not kinds & _FLOATS
    return str if would_round else float


def check_text(parts: Sequence[tuple[Column, str]]) -> None:
    """Refuse a column of numbers that a few cells would make text, and warn of one that may be.

    Integers with many other cells are likelier to be codes, as the numbers of tickets are.
    """
    if (stray := next(_misfits(parts, _ALLOWED[float]), None)) is None:
        return
    column, _, seen = stray
    as_text = f"To keep it as text, pass dtypes={{{column.name!r}: str}}."
    if all(each.is_numeric(",") or each.is_numeric(mark) for each, mark in parts):
        warn(f"{column.at(seen)}, so it is text. For numbers, pass decimal=','. {as_text}")
        return
    tallies = [each.kinds[mark] for each, mark in parts]

    def count(kinds: Collection[str]) -> int:
        return sum(tally[kind].cells for tally in tallies for kind in kinds if kind in tally)

    filled, numbers = sum(map(count_filled, tallies)), count(_INTEGERS | _FLOATS)
    strays = filled - count(_ALLOWED[float] - NO_VALUE)
    fix = f"Correct or remove that row, or pass missing=[{seen.value!r}] to read the cell as NaN"
    if 2 * numbers > filled:
        if count([CellKind.FRACTION]) or strays <= max(1, filled // 100):
            raise DataError(f"{column.at(seen)}, but most of it is numbers. {fix}. {as_text}")
        warn(f"{column.at(seen)}, so it is text, though most of it is numbers. {fix}. {as_text}")
    elif strays == count([CellKind.MARKED]):
        warn(f"{column.at(seen)}, so it is text. For numbers, convert it in a transform. {as_text}")


def converter(kind: type, mark: str, missing: Collection[str]) -> Callable[[str], Any] | None:
    """What turns a cell into its value. None for text, which is left as it is."""
    if kind is str:
        return None
    if kind is bool:
        return _boolean
    plain = mark == "." and not missing
    return functools.partial(_plain_number if plain else _number, kind, mark, frozenset(missing))


def converted(cells: Sequence[str], kind: type, convert: Any) -> np.ndarray | list[str]:
    """Many cells at once, given their ``converter``."""
    if convert is None:
        return list(cells)
    dtype = np.int64 if kind is int else kind
    try:
        if getattr(convert, "func", None) is _plain_number:
            with contextlib.suppress(ValueError):
                return np.fromiter(map(kind, cells), dtype, len(cells))
        return np.fromiter(map(convert, cells), dtype, len(cells))
    except OverflowError:  # Only ``dtypes`` makes such a column int.
        return [*map(convert, cells)]


def _boolean(cell: str) -> bool:
    return cell.strip(PADDING).lower() == "true"


def _number(kind: type, mark: str, missing: frozenset[str], cell: str) -> Any:
    cell = cell.strip(PADDING)
    if not cell or cell in missing or cell.lower() in MISSING_WORDS:
        return math.nan
    return kind(cell.translate(_TO_PYTHON[mark]))


def _plain_number(kind: type, mark: str, missing: frozenset[str], cell: str) -> Any:
    try:
        return kind(cell)
    except ValueError:
        return _number(kind, mark, missing, cell)


def _misfits(
    parts: Sequence[tuple[Column, str]], allowed: Collection[str]
) -> Iterator[tuple[Column, str, Seen]]:
    for column, mark in parts:
        for kind, seen in sorted(column.kinds[mark].items(), key=lambda item: item[1].line):
            if kind not in allowed:
                yield column, kind, seen
