"""Decoding text, and the lines of a text file with their places in its bytes.

Text is UTF-8 unless the user names another encoding. A line ends with LF, CRLF or a lone CR, and
with nothing else. Neither the lines nor whether the file is refused depends on where reads end.
"""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from aloader.errors import DataError

MAX_ROW_BYTES = 64 << 20
MARK = "\ufeff"
"""The byte-order mark. Files that were joined end to end have it at the start of later lines."""
_CHUNK_BYTES = 1 << 20
_UNITS = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_ZERO_IN_FIRST_LINE = re.compile(rb"[\r\n]*+[^\r\n\0]{0,255}+\0")
_START_BYTES = 1024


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
    if not usable or name in ("utf-7", "hz") or name.endswith("escape"):
        raise ValueError(f"encoding {encoding!r} can't be read a line at a time: convert the file")
    return name


def decode_text(data: bytes, encoding: str | None) -> str:
    """A whole file's text, given a checked ``encoding``. The ``ValueError`` names the line."""
    encoding, start = _codec_and_start(data[:_START_BYTES], encoding)
    try:
        return data[start:].decode(encoding)
    except UnicodeDecodeError as error:
        line = 1 + line_ends(data[start : start + error.start].decode(encoding))
        raise ValueError(f"line {line}: {undecodable(error, start, encoding)}") from None


def line_ends(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def undecodable(error: UnicodeDecodeError, offset: int, encoding: str) -> str:
    """``offset`` is where the bytes that were being decoded start."""
    return (
        f"the bytes {error.object[error.start : error.end].hex(' ')} at offset "
        f"{offset + error.start} aren't {encoding} text ({error.reason}). If the file isn't "
        "damaged, name its encoding with encoding=, such as 'cp1252' or 'utf-16'"
    )


def too_long(name: str, line: int, advice: str = "") -> DataError:
    return DataError(f"{name!r}, line {line}: the row is over {MAX_ROW_BYTES:,} bytes{advice}")


class Chunk(NamedTuple):
    """Whole lines in UTF-8, with their line ends."""

    first: int
    """The number of the first one, counting from 1."""
    lines: list[bytes]
    bounds: np.ndarray
    """Line ``i`` is the file's bytes from ``bounds[i]`` up to ``bounds[i + 1]``."""

    def texts(self) -> list[str]:
        return [*map(bytes.decode, self.lines)]


class TextReader:
    """One pass over a stream, by ``chunks`` or by ``read``. ``size`` is how far it has come."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None) -> None:
        self._stream, self.name = stream, name
        start = b""
        while len(start) < _START_BYTES and (more := stream.read(_START_BYTES - len(start))):
            start += more
        try:
            self.encoding, self.size = _codec_and_start(start, encoding)
        except ValueError as error:
            raise DataError(f"{name!r}, {error}") from None
        self._rest = start[self.size :]

    def first_character(self) -> str:
        """The first that isn't a space or a line end. It is still there to be read."""
        while not (text := self._rest.decode(self.encoding, "ignore").lstrip(f" \t\r\n{MARK}")):
            more = len(self._rest) < MAX_ROW_BYTES and self._stream.read(len(self._rest) + 4)
            if not more:
                break
            self._rest += more
        return text[:1]

    def read(self, least: int) -> bytes:
        """The next bytes: as a rule at least that many, and none at the end."""
        data, self._rest = self._rest + self._stream.read(max(_CHUNK_BYTES, least)), b""
        self.size += len(data)
        return data

    def chunks(self, on_bad: Callable[[int, str], None] | None = None) -> Iterator[Chunk]:
        """``on_bad`` takes the number and fault of a line that can't be decoded, which is blank."""
        unit, line = np.dtype(_UNITS.get(self.encoding, "u1")), 1
        while True:
            more = self._stream.read(max(_CHUNK_BYTES, len(self._rest)))
            data = self._rest + more
            bounds = _bounds(data, unit, final=not more)
            lengths = np.diff(bounds, append=len(data))
            if lengths.max() > MAX_ROW_BYTES:
                raise too_long(self.name, line + int(np.argmax(lengths > MAX_ROW_BYTES)))
            data, self._rest = data[: bounds[-1]], data[bounds[-1] :]
            if data:
                try:
                    lines = self._split(data, bounds)
                except UnicodeDecodeError:
                    lines = [*self._singly(data, bounds, line, on_bad)]
                chunk = Chunk(line, lines, bounds + self.size)
                line, self.size = line + len(lines), self.size + len(data)
                yield chunk
            if not more:
                return

    def _split(self, data: bytes, bounds: np.ndarray) -> list[bytes]:
        text = data.decode(self.encoding)
        if self.encoding != "utf-8":
            return text.encode().splitlines(keepends=True)
        return _cut(data, bounds)

    def _singly(
        self, data: bytes, bounds: np.ndarray, first: int, on_bad: Callable[[int, str], None] | None
    ) -> Iterator[bytes]:
        for place, line in enumerate(_cut(data, bounds)):
            try:
                yield line.decode(self.encoding).encode()
            except UnicodeDecodeError as error:
                cause = undecodable(error, self.size + bounds.item(place), self.encoding)
                if on_bad is None:
                    raise DataError(f"{self.name!r}, line {first + place}: {cause}") from None
                on_bad(first + place, cause)
                yield b"\n"


def _codec_and_start(start: bytes, encoding: str | None) -> tuple[str, int]:
    """The codec for any of a file's lines, and the offset after its byte-order mark."""
    if start.startswith(b"version https://git-lfs") and b"oid sha256:" in start:
        raise ValueError("line 1: it is a Git LFS pointer, and not the data. Run `git lfs pull`")
    codec = "utf-8" if encoding is None or start.startswith(codecs.BOM_UTF8) else encoding
    if codec in ("utf-16", "utf-32"):
        codec += "-be" if start.startswith(MARK.encode(f"{codec}-be")) else "-le"
    # Most of UTF-16 is valid in other encodings too, with a zero beside each letter.
    in_doubt = 0 in start and codec not in _UNITS and encoding != "utf-8"
    if in_doubt and (zero := _ZERO_IN_FIRST_LINE.match(start)):
        raise ValueError(
            f"line {len(zero[0].splitlines())}: there is a zero byte at offset {zero.end() - 1}, "
            f"so it doesn't seem to be {codec} text. If the file isn't damaged, name its encoding "
            "with encoding=, such as 'utf-16', or 'utf-8' if zeros are part of its text"
        )
    mark = MARK.encode(codec) if codec.startswith("utf") else b""
    return codec, len(mark) if start.startswith(mark) else 0


def _cut(data: bytes, bounds: np.ndarray) -> list[bytes]:
    return [data[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]


def _bounds(data: bytes, unit: np.dtype[Any], final: bool) -> np.ndarray:
    """Zero, then the end of each line that is known to be whole."""
    units = np.frombuffer(data, unit, len(data) // unit.itemsize)
    ends = units == ord("\n")
    if b"\r" in data:  # A CR that comes last may yet be followed by LF.
        ends[:-1] |= (units[:-1] == ord("\r")) & ~ends[1:]
    bounds = np.concatenate([[0], (np.flatnonzero(ends) + 1) * unit.itemsize])
    return np.append(bounds, len(data)) if final and bounds[-1] < len(data) else bounds
