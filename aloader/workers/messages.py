"""What the parent and a worker say to each other, and how it is framed on their pipes.

A frame is a 4-byte length and a pickled list of messages. A worker's output starts with ``HELLO``:
whatever comes before it was printed while the interpreter started.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from aloader.batch.layout import Tree

HELLO = b"\x00aloader worker\x00"
PROGRESS_SHARE = 0.25
"""A job reports progress at most this often, as a share of the timeout."""
_LENGTH = struct.Struct("<I")


class Setup(NamedTuple):
    """The parent's first message."""

    worker: int
    workers: int
    parcel: tuple[Any, ...]
    probe: str | None
    label: str
    """With a job's id, the label of a segment that is made for the job."""
    argv: list[str]


class Run(NamedTuple):
    id: int
    job: tuple[Any, ...]
    slab: int | None
    attach: tuple[str, int] | None
    """The slab's name and size, if this worker hasn't mapped it yet."""
    packed: tuple[Tree, int] | None
    """The job's indices and cargo, unless they are plain integers; and the room that they need."""


class Learn(NamedTuple):
    """A class that travels by value. It takes the next number among the known objects."""

    pickled: Tree


class Settle(NamedTuple):
    """The parent has mapped a slab that this worker made, so its name is no longer needed."""

    slab: int


class Drop(NamedTuple):
    slab: int


class Ready(NamedTuple):
    pass


class Done(NamedTuple):
    id: int
    tree: Tree
    used: int
    created: tuple[str, int] | None
    """The name and size of a new slab that holds the batch. It takes the job's id as its own."""
    report: Tree | None


class Failed(NamedTuple):
    id: int | None
    """None if the worker couldn't start."""
    error: tuple[Any, ...]
    report: Tree | None


class Progress(NamedTuple):
    """The job is getting on, one sample after another. Sent only where there is a timeout."""

    id: int


class Warn(NamedTuple):
    text: str


Message = Setup | Run | Learn | Settle | Drop | Ready | Done | Failed | Progress | Warn
# On the wire a message is a number and a plain tuple: its class would double the cost to pickle.
_KINDS: tuple[Any, ...] = Setup, Run, Learn, Settle, Drop, Ready, Done, Failed, Progress, Warn
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def frame(messages: Iterable[Message]) -> bytes:
    body = pickle.dumps([(_NUMBERS[type(message)], message[:]) for message in messages], 5)
    return _LENGTH.pack(len(body)) + body


class Parser:
    """Bytes in, in pieces of any size; whole messages out."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        start = 0
        while len(buffer) - start >= _LENGTH.size:
            stop = start + _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if stop > len(buffer):
                break
            for number, fields in pickle.loads(buffer[start + _LENGTH.size : stop]):
                messages.append(tuple.__new__(_KINDS[number], fields))
            start = stop
        del buffer[:start]
        return messages
