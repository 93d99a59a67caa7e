"""The scan of a JSON file: where its objects are, and what their keys hold."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from aloader.datasets.formats.json_values import (
    SPACE,
    check_nesting,
    invalid,
    parse_at,
    parse_lines,
)
from aloader.datasets.formats.jsonl.array import Objects, array_objects
from aloader.datasets.formats.jsonl.keys import KeyCounts
from aloader.datasets.formats.text.lines import TextReader
from aloader.datasets.formats.text.rows import TextScanner
from aloader.datasets.index.scanner import Piece, Scan, Summary
from aloader.errors import DataError
from aloader.storage import File

AS_ROWS = "Save its rows as one array of objects, or with one object on each line"


@dataclasses.dataclass(frozen=True)
class JsonScanner(TextScanner):
    """``bad_lines`` has the number of each line that was left out, and ``causes`` a line of UTF-8
    for each. The fact ``wraps`` says that the file is one object, which seems to hold the rows."""

    name: ClassVar = "jsonl"
    version: ClassVar = 3
    arrays: ClassVar = TextScanner.arrays | {"bad_lines": "<i8", "causes": "u1"}
    encoding: str | None
    skips: bool

    def scan(self, file: File) -> Scan:
        keys, bad, wraps = KeyCounts(), dict[int, str](), False
        with file.open() as stream:
            text = TextReader(stream, file.name, self.encoding)
            is_array = text.first_character() == "["
            on_bad = bad.__setitem__ if self.skips else None
            for found in array_objects(text) if is_array else _line_objects(text, on_bad):
                keys.add(found.records)
                if found.records:
                    wraps = keys.rows == 1 and not is_array and _holds_rows(found.records[0])
                causes = "".join(f"{bad[line]}\n" for line in sorted(bad)).encode()
                arrays = {"offsets": found.offsets, "lengths": found.lengths}
                arrays |= {"bad_lines": sorted(bad), "causes": np.frombuffer(causes, "u1")}
                bad.clear()
                yield Piece(text.size, arrays)
        facts = {"encoding": text.encoding, "wraps": wraps} | keys.facts()
        return Summary(keys.rows, text.size, facts)


def _line_objects(text: TextReader, on_bad: Callable[[int, str], None] | None) -> Iterator[Objects]:
    is_first = True
    for chunk in text.chunks(on_bad):
        records, offsets, lengths = None, chunk.bounds[:-1], np.diff(chunk.bounds)
        places = [place for place, line in enumerate(chunk.lines) if not line.isspace()]
        with contextlib.suppress(ValueError):
            records = parse_lines([*map(chunk.lines.__getitem__, places)])
        if records is None:  # Singly, to find the fault.
            records, places = [], []
            for place, line in enumerate(chunk.texts()):
                if not (stripped := line.strip(SPACE)):
                    continue
                try:
                    records.append(_object(stripped))
                    places.append(place)
                except ValueError as error:
                    cause = _cause(line, error)
                    if is_first and stripped.startswith("{") and stripped.endswith(("{", "[")):
                        cause += f". The file seems to be one JSON document. {AS_ROWS}"
                    elif on_bad is not None:
                        on_bad(chunk.first + place, cause)
                        continue
                    else:
                        cause += ". To leave out such lines, pass on_bad_line='skip'"
                    raise DataError(f"{text.name!r}, line {chunk.first + place}: {cause}") from None
                finally:
                    is_first = False
        is_first = is_first and not records
        yield Objects(records, offsets[places], lengths[places])


def _object(text: str) -> dict[str, Any]:
    check_nesting(text)
    value, end = parse_at(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    if not isinstance(value, dict):
        raise ValueError(f"it holds {text[:40]!r}, and each line must hold an object")
    return value


def _cause(line: str, error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    cause = invalid(error, f"column {len(line) - len(line.lstrip(SPACE)) + error.pos + 1}")
    return cause if line.endswith(("\n", "\r")) else f"{cause}. The file may have been cut short"


def _holds_rows(record: dict[str, Any]) -> bool:
    """As in ``{"data": [{...}, ...]}``, or a table by columns."""
    values = record.values()
    if any(type(value) is list and value and type(value[0]) in (dict, list) for value in values):
        return True
    return bool(values) and all(type(value) in (dict, list) for value in values)
