"""The statistics in a Parquet file's footer, which is in Thrift's compact encoding.

pyarrow aborts the process if asked for statistics that are damaged, and doesn't show the decoded
size of text. So they are read here, from a footer that pyarrow has accepted.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8, 13: 16}


class Statistics(NamedTuple):
    """Of one stored column in one row group. A writer may leave out any of them."""

    nulls: int | None = None
    least: bytes | None = None
    greatest: bytes | None = None
    text_bytes: int | None = None


def statistics(read: Callable[[int, int], bytes], size: int) -> Iterator[list[Statistics]]:
    """For each row group in turn. They end early if they are damaged."""
    length = int.from_bytes(read(size - 8, 4), "little")
    data = read(size - 8 - length, length)
    with contextlib.suppress(IndexError, KeyError, RecursionError):
        number, at = 0, 0
        while header := data[at]:
            number, at = _field_number(data, at, number)
            if (number, header & 15) == (4, _LIST):
                count, _, at = _list_header(data, at)
                for _ in range(count):
                    group, at = _struct(data, at)
                    chunks = _get(group, list, 1) or ()
                    yield [_statistics(_get(chunk, dict, 3)) for chunk in chunks]
                return
            if header & 15 > _FALSE:
                _, at = _value(data, at, header & 15)


def _statistics(column: Any) -> Statistics:
    """The numbers are those of the fields in ``parquet.thrift``."""
    found = _get(column, dict, 12)
    return Statistics(
        _get(found, int, 3),
        _get(found, bytes, 6),
        _get(found, bytes, 5),
        _get(_get(column, dict, 16), int, 1),
    )


def _get(struct: Any, kind: type, number: int) -> Any:
    value = struct.get(number) if isinstance(struct, dict) else None
    return value if isinstance(value, kind) else None


# Each of these takes the offset of what it reads, and gives the offset after it last.


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """Nearly all the time goes here, so the usual fields are read without a call."""
    fields, number = dict[int, Any](), 0
    while header := data[at]:
        if header > 15:
            number, at = number + (header >> 4), at + 1
        else:
            number, at = _field_number(data, at, number)
        if _I16 <= (kind := header & 15) <= _I64:
            if (value := data[at]) < 128:
                at += 1
            else:
                value, at = _varint(data, at)
            fields[number] = (value >> 1) ^ -(value & 1)
        elif kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind > _FALSE:  # A boolean has no value after it.
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _field_number(data: bytes, at: int, previous: int) -> tuple[int, int]:
    return (previous + step, at + 1) if (step := data[at] >> 4) else _value(data, at + 1, _I16)


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if _I16 <= kind <= _I64:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _STRUCT:
        return _struct(data, at)
    if kind in (_LIST, _SET):
        count, each, at = _list_header(data, at)
        kinds = [each] * count
    elif kind == _MAP:
        count, at = _count(data, at)
        kinds, at = ([*divmod(data[at], 16)] * count, at + 1) if count else ([], at)
    else:
        length, at = _varint(data, at) if kind == _BINARY else (_FIXED[kind], at)
        return data[at : at + length], at + length
    for place, each in enumerate(kinds):
        kinds[place], at = _value(data, at, each)
    return kinds, at


def _list_header(data: bytes, at: int) -> tuple[int, int, int]:
    count, kind = divmod(data[at], 16)
    count, at = _count(data, at + 1) if count == 15 else (count, at + 1)
    return count, kind, at


def _count(data: bytes, at: int) -> tuple[int, int]:
    count, at = _varint(data, at)
    if count > len(data) - at:
        raise IndexError
    return count, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) & 128:
        number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
    return number | byte << shift, at + 1
