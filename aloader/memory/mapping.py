"""A mapping of shared memory that lasts exactly as long as something refers to it.

``mmap.mmap`` is not used: it holds a descriptor for as long as it lives, and a loader may have
hundreds of slabs under a limit of 256 descriptors.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

import numpy as np


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    libc.mmap.restype = pointer
    libc.munmap.argtypes = [pointer, size]
    return libc


class Segment:
    """Mapped shared memory, and the name by which another process can map it too.

    Every array from ``view`` refers to the segment, so nothing can unmap memory under an array.
    """

    _unmap: Callable[[int, int], object] | None = None

    def __init__(self, descriptor: int, size: int, *, private: bool = False) -> None:
        """Map ``descriptor``, which stays the caller's. A private mapping is copy-on-write."""
        # One call that fills the page tables is far cheaper than a fault for each page.
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self.address: int = address
        self.size = size
        self._unmap = _libc().munmap
        self.name: str | None = None
        self._withdraw: Callable[[], object] | None = None
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }

    def view(self) -> np.ndarray:
        """A new byte array over the segment. It lives until the last array made from it dies."""
        return np.asarray(self)

    def publish(self, name: str, withdraw: Callable[[], object]) -> None:
        """Record the segment's name, and how to give it up."""
        self.name, self._withdraw = name, withdraw

    def withdraw(self) -> None:
        """Give up the name and whatever keeps it valid. The memory stays mapped."""
        withdraw, self._withdraw, self.name = self._withdraw, None, None
        if withdraw is not None:
            withdraw()

    def __del__(self) -> None:
        if self._unmap is not None:
            self._unmap(self.address, self.size)
