"""A dataset of JSON Lines files.

The scan parses every line, so a bad one is an error on opening, and reading a row checks nothing.
"""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterable
from typing import Any, ClassVar, Unpack

import numpy as np

from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.columns import check_known, check_names, disagreement
from aloader.datasets.formats.json_values import check_nesting, parse_quickly
from aloader.datasets.formats.text.lines import TextLines, check_encoding
from aloader.datasets.formats.text.rows import TextRows, TextScanner
from aloader.datasets.index.scanner import Piece, Scan, Summary
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.storage import File

_MAX_KEYS = 10_000  # Where keys are data, such as words, listing them would take unbounded memory.
_SPACE = " \t\r\n\ufeff"  # Files that were joined end to end have byte-order marks inside.
_parse_start = json.JSONDecoder().raw_decode


class JsonLines(TextRows):
    """The objects of JSON Lines files, a dict for each line.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        columns: The keys to keep, in this order. One that a row lacks is None there.
        encoding: For files with no byte-order mark. By default UTF-8, UTF-16 or Windows-1252.
    """

    _suffixes = frozenset({".jsonl", ".ndjson"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        encoding: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._columns = check_names("columns", columns)
        super().__init__(source, _Scanner(check_encoding(encoding)), options)
        self._check_columns()

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        try:
            record: dict[str, Any] = _parse_start(self._text(number, row).lstrip(_SPACE))[0]
        except (ValueError, RecursionError) as error:
            raise self._changed(number, row, error) from None
        if self._columns is None:
            return record
        return {name: record.get(name) for name in self._columns}

    def read_batch(self, indices: np.ndarray, out: Out) -> list[dict[str, Any]] | None:
        # One parse costs less than many, and its rows share their keys.
        records: list[dict[str, Any]] = parse_quickly(b"[%b]" % b",".join(self._stored(indices)))
        if len(records) != len(indices):
            return None
        if (columns := self._columns) is None:
            return records
        return [{name: record.get(name) for name in columns} for record in records]

    def _check_columns(self) -> None:
        """Keys may be optional, so it is an error only if one file always has a key, one never."""
        pairs = zip(self._files, self._index.summaries, strict=True)
        tables = [(file, summary.facts) for file, summary in pairs if summary.samples]
        if any(facts["keys"] is None for _, facts in tables):
            return
        known = dict.fromkeys(key for _, facts in tables for key in facts["keys"])
        check_known("columns", self._columns or (), known)
        holders = {key: file for file, facts in tables for key in facts["always"]}
        needed = holders.keys() & (self._columns or known)
        for file, facts in tables:
            if lacking := needed.difference(facts["keys"]):
                raise disagreement(min(lacking), holders[min(lacking)], file)


@dataclasses.dataclass(frozen=True)
class _Scanner(TextScanner):
    name: ClassVar = "jsonl"
    version: ClassVar = 1
    encoding: str | None

    def scan(self, file: File) -> Scan:
        samples, keys = 0, collections.Counter[str]()
        with file.open() as stream:
            text = TextLines(stream, file.name, self.encoding)
            for first, lines, bounds in text:
                places: list[int] = []
                found: list[str] = []
                for place, line in enumerate(lines):
                    if not (stripped := line.strip(_SPACE)):
                        continue
                    try:
                        found += _object(stripped)
                    except ValueError as error:
                        raise _bad_line(file, first + place, line, error, not samples) from None
                    places.append(place)
                    samples += 1
                if len(keys) <= _MAX_KEYS:
                    keys.update(found)
                yield Piece(
                    text.size, {"offsets": bounds[places], "lengths": np.diff(bounds)[places]}
                )
        listed = list(keys) if len(keys) <= _MAX_KEYS else None
        always = [key for key in listed or () if keys[key] == samples]
        facts = {"encoding": text.encoding, "keys": listed, "always": always}
        return Summary(samples, text.size, facts)


def _object(text: str) -> dict[str, Any]:
    check_nesting(text)
    value, end = _parse_start(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    if not isinstance(value, dict):
        raise ValueError(f"it holds {text[:40]!r}, and each line must hold an object")
    return value


def _bad_line(file: File, number: int, line: str, error: ValueError, first: bool) -> DataError:
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        column = len(line) - len(line.lstrip(_SPACE)) + error.pos + 1
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = f"invalid JSON ({error.msg.removesuffix(' at')} at column {column}, near {near!r})"
    stripped = line.strip(_SPACE)
    if first and (stripped.startswith("[") or stripped == "{"):
        cause += ". If the file is one JSON document, save it with one object on each line"
    elif isinstance(error, json.JSONDecodeError) and not line.endswith(("\n", "\r")):
        cause += ". The file may have been cut short"
    return DataError(f"{file.name!r}, line {number}: {cause}")
