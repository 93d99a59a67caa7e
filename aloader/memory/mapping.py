"""A mapping of shared memory that lasts exactly as long as something refers to it.

``mmap.mmap`` is not used: it holds a descriptor for as long as it lives, and a loader may have
hundreds of slabs under a limit of 256 descriptors.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


class Segment:
    """Mapped shared memory, and the name by which another process can map it too.

    Every array from ``view`` refers to the segment, so nothing can unmap memory under an array.
    """

    def __init__(self, address: int, size: int, unmap: Callable[[], object]) -> None:
        self._unmap = unmap
        self.address = address
        self.size = size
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

    def unmap(self) -> None:
        """At once, where nothing will touch it again."""
        unmap, self._unmap = self._unmap, int
        unmap()

    def __del__(self) -> None:
        self._unmap()
