"""Decompressing files in bounded memory. A truncated file is always an error."""

from __future__ import annotations

import io
import os
import sys
import zlib
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, BinaryIO

from aloader.errors import DataError, require

_LIMIT_VARIABLE = "ALOADER_MAX_DECOMPRESSED"
_DEFAULT_LIMIT = 64 << 30
_INPUT, _OUTPUT = 1 << 17, 1 << 21
_XZ_MEMORY = 2 << 30
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not text.isdecimal():
        raise ValueError(f"{_LIMIT_VARIABLE} must be a number of bytes, not {text!r}")
    return int(text)


def too_large(name: str, limit: int) -> DataError:
    return DataError(
        f"{name!r} is over {limit:,} bytes when decompressed. If you trust it, "
        f"set {_LIMIT_VARIABLE} to a larger number of bytes"
    )


class Decompressed(io.RawIOBase):
    """A stream of the pieces that ``decompress`` yields. Closing it closes ``source``."""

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
            raise self._error  # Or the finished generator would look like the end of the file.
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


def decompress(
    source: BinaryIO, compression: str, name: str, limit: int
) -> Generator[bytes, None, None]:
    """The content of each member, frame or stream in turn, in pieces.

    Not ``gzip.open``, which accepts an empty file, and skips zeros where a member has been lost.
    """
    new_member, failure = _codec(compression)

    def bad(offset: int, what: str) -> DataError:
        return DataError(f"{name!r}, offset {offset}: the {compression} data {what}")

    block, size = source.read(_INPUT), 0
    while True:
        member, data = new_member(), block
        while not member.eof:
            try:
                piece = member.decompress(data, _OUTPUT)
            except failure as error:
                what = f"is damaged after here, where the file has {block[:16]!r} ({error})"
                raise bad(source.tell() - len(block), what) from None
            if (size := size + len(piece)) > limit:
                raise too_large(name, limit)
            yield piece
            data = getattr(member, "unconsumed_tail", b"")  # The others keep that input.
            if not (piece or data or member.eof or (data := (block := source.read(_INPUT)))):
                raise bad(source.tell(), "stops early, so the file is truncated")
        block = member.unused_data or source.read(_INPUT)
        if compression != "zstd" and block.startswith(b"\0"):  # Tape tools pad with zeros.
            start = source.tell() - len(block)
            while block:
                if block.strip(b"\0"):
                    raise bad(start, "has zeros before more data, so a part may have been lost")
                block = source.read(_INPUT)
        if not block:
            return


def _codec(compression: str) -> tuple[Callable[[], Any], type[Exception]]:
    """What makes a decompressor, and what that raises for damaged data."""
    if compression in ("gzip", "deflate"):
        return partial(zlib.decompressobj, wbits=31 if compression == "gzip" else -15), zlib.error
    if compression == "bzip2":  # Python can be built without this module, and without the next.
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        import lzma

        return partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, _XZ_MEMORY), lzma.LZMAError
    zstd = require(_ZSTD, _ZSTD, "Reading zstd files")
    window = {zstd.DecompressionParameter.window_log_max: 31}  # As `zstd --long=31` writes.
    return partial(zstd.ZstdDecompressor, options=window), zstd.ZstdError
