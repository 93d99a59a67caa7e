"""What all datasets of indexed files share.

A format subclasses ``IndexedFiles``. It names its ``_suffixes``, hands a ``Scanner`` to
``__init__``, and defines ``_sample`` and either ``_offset`` or ``_spans``.
"""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from aloader._util import checks
from aloader.datasets.dataset import Dataset
from aloader.datasets.folders.survey import SourceOptions, Survey
from aloader.datasets.formats.fingerprint import files_fingerprint
from aloader.datasets.index.build import open_index, save_index
from aloader.datasets.index.scanner import Scanner
from aloader.datasets.protocol import Blocks, Fingerprint, default_window, digest
from aloader.errors import DataError
from aloader.storage import File, Storage

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

BLOCK_BYTES = 32 << 20  # The order for a seed depends on it, so it can never change.
_MOST_WHOLE = 4096  # Blocks that a shuffle may keep open at once.


class FileOptions(SourceOptions, total=False):
    """What every format takes as ``**options: Unpack[FileOptions]``, and passes on."""

    subset: str | None
    allow_empty: bool
    window: int | None
    progress: bool | None


class Found(NamedTuple):
    """The files of a source. Pass it in place of the source, so that it isn't listed twice."""

    files: list[File]
    storage: Storage


class Span(NamedTuple):
    """One block of a file."""

    end: int
    """The number of the file's samples up to the end of this block."""
    offset: int
    length: int


class IndexedFiles(Dataset):
    """The samples of some files, in the files' order.

    After ``__init__``, a subclass has ``_files``, ``_storage`` and ``_index``, whose
    ``summaries[number].facts`` and ``of(number, name)`` are what the scan of a file gave.
    """

    _suffixes: ClassVar[frozenset[str]]
    """The files of a folder that are this format's, such as ``".tar"``."""
    _always_windowed: ClassVar[bool] = False
    """True if even a plain local file is slow to read out of order."""

    def __init__(self, source: Source | Found, scanner: Scanner, options: FileOptions) -> None:
        for name in options.keys() - FileOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}")
        window, progress = options.get("window"), options.get("progress")
        self._window = None if window is None else checks.integer("window", window, 1)
        self._cache_size = options.get("cache_size")
        self._progress = None if progress is None else checks.boolean("progress", progress)
        self._files, self._storage = found_in(source, self._suffixes, options)
        self._files_cache = str(self._storage.cache_dir)
        self._scanner = scanner
        self._index = open_index(self._files, scanner, self._storage, self._progress)
        self._firsts = [0, *itertools.accumulate(s.samples for s in self._index.summaries)]
        if not len(self):
            raise DataError(f"there are no samples in {self._where()}{self._why_empty()}")

    @abc.abstractmethod
    def _sample(self, number: int, row: int) -> Any:
        """Sample ``row`` of file ``number``. Get its bytes from ``_read``."""

    def _offset(self, number: int, row: int) -> int:
        """Where in the content of file ``number`` that sample starts. It grows with ``row``."""
        raise NotImplementedError

    def _spans(self, number: int) -> Iterator[Span]:
        """The blocks of a file that has samples. Empty blocks are left out afterwards."""
        samples, size, _ = self._index.summaries[number]
        count = 1 if self._files[number].compression else max(1, size // BLOCK_BYTES)
        rows, offset_of, start = range(samples), functools.partial(self._offset, number), 0
        for cut in range(1, count):
            end = bisect.bisect_left(rows, size * cut // count, key=offset_of)
            if 0 < end < samples:
                yield Span(end, start, offset_of(end) - start)
                start = offset_of(end)
        yield Span(samples, start, size - start)

    def __len__(self) -> int:
        return self._firsts[-1]

    def read_sample(self, index: int) -> Any:
        return self._sample(*self._locate(index))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._where()}: {len(self):,} samples>"

    def _locate(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a sample, and the sample's row in it."""
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def _read_many(
        self, number: int, offsets: Sequence[int], lengths: Sequence[int]
    ) -> list[bytes]:
        if number in self._index.borrowed:
            return [*map(functools.partial(self._read, number), offsets, lengths)]
        return self._files[number].read_many(offsets, lengths)

    def _read(self, number: int, offset: int, length: int) -> bytes:
        """``File.read``, with a check of the bytes if the file's part came from a saved index."""
        if number in self._index.borrowed:
            return self._index.read_checked(number, self._files[number], offset, length)
        return self._files[number].read(offset, length)

    def _save_index(self) -> list[str]:
        """Store the index beside the data, which reads all of it. Returns the names written."""
        return save_index(self._files, self._scanner, self._storage, self._progress)

    def _every_file(self) -> list[File]:
        return self._files

    def _why_empty(self) -> str:
        return ""

    def _where(self) -> str:
        more = len(self._files) - 1
        return repr(self._files[0].name) + (f" and {more:,} more" if more else "")

    @functools.cached_property
    def _block_table(self) -> np.ndarray:
        """A row for each block: its end among all samples, its file, its offset and its length."""
        rows = [(0, 0, 0, 0)]
        for number, summary in enumerate(self._index.summaries):
            for end, offset, length in self._spans(number) if summary.samples else ():
                if self._firsts[number] + end > rows[-1][0]:
                    rows.append((self._firsts[number] + end, number, offset, length))
        return np.array(rows[1:], np.int64)

    def blocks(self) -> Blocks:
        ends = self._block_table[:, 0].copy()
        if self._window is not None or not self._is_dear():
            return Blocks(ends, self._window)
        size = self._window_bytes()
        fits = len(ends) <= _MOST_WHOLE and (
            self._cache_size is None or 2 * size <= self._cache_size
        )
        window = default_window(len(ends), sum(s.size for s in self._index.summaries))
        return Blocks(ends, window, size if fits else None)

    def fingerprint(self) -> Fingerprint:
        sizes = [(each.samples, each.size) for each in self._index.summaries]
        return files_fingerprint(self._files, sizes)

    def version(self) -> str:
        files = [(file.name, file.size, file.version) for file in self._files]
        return digest([self._scanner.key(), files, self._settings()])

    def _settings(self) -> Any:
        """The options that change the samples and not the index, as JSON holds them."""
        return ""

    def _window_bytes(self) -> int:
        """What all the blocks take once they are fetched and decoded."""
        return sum(each.size for each in self._index.summaries)

    def _is_dear(self) -> bool:
        return self._always_windowed or any(f.remote or f.compression for f in self._files)

    def read_ahead(self, numbers: Sequence[int]) -> None:
        for block in numbers:
            self._fetch(*self._block_table[block, 1:].tolist())

    def _fetch(self, number: int, offset: int, length: int) -> None:
        """Start to fetch what a ``Span`` of a file needs."""
        self._files[number].read_ahead(offset, length)


def found_in(source: Source | Found, suffixes: Collection[str], options: FileOptions) -> Found:
    if isinstance(source, Found):
        return source
    survey = Survey(source, options)
    return Found(survey.files(suffixes), survey.storage)
