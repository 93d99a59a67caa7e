"""The lines of a text file, decoded, with their places in its bytes.

A line ends with LF, CRLF or a lone CR, and with nothing else. Neither the lines, the encoding nor
whether the file is refused depends on where reads happen to end.
"""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from aloader.errors import DataError

MAX_ROW_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20
_MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")  # As in Cyrillic, Greek and East Asian code pages.
_FIX = "If the file isn't damaged, name its encoding with encoding="


def check_encoding(encoding: Any) -> str | None:
    """The ``encoding`` option under its canonical name."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f"encoding must be a name such as 'cp1251', not {encoding!r}")
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        usable = name.startswith(("utf-16", "utf-32")) or "\r\n".encode(name) == b"\r\n"
    except LookupError:
        raise ValueError(f"encoding must be a text encoding, and {encoding!r} isn't") from None
    if not usable or name == "utf-7" or name.endswith("escape"):
        raise ValueError(f"encoding {encoding!r} can't be read a line at a time: convert the file")
    return name


def too_long(name: str, line: int, advice: str = "") -> DataError:
    return DataError(f"{name!r}, line {line}: the row is over {MAX_ROW_BYTES:,} bytes{advice}")


class Chunk(NamedTuple):
    """Whole lines, with their line ends."""

    first: int
    """The number of the first one, counting from 1."""
    lines: list[str]
    bounds: np.ndarray
    """Line ``i`` is the bytes from ``bounds[i]`` up to ``bounds[i + 1]``."""


class TextLines:
    """One pass over a stream. ``encoding`` and ``size`` are final when it has ended."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None) -> None:
        self._stream, self._name = stream, name
        self._rest = b""
        while len(self._rest) < 4 and (more := stream.read(4)):
            self._rest += more
        mark = next((mark for mark in _MARKS if self._rest.startswith(mark)), b"")
        if mark:
            encoding = _MARKS[mark]
        elif encoding in (None, "utf-16", "utf-32"):
            wide = json.detect_encoding(self._rest)  # By where the zero bytes are.
            encoding = wide if wide in _UNITS else encoding and f"{encoding}-le"
        self._guessing, self._seen_utf8 = encoding is None, False
        self.encoding = encoding or "utf-8"
        self.size, self._rest = len(mark), self._rest[len(mark) :]
        self._line = 1

    def __iter__(self) -> Iterator[Chunk]:
        unit = np.dtype(_UNITS.get(self.encoding, "u1"))
        while True:
            more = self._stream.read(max(_CHUNK_BYTES, len(self._rest)))
            data = self._rest + more
            bounds = _bounds(data, unit, final=not more)
            lengths = np.diff(bounds, append=len(data))
            if lengths.max() > MAX_ROW_BYTES:
                raise too_long(self._name, self._line + int(np.argmax(lengths > MAX_ROW_BYTES)))
            data, self._rest = data[: bounds[-1]], data[bounds[-1] :]
            if data:
                lines = io.StringIO(self._decode(data, bounds), newline="").readlines()
                chunk = Chunk(self._line, lines, bounds + self.size)
                self._line, self.size = self._line + len(lines), self.size + len(data)
                yield chunk
            if not more:
                return

    def _decode(self, data: bytes, bounds: np.ndarray) -> str:
        try:
            if self._guessing and not data.isascii():
                return self._decode_guessing(data)
            return data.decode(self.encoding)
        except UnicodeDecodeError as error:
            line = self._line + int(np.searchsorted(bounds, error.start, "right")) - 1
            found = data[error.start : error.end].hex(" ")
            raise DataError(
                f"{self._name!r}, line {line}: the bytes {found} at offset "
                f"{self.size + error.start} aren't {self.encoding} text ({error.reason}). {_FIX}"
            ) from None

    def _decode_guessing(self, data: bytes) -> str:
        """Decode as UTF-8, else Windows-1252. That fits nearly anything, so UTF-8 rules it out."""
        if self.encoding == "utf-8":
            try:
                text = data.decode()
                self._seen_utf8 = True
                return text
            except UnicodeDecodeError:
                if self._seen_utf8 or _first_utf8(data) >= 0:
                    raise
                self.encoding = "cp1252"
        if (start := _first_utf8(data)) >= 0:
            raise UnicodeDecodeError("", data, start, start + 2, "earlier lines aren't UTF-8")
        if run := _NOT_WESTERN.search(data):
            raise UnicodeDecodeError("", data, *run.span(), "nor is the file UTF-8")
        return data.decode(self.encoding)


def _first_utf8(data: bytes) -> int:
    """The offset of the first character of several bytes that is valid UTF-8, or -1."""
    found = re.search("[^\x00-\x7f\udc80-\udcff]", data.decode(errors="surrogateescape"))
    return found.start() if found else -1  # Before it, each character is one byte.


def _bounds(data: bytes, unit: np.dtype[Any], final: bool) -> np.ndarray:
    """Zero, then the end of each line that is known to be whole."""
    units = np.frombuffer(data, unit, len(data) // unit.itemsize)
    ends = units == ord("\n")
    if b"\r" in data:  # A CR that comes last may yet be followed by LF.
        ends[:-1] |= (units[:-1] == ord("\r")) & ~ends[1:]
    bounds = np.concatenate([[0], (np.flatnonzero(ends) + 1) * unit.itemsize])
    return np.append(bounds, len(data)) if final and bounds[-1] < len(data) else bounds
