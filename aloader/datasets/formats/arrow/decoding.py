"""Decoding a group of an Arrow file's record batches, a few rows at a time."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aloader.datasets.formats.arrow.messages import Read
from aloader.datasets.formats.arrow.scan import open_reader
from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.reading import check_size, damage_named
from aloader.errors import DataError

_STEP_BYTES = 16 << 20


class BatchGroup(NamedTuple):
    """As ``ArrowScanner`` describes it."""

    start: int
    stop: int
    size: int
    first: int
    batches: int
    rows: int
    shared: list[list[int]]
    """The messages outside it that it needs."""


def decode(
    read: Read, size: int, is_stream: bool, group: BatchGroup, columns: list[int], where: str
) -> Iterator[list[Any]]:
    """Arrays of the columns with those numbers."""
    with damage_named(where, "Arrow"):
        check_size(group.size + sum(each[2] for each in group.shared), where)
        only, rows, taken = sorted(columns), 0, 0
        if is_stream:
            read, size = _joined(read, [*group.shared, group[:2]])
            batches = open_reader(read, size, True, only)
        else:
            numbers = range(group.first, group.first + group.batches)
            batches = map(open_reader(read, size, False, only).get_batch, numbers)
        for batch in batches:
            batch.validate(full=True)  # Reading trusts the offsets in a batch.
            arrays = [batch.column(only.index(column)) for column in columns]
            rows, whole = rows + batch.num_rows, sum(map(_decoded_size, arrays))
            check_size(taken := taken + whole, where)
            worst = whole + sum(map(_longest_entry, arrays)) * batch.num_rows
            step = max(1, _STEP_BYTES * batch.num_rows // max(worst, 1))
            for start in range(0, batch.num_rows, step):
                yield [_plain(array[start : start + step]) for array in arrays]
        if rows != group.rows:
            raise DataError(f"{where} has {rows:,} rows, but should have {group.rows:,}")


def _joined(read: Read, ranges: Sequence[Sequence[int]]) -> tuple[Read, int]:
    """A stream of some messages, and its size. pyarrow never reads across two at once."""
    starts = [0, *itertools.accumulate(each[1] - each[0] for each in ranges)]

    def read_joined(offset: int, length: int) -> bytes:
        number = bisect.bisect_right(starts, offset) - 1
        length = min(length, starts[number + 1] - offset)
        return read(ranges[number][0] + offset - starts[number], length)

    return read_joined, starts[-1]


def _entry_lengths(array: Any) -> Any:
    """Of a dictionary's texts, which may each stand for many rows. None for other arrays."""
    types = pyarrow().types
    if not types.is_dictionary(array.type):
        return None
    entries = _plain(array.dictionary)
    tests = types.is_string, types.is_binary, types.is_large_string, types.is_large_binary
    is_text = any(test(entries.type) for test in tests)
    return pyarrow("pyarrow.compute").binary_length(entries) if is_text else None


def _longest_entry(array: Any) -> int:
    lengths = _entry_lengths(array)
    return 0 if lengths is None else pyarrow("pyarrow.compute").max(lengths).as_py() or 0


def _decoded_size(array: Any) -> int:
    if (lengths := _entry_lengths(array)) is None:
        return int(array.get_total_buffer_size())
    return 8 * len(array) + (lengths.take(array.indices).sum().as_py() or 0)


def _plain(array: Any) -> Any:
    """In a layout where each row has its own values, so that a run holds only its rows'."""
    arrow = pyarrow()
    if arrow.types.is_dictionary(array.type):
        return _plain(array.dictionary).take(array.indices)
    views = {"string_view": arrow.large_string(), "binary_view": arrow.large_binary()}
    return array.cast(views[str(array.type)]) if str(array.type) in views else array
