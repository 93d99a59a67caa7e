"""A file that is only ever appended to, with a checksum for each page in a second file.

A read checks just the pages that it touches, so a shuffled epoch never reads a block for the sake
of one row. A page's checksum depends on its place too.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as hash_of

from aloader.errors import DataError

PAGE = 4096
DAMAGED = "damaged"
"""A file that a reader leaves in the folder, so that the next ``prepare`` checks every block."""
_REMEMBERED = 1 << 23  # Pages that a process needn't check again.


def _sums(data: bytes | memoryview, offset: int) -> bytes:
    view, first = memoryview(data), offset // PAGE
    pages = range(len(view) // PAGE)
    return np.array(
        [hash_of(view[n * PAGE : n * PAGE + PAGE], first + n) for n in pages], "<u8"
    ).tobytes()


def paths_of(stem: Path) -> tuple[Path, Path]:
    return stem.with_suffix(".values"), stem.with_suffix(".sums")


class PageWriter:
    """It never overwrites a page that is whole, so it can mend a file that is being read."""

    def __init__(self, stem: Path, files: contextlib.ExitStack) -> None:
        for path in paths_of(stem):
            path.touch()
        self._values, self._sums = (files.enter_context(p.open("r+b")) for p in paths_of(stem))
        self.size = self._values.seek(0, os.SEEK_END) // PAGE * PAGE

    def append(self, data: np.ndarray) -> int:
        """Where it starts."""
        start, whole = self.size, len(data) // PAGE * PAGE
        self._values.seek(start)
        self._sums.seek(start // PAGE * 8)
        for part in data[:whole].data, data[whole:].tobytes() + bytes(-len(data) % PAGE):
            self._values.write(part)
            self._sums.write(_sums(part, self.size))
            self.size += len(part)
        self._values.flush()
        self._sums.flush()
        return start

    def read(self, start: int, size: int) -> bytes:
        self._values.seek(start)
        return self._values.read(size)

    def holds(self, start: int, size: int, checksum: int) -> bool:
        data = self.read(start, size + -size % PAGE)
        self._sums.seek(start // PAGE * 8)
        is_whole = len(data) == size + -size % PAGE and hash_of(data[:size]) == checksum
        return is_whole and self._sums.read(len(data) // PAGE * 8) == _sums(data, start)

    def sync(self) -> None:
        os.fsync(self._values.fileno())
        os.fsync(self._sums.fileno())


class Pages:
    """The first ``size`` bytes, mapped. Call ``check`` on a range of ``data`` before its use."""

    def __init__(self, stem: Path, size: int) -> None:
        self._stem = stem
        values, sums = paths_of(stem)
        self.data = self._mapped(values, size)
        self._sums = self._mapped(sums, size // PAGE * 8).view("<u8")
        self._slots = max(min(_REMEMBERED, size // PAGE), size // PAGE // 254 + 1)
        self._checked = bytearray(self._slots)
        """Pages go round the slots. Each holds the lap, from 1, of the last one checked there."""
        self._view = self.data.data

    def read(self, start: int, stop: int) -> np.ndarray:
        """A checked view."""
        self.check_one(start, stop)
        return self.data[start:stop]

    def check_one(self, start: int, stop: int) -> None:
        first = start // PAGE
        count, slot = (stop + (PAGE - 1)) // PAGE - first, first % self._slots
        if self._checked.count(first // self._slots + 1, slot, slot + count) < count:
            self._check_pages(range(first, first + count))

    def check(self, starts: np.ndarray, stops: np.ndarray) -> None:
        pages = starts // PAGE
        counts = (stops + (PAGE - 1)) // PAGE - pages
        if counts.max(initial=0) > 1:
            ends = counts.cumsum()
            pages = (pages + counts - ends).repeat(counts) + np.arange(ends[-1])
        laps, slots = np.divmod(pages, self._slots)
        new = pages[np.frombuffer(self._checked, np.uint8)[slots] != laps + 1]
        if len(new):
            self._check_pages(np.unique(new).tolist())

    def damage(self, what: str) -> DataError:
        with contextlib.suppress(OSError):
            (self._stem.parent / DAMAGED).touch()
        return DataError(
            f"the prepared data in {str(self._stem.parent)!r} is damaged: {what}. Call prepare "
            "again, which makes what is damaged anew."
        )

    def _check_pages(self, pages: Iterable[int]) -> None:
        checked, view, sum_of = self._checked, self._view, self._sums.item
        slots = self._slots
        for page in pages:
            if checked[page % slots] != page // slots + 1:
                if hash_of(view[page * PAGE : page * PAGE + PAGE], page) != sum_of(page):
                    raise self.damage(f"the page at byte {page * PAGE:,} fails its checksum")
                checked[page % slots] = page // slots + 1

    def _mapped(self, path: Path, size: int) -> np.ndarray:
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size < size:
                    raise self.damage(f"{path.name} is cut short")
                return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), "u1")
        except FileNotFoundError:
            raise DataError(
                f"the prepared data in {str(path.parent)!r} is missing. Call prepare again, and "
                "give it a folder that every worker's machine can read."
            ) from None
