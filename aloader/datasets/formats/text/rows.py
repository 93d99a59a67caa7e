"""What datasets of text files share: each sample is a range of bytes, in its file's encoding."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source, runs_of
from aloader.datasets.index.scanner import Scanner
from aloader.errors import DataError, summary


class TextScanner(Scanner):
    """Its facts include the file's ``encoding``."""

    arrays: ClassVar = {"offsets": "<i8", "lengths": "<u4"}


class TextRows(IndexedFiles):
    def __init__(self, source: Source | Found, scanner: TextScanner, options: FileOptions) -> None:
        super().__init__(source, scanner, options)
        self._offsets, self._lengths = self._index.arrays["offsets"], self._index.arrays["lengths"]
        self._file_ends = np.array(self._firsts[1:])
        self._encodings: list[str] = [each.facts["encoding"] for each in self._index.summaries]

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
        for number, start, stop in runs_of(self._file_ends.searchsorted(positions, "right")):
            found = self._read_many(number, offsets[start:stop], lengths[start:stop])
            if (encoding := self._encodings[number]) != "utf-8":
                found = [data.decode(encoding).encode() for data in found]
            rows += found
        return [*map(rows.__getitem__, order.argsort().tolist())]

    def _changed(self, number: int, row: int, error: Exception) -> DataError:
        """The scan parsed every row, so a row that fails now means that the file has changed."""
        return DataError(
            f"{self._files[number].name!r}, offset {self._offset(number, row)}: "
            f"the row has changed since the file was indexed ({summary(error)})"
        )
