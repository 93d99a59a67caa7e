"""What a file format gives to the index: the scan of one file."""

from __future__ import annotations

import abc
import dataclasses
import json
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from aloader.storage import File


class Piece(NamedTuple):
    """The next items of some of a file's arrays. Keep it to a few megabytes."""

    position: int
    """How many bytes of content the scan has passed, for the progress bar."""
    arrays: Mapping[str, ArrayLike]
    restart: bool = False
    """True if the pieces before this one are to be forgotten."""


class Summary(NamedTuple):
    """What a scan returns."""

    samples: int
    size: int
    """The bytes of content, after decompression."""
    facts: dict[str, Any]
    """Anything small that JSON can hold. It must not mention where the file is."""


Scan: TypeAlias = Generator[Piece, None, Summary]


@dataclasses.dataclass(frozen=True)
class Scanner(abc.ABC):
    """A frozen dataclass whose fields are the options that shape the index, as JSON values.

    A scan depends on those fields and the file's content alone. It runs on any thread, or in
    another process, so what it has to tell goes in its facts or in a ``DataError``, not a warning.
    """

    name: ClassVar[str]
    """Lower-case letters: part of the index's file name."""
    version: ClassVar[int]
    """Raise it whenever the same file would be scanned differently."""
    arrays: ClassVar[Mapping[str, str]]
    """Each array's dtype, such as ``"<i8"``. The arrays may differ in length."""

    @abc.abstractmethod
    def scan(self, file: File) -> Scan:
        """Yield the arrays in pieces. Yield often, even empty ones: a scan can stop only there."""

    def key(self) -> str:
        """Equal for scanners that make the same index."""
        return json.dumps([self.name, self.version, dataclasses.asdict(self)], sort_keys=True)
