"""A file object for a library that needs only a header of a long or remote file."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, TypeAlias

Read: TypeAlias = Callable[[int, int], bytes]
"""From an offset and a length to those bytes of a file."""


class FileParts(io.RawIOBase):
    """A file whose parts are read only when they are asked for."""

    def __init__(self, read: Read, length: int) -> None:
        self._read, self._length, self._at = read, length, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._length)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._length - self._at)
        data = self._read(self._at, count) if count > 0 else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
