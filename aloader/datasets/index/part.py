"""The stored form of one file's index, its *part*. Version 1.

    magic (8 bytes) | runs of array items | footer (JSON) | footer's length (8) | CRC-32 (4)

The footer says which array each run belongs to, and the checksum covers all that precedes it.
A part is written and read in bounded pieces, is little-endian, and holds no path and no pickle.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError

MAGIC = b"aloadix1"
CHECKS = "checks"
"""The array of a saved part that holds checksums of the content. See ``saved.py``."""
_DISCARDED = ""
_TAIL = 12
_STEP = 1 << 20


class Unusable(DataError):
    """An index is damaged, or is of another version. Nearly always, it is just made again."""

    def __str__(self) -> str:
        return "an index in the cache was changed or deleted while it was in use. Try again"


def dtypes_of(scanner: Scanner) -> dict[str, np.dtype[Any]]:
    return {name: np.dtype(kind) for name, kind in {**scanner.arrays, CHECKS: "<u4"}.items()}


def write_part(
    write: Callable[[bytes], object], scanner: Scanner, scan: Scan, stamp: dict[str, Any]
) -> None:
    """Store what ``scan`` gives. ``stamp`` says which state of the file that describes."""
    dtypes, checksum = dtypes_of(scanner), 0
    runs: list[tuple[str, int]] = []

    def put(data: bytes) -> None:
        nonlocal checksum
        checksum = zlib.crc32(data, checksum)
        write(data)

    with contextlib.closing(scan):
        put(MAGIC)
        while True:
            try:
                piece = next(scan)
            except StopIteration as end:
                summary: Summary = end.value
                break
            if piece.restart:
                runs = [(_DISCARDED, sum(count for _, count in runs))]
            for name, items in piece.arrays.items():
                if data := np.asarray(items, dtypes[name]).tobytes():
                    runs.append((name, len(data)))
                    put(data)
    described = [int(summary.samples), int(summary.size), summary.facts]
    footer = {"scanner": scanner.key(), "stamp": stamp, "summary": described, "runs": runs}
    text = json.dumps(footer, separators=(",", ":")).encode()
    put(text + len(text).to_bytes(8, "little"))
    write(checksum.to_bytes(4, "little"))


@dataclass(frozen=True)
class Part:
    """A part that has passed its checks. It holds no descriptor."""

    source: str | bytes
    """Its path, or the part itself."""
    summary: Summary
    stamp: dict[str, Any]
    runs: list[tuple[str, int]]
    checksum: bytes

    @classmethod
    def check(cls, source: str | bytes, scanner: Scanner) -> Part:
        """Raises ``Unusable`` unless it is whole and was made by a scanner with the same key."""
        try:
            with _open(source) as stream:
                size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                if stream.read(len(MAGIC)) != MAGIC:
                    raise Unusable
                checksum = zlib.crc32(MAGIC)
                for data in _steps(stream, size - len(MAGIC) - 4):
                    checksum = zlib.crc32(data, checksum)
                if (stored := stream.read(4)) != checksum.to_bytes(4, "little"):
                    raise Unusable
                stream.seek(size - _TAIL)
                length = int.from_bytes(stream.read(8), "little")
                start = stream.seek(size - _TAIL - length)
                footer = json.loads(stream.read(length))
            samples, content, facts = footer["summary"]
            dtypes = dtypes_of(scanner) | {_DISCARDED: np.dtype("u1")}
            runs = [(name, int(count)) for name, count in footer["runs"]]
            if (
                footer["scanner"] != scanner.key()
                or any(count < 0 or count % dtypes[name].itemsize for name, count in runs)
                or sum(count for _, count in runs) != start - len(MAGIC)
            ):
                raise Unusable
            summary = Summary(int(samples), int(content), dict(facts))
            return cls(source, summary, dict(footer["stamp"]), runs, stored)
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise Unusable from error

    def replay(self, scanner: Scanner) -> Scan:
        """Yield the part's arrays again, as the scan that made it did."""
        dtypes = dtypes_of(scanner)
        for name, data in self.read():
            yield Piece(0, {name: np.frombuffer(data, dtypes[name])})
        return self.summary

    def read(self) -> Iterator[tuple[str, bytes]]:
        """The arrays' bytes, in order. Raises ``Unusable`` if the part has been replaced."""
        try:
            with _open(self.source) as stream:
                stream.seek(-4, os.SEEK_END)
                if stream.read(4) != self.checksum:
                    raise Unusable
                stream.seek(len(MAGIC))
                for name, count in self.runs:
                    if name == _DISCARDED:
                        stream.seek(count, os.SEEK_CUR)
                    else:
                        yield from ((name, data) for data in _steps(stream, count))
        except OSError as error:
            raise Unusable from error


def _open(source: str | bytes) -> IO[bytes]:
    return open(source, "rb") if isinstance(source, str) else io.BytesIO(source)


def _steps(stream: IO[bytes], count: int) -> Iterator[bytes]:
    for start in range(0, count, _STEP):
        wanted = min(_STEP, count - start)
        if len(data := stream.read(wanted)) != wanted:
            raise Unusable
        yield data
