"""The index of a dataset: what the scans of its files found, as flat arrays."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence

import numpy as np

from aloader.data.index_part import Part, dtypes_of, write_part
from aloader.data.scanner import Scanner
from aloader.data.storage import File, Storage


class Index:
    """Each of the scanner's arrays, with the items of all files end to end.

    File ``n`` has ``arrays[name][starts[name][n] : starts[name][n + 1]]``, exactly as its scan
    gave them. On a hot path, ``arrays[name].item(starts[name][n] + i)`` is the fast way to one.
    """

    def __init__(self, scanner: Scanner, parts: Sequence[Part]) -> None:
        self.summaries = [part.summary for part in parts]
        self.arrays: dict[str, np.ndarray] = {}
        self.starts: dict[str, list[int]] = {}
        for name, dtype in dtypes_of(scanner).items():
            each = [b"".join(data for key, data in part.read() if key == name) for part in parts]
            self.arrays[name] = np.frombuffer(b"".join(each), dtype)
            self.starts[name] = [0, *itertools.accumulate(len(e) // dtype.itemsize for e in each)]

    def of(self, number: int, name: str) -> np.ndarray:
        """One file's items of an array."""
        starts = self.starts[name]
        return self.arrays[name][starts[number] : starts[number + 1]]


def open_index(files: Sequence[File], scanner: Scanner, storage: Storage, progress: bool) -> Index:
    parts = []
    for file in files:
        out = io.BytesIO()
        write_part(out.write, scanner, scanner.scan(file), {})
        parts.append(Part.check(out.getvalue(), scanner))
    return Index(scanner, parts)
