"""gzip and zstd as streams, in bounded memory. One that stops early never passes for whole."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

from aloader.errors import DataError, require

_LIMIT_VARIABLE = "ALOADER_MAX_DECOMPRESSED"
_DEFAULT_LIMIT = 64 << 30
_INPUT, _OUTPUT = 1 << 18, 1 << 21
_ZSTD_BLOCKS = 16  # Each gives at most 128 KiB.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


class _Damage(Exception):
    """Its arguments are the offset in the stored file, and what is wrong there."""


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ValueError(f"{_LIMIT_VARIABLE} must be a number of bytes, not {text!r}")
    return int(text)


def decompress(
    source: BinaryIO, compression: str, name: str, limit: int
) -> Generator[bytes, None, None]:
    size = 0
    try:
        for piece in _gzip(source) if compression == "gzip" else _zstd(source):
            if (size := size + len(piece)) > limit:
                raise DataError(
                    f"{name!r} is over {limit:,} bytes when decompressed. If you trust it, "
                    f"set {_LIMIT_VARIABLE} to a larger number of bytes"
                )
            yield piece
    except _Damage as damage:
        offset, what = damage.args
        raise DataError(f"{name!r}, offset {offset}: the {compression} data {what}") from None


class Decompressed(io.RawIOBase):
    """Closing it closes ``source``."""

    def __init__(self, source: BinaryIO, pieces: Generator[bytes, None, None]) -> None:
        self._source, self._pieces = source, pieces
        self._rest, self._position = memoryview(b""), 0
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._error:
            raise self._error  # The generator has ended, which would pass for the file's end.
        try:
            while not self._rest:
                self._rest = memoryview(next(self._pieces))
        except StopIteration:
            return 0
        except Exception as error:
            self._error = error
            raise
        piece, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._pieces.close()
        self._source.close()
        super().close()


def _gzip(source: BinaryIO) -> Iterator[bytes]:
    data = source.read(_INPUT)
    if not b"\x1f\x8b".startswith(data[:2]):
        raise _not_that(0, data)
    while True:
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            data = data or source.read(_INPUT)
            try:
                piece = member.decompress(data, _OUTPUT)
            except zlib.error as error:
                raise _damaged(source, data, error) from None
            if not (data or piece or member.eof):
                raise _cut(source)
            data = member.unused_data if member.eof else member.unconsumed_tail
            yield piece
        # Tape tools pad with zeros. But zeros before more data are a hole, as of a lost part.
        start, data = source.tell() - len(data), data or source.read(_INPUT)
        if not data.startswith(b"\x1f"):
            head = data
            while data and not data.strip(b"\0"):
                data = source.read(_INPUT)
            if data:
                raise _not_that(start, head)
            return


def _zstd(source: BinaryIO) -> Iterator[bytes]:
    """zstandard either doesn't bound its output or doesn't report a cut, so we walk the blocks."""
    zstandard = require("zstandard", "zstandard", "Reading zstd files")
    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As `zstd --long=31` writes.

    def take(count: int) -> bytes:
        if len(data := source.read(count)) != count:
            raise _cut(source)
        return data

    magic = take(4)
    while magic:
        if len(magic) < 4:
            raise _cut(source)
        if magic[0] >> 4 == 5 and magic[1:] == b"\x2a\x4d\x18":  # A skippable frame.
            left = int.from_bytes(take(4), "little")
            while left:
                left -= len(take(min(left, _INPUT)))
        elif magic == _ZSTD_MAGIC:
            frame, head, last = context.decompressobj(), magic + take(1), False
            parts = [head, take(zstandard.frame_header_size(head) - len(head))]
            while not last:
                block = int.from_bytes(header := take(3), "little")
                last, repeated = bool(block & 1), block >> 1 & 3 == 1
                parts += [header, take(1 if repeated else block >> 3)]
                if last and head[4] & 4:
                    parts.append(take(4))  # The checksum.
                if last or len(parts) >= 2 * _ZSTD_BLOCKS:
                    data, parts = b"".join(parts), []
                    try:
                        yield frame.decompress(data)
                    except zstandard.ZstdError as error:
                        raise _damaged(source, data, error) from None
            if not frame.eof:
                raise _cut(source)
        else:
            raise _not_that(source.tell() - 4, magic + source.read(12))
        magic = source.read(4)


def _damaged(source: BinaryIO, data: bytes, error: Exception) -> _Damage:
    what = f"is damaged in the next {len(data):,} bytes ({str(error).rpartition(': ')[2]})"
    return _Damage(source.tell() - len(data), what)


def _cut(source: BinaryIO) -> _Damage:
    return _Damage(source.tell(), "stops early, so the file is truncated")


def _not_that(offset: int, data: bytes) -> _Damage:
    return _Damage(offset, f"should start here, but the file has {data[:16]!r}")
