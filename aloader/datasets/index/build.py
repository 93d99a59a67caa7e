"""The index of a dataset: what the scans of its files found, as flat arrays.

Each file's part comes from the cache, else from an index saved beside the data, else from a scan.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.index import saved as saved_index
from aloader.datasets.index.cache import IndexCache, Unwritable, digest, refutation
from aloader.datasets.index.parallel import for_each_file
from aloader.datasets.index.part import CHECKS, Part, Unusable, dtypes_of, write_part
from aloader.datasets.index.saved import SavedIndex
from aloader.datasets.index.scanner import Scan, Scanner
from aloader.errors import DataError
from aloader.storage import File, Storage

_MAPPED_BYTES = 32 << 20  # A larger index is mapped from the cache, so that ranks share one copy.


class _Borrowed(NamedTuple):
    stride: int
    content: int
    origin: str


class Index:
    """Each of the scanner's arrays, with the items of all files end to end.

    File ``n`` has ``arrays[name][starts[name][n] : starts[name][n + 1]]``, exactly as its scan
    gave them. On a hot path, ``arrays[name].item(starts[name][n] + i)`` is the fast way to one.
    """

    def __init__(self, scanner: Scanner, parts: Sequence[Part], cache: IndexCache) -> None:
        self.summaries = [part.summary for part in parts]
        self.borrowed = {
            number: _Borrowed(*(part.stamp[name] for name in _Borrowed._fields))
            for number, part in enumerate(parts)
            if "origin" in part.stamp
        }
        """The files whose parts came from a saved index. Read them with ``read_checked``."""
        self._folder = cache.folder
        self.arrays: dict[str, np.ndarray] = {}
        self.starts: dict[str, list[int]] = {}
        dtypes, places, size = dtypes_of(scanner), {}, 0
        for name, dtype in dtypes.items():
            counts = [sum(n for key, n in part.runs if key == name) for part in parts]
            self.starts[name] = [0, *itertools.accumulate(n // dtype.itemsize for n in counts)]
            places[name] = size
            size += sum(counts) + -sum(counts) % 16
        whole = _mapped(parts, places, size, cache) if size > _MAPPED_BYTES else None
        if whole is None:
            whole = np.zeros(size, np.uint8)
            for offset, data in _laid_out(parts, places):
                whole[offset : offset + len(data)] = np.frombuffer(data, np.uint8)
        for name, dtype in dtypes.items():
            length = self.starts[name][-1] * dtype.itemsize
            self.arrays[name] = whole[places[name] :][:length].view(dtype)

    def of(self, number: int, name: str) -> np.ndarray:
        """One file's items of an array."""
        starts = self.starts[name]
        return self.arrays[name][starts[number] : starts[number + 1]]

    def read_checked(self, number: int, file: File, offset: int, length: int) -> bytes:
        stride, content, origin = self.borrowed[number]
        start, end = saved_index.widened(offset, length, stride, content)
        data = file.read(start, end - start)
        if saved_index.agrees(
            data, start, stride, self.arrays[CHECKS], self.starts[CHECKS][number]
        ):
            return data[offset - start : offset - start + length]
        advice = "Run `aloader index` on the data again, or delete that index"
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            refutation(self._folder, origin).touch()
            advice = "Open the dataset again, and it will be scanned"
        raise DataError(
            f"{file.name!r} has changed between offsets {start} and {end} since the index beside "
            f"it was saved, or is damaged. {advice}"
        )


def open_index(
    files: Sequence[File], scanner: Scanner, storage: Storage, progress: bool | None
) -> Index:
    cache = IndexCache(files, scanner, storage)
    for _ in range(2):  # Another process may replace a part between its check and its use.
        with contextlib.suppress(Unusable):
            return Index(scanner, _parts(files, scanner, cache, progress, borrow=True), cache)
    raise DataError(
        f"the index of {files[0].name!r} keeps changing in {str(cache.folder)!r}. "
        "Open the dataset when nothing is writing to its files"
    )


def save_index(
    files: Sequence[File], scanner: Scanner, storage: Storage, progress: bool | None
) -> list[str]:
    """Write one index in each of the files' folders, keeping what it says of other files."""
    own = _parts(files, scanner, IndexCache(files, scanner, storage), progress, borrow=False)
    made: dict[int, bytes] = {}

    def add_checks(number: int, scan: Callable[[Scanner], Scan]) -> None:
        stamp, out = dict[str, Any](), io.BytesIO()

        def both() -> Scan:
            yield from own[number].replay(scanner)
            checksums = yield from scan(saved_index.Checksums(saved_index.stride_for(own[number])))
            stamp.update(checksums.facts)
            return own[number].summary

        write_part(out.write, scanner, both(), stamp)
        made[number] = out.getvalue()

    for_each_file(files, add_checks, progress)
    name, written = saved_index.saved_name(scanner), []
    for numbers in saved_index.by_folder(files):
        first, parts = files[numbers[0]], {}
        if old := SavedIndex.beside(first, scanner):
            parts = {key: old.file.read(*place) for key, place in old.table.items()}
        parts |= {os.path.basename(files[number].name): made.pop(number) for number in numbers}
        written.append(first.put_sibling(name, saved_index.packed(parts)))
    return written


def _parts(
    files: Sequence[File], scanner: Scanner, cache: IndexCache, progress: bool | None, borrow: bool
) -> list[Part]:
    parts: dict[int, Part] = {}

    def lacking() -> list[int]:
        for number in range(len(files)):
            part = None if number in parts else cache.get(number)
            if part and (borrow or "origin" not in part.stamp):
                parts[number] = part
        return [number for number in range(len(files)) if number not in parts]

    def make(at: int, scan: Callable[[Scanner], Scan]) -> None:
        number, part = numbers[at], None
        if at in saved:
            part = _borrow(number, files[number], saved[at], scanner, cache)
        if part:
            parts[number] = cache.put(number, lambda: part.replay(scanner), part.stamp)
        else:
            parts[number] = cache.put(number, lambda: scan(scanner), {})

    if lacking():
        with cache.lock():
            if numbers := lacking():
                needed = [files[number] for number in numbers]
                saved: dict[int, SavedIndex] = {}
                for group in saved_index.by_folder(needed) if borrow else ():
                    if found := SavedIndex.beside(needed[group[0]], scanner):
                        saved |= dict.fromkeys(group, found)
                for_each_file(needed, make, progress)
    return [parts[number] for number in range(len(files))]


def _borrow(
    number: int, file: File, saved: SavedIndex, scanner: Scanner, cache: IndexCache
) -> Part | None:
    # One mismatch rules out the whole saved index, or each changed file would fail a run.
    origin = digest(saved.file.name, saved.file.size, saved.file.version)
    if not cache.may_borrow(number, origin):
        return None
    part = saved.part(os.path.basename(file.name), scanner)
    if part is None or not saved_index.seems_to_fit(part, file):
        return None
    return dataclasses.replace(part, stamp=part.stamp | {"origin": origin})


def _laid_out(parts: Sequence[Part], places: dict[str, int]) -> Iterator[tuple[int, bytes]]:
    """The arrays' bytes, with their offsets in the whole index."""
    ends = dict(places)
    for part in parts:
        for name, data in part.read():
            yield ends[name], data
            ends[name] += len(data)


def _mapped(
    parts: Sequence[Part], places: dict[str, int], size: int, cache: IndexCache
) -> np.ndarray | None:
    """The whole index as one mapped file. Workers open it by name, so that has its checksum."""
    path = cache.folder / f"{cache.key}-{digest([part.checksum.hex() for part in parts])}.whole"
    with contextlib.suppress(Unwritable, OSError):
        if not _holds(path, parts, places, size):
            with cache.lock():
                if not _holds(path, parts, places, size):
                    with cache.replacing(path) as write:
                        _write_whole(write, parts, places, size)
                    for old in set(cache.folder.glob(f"{cache.key}-*.whole")) - {path}:
                        with contextlib.suppress(OSError):
                            old.unlink()
        return np.asarray(np.memmap(path, np.uint8, "r", shape=(size,)))
    return None


def _holds(path: Path, parts: Sequence[Part], places: dict[str, int], size: int) -> bool:
    if not path.exists() or path.stat().st_size != size:
        return False
    with open(path, "rb") as stream:
        for offset, data in _laid_out(parts, places):
            stream.seek(offset)
            if stream.read(len(data)) != data:
                return False
    return True


def _write_whole(
    write: Callable[[bytes], None], parts: Sequence[Part], places: dict[str, int], size: int
) -> None:
    for name, end in zip(places, [*places.values(), size][1:], strict=True):
        offset = places[name]
        for key, data in itertools.chain.from_iterable(part.read() for part in parts):
            if key == name:
                write(data)
                offset += len(data)
        write(bytes(end - offset))
