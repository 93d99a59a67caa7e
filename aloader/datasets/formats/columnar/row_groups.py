"""A group of rows, decoded once into the cache, from where every worker maps it. Version 2.

    runs of rows, each an Arrow IPC stream | each run's last row and last byte | number of runs

Those numbers are little-endian int64, and count from the start. Decoding holds one run in memory.
"""

from __future__ import annotations

import bisect
import io
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from aloader.datasets.columns import parts_of
from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.gathering import Values

VERSION = 2
_RUN_BYTES = 16 << 20
_LARGE_GROUP = 128 << 20
_LARGE_ROW = 128 << 10


class _Sink(io.RawIOBase):
    """Takes pyarrow's buffers as they are, with no copy, and counts their bytes."""

    def __init__(self, out: BinaryIO) -> None:
        self._out, self.size = out, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._out.write(data)
        self.size += len(data)
        return len(data)


def write_runs(steps: Iterable[list[Any]], names: list[str], out: BinaryIO) -> None:
    """Each step has the next rows of every column."""
    arrow, sink, ends, rows = pyarrow(), _Sink(out), [], 0
    for batches_of_run in _runs(arrow.RecordBatch.from_arrays(step, names) for step in steps):
        run = arrow.Table.from_batches(batches_of_run).combine_chunks()
        for batch in run.to_batches():
            with arrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            rows += batch.num_rows
            ends += [rows, sink.size]
    out.write(np.array([*ends, len(ends) // 2], "<i8").tobytes())


class MappedGroup:
    """Holds a mapping until it is dropped, and no descriptor.

    A large group of large rows holds a descriptor instead, and maps a run only while reading it.
    That costs little beside such a row, and keeps the process small.
    """

    def __init__(self, path: str, values_of: Callable[[dict[str, Any]], dict[str, Values]]) -> None:
        """``values_of`` takes a run's arrays, by name."""
        self._values_of = values_of
        with open(path, "rb") as file:
            size = file.seek(-8, os.SEEK_END)
            count = int.from_bytes(file.read(8), "little")
            file.seek(size - 16 * count)
            ends = np.frombuffer(file.read(16 * count), "<i8")
            self._rows: list[int] = [0, *ends[::2].tolist()]
            self._offsets: list[int] = [0, *ends[1::2].tolist()]
            self._runs: list[dict[str, Values] | None] = [None] * count
            if size > max(_LARGE_GROUP, _LARGE_ROW * self._rows[-1]):
                self._data, self._descriptor = None, os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            else:
                with pyarrow().memory_map(path) as mapped:
                    self._data = mapped.read_buffer()

    def row(self, row: int) -> dict[str, Any]:
        run = bisect.bisect_right(self._rows, row) - 1
        row -= self._rows[run]
        return {name: each.get(row) for name, each in (self._runs[run] or self._open(run)).items()}

    def runs(self, rows: np.ndarray) -> Iterator[tuple[dict[str, Values], np.ndarray]]:
        """The runs that hold ``rows``, which are in order, each with its own numbers for them."""
        if len(self._runs) == 1:
            yield self._runs[0] or self._open(0), rows
            return
        for run, start, stop in parts_of(rows, self._rows):
            yield self._runs[run] or self._open(run), rows[start:stop] - self._rows[run]

    def _open(self, run: int) -> dict[str, Values]:
        arrow, data = pyarrow(), self._bytes(self._offsets[run], self._offsets[run + 1])
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        batch = arrow.ipc.open_stream(data, options=options).read_next_batch()
        values = self._values_of(dict(zip(batch.schema.names, batch.columns, strict=True)))
        if self._data is not None:
            self._runs[run] = values
        return values

    @property
    def stays_mapped(self) -> bool:
        return self._data is not None

    def _bytes(self, start: int, stop: int) -> Any:
        if self._data is not None:
            return self._data[start:stop]
        first = start - start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._descriptor, stop - first, access=mmap.ACCESS_READ, offset=first)
        return pyarrow().py_buffer(mapped)[start - first :]


def _runs(batches: Iterable[Any]) -> Iterator[list[Any]]:
    run, size = [], 0
    for batch in batches:
        run.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= _RUN_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run
