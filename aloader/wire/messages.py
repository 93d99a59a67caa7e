"""What the parent and a worker say to each other, and how it is framed on their pipes.

A frame is a length, a check of that, a checksum, and a pickled list of messages. A worker's frames
start after ``HELLO``: what comes before it is text from the worker's start. Once anything but a
frame arrives after that, the pipe is of no more use.
"""

from __future__ import annotations

import pickle
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

if TYPE_CHECKING:
    from aloader.batch.layout import Tree

HELLO = b"\x00aloader worker\x00"
ASIDE = b"\x00aloader aside %b\x00"
"""Holds a frame, in hexadecimal, amid the text that comes before ``HELLO``."""
PROGRESS_SHARE = 0.25
"""A job reports progress at most this often, as a share of the timeout."""
BUNDLE_SECONDS = 0.025
"""A worker that has been at a bundle for this long begins no more of its jobs."""
MAX_FRAME = 1 << 30
"""Only a batch that finds no shared memory comes anywhere near it."""
_HEADER = struct.Struct("<III")
_LENGTH_KEY = 0xA10AD3E5
_MAX_JUNK = 1 << 16


class Setup(NamedTuple):
    """The parent's first message."""

    worker: int
    workers: int
    pickled: tuple[Any, ...]
    probe: str | None
    label: str
    """With a job's id, the label of a segment that is made for the job."""
    argv: list[str]
    modules: list[str]
    """What a template is to import."""
    homes: dict[str, list[str] | str]
    """Where the program found each of its own modules."""


class Run(NamedTuple):
    id: int
    job: tuple[Any, ...]
    slab: int | None
    attach: tuple[str, int] | None
    """The slab's name and size, if this worker hasn't mapped it yet."""
    packed: tuple[Tree, int] | None
    """The job's indices and cargo, unless they are plain integers; and the room that they need."""
    may_grow: bool
    """Whether the worker may make a slab."""
    rest: Sequence[tuple[Any, ...]] = ()
    """With these further jobs it is a bundle, whose ``Done`` holds a ``Bundled``. ``packed`` then
    has the indices of them all."""


class JobReply(NamedTuple):
    """The outcome of one job of a bundle: a batch's tree, or else an error."""

    tree: Tree | None
    samples: int = 0
    bad: tuple[tuple[Any, ...], ...] = ()
    error: tuple[Any, ...] = ()


class Bundled(NamedTuple):
    """The outcomes of a bundle's first jobs."""

    joined: Any
    sizes: list[int]
    """The batches that come first are joined into one, and have so many samples each."""
    parts: list[tuple[Any, ...]]
    written: Any
    """The bytes that the parts' trees refer to."""


class Learn(NamedTuple):
    """A class that travels by value. It takes the next number among the known objects."""

    pickled: Tree


class Move(NamedTuple):
    """What the program has changed of its surroundings between two passes."""

    folder: str | None
    variables: dict[str, str | None]
    """None for one that it has deleted."""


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
    samples: int
    bad: tuple[tuple[Any, ...], ...]


class Failed(NamedTuple):
    id: int | None
    """None if the worker couldn't start."""
    error: tuple[Any, ...]
    report: Tree | None


class Progress(NamedTuple):
    """The job is getting on, one sample after another. Sent only where there is a timeout."""

    id: int


class Entered(NamedTuple):
    """A job that is being run again has begun a sample, or is still at it."""

    id: int
    mark: tuple[int, int]
    name: str
    stack: str


class Left(NamedTuple):
    id: int
    mark: tuple[int, int]


class Unmapped(NamedTuple):
    """The job's items are in a slab that the worker can't map."""

    id: int
    why: str


class Spent(NamedTuple):
    lap: tuple[float, ...]


class Short(NamedTuple):
    """The worker could not make a slab."""

    why: str


class Warn(NamedTuple):
    text: str


class Logged(NamedTuple):
    record: dict[str, Any]


_ToWorker = Setup | Run | Learn | Move | Settle | Drop
_AboutJob = Done | Failed | Progress | Entered | Left | Unmapped
Message = _ToWorker | _AboutJob | Ready | Spent | Short | Warn | Logged
# On the wire a message is a number and a plain tuple: its class would double the cost to pickle.
_KINDS: tuple[Any, ...] = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def frame(messages: Iterable[Message]) -> bytes:
    body = pickle.dumps([(_NUMBERS[type(message)], message[:]) for message in messages], 5)
    return _HEADER.pack(len(body), len(body) ^ _LENGTH_KEY, zlib.crc32(body)) + body


class Parser:
    """Bytes in, in pieces of any size; whole messages out, up to the first thing that isn't one."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.junk: bytes | None = None
        """The start of all that has come since."""
        self._buffer, self._limit = bytearray(), limit

    def feed(self, data: bytes) -> list[Message]:
        if self.junk is not None:
            self.junk = (self.junk + data)[:_MAX_JUNK]
            return []
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        start = 0
        try:
            while len(buffer) - start >= _HEADER.size:
                length, check, checksum = _HEADER.unpack_from(buffer, start)
                if length ^ check != _LENGTH_KEY or length > self._limit:
                    raise ValueError
                if (stop := start + _HEADER.size + length) > len(buffer):
                    break
                if zlib.crc32(body := buffer[stop - length : stop]) != checksum:
                    raise ValueError
                for number, fields in pickle.loads(body):
                    messages.append(tuple.__new__(_KINDS[number], fields))
                start = stop
        except Exception:
            self.junk, start = bytes(buffer[start : start + _MAX_JUNK]), len(buffer)
        del buffer[:start]
        return messages
