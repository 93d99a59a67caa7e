"""A long list of byte strings, held as two flat arrays.

Workers share a dataset's NumPy arrays, whereas each would get its own copy of a list.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np


class PackedStrings:
    """A read-only sequence of byte strings."""

    def __init__(self, strings: Sequence[bytes]) -> None:
        self._bytes = np.frombuffer(b"".join(strings), np.uint8)
        self._ends = np.fromiter(map(len, strings), np.int64, len(strings)).cumsum()

    def __len__(self) -> int:
        return len(self._ends)

    def checksum(self) -> int:
        return zlib.crc32(self._bytes.data)

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        start = self._ends.item(index - 1) if index else 0
        return self._bytes[start : self._ends.item(index)].tobytes()
