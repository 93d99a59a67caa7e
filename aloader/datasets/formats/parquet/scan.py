"""The scan of a Parquet file, which reads only its footer."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, ClassVar

from aloader.datasets.formats.parquet.arrow_values import pyarrow
from aloader.datasets.formats.parquet.row_groups import damage_named, open_parquet
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File

_KINDS = {
    "numbers": ("integer", "floating"),  # pandas writes integers as floats if one is missing.
    "text": ("string", "large_string", "string_view"),
    "bytes": ("binary", "large_binary", "binary_view", "fixed_size_binary"),
    "timestamps": ("timestamp",),
    "dates": ("date",),
    "times": ("time",),
    "durations": ("duration",),
    "decimals": ("decimal",),
}


@dataclasses.dataclass(frozen=True)
class ParquetScanner(Scanner):
    """``ends`` counts the rows up to the end of each row group. ``ranges`` has, for each row
    group and each of the ``columns`` in the facts, where its bytes start and stop."""

    name: ClassVar = "parquet"
    version: ClassVar = 1
    arrays: ClassVar = {"ends": "<i8", "ranges": "<i8"}

    def scan(self, file: File) -> Scan:
        size = os.path.getsize(file.local_path()) if file.compression else file.size
        with damage_named(repr(file.name)):
            reader = open_parquet(file.read, size, None, 0)
            schema, footer = reader.schema_arrow, reader.metadata
            owners = [path[0] for path in reader.reader.column_paths]
            trial, rows = open_parquet(_stop_at_data, size, footer, 64), 0
            for number in range(footer.num_row_groups):
                if not (group := footer.row_group(number)).num_rows:
                    ranges = dict.fromkeys(owners, (0, 0))
                else:
                    # pyarrow aborts the process if asked to describe a damaged column, but
                    # raises if asked to read it. It checks them all before it reads any data.
                    with contextlib.suppress(_ReachedData):
                        trial.read_row_group(number, use_threads=False)
                    ranges = _ranges(group, owners)
                rows += group.num_rows
                yield Piece(0, {"ends": [rows], "ranges": [ranges[name] for name in schema.names]})
        if rows != footer.num_rows:
            raise DataError(
                f"{file.name!r} is damaged: its footer counts {footer.num_rows:,} rows, "
                f"but {rows:,} in its row groups"
            )
        return Summary(rows, size, {"columns": [[f.name, _describe(f.type)] for f in schema]})


class _ReachedData(Exception):
    pass


def _stop_at_data(offset: int, length: int) -> bytes:
    raise _ReachedData


def _ranges(group: Any, owners: list[str]) -> dict[str, tuple[int, int]]:
    """``owners`` names the column that each of the stored leaves is part of."""
    ranges: dict[str, tuple[int, int]] = {}
    for leaf, name in enumerate(owners):
        chunk = group.column(leaf)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        stop = start + chunk.total_compressed_size
        first, last = ranges.get(name, (start, stop))
        ranges[name] = min(first, start), max(last, stop)
    return ranges


def _describe(kind: Any) -> Any:
    """What a type's Python values are: a word, a list or dict of such, or None for only nulls."""
    arrow = pyarrow()
    if isinstance(kind, arrow.BaseExtensionType):
        return _describe(kind.storage_type)
    if arrow.types.is_null(kind):
        return None
    if arrow.types.is_dictionary(kind):
        return _describe(kind.value_type)
    if arrow.types.is_struct(kind):
        return {field.name: _describe(field.type) for field in kind}
    if arrow.types.is_nested(kind):
        return [_describe(kind.field(0).type)]
    for word, tests in _KINDS.items():
        if any(getattr(arrow.types, f"is_{test}", lambda _: False)(kind) for test in tests):
            return word
    return str(kind)


def agree(one: Any, other: Any) -> bool:
    """Whether two described types give samples of the same structure."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(agree(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return agree(one[0], other[0])
    return one is None or other is None or bool(one == other)
