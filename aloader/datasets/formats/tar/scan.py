"""Grouping a tar's members into samples, by the WebDataset convention.

Most shards have each sample's members together, and are indexed as they stream by, with 8 bytes of
memory for each sample. One with links, with a key that comes back, or with a README among texts, is
walked a second time, with its table of members in memory.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
from array import array
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from aloader.datasets.formats.tar.headers import (
    BLOCK,
    HARD_LINK,
    HeaderReader,
    Member,
    shown,
    text_of,
)
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.storage import File
from aloader.storage.names import is_litter

_Sample = tuple[bytes, dict[bytes, Member]]
"""A key, and the members by extension."""

_METADATA = re.compile(rb"__[^/]*__(?:$|/)")  # The convention's own.
_DOCUMENTS = (b"readme", b"license", b"licence", b"notice", b"citation", b"changelog")
_DOCUMENT_FIELDS = frozenset({b"md", b"txt", b"rst", b"cff", b"html", b"pdf"})
_ONCE_SAMPLES = (
    *(name + b"\0" for name in (*_DOCUMENTS, b"thumbs", b"desktop")),
    *(b"$recycle.bin/", b"#recycle/", b"system volume information/", b"lost+found/", b"@eadir/"),
    *(b"__macosx/", b"__pycache__/", b"~$", b"zone.identifier"),
)
_PIECE_MEMBERS = 4096
_PIECE_BYTES = 16 << 20
_MAX_LINKS = 32


class _NotInOrder(Exception):
    """The shard needs the second walk."""


@dataclass(frozen=True)
class TarScanner(Scanner):
    """``members`` has an offset and a size for each, and ``names`` has ``key\\0extension\\0...``.

    ``samples`` has a pair for each, and one after the last: where it starts in those two arrays.
    A part without the fact ``tidy`` may list litter and documents as samples.
    """

    name = "tar"
    version = 1
    arrays: ClassVar = {"samples": "<i8", "members": "<i8", "names": "u1"}

    def scan(self, file: File) -> Scan:
        with contextlib.suppress(_NotInOrder), file.open() as stream:
            reader = HeaderReader(file, stream)
            count = yield from _pieces(reader, _in_order(reader))
            return Summary(count, reader.position, {"in_order": True, "tidy": True})
        yield Piece(0, {}, restart=True)
        with file.open() as stream:
            reader, members = HeaderReader(file, stream), []
            for member in reader:
                members.append(member)
                if len(members) % _PIECE_MEMBERS == 0:
                    yield Piece(reader.position, {})
            count = yield from _pieces(reader, _gathered(reader, members))
            return Summary(count, reader.position, {"in_order": False, "tidy": True})


class TarRescanner(TarScanner):
    """Has an index of its own, for where ``may_list_litter`` rules out the other."""

    version = 2


def may_list_litter(names: bytes) -> bool:
    """For a part that isn't ``tidy``. It is quick, and errs only towards another scan."""
    return any(map(names.lower().__contains__, _ONCE_SAMPLES))


def lists_field(names: np.ndarray, samples: np.ndarray, field: str) -> bool:
    """Whether any sample of a part has a member with that extension."""
    ends = np.flatnonzero(names == 0) + 1
    for byte in field.encode(errors="surrogateescape"):
        ends = ends[ends < len(names)]
        ends = ends[names[ends] == byte] + 1
    return bool(np.isin(ends, samples[1::2]).any() or (names[ends] == 0).any())


def _is_document(key: bytes, fields: Iterable[bytes]) -> bool:
    return _DOCUMENT_FIELDS.issuperset(fields) and key.rpartition(b"/")[2].lower() in _DOCUMENTS


def _split(name: bytes) -> tuple[bytes, bytes] | None:
    """The key and the extension, or None for a member that belongs to no sample."""
    dot = name.find(b".", name.rfind(b"/") + 1)
    if dot < 0 or _METADATA.match(name) or is_litter(text_of(name)):
        return None
    extension = name[dot + 1 :]
    if extension.isascii():
        return name[:dot], extension.lower()
    return name[:dot], text_of(extension).lower().encode(errors="surrogateescape")


def _runs(reader: HeaderReader, members: Iterable[Member]) -> Iterator[_Sample]:
    """Group consecutive members that share a key."""
    key, member = None, None
    fields: dict[bytes, Member] = {}
    for member in members:
        if (parts := _split(member.name)) is None:
            continue
        if parts[0] != key:
            if key is not None:
                yield key, fields
            key, fields = parts[0], {}
        if parts[1] in fields or parts[1] == b"__key__" or 0 in member.name:
            raise _refusal(reader, member)
        fields[parts[1]] = member
    if key is not None:
        yield key, fields
    elif member is not None:
        raise reader.error(
            member.offset - BLOCK,
            f"no member is part of a sample. Their names need an extension, as in 0001.jpg, and "
            f"must not be hidden. The last one is {shown(member.name)}",
        )


def _refusal(reader: HeaderReader, member: Member) -> Exception:
    what = "is there twice, or has a name that a sample can't hold. Rename it or remove it"
    return reader.error(member.offset - BLOCK, f"the member {shown(member.name)} {what}")


def _in_order(reader: HeaderReader) -> Iterator[_Sample]:
    hashes, documents, texts = array("q"), set(), set()
    for key, fields in _runs(reader, reader):
        for member in fields.values():
            if member.target is not None:
                raise _NotInOrder
        hashes.append(hash(key))
        if _DOCUMENT_FIELDS.issuperset(fields):
            if _is_document(key, fields):
                documents.add(frozenset(fields))
                continue
            texts.add(frozenset(fields))
        yield key, fields
    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    if (ordered[1:] == ordered[:-1]).any() or documents & texts:
        raise _NotInOrder


def _gathered(reader: HeaderReader, members: list[Member]) -> Iterator[_Sample]:
    """Join the runs of each key, in the order of their first members, and follow links.

    A key that comes back with the very same extensions is another sample, as it is to webdataset.
    """
    by_name: dict[bytes, Member] = {}
    for place, member in enumerate(members):
        # A hard link means the member that had that name then, not a later one.
        if member.kind == HARD_LINK and member.target is not None:
            target = by_name.get(posixpath.normpath(member.target), member)
            members[place] = member = target._replace(name=member.name)
        by_name[posixpath.normpath(member.name)] = member
    samples: list[_Sample] = []
    latest: dict[bytes, dict[bytes, Member]] = {}
    whole: set[bytes] = set()
    for key, fields in _runs(reader, members):
        earlier = latest.get(key)
        if earlier is None or earlier.keys() == fields.keys():
            if earlier is not None:
                whole.add(key)
            latest[key] = fields
            samples.append((key, fields))
        elif key in whole or not earlier.keys().isdisjoint(fields):
            raise _refusal(reader, next(iter(fields.values())))
        else:
            earlier.update(fields)
    forms = {frozenset(fields) for key, fields in samples if not _is_document(key, fields)}
    for key, fields in samples:
        if frozenset(fields) not in forms:
            continue  # Such as a README. Among samples with the same fields, it is one of them.
        yield key, {name: _followed(reader, member, by_name) for name, member in fields.items()}


def _followed(reader: HeaderReader, link: Member, by_name: dict[bytes, Member]) -> Member:
    member = link
    for _ in range(_MAX_LINKS):
        if member.target is None:
            return member
        path = posixpath.normpath(posixpath.join(posixpath.dirname(member.name), member.target))
        if member.kind == HARD_LINK or path not in by_name:
            break
        member = by_name[path]
    raise reader.error(
        link.offset - BLOCK,
        f"the member {shown(link.name)} links to {shown(link.target or b'')}, which is not a file "
        "in this archive. Pack it with `tar --dereference`",
    )


def _pieces(reader: HeaderReader, samples: Iterator[_Sample]) -> Generator[Piece, None, int]:
    count = members_end = names_end = position = 0
    starts, members, names = [0, 0], list[int](), bytearray()

    def piece() -> Piece:
        return Piece(reader.position, {"samples": starts, "members": members, "names": names})

    for key, fields in samples:
        for member in fields.values():
            members += member.offset, member.size
        names += (text := b"\0".join([key, *fields]))
        count += 1
        members_end += 2 * len(fields)
        names_end += len(text)
        starts += members_end, names_end
        if len(members) >= 2 * _PIECE_MEMBERS or reader.position - position >= _PIECE_BYTES:
            yield piece()
            starts, members, names, position = [], [], bytearray(), reader.position
    yield piece()
    return count
