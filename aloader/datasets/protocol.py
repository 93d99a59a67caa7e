"""What a loader may ask of an indexed dataset besides its samples. Any module may import this.

Every answer has a default that is right for any dataset, so a format gives only those that it can
give faster. A subclass that overrides ``__getitem__`` is never bypassed.
"""

from __future__ import annotations

import abc
import hashlib
import json
import operator
import os
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader import context

WINDOW_BYTES = 256 << 20


class Blocks(NamedTuple):
    """The runs of a dataset's samples that are stored together, such as shards."""

    ends: np.ndarray
    """The number of samples up to the end of each block, as ``int64``. No block is empty."""
    window: int | None
    """How many blocks a shuffle mixes at once. None where any sample is as near as any other."""
    size: int | None = None
    """The bytes of all blocks. Up to 256 MiB is shuffled as a whole, whatever ``window`` is."""
    arrange: Callable[[np.ndarray], np.ndarray] | None = None
    """From places in the order of storage to indices, if samples are numbered in another order."""
    in_turn: bool = False
    """Whether the blocks are shuffled already, and are cheap only one after the other."""

    @property
    def windowed(self) -> bool:
        return self.window is not None and (self.size is None or self.size > WINDOW_BYTES)


class Fingerprint(NamedTuple):
    """Checksums that tell one dataset from another, and survive a move and edits to code.

    Make one with ``Fingerprint.of``.
    """

    shape: int
    """A checksum of what must stay the same, such as the counts of samples."""
    names: int
    """A checksum of the files' names, in order. If their content is known, they may be renamed."""
    sorted_names: int
    """A checksum of the sorted names, which shows when the same files are in another order."""
    content: int | None
    """A checksum of a few of the bytes, or None if they aren't at hand."""

    @classmethod
    def of(cls, facts: Any, parts: Sequence[Fingerprint | None] = ()) -> Fingerprint:
        """The fingerprint of ``facts``, and of any datasets that this one is made from.

        Args:
            facts: Anything that JSON can hold, and that tells this data from other data.
            parts: The fingerprints of those datasets.
        """
        shapes, names, sets, contents = ([p[n] if p else 0 for p in parts] for n in range(4))
        content = None if None in contents else checksum(contents)
        return cls(
            checksum([facts, shapes]), checksum(names), checksum(sorted(map(str, sets))), content
        )

    def matches(self, other: Fingerprint) -> bool:
        if self.content is None or other.content is None:
            return self[:2] == other[:2]
        reordered = self.sorted_names == other.sorted_names and self.names != other.names
        return (self.shape, self.content) == (other.shape, other.content) and not reordered


def relative_names(paths: Sequence[str]) -> list[str]:
    """What stays of some paths or URLs when their common folder is moved."""
    paths = [unicodedata.normalize("NFC", path.replace("\\", "/")) for path in paths]
    skip = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 - it is cut at a slash
    return [path[skip:] for path in paths]


def checksum(facts: Any) -> int:
    return zlib.crc32(json.dumps(facts).encode())


def digest(facts: Any) -> str:
    """For ``Indexed.version``."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class Singly(Sequence[Any]):
    """A batch's samples, each of which is made when it is asked for."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self._make, self._count = make, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        return self._make(range(self._count)[at])

    def __iter__(self) -> Iterator[Any]:
        """A sequence's own loop would end quietly at a sample's ``IndexError``."""
        return (self._make(at) for at in range(self._count))


class Out:
    """What ``read_batch`` is given: memory for the batch, and each sample's random generator."""

    def __init__(
        self,
        places: Sequence[int],
        allocate: Callable[[tuple[int, ...], np.dtype[Any]], np.ndarray] = np.empty,
    ) -> None:
        self._places, self._allocate = places, allocate

    @classmethod
    def here(cls) -> Out:
        """For a batch of just the sample that is being made."""
        cursor = context.cursor.get()
        return cls([0 if cursor is None else cursor.place])

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """An array to fill and return as a column. Where it can, it lies in the batch's slab."""
        return self._allocate(shape, np.dtype(dtype))

    @property
    def is_direct(self) -> bool:
        """Whether the columns become the batch as they are, with no code of the user's between."""
        return self._allocate is not np.empty

    def turn_to(self, at: int) -> None:
        """Make ``aloader.rng()`` the generator of the sample at ``indices[at]``."""
        if (cursor := context.cursor.get()) is not None:
            cursor.place = self._places[at]

    def _apart(self, chosen: Sequence[int] | None = None) -> Out:
        """For some or all of the samples, whose columns won't be the batch's as they are."""
        return Out(self._places if chosen is None else [self._places[at] for at in chosen])


class Indexed(abc.ABC):
    """The protocol. ``aloader.Dataset`` adds the operations that users call."""

    _awaits = False
    """Whether indexing may give a coroutine though ``__getitem__`` isn't declared async."""
    _changes_labels = False
    """Whether its labels may be others than those of its ``classes``."""
    _files_cache: str | None = None
    """The ``cache_dir`` that its files were opened with."""

    @property
    def _inners(self) -> Sequence[Indexed]:
        """The datasets that a view reads from."""
        return ()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any) -> Any:
        return self.read_sample(self._checked(index))

    def _checked(self, index: Any) -> int:
        number, length = operator.index(index), len(self)
        if not -length <= number < length:
            raise IndexError(f"index {number} is out of range for {length} samples")
        return number % length

    def read_sample(self, index: int) -> Any:
        """The sample at ``index``, which is from 0 to ``len(self) - 1``."""
        raise NotImplementedError(f"{type(self).__name__} must define read_sample")

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        """The samples at once, best as ``Columns``, or None to have them read singly.

        ``indices`` are ``int64`` and in range. If this raises, the samples are read singly to find
        the bad one.
        """
        return None

    def read_column(self, name: str) -> np.ndarray | None:
        """One field of all samples, or None if that takes reading the samples."""
        return None

    def read_lengths(self, name: str) -> np.ndarray | None:
        """That field's length in each sample, or None if that takes reading the samples."""
        return None

    def ranged_fields(self) -> dict[Any, np.dtype[Any] | None] | None:
        """The fields that all samples have, with a dtype for those that ``read_ranges`` reads."""
        return None

    def read_ranges(
        self, name: Any, ranges: Sequence[tuple[int, int, int]]
    ) -> tuple[list[np.ndarray], list[int]]:
        """``self[index][name][start:stop]`` for each range, and those values' whole lengths.

        The arrays may be narrower than the field's dtype, and are only to be copied from.
        """
        raise NotImplementedError

    def _read_with(
        self, parts: Sequence[Any], numbers: list[int], indices: np.ndarray, out: Out
    ) -> Sequence[Any] | None:
        """One batch whose row ``k`` comes from ``parts[numbers[k]]``, if that spares a copy."""
        return None

    def blocks(self) -> Blocks | None:
        """How the samples are stored, for a shuffle that stays with a few blocks at a time."""
        return None

    def read_ahead(self, numbers: Sequence[int]) -> None:  # noqa: B027
        """Start to fetch these blocks, soonest first. Return at once, and raise nothing."""

    def fingerprint(self) -> Fingerprint | None:
        """What a state is checked against, within an epoch."""
        return None

    def version(self) -> str | None:
        """Text that changes whenever any sample does. None if that can't be known."""
        return None

    def with_decode(self, spec: Any) -> Indexed:
        """The same samples under another ``decode=``, without listing the files again.

        Args:
            spec: A decoder such as ``Image(224)``, a dict of them by field, or False for bytes.
        """
        raise TypeError(f"with_decode needs a dataset that holds media, and {self!r} holds none")


def within(dataset: Indexed) -> Iterator[Indexed]:
    """The dataset, and all that lie beneath it."""
    yield dataset
    for inner in dataset._inners:
        yield from within(inner)


def reads_as_stored(dataset: Indexed, method: str) -> bool:
    """False where a subclass changes the samples after ``method`` was written."""
    for kind in type(dataset).__mro__:
        if method in vars(kind):
            return True
        if "__getitem__" in vars(kind) or "read_sample" in vars(kind):
            return False
    return False


def blocks_of(dataset: Any) -> Blocks | None:
    blocks = dataset.blocks() if isinstance(dataset, Indexed) else None
    # A subclass may take only a part of the samples.
    return blocks if blocks is not None and blocks.ends[-1:].tolist() == [len(dataset)] else None


def version_of(dataset: Indexed) -> str | None:
    return dataset.version() if reads_as_stored(dataset, "version") else None


def batch_reader_of(dataset: Any) -> Callable[[np.ndarray, Out], Sequence[Any] | None] | None:
    has_one = isinstance(dataset, Indexed) and type(dataset).read_batch is not Indexed.read_batch
    return dataset.read_batch if has_one and reads_as_stored(dataset, "read_batch") else None


def default_window(blocks: int, size: int) -> int:
    """For ``size`` bytes in all."""
    fitting = WINDOW_BYTES * blocks // max(size, 1)
    return max(4, min(fitting, max(8, blocks // 16), 128))
