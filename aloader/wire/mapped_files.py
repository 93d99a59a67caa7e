"""Which file or shared memory an array lies in, so that a worker can open that and copy nothing."""

from __future__ import annotations

import bisect
import contextlib
import functools
import gc
import mmap
import os
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aloader.batch.layout import address_of
from aloader.wire import shared_objects

# Anything smaller is cheaper to copy than to open, unless it may be written to.
_WORTH_OPENING = 1 << 20


@dataclass(frozen=True)
class MappedFile:
    address: int
    size: int
    open: Callable[..., np.ndarray]
    """Gives the same bytes in another process."""
    arguments: tuple[Any, ...]
    shared: bool
    """Whether each process sees what the others write."""


class _Region(NamedTuple):
    """A line of ``/proc/self/maps``."""

    start: int
    stop: int
    permissions: str
    offset: int
    inode: int
    path: str


def bounds_of(array: np.ndarray) -> tuple[int, int]:
    """The addresses between which an array's bytes lie."""
    reach = [step * (count - 1) for step, count in zip(array.strides, array.shape, strict=True)]
    low = address_of(array) + sum(step for step in reach if step < 0)
    return low, low + sum(map(abs, reach)) + array.itemsize


class MappedFiles:
    def __init__(self) -> None:
        self._found: dict[int, MappedFile | None] = {}

    def behind(self, array: np.ndarray) -> MappedFile | None:
        """None unless another process can open the same bytes. One object for each mapping.

        Raises ``TypeError`` for memory that was made to be shared, and that none can open.
        """
        root: Any = array
        while getattr(root, "base", None) is not None and not isinstance(root.base, mmap.mmap):
            root = root.base
        if isinstance(root, np.ndarray) and root.base is None:
            return None
        is_memmap = isinstance(root, np.memmap) and root.mode != "c"
        if is_memmap and (file := self._once(id(root), _from_memmap, root)):
            return file
        if not self._regions:
            return self._by_owner(root, address_of(array))
        low, high = bounds_of(array)
        region = self._regions[bisect.bisect_left(self._regions, (low + 1,)) - 1]
        writes = "w" in region.permissions and "s" in region.permissions
        if not region.start <= low < high <= region.stop or "memfd:aloader" in region.path:
            return None
        if not writes and array.nbytes < _WORTH_OPENING:
            return None
        file = self._once(region.start, self._from_region, region)
        if file is None and writes and type(_buffer_of(root)) is mmap.mmap:
            raise TypeError(shared_objects.UNNAMED)
        return file

    def _once(
        self, key: int, find: Callable[[Any], MappedFile | None], place: Any
    ) -> MappedFile | None:
        if key not in self._found:
            self._found[key] = find(place)
        return self._found[key]

    @functools.cached_property
    def _regions(self) -> list[_Region]:
        """Linux's own account of the mapped files, which knows a tensor's too."""
        lines = (line.split(maxsplit=5) for line in _read("/proc/self/maps"))
        return [
            _Region(*_addresses(f[0]), f[1], int(f[2], 16), int(f[4]), f[5])
            for f in lines
            if len(f) == 6 and f[5].startswith("/")
        ]

    @functools.cached_property
    def _unchanged(self) -> set[int]:
        """The starts of the mappings that have no page of their own. This is slow to find."""
        found, start = set(), 0
        for line in _read("/proc/self/smaps"):
            if not (first := line.partition(" ")[0]).endswith(":"):
                start = _addresses(first)[0]
            elif line.split() == ["Anonymous:", "0", "kB"]:
                found.add(start)
        return found

    @functools.cached_property
    def _open_files(self) -> dict[tuple[int, str], str]:
        """By inode and path: a way to each open file, which also leads to one that is deleted."""
        found: dict[tuple[int, str], str] = {}
        folder = f"/proc/{os.getpid()}/fd"
        for link in (f"{folder}/{name}" for name in os.listdir(folder)):
            with contextlib.suppress(OSError):
                found.setdefault((os.stat(link).st_ino, os.readlink(link)), link)
        return found

    def _from_region(self, region: _Region) -> MappedFile | None:
        start, stop, permissions, offset, inode, path = region
        if "s" not in permissions and start not in self._unchanged:
            return None
        mode = "r" if "w" not in permissions else "r+" if "s" in permissions else "c"
        if mode == "r+" and path.endswith(" (deleted)"):
            path = self._open_files.get((inode, path), path)
        with contextlib.suppress(OSError):
            if (status := os.stat(path)).st_ino == inode and stat.S_ISREG(status.st_mode):
                return _file(start, min(stop - start, status.st_size - offset), path, offset, mode)
        return None

    @functools.cached_property
    def _owners(self) -> list[MappedFile]:
        """``multiprocessing``'s shared memory, where the system keeps no account of it."""
        kinds = shared_objects.owner_types()
        owners = [each for each in gc.get_objects() if type(each) in kinds] if kinds else []
        return [MappedFile(*found, True) for found in map(shared_objects.of_owner, owners) if found]

    def _by_owner(self, root: Any, address: int) -> MappedFile | None:
        if (named := shared_objects.of_tensor(root)) is not None:
            return self._once(named[0], lambda _: MappedFile(*named, True), None)
        file = next((f for f in self._owners if 0 <= address - f.address < f.size), None)
        if file is not None and not file.arguments:
            raise TypeError(shared_objects.UNNAMED)
        return file


def _buffer_of(root: Any) -> Any:
    buffer = getattr(root, "base", root)
    return buffer.obj if type(buffer) is memoryview else buffer


def _read(path: str) -> list[str]:
    try:
        return os.fsdecode(Path(path).read_bytes()).splitlines() if sys.platform == "linux" else []
    except OSError:
        return []


def _addresses(text: str) -> tuple[int, int]:
    start, _, stop = text.partition("-")
    return int(start, 16), int(stop, 16)


def _from_memmap(root: np.memmap[Any, Any]) -> MappedFile | None:
    with contextlib.suppress(OSError):
        if (
            root.filename is not None
            and os.path.getsize(root.filename) >= root.offset + root.nbytes
        ):
            mode = "r" if root.mode == "r" else "r+"
            return _file(address_of(root), root.nbytes, str(root.filename), root.offset, mode)
    return None


def _file(address: int, size: int, path: str, offset: int, mode: str) -> MappedFile:
    return MappedFile(address, size, _open_again, (path, mode, offset, size), mode == "r+")


def _open_again(path: str, mode: Any, offset: int, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, mode, offset, (size,))
