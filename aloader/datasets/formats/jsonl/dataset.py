"""A dataset of JSON Lines files, and of JSON arrays of objects.

The scan parses every row, so a bad one is found on opening, and reading a row checks nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from aloader._util.typed_numbers import NUMBERS
from aloader.datasets.columns import Column, Columns
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.column_values import python_values
from aloader.datasets.formats.columns import check_known, check_names, disagreement
from aloader.datasets.formats.json_values import SPACE, parse_at, parse_columns, parse_rows
from aloader.datasets.formats.jsonl.scan import AS_ROWS, JsonScanner
from aloader.datasets.formats.numbers import Nulls, Numbers, Plan, check_nulls, plan_for
from aloader.datasets.formats.text.lines import check_encoding
from aloader.datasets.formats.text.rows import TextRows
from aloader.datasets.protocol import Out
from aloader.errors import DataError, warn
from aloader.storage import File


class BadLine(NamedTuple):
    file: str
    line: int
    cause: str


class JsonLines(TextRows):
    """The objects of JSON files, as dicts: one on each line, or all in one array.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        columns: The keys to keep, in this order. One that a row lacks is None there.
        nulls: For some columns of numbers, what a null becomes in place of NaN: a number, or None.
        on_bad_line: ``"skip"`` leaves out the lines that don't hold an object, and lists them in
            ``bad_lines``. By default, one is an error.
        encoding: Such as ``"cp1252"`` or ``"utf-16"``, for files that aren't UTF-8.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".jsonl", ".ndjson", ".json"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        nulls: Nulls | None = None,
        on_bad_line: Literal["raise", "skip"] = "raise",
        encoding: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._columns, nulls = check_names("columns", columns), check_nulls(nulls)
        if on_bad_line not in ("raise", "skip"):
            raise ValueError(f"on_bad_line must be 'raise' or 'skip', not {on_bad_line!r}")
        scanner = JsonScanner(check_encoding(encoding), on_bad_line == "skip")
        super().__init__(source, scanner, options)
        if left_out := self._left_out():
            warn(f"{left_out}. The dataset's bad_lines lists them all")
        pairs = zip(self._files, self._index.summaries, strict=True)
        tables = [(file, summary.facts) for file, summary in pairs if summary.samples]
        if columns is None and all(file.suffix == ".json" and f["wraps"] for file, f in tables):
            raise DataError(
                f"{tables[0][0].name!r} is one JSON object, which seems to hold the rows. "
                f"{AS_ROWS}. If each file is one sample, name its keys with columns="
            )
        self._known = self._check_columns(tables)
        self._plans: dict[str, Plan] = {}
        if self._known is not None:
            check_known("nulls", nulls, self._columns or self._known)
            for name in self._columns or self._known:
                found = [(file.name, self._numbers(name, facts)) for file, facts in tables]
                if plan := plan_for(name, found, nulls):
                    self._plans[name] = plan
        elif any(fill is not None for fill in nulls.values()):
            raise ValueError(
                "nulls can't be used: a file has too many different keys to be columns"
            )
        self._changing = [
            (name, plan.fill, NUMBERS.get(plan.dtype) or type(plan.dtype.type().item()))
            for name, plan in self._plans.items()
            if plan.fill is not None or plan.dtype.kind in "uf"
        ]
        keys = tables[0][1]["keys"]
        if self._columns is None and all(f["alike"] and f["keys"] == keys for _, f in tables):
            self._columns = keys or None

    @property
    def bad_lines(self) -> list[BadLine]:
        """The lines that ``on_bad_line="skip"`` left out, each as (file, line, cause)."""
        return [*self._bad_lines()]

    def _bad_lines(self) -> Iterator[BadLine]:
        for number, file in enumerate(self._files):
            lines, causes = (self._index.of(number, name) for name in ("bad_lines", "causes"))
            for line, cause in zip(lines.tolist(), causes.tobytes().splitlines(), strict=True):
                yield BadLine(file.name, line, cause.decode())

    def _left_out(self) -> str:
        if not (count := len(self._index.arrays["bad_lines"])):
            return ""
        file, line, cause = next(self._bad_lines())
        what = f"{count:,} bad lines were left out, first" if count > 1 else "left out"
        return f"{what} {file!r}, line {line}: {cause}"

    def _why_empty(self) -> str:
        return f"; {left_out}" if (left_out := self._left_out()) else ""

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        try:
            return self._finished(parse_at(self._text(number, row).lstrip(SPACE))[0])
        except (ValueError, TypeError, RecursionError) as error:
            raise self._changed(number, row, error) from None

    def _finished(self, record: dict[str, Any]) -> dict[str, Any]:
        if self._columns is not None:
            record = {name: record.get(name) for name in self._columns}
        for name, fill, kind in self._changing:
            if name in record:
                record[name] = kind(fill if record[name] is None else record[name])
        return record

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]]:
        rows = self._stored(indices)
        if (names := self._columns) is None:
            return [*map(self._finished, parse_rows(rows))]
        columns = map(self._conformed, names, parse_columns(rows, tuple(names)))
        return Columns(dict(zip(names, columns, strict=True)), python_values)

    def _settings(self) -> Any:
        return repr([self._columns, self._plans])

    def _names(self) -> Collection[str] | None:
        return self._columns or self._known

    def _column(self, name: str, number: int, rows: list[bytes]) -> Column:
        (values,) = parse_columns(rows, (name,))
        plan = self._plans.get(name)
        if plan and plan.fill is None and None in values:  # Rows that lack the key.
            raise DataError(
                f"some rows of {self._files[number].name!r} have no {name!r}. To read those as "
                "nulls, name the columns with columns="
            )
        return self._conformed(name, values)

    def _conformed(self, name: str, values: list[Any]) -> Column:
        if (plan := self._plans.get(name)) is None:
            return values
        if plan.fill is not None:
            values = [plan.fill if value is None else value for value in values]
        return np.array(values, plan.dtype)

    def _numbers(self, name: str, facts: dict[str, Any]) -> Numbers | None:
        if name not in facts["numbers"] and name in facts["keys"]:
            return None
        numbers = Numbers(*facts["numbers"].get(name, [None]))
        is_lacking = self._columns is not None and name not in facts["always"]
        return numbers._replace(has_nulls=numbers.has_nulls or is_lacking)

    def _check_columns(self, tables: list[tuple[File, Any]]) -> dict[str, None] | None:
        """Keys may be optional, so it is an error only if one file always has a key, one never."""
        if any(facts["keys"] is None for _, facts in tables):
            return None
        known = dict.fromkeys(key for _, facts in tables for key in facts["keys"])
        check_known("columns", self._columns or (), known)
        holders = {key: file for file, facts in tables for key in facts["always"]}
        needed = holders.keys() & (self._columns or known)
        for file, facts in tables:
            if lacking := needed.difference(facts["keys"]):
                raise disagreement(min(lacking), holders[min(lacking)], file)
        return known
