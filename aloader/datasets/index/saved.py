"""An index that is saved beside the data, for other machines to borrow. Version 1.

One file serves a folder, for one format and set of options:

    magic (8 bytes) | the table's length (8) | table (JSON: name to offset and length) | parts

Paths, times and ETags don't survive a copy, so a saved part is tied to the content. It records the
file's stored size, and the running CRC-32 of the content at every ``stride`` bytes. A borrower
compares the size and probes a few places at once. It then checks every range as it reads it, which
takes one pass over that range, widened to whole strides.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aloader.datasets.index.part import CHECKS, Part
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File, Outage
from aloader.storage.names import SAVED_INDEX

_MAGIC = b"aloadsv1"
_MIN_STRIDE, _MAX_STRIDE = 1 << 12, 1 << 20
_PROBED_WHOLE = 1 << 20
_PROBES = 8


def saved_name(scanner: Scanner) -> str:
    """Without the underscore, pyarrow and pandas would take it for part of a folder's table."""
    options = hashlib.sha256(scanner.key().encode()).hexdigest()[:8]
    return f"_index-{scanner.name}-{options}{SAVED_INDEX}"


def by_folder(files: Sequence[File]) -> list[list[int]]:
    """The numbers of the files, grouped by folder."""
    folders = defaultdict(list)
    for number, file in enumerate(files):
        folders[os.path.dirname(file.name)].append(number)
    return list(folders.values())


@dataclass(frozen=True)
class SavedIndex:
    file: File
    table: dict[str, tuple[int, int]]

    @classmethod
    def beside(cls, file: File, scanner: Scanner) -> SavedIndex | None:
        """None if there is none, or it can't be used. The files can always be scanned instead."""
        with _unless_unusable(ValueError, TypeError, AttributeError):
            saved = file.sibling(saved_name(scanner))
            if saved and (head := saved.read(0, 16)).startswith(_MAGIC):
                start = 16 + int.from_bytes(head[8:], "little")
                if start <= saved.size:
                    entries = json.loads(saved.read(16, start - 16)).items()
                    table = {name: (start + int(at), int(size)) for name, (at, size) in entries}
                    if all(start <= at <= at + size <= saved.size for at, size in table.values()):
                        return cls(saved, table)
        return None

    def part(self, name: str, scanner: Scanner) -> Part | None:
        with _unless_unusable(KeyError):
            return Part.check(self.file.read(*self.table[name]), scanner)
        return None


@contextlib.contextmanager
def _unless_unusable(*others: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise  # The index may be good. A scan would wait again, and saving would drop its parts.
    except Exception as error:
        if not isinstance(error, (DataError, OSError, *others)):
            raise


def packed(parts: dict[str, bytes]) -> bytes:
    """The saved index of these parts, by their files' base names."""
    table, offset = {}, 0
    for name in sorted(parts):
        table[name] = offset, len(parts[name])
        offset += len(parts[name])
    text = json.dumps(table, separators=(",", ":")).encode()
    return b"".join([_MAGIC, len(text).to_bytes(8, "little"), text, *(parts[n] for n in table)])


def stride_for(part: Part) -> int:
    """About a quarter of a sample, so that checking adds little to a read or to the index."""
    quarter = part.summary.size // max(part.summary.samples, 1) // 4
    return min(1 << max(quarter, _MIN_STRIDE).bit_length() - 1, _MAX_STRIDE)


@dataclass(frozen=True)
class Checksums(Scanner):
    """Gives the ``CHECKS`` array. Its facts are the stamp of a saved part."""

    stride: int
    name = "checksums"
    version = 1

    def scan(self, file: File) -> Scan:
        checksum = position = 0
        yield Piece(0, {CHECKS: [0]})
        with file.open() as stream:
            while data := memoryview(stream.read(_MAX_STRIDE)):
                running = [
                    checksum := zlib.crc32(data[start : start + self.stride], checksum)
                    for start in range(0, len(data), self.stride)
                ]
                position += len(data)
                yield Piece(position, {CHECKS: running})
        return Summary(0, position, {"size": file.size, "content": position, "stride": self.stride})


def widened(offset: int, length: int, stride: int, content: int) -> tuple[int, int]:
    """The start and the end of the whole strides around a range."""
    return offset - offset % stride, min(offset + length + -(offset + length) % stride, content)


def agrees(data: bytes, start: int, stride: int, checks: np.ndarray, first: int = 0) -> bool:
    """Whether a widened range matches its file's checksums, which start at ``checks[first]``."""
    before, after = first + start // stride, first - (start + len(data)) // -stride
    return bool(zlib.crc32(data, checks.item(before)) == checks.item(after))


def seems_to_fit(part: Part, file: File) -> bool:
    """Whether the part matches the file, judging by its size and a few probes."""
    stride, content = part.stamp.get("stride"), part.stamp.get("content")
    if not (isinstance(stride, int) and isinstance(content, int) and stride > 0):
        return False
    checks = np.frombuffer(b"".join(data for name, data in part.read() if name == CHECKS), "<u4")
    if part.stamp.get("size") != file.size or len(checks) != 1 - content // -stride:
        return False
    if not (ranges := list(_probes(file, content))):
        return True
    with file.open() as stream:
        for offset, length in ranges:
            start, end = widened(offset, length, stride, content)
            if start:
                stream.seek(start)
            data = stream.read(end - start)
            if len(data) != end - start or not agrees(data, start, stride, checks):
                return False
    return True


def _probes(file: File, content: int) -> Iterator[tuple[int, int]]:
    if file.remote:
        return
    if content <= _PROBED_WHOLE:
        yield 0, content
    elif file.compression:
        yield 0, _MIN_STRIDE
    else:
        last = content - _MIN_STRIDE
        yield from ((last * probe // (_PROBES - 1), _MIN_STRIDE) for probe in range(_PROBES))
