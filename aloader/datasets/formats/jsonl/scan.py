"""The scan of a JSON Lines file: where its rows are, and what their keys hold."""

from __future__ import annotations

import collections
import dataclasses
import json
from typing import Any, ClassVar

import numpy as np

from aloader.datasets.formats.json_values import SPACE, check_nesting
from aloader.datasets.formats.numbers import Numbers
from aloader.datasets.formats.text.lines import TextLines
from aloader.datasets.formats.text.rows import TextScanner
from aloader.datasets.index.scanner import Piece, Scan, Summary
from aloader.errors import DataError
from aloader.storage import File

_MAX_KEYS = 10_000  # Where keys are data, such as words, listing them would take unbounded memory.
_parse_start = json.JSONDecoder().raw_decode


class _Keys:
    """What each key has held so far."""

    def __init__(self) -> None:
        self._counts, self._rows = collections.Counter[str](), 0
        self._types: dict[str, set[type]] = collections.defaultdict(set)
        self._ends: dict[str, tuple[int, int]] = {}
        self._orders: set[tuple[str, ...]] = set()

    def add(self, alike: dict[tuple[str, ...], list[Any]], rows: int) -> None:
        """For each order of keys, the values of the rows that have it, end to end."""
        self._rows += rows
        if len(self._counts) > _MAX_KEYS:
            return
        for keys, joined in alike.items():
            if len(self._orders) < 2:
                self._orders.add(keys)
            for place, key in enumerate(keys):
                values = joined[place :: len(keys)]
                self._counts[key] += len(values)
                self._types[key] |= (types := {*map(type, values)})
                if int in types:
                    integers = [value for value in values if type(value) is int]
                    integers += self._ends.get(key, ())
                    self._ends[key] = min(integers), max(integers)

    def facts(self) -> dict[str, Any]:
        """``alike`` is whether all rows have the same keys in the same order."""
        keys = list(self._counts) if len(self._counts) <= _MAX_KEYS else None
        return {
            "keys": keys,
            "always": [key for key in keys or () if self._counts[key] == self._rows],
            "alike": keys is not None and len(self._orders) == 1,
            "numbers": {key: found for key in keys or () if (found := self._numbers(key))},
        }

    def _numbers(self, key: str) -> Numbers | None:
        types, (least, greatest) = self._types[key] - {type(None)}, self._ends.get(key, (0, 0))
        if not types <= {int, float} and types != {bool}:
            return None
        if types != {int}:
            dtype = "float64" if float in types else "bool" if types else None
        elif least >= -(2**63) and greatest < 2**63:
            dtype = "int64"
        elif least >= 0 and greatest < 2**64:
            dtype = "uint64"
        else:
            return None  # No array holds these, but a transform may still want them.
        return Numbers(dtype, type(None) in self._types[key], least, greatest)


@dataclasses.dataclass(frozen=True)
class JsonScanner(TextScanner):
    name: ClassVar = "jsonl"
    version: ClassVar = 2
    encoding: str | None

    def scan(self, file: File) -> Scan:
        samples, keys = 0, _Keys()
        with file.open() as stream:
            text = TextLines(stream, file.name, self.encoding)
            for first, lines, bounds in text:
                places: list[int] = []
                alike = collections.defaultdict[tuple[str, ...], list[Any]](list)
                for place, line in enumerate(lines):
                    if not (stripped := line.strip(SPACE)):
                        continue
                    try:
                        record = _object(stripped)
                    except ValueError as error:
                        raise _bad_line(file, first + place, line, error, not samples) from None
                    alike[tuple(record)] += record.values()
                    places.append(place)
                    samples += 1
                keys.add(alike, len(places))
                yield Piece(
                    text.size, {"offsets": bounds[places], "lengths": np.diff(bounds)[places]}
                )
        return Summary(samples, text.size, {"encoding": text.encoding} | keys.facts())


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
        column = len(line) - len(line.lstrip(SPACE)) + error.pos + 1
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = f"invalid JSON ({error.msg.removesuffix(' at')} at column {column}, near {near!r})"
    stripped = line.strip(SPACE)
    if first and (stripped.startswith("[") or stripped == "{"):
        cause += ". If the file is one JSON document, save it with one object on each line"
    elif isinstance(error, json.JSONDecodeError) and not line.endswith(("\n", "\r")):
        cause += ". The file may have been cut short"
    return DataError(f"{file.name!r}, line {number}: {cause}")
