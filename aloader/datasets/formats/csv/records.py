"""Finding the records of a CSV file, and splitting one into cells, as the ``csv`` module does."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aloader.datasets.formats.text import lines as text_lines
from aloader.datasets.formats.text.lines import Chunk, too_long
from aloader.errors import DataError

_QUOTES = " If quotes are ordinary characters in this file, pass quoted=False."


def _own_csv_module() -> Any:
    """``csv`` refuses cells over 128 KB, and raising that limit would change it for the user's
    code too. The limit belongs to an instance of the extension module, so this makes another."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


_csv = _own_csv_module()


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    spaced: bool = False
    """Whether spaces after a delimiter belong to it."""

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        return _csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=_csv.QUOTE_MINIMAL if self.quoted else _csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def split(self, record: str) -> list[str]:
        """The cells of one record that isn't blank. A ``ValueError`` if it is malformed."""
        if not self.spaced and '"' not in record:
            return record.rstrip("\r\n").split(self.delimiter)
        try:
            cells: list[str] = next(self.reader((record,)))
        except _csv.Error as error:
            raise ValueError(str(error)) from None
        return cells


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def records(
    chunks: Iterable[Chunk], dialect: Dialect, name: str
) -> Iterator[tuple[int, int, int, list[str]]]:
    """Each record's first line, offset, length and cells. A line of only spaces has no cells."""
    bounds: list[int] = []
    texts: list[str] = []
    line = offset = skipped = before = 0
    limit, unclosed = text_lines.MAX_ROW_BYTES, f". Is a quote left open?{_QUOTES}"

    def lines() -> Iterator[list[str]]:
        # The reader never looks ahead, so a record ends in the chunk that was given last.
        nonlocal bounds, texts, line, offset, skipped, before
        for chunk in chunks:
            bounds, texts = chunk.bounds.tolist(), chunk.texts()
            if not line:
                line, offset, skipped = chunk.first, bounds[0], chunk.first - 1
            if bounds[0] - offset > limit:
                raise too_long(name, line, unclosed)
            before = chunk.first - 1 - skipped
            yield texts

    reader = dialect.reader(itertools.chain.from_iterable(lines()))
    try:
        for cells in reader:
            end = bounds[reader.line_num - before]
            if end - offset > limit:
                raise too_long(name, line, unclosed)
            if len(cells) == 1 and texts[reader.line_num - before - 1].isspace():
                cells.clear()
            yield line, offset, end - offset, cells
            line, offset = skipped + reader.line_num + 1, end
    except _csv.Error as error:
        if "end of data" in str(error):
            cause = "a quote is never closed, so the file may have been cut short."
        else:
            cause = f"a quoted cell goes on after its closing quote ({error})."
        raise DataError(f"{name!r}, line {line}: {cause}{_QUOTES}") from None
