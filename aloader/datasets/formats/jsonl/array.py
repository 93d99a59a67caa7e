"""The objects of a file that is one JSON array, parsed a few at a time by the ``json`` module."""

from __future__ import annotations

import bisect
import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from aloader.datasets.formats.json_values import SPACE, check_nesting, invalid, parse_at
from aloader.datasets.formats.text import lines
from aloader.errors import DataError

_SPACES = re.compile(f"[{SPACE}]*")
_LONGEST_WORD = 16  # A fault this near the end may be only a value that goes on, like -Infinity.


class Objects(NamedTuple):
    """Some of a file's objects, with their places in its bytes."""

    records: list[dict[str, Any]]
    offsets: Any
    lengths: Any


def array_objects(reader: lines.TextReader) -> Iterator[Objects]:
    """The first character of ``reader`` is a bracket."""
    array = _Array(reader)
    while not array.is_whole:
        array.read()
        yield array.take()


class _Array:
    """Holds the text from the start of the next object, or whatever is due before it."""

    def __init__(self, reader: lines.TextReader) -> None:
        self._reader, self._text, self._line, self._offset = reader, "", 1, reader.size
        self._decoder = codecs.getincrementaldecoder(reader.encoding)()
        self._due, self.is_whole = "[", False

    def read(self) -> None:
        reader = self._reader
        if reader.size - self._offset > lines.MAX_ROW_BYTES + _LONGEST_WORD:
            raise lines.too_long(reader.name, self._line)
        data = reader.read(len(self._text))
        self.is_whole = not data
        try:
            self._text += self._decoder.decode(data, self.is_whole)
        except UnicodeDecodeError as error:
            self._text += error.object[: error.start].decode(reader.encoding, "replace")
            cause = lines.undecodable(error, reader.size - len(error.object), reader.encoding)
            raise self._error(len(self._text), cause) from None
        start = self._text.find("[") + 1 if self._due == "[" else 0
        if (nesting := _too_deep(self._text[start:])) is not None:
            ends = range(start, len(self._text))
            at = bisect.bisect(ends, False, key=lambda end: bool(_too_deep(self._text[start:end])))
            raise self._error(start + at - 1, nesting)

    def take(self) -> Objects:
        """The objects that have been read to their ends."""
        text, found, done = self._text, Objects([], [], []), 0
        while (at := _SPACES.match(text, done).end()) < len(text):  # type: ignore[union-attr]
            mark, end = text[at], at + 1
            if mark not in self._due:
                raise self._error(at, self._misplaced(at))
            self._offset, done = self._offset + self._bytes(done, at), at
            if mark == "{":
                if (parsed := self._parse(at)) is None:
                    break
                record, end = parsed
                found.records.append(record)
                found.offsets.append(self._offset)
            size = self._bytes(at, end)
            if size > lines.MAX_ROW_BYTES:
                raise lines.too_long(self._reader.name, self._line_at(at))
            found.lengths.extend([size] if mark == "{" else ())
            self._offset, done = self._offset + size, end
            self._due = {"[": "{]", "{": ",]", ",": "{", "]": ""}[mark]
        else:  # A last CR stays, since it is one line end with an LF after it.
            end = len(text) - (text.endswith("\r") and not self.is_whole)
            self._offset, done = self._offset + self._bytes(done, end), end
        if self.is_whole and self._due:
            raise self._error(done, "the array is never closed. The file may have been cut short")
        if self.is_whole and self._offset != self._reader.size:
            raise self._error(done, "its encoding hides where its objects lie. Save it as UTF-8")
        self._line, self._text = self._line_at(done), text[done:]
        return found

    def _parse(self, at: int) -> tuple[dict[str, Any], int] | None:
        """None if the object goes on beyond what has been read."""
        try:
            return parse_at(self._text, at)
        except json.JSONDecodeError as error:
            near_end = error.pos + _LONGEST_WORD > len(self._text)
            is_cut = near_end or error.msg.startswith("Unterminated")
            if is_cut and not self.is_whole:
                return None
            cause = invalid(error, f"offset {self._offset + self._bytes(at, error.pos)}")
            cut = ". The file may have been cut short" if is_cut else ""
            raise self._error(error.pos, cause + cut) from None
        except ValueError as error:  # An integer with too many digits.
            raise self._error(at, str(error)) from None

    def _misplaced(self, at: int) -> str:
        found = repr(self._text[at : at + 40])
        if self._due == "{" and self._text[at] == "]":
            return "invalid JSON (there is a comma before the array's end)"
        if "{" in self._due:
            return f"it has {found} where an object should be. The array must hold only objects"
        due = "a comma or the array's end" if self._due else "the file's end"
        return f"invalid JSON (it has {found} where {due} should be)"

    def _bytes(self, start: int, stop: int) -> int:
        if self._text.isascii() and self._reader.encoding == "utf-8":
            return stop - start
        return len(self._text[start:stop].encode(self._reader.encoding, "replace"))

    def _line_at(self, at: int) -> int:
        return self._line + lines.line_ends(self._text[:at])

    def _error(self, at: int, cause: str) -> DataError:
        return DataError(f"{self._reader.name!r}, line {self._line_at(at)}: {cause}")


def _too_deep(text: str) -> str | None:
    try:
        check_nesting(text)
    except ValueError as error:
        return str(error)
    return None
