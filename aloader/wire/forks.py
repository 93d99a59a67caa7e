"""What a parent and its template say to each other, over a socket that can carry descriptors.

Each record is a kind and two numbers. Only the standard library is imported.
"""

from __future__ import annotations

import enum
import struct

RECORD = struct.Struct("<iii")
DESCRIPTORS = 4
"""A new worker's: its two pipes, its lifeline and the shared pickle."""


class Record(enum.IntEnum):
    FORK = 1
    """To the template, with the descriptors."""
    KILL = 2
    """To the template, with a worker's process id."""
    FIT = 3
    """From a fresh interpreter: it has the imports, and is now the template."""
    UNFIT = 4
    """From a fresh interpreter: it can't fork safely, and goes on as a worker."""
    FORKED = 5
    """The answer to ``FORK``: a process id, or else 0 and an ``errno``."""
    EXITED = 6
    """A worker has been reaped: its process id and exit code."""

    def of(self, pid: int = 0, code: int = 0) -> bytes:
        return RECORD.pack(self, pid, code)
