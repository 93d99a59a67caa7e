"""Joining the rows of a table to the files that they name.

A row names a file by its path from the table's folder, by any end of its path that no other file
has, or by either without the extension.
"""

from __future__ import annotations

import importlib
import numbers
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.formats.base import Found
from aloader.errors import DataError
from aloader.storage import File, Storage
from aloader.storage.entries import Entry
from aloader.storage.listing import Parts

_READERS = {
    **dict.fromkeys((".csv", ".tsv"), ("csv", "Csv")),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), ("jsonl", "JsonLines")),
    ".parquet": ("parquet", "Parquet"),
}
SUFFIXES = frozenset(_READERS)
MISSING, AMBIGUOUS = -1, -2
_PROBES = 64
_NAMES_FILES = re.compile(r"(.*[ _-])?(id|(file|image|img|audio)?(name|path|id)?)", re.IGNORECASE)


class Join(NamedTuple):
    name: str
    """The table's, for messages."""
    table: Any
    column: str
    """The one that names the files."""
    samples: np.ndarray
    """For each row, the number of its file, or ``MISSING`` or ``AMBIGUOUS``."""
    entry: Entry | None


def open_tables(files: list[File], storage: Storage) -> Any:
    readers = {_READERS.get(file.suffix) for file in files}
    if len(readers) > 1 or not (reader := readers.pop()):
        raise DataError(
            f"labels must come from tables of one type, out of {', '.join(_READERS)}, "
            f"and not from {', '.join(repr(file.name) for file in files[:3])}"
        )
    module = importlib.import_module(f"aloader.datasets.formats.{reader[0]}.dataset")
    return getattr(module, reader[1])(Found(files, storage))


class FileNames:
    """Finds some of the samples by name."""

    def __init__(self, paths: Mapping[int, Parts], kept: float = float("inf")) -> None:
        """Those numbered from ``kept`` on are skipped, so they never make a name ambiguous."""
        self._kept = kept
        self._paths = {number: _normal("/".join(parts)) for number, parts in paths.items()}
        self._depths = sorted({*map(len, self._paths.values())}, reverse=True)
        self._ends: dict[tuple[int, bool], dict[Parts, int]] = {}

    def find(self, value: Any, folder: Parts, bare: bool) -> int:
        """``folder`` is the table's. ``bare`` names have no extension."""
        if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
            return MISSING
        if not (parts := _normal(str(value))):
            return MISSING
        whole = self._by_end(0, bare)
        if (found := whole.get(folder + parts, MISSING)) == MISSING:
            found = self._by_end(len(parts), bare).get(parts, MISSING)
        for depth in self._depths if found == MISSING else ():  # A path on another machine.
            if depth < len(parts) and parts[-depth:] in whole:
                return whole[parts[-depth:]]
        return found

    def _by_end(self, length: int, bare: bool) -> dict[Parts, int]:
        if (known := self._ends.get((length, bare))) is None:
            known = self._ends[length, bare] = {}
            for number, parts in sorted(self._paths.items()):
                key = (*parts[-length:-1], os.path.splitext(parts[-1])[0] if bare else parts[-1])
                if number < self._kept or key not in known:
                    known[key] = AMBIGUOUS if key in known else number
        return known


def join(
    name: str, table: Any, entry: Entry | None, files: FileNames, column: str | None
) -> Join | None:
    """None if no column names the files. ``column`` is the one that the user says does."""
    folder = _normal("/".join(entry.parts[:-1])) if entry else ()
    rows = [table[row] for row in range(0, len(table), -(-len(table) // _PROBES) or 1)]
    if not rows or not isinstance(rows[0], Mapping):
        raise TypeError("labels must be a table, whose samples are dicts")
    probes = defaultdict[str, list[Any]](list)
    for row in rows:
        for key, value in row.items():
            probes[key].append(value)
    if column is not None and column not in probes:
        return None
    stated = column or ("file_name" if "file_name" in probes else None)
    for bare in (False, True):
        keys = [stated] if stated else probes
        fitting = [key for key in keys if _fits(key, probes[key], files, folder, bare, stated)]
        likely = [key for key in fitting if _NAMES_FILES.fullmatch(key)] if bare else []
        if len(fitting := likely or fitting) > 1:
            raise DataError(
                f"in {name!r}, each of the columns {', '.join(map(repr, fitting))} may name the "
                "files. Choose one with file_column="
            )
        if fitting:
            break
    if not (key := fitting[0] if fitting else stated):
        return None
    if key != stated and files.find(key, folder, bare) >= 0:
        raise DataError(
            f"{name!r} has no header: its first line names the file {key!r}. Give its columns "
            "names, as in labels=aloader.Csv(path, header=['file_name', 'label'])"
        )
    found = [files.find(value, folder, bare and bool(fitting)) for value in table.column(key)]
    return Join(name, table, key, np.array(found, np.int64), entry)


def _fits(
    key: str, values: Sequence[Any], files: FileNames, folder: Parts, bare: bool, stated: str | None
) -> bool:
    hits = sum(files.find(value, folder, bare) != MISSING for value in values)
    if not bare or stated:
        return hits > 0
    # The labels 0 and 1 don't name the files 0.png and 1.png.
    distinct = len({value for value in values if isinstance(value, str)}) == len(values)
    return 2 * hits > len(values) and bool(distinct or _NAMES_FILES.fullmatch(key))


def _normal(path: str) -> Parts:
    path = unicodedata.normalize("NFC", path.strip()).replace("\\", "/")
    # A table beside an archive names its members as they would be unpacked.
    names = [name for name in path.split("/") if name not in ("", ".", "..")]
    return (*(re.sub(r"(?i)\.zip$", "", name) for name in names[:-1]), *names[-1:])
