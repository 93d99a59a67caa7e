"""From a Megatron ``.idx`` file to where each document starts in its ``.bin``."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from aloader.datasets.formats.megatron.header import IdxHeader
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File

_STEP = 1 << 18


@dataclass(frozen=True)
class MegatronScanner(Scanner):
    """``bounds`` are 0, and then the number of tokens up to the end of each document."""

    name = "megatron"
    version = 1
    arrays = MappingProxyType({"bounds": "<i8"})

    def scan(self, file: File) -> Scan:
        header, documents, tokens = IdxHeader.of(file), 0, 0
        runs, first, bounds = _sequence_bounds(header), 0, np.zeros(1, np.int64)
        yield Piece(0, {"bounds": bounds})
        for marks in _marks(header):
            documents += len(marks)
            while len(marks):
                if not (count := marks.searchsorted(first + len(bounds))):
                    first, bounds = next(runs)
                    continue
                ends, marks = bounds[marks[:count] - first], marks[count:]
                tokens = ends.item(-1)
                yield Piece(file.size * first // max(header.sequences, 1), {"bounds": ends})
        return Summary(documents, tokens * header.dtype.itemsize, {"dtype": header.dtype.str})


def _sequence_bounds(header: IdxHeader) -> Iterator[tuple[int, np.ndarray]]:
    """For runs of sequences: the first one's number, and the tokens before and after each."""
    tokens = 0
    for start in range(0, header.sequences, _STEP):
        stop = min(start + _STEP, header.sequences)
        lengths = header.read_lengths(start, stop)
        bounds = np.append(0, lengths.cumsum(dtype=np.int64)) + tokens
        offsets = header.read_offsets(start, stop)
        if (wrong := (lengths < 0) | (offsets != bounds[:-1] * header.dtype.itemsize)).any():
            raise DataError(
                f"can't read {header.file.name!r}: the length and offset of sequence "
                f"{start + wrong.argmax():,} don't follow from those before it. It is damaged"
            )
        tokens = bounds.item(-1)
        yield start, bounds


def _marks(header: IdxHeader) -> Iterator[np.ndarray]:
    """The number of sequences up to the end of each document. No sequence is left out."""
    last = 0
    for start in range(0, header.marks, _STEP):
        marks = header.read_marks(start, min(start + _STEP, header.marks))
        falls = (marks[1:] < marks[:-1]).any() or marks[0] < last
        if falls or marks[-1] > header.sequences or (not start and marks[0]):
            raise DataError(f"can't read {header.file.name!r}: its list of documents is damaged")
        last = marks.item(-1)
        yield marks if start else marks[1:]
    if header.marks < 2:  # Its writer ended no document, so each sequence is one, as in training.
        for start in range(0, header.sequences, _STEP):
            yield np.arange(start, min(start + _STEP, header.sequences)) + 1
    elif last < header.sequences:
        yield np.array([header.sequences])
