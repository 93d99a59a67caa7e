"""A Parquet row group, decoded once into the cache, from where every worker maps it. Version 1.

    runs of rows, each an Arrow IPC stream | each run's last row and last byte | number of runs

Those numbers are little-endian int64, and count from the start. Decoding holds one run in memory.
"""

from __future__ import annotations

import bisect
import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from aloader.datasets.formats.parquet.arrow_values import Getter, getter, pyarrow
from aloader.errors import DataError

VERSION = 1
MAX_GROUP_BYTES = 4 << 30
"""The chosen columns of one row group, decoded."""
_RUN_BYTES = 16 << 20
_STEP_ROWS = 1024


class _Ranges(io.RawIOBase):
    """A file for pyarrow, which reads only the ranges that it is asked for."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        size = left if size < 0 else min(size, left)
        self._at += size
        return self._read(self._at - size, size) if size else b""


def open_parquet(read: Callable[[int, int], bytes], size: int, footer: Any, buffer: int) -> Any:
    """pyarrow's reader, kept off pyarrow's threads, which a forked child doesn't have.

    It reads ``buffer`` bytes of a column at a time, or with 0 all that a row group has of it.
    """
    return pyarrow("pyarrow.parquet").ParquetFile(
        _Ranges(read, size),
        metadata=footer,
        buffer_size=buffer,
        pre_buffer=False,
        page_checksum_verification=True,
    )


@contextlib.contextmanager
def damage_named(where: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, MemoryError | ConnectionError) or getattr(error, "errno", None):
            raise  # A system error. pyarrow's own OSErrors, for bad data, have no errno.
        raise DataError(f"{where} can't be read as Parquet: {str(error).strip()}") from None


def decode(reader: Any, group: int, names: Sequence[str], where: str) -> Iterator[Any]:
    """Record batches of those columns, with all the rows that the footer promises."""
    with damage_named(where):
        stored = reader.metadata.row_group(group)
        leaves = [n for n, path in enumerate(reader.reader.column_paths) if path[0] in names]
        claimed = sum(stored.column(leaf).total_uncompressed_size for leaf in leaves)
        _check_size(claimed, where)
        step = max(1, min(_STEP_ROWS, _RUN_BYTES * stored.num_rows // max(claimed, 1)))
        rows = size = 0
        for batch in reader.iter_batches(step, [group], names, use_threads=False):
            # Otherwise each run would carry the whole dictionary.
            columns = [_without_dictionary(batch.column(name)) for name in names]
            batch = pyarrow().RecordBatch.from_arrays(columns, names)
            rows, size = rows + batch.num_rows, size + batch.nbytes
            _check_size(size, where)  # Repeated values take far more room than the footer says.
            yield batch
        if rows != stored.num_rows:
            raise DataError(f"{where} has {rows:,} rows, but should have {stored.num_rows:,}")


def write_runs(batches: Iterable[Any], out: BinaryIO) -> None:
    arrow, ends, rows, size = pyarrow(), [], 0, 0
    for batches_of_run in _runs(batches):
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
    """Holds a mapping until it is dropped, and no descriptor."""

    def __init__(self, path: str) -> None:
        with pyarrow().memory_map(path) as file:
            self._data = file.read_buffer()
        count = int.from_bytes(self._data[-8:].to_pybytes(), "little")
        ends = np.frombuffer(self._data[-8 - 16 * count : -8], "<i8")
        self._rows: list[int] = [0, *ends[::2].tolist()]
        self._offsets: list[int] = [0, *ends[1::2].tolist()]
        self._getters: list[list[tuple[str, Getter]] | None] = [None] * count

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
        arrow, data = pyarrow(), self._data[self._offsets[run] : self._offsets[run + 1]]
        options = arrow.ipc.IpcReadOptions(use_threads=False)
        batch = arrow.ipc.open_stream(data, options=options).read_next_batch()
        getters = list(zip(batch.schema.names, map(getter, batch.columns), strict=True))
        self._getters[run] = getters
        return getters


def _runs(batches: Iterable[Any]) -> Iterator[list[Any]]:
    run, size = [], 0
    for batch in batches:
        run.append(batch)
        if (size := size + batch.nbytes) >= _RUN_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _without_dictionary(array: Any) -> Any:
    return array.dictionary_decode() if pyarrow().types.is_dictionary(array.type) else array


def _check_size(size: int, where: str) -> None:
    if size > MAX_GROUP_BYTES:
        raise DataError(
            f"{where} is over {MAX_GROUP_BYTES:,} bytes when decoded. "
            "Choose fewer columns with columns=, or write the file with a smaller row_group_size."
        )
