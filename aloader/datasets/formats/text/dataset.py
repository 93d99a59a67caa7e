"""A dataset of plain text files, a sample for each line."""

from __future__ import annotations

import dataclasses
from typing import ClassVar, Unpack

import numpy as np

from aloader._util import checks
from aloader.datasets.columns import Column, Columns
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.text.lines import MARK, TextReader, check_encoding
from aloader.datasets.formats.text.rows import TextRows, TextScanner
from aloader.datasets.index.scanner import Piece, Scan, Summary
from aloader.datasets.protocol import Out
from aloader.storage import File

_MARK = MARK.encode()


@dataclasses.dataclass(frozen=True)
class LineScanner(TextScanner):
    name: ClassVar = "text"
    version: ClassVar = 1
    encoding: str | None
    keep_blank: bool

    def scan(self, file: File) -> Scan:
        samples = 0
        with file.open() as stream:
            text = TextReader(stream, file.name, self.encoding)
            for _, lines, bounds in text.chunks():
                offsets, lengths = bounds[:-1], np.diff(bounds)
                if not self.keep_blank:
                    kept = np.array([bool(line.removeprefix(_MARK).strip()) for line in lines])
                    offsets, lengths = offsets[kept], lengths[kept]
                samples += len(offsets)
                yield Piece(text.size, {"offsets": offsets, "lengths": lengths})
        return Summary(samples, text.size, {"encoding": text.encoding})


class TextLines(TextRows):
    """The lines of text files, each as ``{"text": line}`` without its line end.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        keep_blank: Whether blank lines are samples too, as where files go together line by line.
        encoding: Such as ``"cp1252"`` or ``"utf-16"``, for files that aren't UTF-8.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".txt"})

    def __init__(
        self,
        source: Source | Found,
        *,
        keep_blank: bool = False,
        encoding: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        scanner = LineScanner(check_encoding(encoding), checks.boolean("keep_blank", keep_blank))
        super().__init__(source, scanner, options)

    def _sample(self, number: int, row: int) -> dict[str, str]:
        try:
            return {"text": _bare(self._text(number, row))}
        except ValueError as error:
            raise self._changed(number, row, error) from None

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns:
        return Columns({"text": _texts(self._stored(indices))})

    def _names(self) -> list[str]:
        return ["text"]

    def _column(self, name: str, number: int, rows: list[bytes]) -> Column:
        return _texts(rows)


def _texts(rows: list[bytes]) -> list[str]:
    return [*map(_bare, map(bytes.decode, rows))]


def _bare(line: str) -> str:
    return line.rstrip("\r\n").removeprefix(MARK)
