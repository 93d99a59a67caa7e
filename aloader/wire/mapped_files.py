"""Which file an array is a mapping of, so that a worker can open it and nothing need be copied."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aloader.batch.layout import address_of

# Anything smaller is cheaper to copy than to look for.
_WORTH_A_SEARCH = 1 << 20


@dataclass(frozen=True)
class MappedFile:
    address: int
    size: int
    path: str
    offset: int
    mode: str


def bounds_of(array: np.ndarray) -> tuple[int, int]:
    """The addresses between which an array's bytes lie."""
    reach = [step * (count - 1) for step, count in zip(array.strides, array.shape, strict=True)]
    low = address_of(array) + sum(step for step in reach if step < 0)
    return low, low + sum(map(abs, reach)) + array.itemsize


class MappedFiles:
    def __init__(self) -> None:
        self._memmaps: dict[int, MappedFile | None] = {}

    def behind(self, array: np.ndarray) -> MappedFile | None:
        """None unless opening the file's path gives the same bytes. One object for each mapping."""
        root: Any = array
        while getattr(root, "base", None) is not None and not isinstance(root.base, mmap.mmap):
            root = root.base
        if isinstance(root, np.ndarray) and root.base is None:
            return None
        if isinstance(root, np.memmap) and root.mode != "c":
            if id(root) not in self._memmaps:
                self._memmaps[id(root)] = _from_memmap(root)
            return self._memmaps[id(root)]
        if array.nbytes < _WORTH_A_SEARCH or sys.platform != "linux":
            return None
        low, high = bounds_of(array)
        return next(
            (f for f in self._of_process if f.address <= low < high <= f.address + f.size), None
        )

    @functools.cached_property
    def _of_process(self) -> list[MappedFile]:
        """Linux's own account, which knows a tensor's file too, and whether a copy has changed."""
        found, fields = [], [""]
        with contextlib.suppress(OSError):
            for line in os.fsdecode(Path("/proc/self/smaps").read_bytes()).splitlines():
                if not line.partition(" ")[0].endswith(":"):
                    fields = line.split(maxsplit=5)
                elif line.split() == ["Anonymous:", "0", "kB"] and (file := _from_line(fields)):
                    found.append(file)
        return found


def _from_memmap(root: np.memmap[Any, Any]) -> MappedFile | None:
    with contextlib.suppress(OSError):
        if (
            root.filename is not None
            and os.path.getsize(root.filename) >= root.offset + root.nbytes
        ):
            mode = "r" if root.mode == "r" else "r+"
            return MappedFile(address_of(root), root.nbytes, str(root.filename), root.offset, mode)
    return None


def _from_line(fields: list[str]) -> MappedFile | None:
    with contextlib.suppress(OSError, ValueError):
        addresses, permissions, offset, _, inode, path = fields
        if path.startswith("/") and (status := os.stat(path)).st_ino == int(inode):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            size = min(stop - start, status.st_size - int(offset, 16))
            mode = "r" if "w" not in permissions else "r+" if "s" in permissions else "c"
            return MappedFile(start, size, path, int(offset, 16), mode)
    return None
