"""What kinds of cell a CSV column holds, counted over a whole file.

A cell's kind follows from its shape, in which every digit but a leading zero is a 9. A column has
few shapes, so nearly all the work is done on its joined bytes and not a cell at a time.
"""

from __future__ import annotations

import collections
import enum
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

PADDING = " \t\xa0"
GROUPING = {".": ",", ",": ". \xa0\u202f"}
"""For each decimal mark, what may stand between thousands."""
MISSING_WORDS = frozenset({"na", "n/a", "#n/a", "#na", "<na>", "null", "none"})
"""In lower case. Among numbers they count as empty."""

MINUS = "\u2212"
"""As typesetters and some locales write it."""

_NINES = bytes.maketrans(b"012345678\xff", b"9999999990")
_EXACT = 15  # A float holds any integer of this many digits.
_LONGEST_NUMBER = 400
_SHOWN = 60
_ITEM = "-?(?:0|[1-9][0-9]*)"
_COMMA_IN_NO_LIST = re.compile(rf"^(?!{_ITEM}(?:,{_ITEM})*$)[^\n,]*,", re.MULTILINE)
_AMOUNT = "-?[09][09.,]*"
_MARKED = re.compile(
    rf"-?[$€£¥] ?{_AMOUNT}|{_AMOUNT}(?:-|[ \xa0]?[%$€£¥])|\({_AMOUNT}\)"
    r"|\uff0d?[\uff10-\uff19][\uff10-\uff19\uff0e]*"
)


class CellKind(enum.StrEnum):
    """The values are stored in indexes."""

    EMPTY = "empty"
    MISSING = "missing"
    """A word for no value, such as NA."""
    BOOL = "bool"
    INT = "int"
    LONG = "long"
    """An integer that a float would round."""
    HUGE = "huge"
    """An integer beyond int64."""
    CODE = "code"
    """Digits whose spelling matters: 007, or a telephone number with its plus sign."""
    GROUPED = "grouped"
    """An integer with marks between its thousands."""
    FRACTION = "fraction"
    CODE_FRACTION = "code fraction"
    EXPONENT = "exponent"
    """A float with no decimal mark, such as 1e5."""
    NOT_FINITE = "not finite"
    MARKED = "marked"
    """A number with a unit, an accountant's sign or full-width digits. It is text."""
    TEXT = "text"


class Seen(NamedTuple):
    """How many cells are of one kind, and the first of them."""

    cells: int
    line: int
    value: str


Kinds: TypeAlias = dict[str, Seen]
NO_VALUE = frozenset({CellKind.EMPTY, CellKind.MISSING})
_WHOLE = (CellKind.INT, CellKind.GROUPED)


def _number_pattern(mark: str) -> re.Pattern[str]:
    whole = f"(?P<grouped>9{{1,3}}(?:[{GROUPING[mark]}]999)+)|(?P<code>09+)|0|9+"
    fraction = rf"(?P<fraction>\{mark}9*)?(?P<exponent>[eE][-+]?9+)?"
    return re.compile(rf"[-+]?(?:{whole}|(?=\{mark}9)){fraction}")


_NUMBERS = {mark: _number_pattern(mark) for mark in GROUPING}


def kind_of(shape: str, mark: str) -> CellKind:
    """The kind of a cell of that shape. Never ``LONG`` or ``HUGE``, which depend on the value."""
    if not shape:
        return CellKind.EMPTY
    if found := len(shape) <= _LONGEST_NUMBER and _NUMBERS[mark].fullmatch(shape):
        if found["fraction"] or found["exponent"]:
            if found["code"]:
                return CellKind.CODE_FRACTION
            return CellKind.FRACTION if found["fraction"] else CellKind.EXPONENT
        if found["grouped"]:
            return CellKind.GROUPED
        return CellKind.CODE if found["code"] or shape.startswith("+9999999") else CellKind.INT
    if len(shape) <= _SHOWN and _MARKED.fullmatch(shape):
        return CellKind.MARKED
    word = shape[:10].lower()
    if word in MISSING_WORDS:
        return CellKind.MISSING
    if word in ("true", "false"):
        return CellKind.BOOL
    unsigned = word[1:] if word[0] in "+-" else word
    return CellKind.NOT_FINITE if unsigned in ("nan", "inf", "infinity") else CellKind.TEXT


def shapes_of(cells: Sequence[str]) -> list[str]:
    text = "\n".join(cells)
    if text.count("\n") >= len(cells):
        text = "\n".join(cell.replace("\n", "?") for cell in cells)
    data = b"\n" + text.replace(MINUS, "-").encode()
    for start in (b"\n", b"\n-", b"\n+"):
        data = data.replace(start + b"0", start + b"\xff")  # UTF-8 has no such byte.
    return data.translate(_NINES).decode().split("\n")[1:]


def is_number(cell: str) -> bool:
    """Whether the cell is a number in digits, with either decimal mark."""
    (shape,) = shapes_of([cell.strip(PADDING)])
    return any(pattern.fullmatch(shape) for pattern in _NUMBERS.values())


class CellCounts:
    """One column's kinds, under each decimal mark.

    ``commas`` is "lists" while all cells with a comma could be lists of integers, such as 3,100.
    """

    def __init__(self, missing: Collection[str]) -> None:
        self.kinds: dict[str, Kinds] = {mark: {} for mark in GROUPING}
        self._missing = dict.fromkeys(missing, "")
        self._is_text = False
        self.commas: Literal["none", "lists", "other"] = "none"

    def add(self, column: Sequence[str], lines: Sequence[int]) -> None:
        if self._is_text:
            return
        cells = list(map(str.strip, column, itertools.repeat(PADDING)))
        present = list(map(self._missing.get, cells, cells)) if self._missing else cells
        counts = collections.Counter(shapes := shapes_of(present))
        if self.commas != "other" and any("," in shape for shape in counts):
            self.commas = "other" if _COMMA_IN_NO_LIST.search("\n".join(present)) else "lists"
        for mark, kinds in self.kinds.items():
            named = {shape: kind_of(shape, mark) for shape in counts}
            totals = collections.Counter[CellKind]()
            for shape, count in counts.items():
                totals[named[shape]] += count
            long = {s for s, kind in named.items() if kind in _WHOLE and s.count("9") > _EXACT}
            each: Iterable[CellKind] = map(named.__getitem__, shapes)
            if long:
                sized = zip(cells, shapes, each, strict=True)
                each = [_by_size(cell, kind) if s in long else kind for cell, s, kind in sized]
                totals = collections.Counter(each)
            if totals.keys() - kinds.keys():
                for kind, line, cell in zip(each, lines, cells, strict=True):
                    if kind not in kinds:
                        kinds[kind] = Seen(0, line, cell[:_SHOWN])
            for kind, count in totals.items():
                kinds[kind] = kinds[kind]._replace(cells=kinds[kind].cells + count)
        # Once it is mostly text, no later cell could change its type or be worth a warning.
        self._is_text = all(
            CellKind.TEXT in kinds and 2 * kinds[CellKind.TEXT].cells > 100 + count_filled(kinds)
            for kinds in self.kinds.values()
        )


def count_filled(kinds: Kinds) -> int:
    return sum(seen.cells for kind, seen in kinds.items() if kind not in NO_VALUE)


def _by_size(cell: str, kind: CellKind) -> CellKind:
    cell = cell.replace(MINUS, "-")
    value = int(cell if kind is CellKind.INT else re.sub("[^-0-9]", "", cell))
    if abs(value) <= 2**53:
        return kind
    if kind is CellKind.GROUPED:
        return CellKind.TEXT  # Far likelier a list of numbers.
    return CellKind.LONG if -(2**63) <= value < 2**63 else CellKind.HUGE
