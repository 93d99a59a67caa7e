"""A Parquet row group, decoded once into the cache, from where every worker maps it. Version 1.

    runs of rows, each an Arrow IPC stream | each run's last row and last byte | number of runs

Those numbers are little-endian int64, and count from the start. Decoding holds one run in memory.
"""

from __future__ import annotations

import bisect
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from aloader.datasets.formats.parquet.arrow_values import Getter, getter, pyarrow

VERSION = 1
_RUN_BYTES = 16 << 20
_LARGE_GROUP = 128 << 20
_LARGE_ROW = 128 << 10


def write_runs(steps: Iterable[list[Any]], names: list[str], out: BinaryIO) -> None:
    """Each step has the next rows of every column."""
    arrow, ends, rows, size = pyarrow(), [], 0, 0
    for batches_of_run in _runs(arrow.RecordBatch.from_arrays(step, names) for step in steps):
        run = arrow.Table.from_batches(batches_of_run).combine_chunks()
        for batch in run.to_batches():
            sink = arrow.BufferOutputStream()
            with arrow.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            data = sink.getvalue()
            out.write(data)
            rows, size = rows + batch.num_rows, size + data.size
            ends += [rows, size]
    out.write(np.array([*ends, len(ends) // 2], "<i8").tobytes())


class MappedGroup:
    """Holds a mapping until it is dropped, and no descriptor.

    A large group of large rows holds a descriptor instead, and maps a run only while reading it.
    That costs little beside such a row, and keeps the process small.
    """

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            size = file.seek(-8, os.SEEK_END)
            count = int.from_bytes(file.read(8), "little")
            file.seek(size - 16 * count)
            ends = np.frombuffer(file.read(16 * count), "<i8")
            self._rows: list[int] = [0, *ends[::2].tolist()]
            self._offsets: list[int] = [0, *ends[1::2].tolist()]
            self._getters: list[list[tuple[str, Getter]] | None] = [None] * count
            if size > max(_LARGE_GROUP, _LARGE_ROW * self._rows[-1]):
                self._data, self._descriptor = None, os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            else:
                with pyarrow().memory_map(path) as mapped:
                    self._data = mapped.read_buffer()

    def row(self, row: int) -> dict[str, Any]:
        run = bisect.bisect_right(self._rows, row) - 1
        row -= self._rows[run]
        return {name: get(row) for name, get in self._getters[run] or self._open(run)}

    def extend(self, columns: dict[str, list[Any]], rows: list[int]) -> None:
        """Add the values of ``rows``, which are in order, to those ``columns`` that it has."""
        while rows:
            run = bisect.bisect_right(self._rows, rows[0]) - 1
            count, first = bisect.bisect_left(rows, self._rows[run + 1]), self._rows[run]
            places = [row - first for row in rows[:count]] if first else rows[:count]
            for name, get in self._getters[run] or self._open(run):
                if name in columns:
                    columns[name] += map(get, places)
            rows = rows[count:]

    def _open(self, run: int) -> list[tuple[str, Getter]]:
        arrow, data = pyarrow(), self._bytes(self._offsets[run], self._offsets[run + 1])
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        batch = arrow.ipc.open_stream(data, options=options).read_next_batch()
        getters = list(zip(batch.schema.names, map(getter, batch.columns), strict=True))
        if self._data is not None:
            self._getters[run] = getters
        return getters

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
