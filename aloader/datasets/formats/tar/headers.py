"""Walking the headers of a tar: ustar, GNU, pax and the older V7.

``tarfile`` takes a damaged header for the end of the archive. Here the walk ends only at the end
marker, with nothing but zeros after it. Anything else is a ``DataError`` with the offset.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from aloader.datasets.formats.limits import MAX_HEADER_BYTES
from aloader.errors import DataError
from aloader.storage import File

BLOCK = 512
HARD_LINK, SYMBOLIC_LINK = b"12"
_ZEROS = bytes(BLOCK)
_REGULAR = b"0\x007"
_WITHOUT_DATA = b"123456"
_DESCRIBE_NEXT = b"xXLK"
_SKIPPED = b"gVD"  # A comment for the whole archive, a volume's label, a folder's listing.
_MAX_PADDING = (1 << 20) + 2 * BLOCK
_SIGNATURES = {
    b"\x1f\x8b": "gzip. Give it a name that ends in .tar.gz",
    b"\x28\xb5\x2f\xfd": "zstd. Give it a name that ends in .tar.zst",
    b"BZh": "bzip2. Decompress it, or use gzip or zstd",
    b"\xfd7zXZ": "xz. Decompress it, or use gzip or zstd",
}


class Member(NamedTuple):
    name: bytes
    offset: int
    """Where its data starts. Its header is the block before."""
    size: int
    kind: int
    target: bytes | None
    """What it links to, if it is a link."""


class HeaderReader:
    """The files and links of one archive, in order."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self.position = 0

    def __iter__(self) -> Iterator[Member]:
        read, at = self._stream.read, 0
        extended: dict[bytes, bytes] = {}
        while (header := read(BLOCK)) != _ZEROS:
            size = self._checked_size(header, at)
            kind, start = header[156], at + BLOCK
            if kind in _DESCRIBE_NEXT:
                extended.update(self._extension(kind, size, at))
            else:
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                if extended:
                    name = extended.get(b"path", name)
                    size = int(extended.get(b"size", size))
                    if any(key.startswith(b"GNU.sparse.") for key in extended):
                        kind, name = ord("S"), extended.get(b"GNU.sparse.name", name)
                if kind in _REGULAR:
                    self._skip(size, start, name)
                    if not name.endswith(b"/"):
                        yield Member(name, start, size, kind, None)
                elif kind in _WITHOUT_DATA:
                    size = 0
                    if kind in (HARD_LINK, SYMBOLIC_LINK):
                        target = extended.get(b"linkpath", header[157:257].partition(b"\0")[0])
                        yield Member(name, start, 0, kind, target)
                elif kind in _SKIPPED:
                    self._skip(size, start, name)
                else:
                    what = "is sparse" if kind == ord("S") else f"has the type {chr(kind)!r}"
                    advice = "Pack it as a plain file, without tar's --sparse or --multi-volume"
                    raise self.error(at, f"the member {shown(name)} {what}. {advice}")
                extended = {}
            self.position = at = start + size + -size % BLOCK
        if extended:
            raise self.error(at, "a member's header is missing. The archive is damaged")
        self._check_end(at)

    def error(self, offset: int, what: str) -> DataError:
        return error_at(self._file, offset, what)

    def _checked_size(self, header: bytes, at: int) -> int:
        try:
            if len(header) == BLOCK:
                stored = _number(header[148:156]) - 8 * ord(" ")
                # The low half of Adler-32 is the bytes' sum modulo 65521, ten times as fast as sum.
                total = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156])
                if (total - stored) % 65521 == 0 or stored == _signed_sum(header):
                    return _number(header[124:136])
        except ValueError:
            pass
        if at == 0:
            for signature, advice in _SIGNATURES.items():
                if header.startswith(signature):
                    raise self.error(0, f"it is compressed with {advice}")
            start = f"It starts with {header[:32]!r}" if header else "It is empty"
            raise self.error(0, f"it is not a tar archive, or is damaged. {start}")
        if len(header) < BLOCK:
            raise self.error(at, "the archive ends without its end marker. It is truncated")
        raise self.error(at, "a member's header is damaged")

    def _extension(self, kind: int, size: int, at: int) -> dict[bytes, bytes]:
        if size > MAX_HEADER_BYTES:
            what = f"an extended header has {size:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
            raise self.error(at, what)
        data = self._stream.read(size + -size % BLOCK)
        if len(data) < size + -size % BLOCK:
            raise self.error(at, "the archive ends inside an extended header. It is truncated")
        if kind in b"LK":
            return {b"path" if kind == ord("L") else b"linkpath": data[:size].partition(b"\0")[0]}
        try:
            return _pax_records(data[:size])
        except ValueError:
            raise self.error(at, "an extended header is damaged") from None

    def _skip(self, size: int, start: int, name: bytes) -> None:
        left = size + -size % BLOCK
        if self._file.compression:
            while left and (data := self._stream.read(min(left, 1 << 20))):
                left -= len(data)
        elif start + left <= self._file.size:
            self._stream.seek(start + left)
            left = 0
        if left:
            what = f"the archive ends inside the member {shown(name)}. It is truncated"
            raise self.error(start - BLOCK, what)

    def _check_end(self, at: int) -> None:
        rest = self._stream.read(_MAX_PADDING)
        if data := rest.lstrip(b"\0"):
            raise self.error(
                at,
                f"the archive seems to end, but there is more at offset "
                f"{at + BLOCK + len(rest) - len(data)}. It is damaged, or is several archives "
                "joined with cat, which `tar --concatenate` does properly",
            )
        if len(rest) == _MAX_PADDING:
            what = "more than 1 MiB of zeros follow the last member, as in an unfinished download"
            raise self.error(at, what)
        self.position = at + BLOCK + len(rest)


def error_at(file: File, offset: int, what: str) -> DataError:
    place = f"offset {offset}" + (" after decompression" if file.compression else "")
    return DataError(f"{file.name!r}, {place}: {what}")


def text_of(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def shown(name: bytes) -> str:
    return repr(text_of(name))


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form, for sizes of 8 GiB and more.
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError
    return int(digits, 8)


def _signed_sum(header: bytes) -> int:
    """What some old archivers took for the checksum."""
    return sum(memoryview(header[:148] + header[156:]).cast("b"))


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is ``length key=value`` and a newline, where the length counts all of that."""
    records, start = {}, 0
    while start < len(data):
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        key, equals, value = data[space + 1 : end].partition(b"=")
        if not (equals and value.endswith(b"\n") and start < end <= len(data)):
            raise ValueError
        if key == b"size" and not (value[:-1].isdigit() and len(value) < 20):
            raise ValueError
        if len(value) > 1 and key.startswith((b"path", b"linkpath", b"size", b"GNU.sparse.")):
            records[key] = value[:-1]
        start = end
    # Never empty, so that the walk knows that a member must follow.
    return records or {b"": b""}
