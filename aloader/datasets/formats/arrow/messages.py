"""Where the messages of an Arrow stream or file lie, and what their headers say.

pyarrow can't describe a message without reading its body and decompressing it. So the headers,
which are FlatBuffers, are read here. The numbers of their fields are those of ``Message.fbs`` and
``File.fbs``. Every refusal is a ``ValueError`` or a ``struct.error``.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]

FILE_MAGIC = b"ARROW1"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3
_MARKER = b"\xff" * 4
_MAX_HEADER_BYTES = 64 << 20
_CUT = "It is truncated"


class Message(NamedTuple):
    kind: int
    start: int
    stop: int
    rows: int = 0
    size: int = 0
    """Of its body, decompressed."""
    nulls: tuple[int, ...] = ()
    """For each column and each of its children, depth first."""


def in_stream(read: Read, size: int) -> Iterator[Message]:
    """The schema comes first. pyarrow takes a stream that is cut between messages for whole."""
    if (start := read(0, min(size, 32)))[:4] != _MARKER:
        what = f"It starts with {start!r}" if start else "It is empty"
        raise ValueError(f"it is not in Arrow's stream or file format. {what}")
    at = 0
    while (message := _message(read, at, size)) is not None:
        if (message.kind == SCHEMA) != (at == 0):
            raise ValueError(f"the message at offset {at} is out of place")
        yield message
        at = message.stop
    if at + 8 < size:
        raise ValueError(
            f"the stream ends at offset {at}, but there is more. It is damaged, or is several "
            "streams joined"
        )


def in_file(read: Read, size: int) -> Iterator[Message]:
    """The dictionaries, and then the batches in the order of their rows."""
    length, magic = struct.unpack("<I6s", read(size - 10, 10)) if size > 18 else (0, b"")
    if magic != FILE_MAGIC:
        raise ValueError(f"it has no footer. {_CUT}")
    if length > size - 18:
        raise ValueError("its footer is damaged")
    footer = _Table.root(read(size - 10 - length, length))
    for kind, field in (DICTIONARY, 2), (BATCH, 3):
        for (at,) in footer.items(field, "<Q16x"):
            if (message := _message(read, at, size)) is None or message.kind != kind:
                raise ValueError(f"the message at offset {at} is out of place")
            yield message


def _message(read: Read, at: int, size: int) -> Message | None:
    """None at the end marker."""
    if at + 8 > size:
        raise ValueError(f"it ends at offset {size} without its end marker. {_CUT}")
    marker, length = struct.unpack("<4sI", read(at, 8))
    if marker != _MARKER or length > _MAX_HEADER_BYTES:
        raise ValueError(f"the message at offset {at} is damaged")
    if not length:
        return None
    if (body := at + 8 + length) > size:
        raise ValueError(f"it ends inside the message at offset {at}. {_CUT}")
    message = _Table.root(read(at + 8, length))
    kind, stop = message.number(1, "B"), body + message.number(3, "<Q")
    if stop > size:
        raise ValueError(f"it ends inside the message at offset {at}. {_CUT}")
    if kind == SCHEMA:
        return Message(kind, at, stop)
    if kind not in (DICTIONARY, BATCH):
        raise ValueError(f"the message at offset {at} holds no rows")
    batch = message.table(2).table(1) if kind == DICTIONARY else message.table(2)
    unpacked = stop - body
    if batch.place(3):  # It is compressed, and each buffer starts with its length or with -1.
        for offset, count in batch.items(2, "<QQ"):
            if count >= 8 and body + offset + count <= stop:
                unpacked += max(0, struct.unpack("<q", read(body + offset, 8))[0] - count)
    nodes, rows = [*batch.items(1, "<Qq")], batch.number(0, "<Q")
    if rows >> 48 or (nodes and nodes[0][0] != rows):
        raise ValueError(f"the message at offset {at} is damaged")
    nulls = tuple(count for _, count in nodes)
    return Message(kind, at, stop, rows, min(unpacked, 1 << 48), nulls)


class _Table(NamedTuple):
    """One table of a FlatBuffer."""

    data: bytes
    at: int

    @classmethod
    def root(cls, data: bytes) -> _Table:
        return cls(data, cls(data, 0)._target(0))

    def place(self, field: int) -> int:
        """Where its value is, or 0 if it is left out."""
        slots = self.at - self._get("<i", self.at)
        if 4 + 2 * field >= self._get("<H", slots):
            return 0
        offset = self._get("<H", slots + 4 + 2 * field)
        return offset and self.at + offset

    def number(self, field: int, form: str) -> int:
        return self._get(form, place) if (place := self.place(field)) else 0

    def table(self, field: int) -> _Table:
        if not (place := self.place(field)):
            raise ValueError("a message's header is damaged")
        return _Table(self.data, self._target(place))

    def items(self, field: int, form: str) -> Iterator[tuple[Any, ...]]:
        """Of a vector of structs."""
        if not (place := self.place(field)):
            return iter(())
        start = self._target(place) + 4
        stop = start + self._get("<I", start - 4) * struct.calcsize(form)
        if stop > len(self.data):
            raise ValueError("a message's header is damaged")
        return struct.iter_unpack(form, self.data[start:stop])

    def _target(self, place: int) -> int:
        return place + self._get("<I", place)

    def _get(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self.data, place)[0])
