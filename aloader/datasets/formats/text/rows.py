"""What datasets of text files share: each sample is a range of bytes, in its file's encoding."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Collection, Iterator
from typing import ClassVar

import numpy as np

from aloader.datasets.columns import Column, parts_of
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source
from aloader.datasets.formats.column_values import whole_column, whole_lengths
from aloader.datasets.formats.columns import check_known
from aloader.datasets.index.scanner import Scanner
from aloader.errors import DataError, summary

_PIECE_ROWS = 4096
_PIECE_BYTES = 1 << 20


class TextScanner(Scanner):
    """Its facts include the file's ``encoding``."""

    arrays: ClassVar = {"offsets": "<i8", "lengths": "<u4"}


class TextRows(IndexedFiles):
    def __init__(self, source: Source | Found, scanner: TextScanner, options: FileOptions) -> None:
        super().__init__(source, scanner, options)
        self._offsets, self._lengths = self._index.arrays["offsets"], self._index.arrays["lengths"]
        self._encodings: list[str] = [each.facts["encoding"] for each in self._index.summaries]

    def read_column(self, name: str) -> np.ndarray:
        return whole_column(self._pieces(name), len(self))

    def read_lengths(self, name: str) -> np.ndarray:
        return whole_lengths(name, self._pieces(name), len(self))

    @abc.abstractmethod
    def _names(self) -> Collection[str] | None:
        """The columns, or None if they are too many to list."""

    @abc.abstractmethod
    def _column(self, name: str, number: int, rows: list[bytes]) -> Column:
        """That field of some rows of file ``number``, which are in UTF-8."""

    def _pieces(self, name: str) -> Iterator[Column]:
        if (names := self._names()) is not None:
            check_known("name", [name], names)
        for number, (start, stop) in enumerate(itertools.pairwise(self._firsts)):
            while start < stop:
                offsets = self._offsets[start : min(stop, start + _PIECE_ROWS)]
                offsets = offsets[: offsets.searchsorted(offsets[0] + _PIECE_BYTES)]
                starts = offsets - offsets[0]
                stops = starts + self._lengths[start : start + len(offsets)]
                data = self._read(number, offsets.item(0), stops.item(-1))
                rows = [data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
                try:
                    yield self._column(name, number, self._in_utf8(number, rows))
                except (ValueError, IndexError, TypeError) as error:
                    raise self._changed(number, start - self._firsts[number], error) from None
                start += len(rows)

    def _in_utf8(self, number: int, rows: list[bytes]) -> list[bytes]:
        encoding = self._encodings[number]
        return rows if encoding == "utf-8" else [row.decode(encoding).encode() for row in rows]

    def _offset(self, number: int, row: int) -> int:
        return int(self._offsets[self._firsts[number] + row])

    def _text(self, number: int, row: int) -> str:
        at = self._firsts[number] + row
        data = self._read(number, self._offsets.item(at), self._lengths.item(at))
        return data.decode(self._encodings[number])

    def _stored(self, positions: np.ndarray) -> list[bytes]:
        """Each row in UTF-8, read file by file."""
        order = positions.argsort()
        positions = positions[order]
        offsets, lengths = self._offsets[positions].tolist(), self._lengths[positions].tolist()
        rows: list[bytes] = []
        for number, start, stop in parts_of(positions, self._firsts):
            found = self._read_many(number, offsets[start:stop], lengths[start:stop])
            rows += self._in_utf8(number, found)
        return [*map(rows.__getitem__, order.argsort().tolist())]

    def _changed(self, number: int, row: int, error: Exception) -> DataError:
        """The scan parsed every row, so a row that fails now means that the file has changed."""
        return DataError(
            f"{self._files[number].name!r}, offset {self._offset(number, row)}: "
            f"the row has changed since the file was indexed ({summary(error)})"
        )
