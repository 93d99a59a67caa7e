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
    reader = _Reader(read(size - 8 - length, length))
    with contextlib.suppress(IndexError, KeyError, RecursionError):
        for number, kind in reader.fields():
            if (number, kind) == (4, _LIST):
                for _ in range(reader.list_header()[0]):
                    chunks = _get(reader.value(_STRUCT), list, 1) or ()
                    yield [_statistics(_get(chunk, dict, 3)) for chunk in chunks]
                return
            if kind > _FALSE:
                reader.value(kind)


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


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def fields(self) -> Iterator[tuple[int, int]]:
        """Each field's number and type. A boolean has no value after it."""
        number = 0
        while header := self._byte():
            number = number + (header >> 4) if header >> 4 else self.value(_I16)
            yield number, header & 15

    def list_header(self) -> tuple[int, int]:
        count, kind = divmod(self._byte(), 16)
        return self._bounded(self._varint()) if count == 15 else count, kind

    def value(self, kind: int) -> Any:
        if _I16 <= kind <= _I64:
            number = self._varint()
            return (number >> 1) ^ -(number & 1)
        if kind == _STRUCT:
            return {number: self.value(each) for number, each in self.fields() if each > _FALSE}
        if kind in (_LIST, _SET):
            count, each = self.list_header()
            return [self.value(each) for _ in range(count)]
        if kind == _MAP:
            count = self._bounded(self._varint())
            return [*map(self.value, divmod(self._byte(), 16) * count)] if count else []
        length = self._varint() if kind == _BINARY else _FIXED[kind]
        self._at += length
        return self._data[self._at - length : self._at]

    def _bounded(self, count: int) -> int:
        if count > len(self._data) - self._at:
            raise IndexError
        return count

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._byte()) & 128:
            number, shift = number | (byte & 127) << shift, shift + 7
        return number | byte << shift
