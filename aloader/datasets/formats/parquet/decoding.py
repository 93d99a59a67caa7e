"""Decoding a Parquet row group a few rows at a time, however far its values were packed.

A file can store a value once and repeat it in every row, so its own size says nothing about the
memory that its rows take.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.formats.columnar import reading
from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.reading import (
    Ranges,
    check_size,
    damage_named,
    without_dictionary,
)
from aloader.errors import DataError

_STEP_BYTES = 16 << 20
_STEP_ROWS = 1024
_SAFE_BYTES = 64 << 20
"""What one step may take at worst."""
_LARGE_VALUE = 64 << 10


class Stored(NamedTuple):
    """A file to open. ``buffer`` bytes of a column are read at a time, or with 0 a row group's."""

    read: Callable[[int, int], bytes]
    size: int
    footer: Any = None
    buffer: int = 0

    def open(self, as_dictionary: list[int] | None = None) -> Any:
        """pyarrow's reader, kept off pyarrow's threads, which a forked child doesn't have."""
        return pyarrow("pyarrow.parquet").ParquetFile(
            Ranges(self.read, self.size),
            metadata=self.footer,
            read_dictionary=as_dictionary,
            buffer_size=self.buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def decode(
    stored: Stored, group: int, names: Sequence[str], size: int, is_sure: bool, where: str
) -> Iterator[list[Any]]:
    """Arrays of those columns, with all the rows that the footer promises.

    The footer shows that they take ``size`` bytes or, unless ``is_sure``, at least that.
    """
    with damage_named(where, "Parquet"):
        check_size(size, where)
        reader = stored.open()
        count = stored.footer.row_group(group).num_rows
        step = most = _within(_STEP_BYTES * count // max(size, 1), count)
        if size > _SAFE_BYTES or not is_sure:
            leaves = [n for n, path in enumerate(reader.reader.column_paths) if path[0] in names]
            most = _within(_safe_step(stored, group, leaves, where), min(most, _STEP_ROWS))
            step = 1  # For values that nothing could bound.
        rows = taken = 0
        for batch in reader.iter_batches(step, [group], names, use_threads=False):
            # Otherwise each run in the cache would carry the whole dictionary.
            arrays = [without_dictionary(batch.column(name)) for name in names]
            size = sum(array.get_total_buffer_size() for array in arrays)
            rows, taken = rows + batch.num_rows, taken + size
            check_size(taken, where)
            step = _within(_STEP_BYTES * step // max(size, 1), min(4 * step, most))
            reader.reader.set_batch_size(step)
            yield arrays
        if rows != count:
            raise DataError(f"{where} has {rows:,} rows, but should have {count:,}")


def _safe_step(stored: Stored, group: int, leaves: list[int], where: str) -> int:
    """How many rows fit if each has the longest text of every dictionary. Checks their real sum."""
    described, longest = stored.footer.row_group(group), {}
    for leaf in leaves:
        chunk = described.column(leaf)
        if chunk.physical_type != "BYTE_ARRAY" or "DICTIONARY" not in "".join(chunk.encodings):
            continue
        size = chunk.total_uncompressed_size
        if size > max(_SAFE_BYTES, _LARGE_VALUE * chunk.num_values):
            return 1  # A look would hold more copies of a large page, and such rows are few.
        lengths, _ = next(_entries(stored, group, leaf, 1), (np.zeros(0), None))
        longest[leaf] = int(lengths.max(initial=0)) * chunk.num_values
    worst = sum(longest.values())
    if worst > reading.MAX_GROUP_BYTES:
        size = 0
        for leaf in longest:
            for lengths, used in _entries(stored, group, leaf, _STEP_ROWS):
                check_size(size := size + int(lengths[used].sum()), where)
    return int(_SAFE_BYTES * described.num_rows // max(worst, 1))


def _entries(stored: Stored, group: int, leaf: int, step: int) -> Iterator[tuple[Any, Any]]:
    """The lengths of the texts in a dictionary, with those that each ``step`` rows refer to."""
    arrow, lengths = pyarrow(), None
    for batch in stored.open([leaf]).reader.iter_batches(step, [group], [leaf], use_threads=False):
        array = batch.column(0)
        while not arrow.types.is_dictionary(array.type):
            if isinstance(array, arrow.ExtensionArray):
                array = array.storage
            elif arrow.types.is_nested(array.type):
                array = array.field(0) if arrow.types.is_struct(array.type) else array.values
            else:
                return  # Decimals can be stored as text is.
        if lengths is None:
            lengths = np.asarray(pyarrow("pyarrow.compute").binary_length(array.dictionary))
        elif len(lengths) != len(array.dictionary):
            return  # The writer gave up on the dictionary, and the rest is stored in full.
        yield lengths, np.asarray(array.indices.drop_null())


def _within(step: int, most: int) -> int:
    return max(1, min(step, most))
