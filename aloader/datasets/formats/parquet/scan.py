"""The scan of a Parquet file, which reads only its footer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.reading import damage_named
from aloader.datasets.formats.columnar.schema import schema_facts
from aloader.datasets.formats.numbers import Numbers
from aloader.datasets.formats.parquet.decoding import Stored
from aloader.datasets.formats.parquet.footer import Statistics, statistics
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File

_WIDTHS = {"INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
_NARROW = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}


@dataclasses.dataclass(frozen=True)
class ParquetScanner(Scanner):
    """``ends`` counts the rows up to the end of each row group. For each row group and each of
    the ``columns`` in the facts, ``ranges`` has where its bytes start and stop, and ``sizes`` how
    many they are when decoded. For the columns in ``guesses``, that is a lower bound, and the fact
    has a likelier sum. The other facts are ``schema_facts``."""

    name: ClassVar = "parquet"
    version: ClassVar = 3
    arrays: ClassVar = {"ends": "<i8", "ranges": "<i8", "sizes": "<i8"}

    def scan(self, file: File) -> Scan:
        size = file.content_size()
        with damage_named(repr(file.name), "Parquet"):
            reader = Stored(file.read, size).open()
            schema, footer = reader.schema_arrow, reader.metadata
            owners = [path[0] for path in reader.reader.column_paths]
            widths = [_width(footer.schema.column(leaf)) for leaf in range(len(owners))]
            trial, rows = _Trial(size, footer), 0
            stated, likely, unsure = statistics(file.read, size), Counter[str](), set()
            facts = schema_facts(schema)
            numbers = facts["numbers"]
            for number in range(footer.num_row_groups):
                stats = itertools.chain(next(stated, ()), itertools.repeat(Statistics()))
                ranges, sizes = dict.fromkeys(owners, (0, 0)), Counter[str]()
                if (group := footer.row_group(number)).num_rows:
                    trial.check(number)
                    chunks = [*map(group.column, range(len(owners)))]
                    ranges = _ranges(chunks, owners)
                    for leaf, (name, each) in enumerate(zip(owners, stats, strict=False)):
                        least, guess = _decoded_size(chunks[leaf], widths[leaf], each)
                        sizes[name] += least
                        likely[name] += guess or least
                        unsure.update([name] if guess else [])
                        if name in numbers:
                            look = functools.partial(_has_nulls, file, size, footer, number, leaf)
                            numbers[name] = _with(numbers[name], each, look)
                rows += group.num_rows
                arrays = {"ends": [rows], "ranges": [ranges[name] for name in schema.names]}
                yield Piece(0, arrays | {"sizes": [min(sizes[n], 2**56) for n in schema.names]})
        if footer.num_rows not in (0, rows):  # Some writers leave the total out.
            raise DataError(
                f"{file.name!r} is damaged: its footer counts {footer.num_rows:,} rows, "
                f"but {rows:,} in its row groups"
            )
        guesses = {name: likely[name] for name in schema.names if name in unsure}
        return Summary(rows, size, facts | {"guesses": guesses})


class _Trial:
    """pyarrow aborts the process if asked to describe a damaged column, but raises if asked to
    read it. It checks all of a row group's columns before it reads any data, and gets none here."""

    def __init__(self, size: int, footer: Any) -> None:
        self._reads: list[int] = []
        read = functools.partial(self._no_data, self._reads)
        self._reader = Stored(read, size, footer, 64).open().reader

    def check(self, group: int) -> None:
        self._reads.clear()
        try:
            self._reader.read_row_group(group, use_threads=False)
        except (pyarrow().ArrowException, OSError):
            if not self._reads:
                raise

    @staticmethod
    def _no_data(reads: list[int], offset: int, length: int) -> bytes:
        """Raising would be several times slower, since pyarrow formats the traceback."""
        reads.append(offset)
        return b""


def _with(numbers: Numbers, stated: Statistics, look: Callable[[], bool]) -> Numbers:
    """With one more row group. ``look`` reads it, to see whether it has nulls."""
    if numbers.dtype in ("int64", "uint64"):
        is_signed, ends = numbers.dtype == "int64", [numbers.least, numbers.greatest]
        for end in (stated.least, stated.greatest):
            ends += (
                [int.from_bytes(end, "little", signed=is_signed)] if end and len(end) == 8 else []
            )
        numbers = numbers._replace(least=min(ends), greatest=max(ends))
    if numbers.has_nulls or numbers.depth:
        return numbers
    if stated.nulls is None:  # For floats it is safe to assume some: they keep their dtype.
        return numbers._replace(has_nulls="float" in str(numbers.dtype) or look())
    return numbers._replace(has_nulls=stated.nulls > 0)


def _has_nulls(file: File, size: int, footer: Any, group: int, leaf: int) -> bool:
    if not footer.schema.column(leaf).max_definition_level:
        return False
    reader = Stored(file.read, size, footer, 1 << 20).open().reader
    batches = reader.iter_batches(1 << 16, [group], [leaf], use_threads=False)
    return any(batch.column(0).null_count for batch in batches)


def _width(leaf: Any) -> int:
    """The bytes that each decoded value takes, apart from its text."""
    return int(_NARROW.get(leaf.converted_type) or _WIDTHS.get(leaf.physical_type, leaf.length))


def _decoded_size(chunk: Any, width: int, stated: Statistics) -> tuple[int, int | None]:
    """At least so many bytes, and a guess if there may be more."""
    count = max(0, chunk.num_values)
    size = count * width if width > 0 else count // 8
    if chunk.physical_type != "BYTE_ARRAY":
        return size, None
    # Of text that is stored as differences, pyarrow counts only those.
    if stated.text_bytes is not None and "DELTA_BYTE_ARRAY" not in chunk.encodings:
        return size + max(0, stated.text_bytes), None
    size = max(size, chunk.total_uncompressed_size)
    if {*chunk.encodings} <= {"PLAIN", "RLE", "BIT_PACKED", "DELTA_LENGTH_BYTE_ARRAY"}:
        return size, None
    usual = (len(stated.least or b"") + len(stated.greatest or b"")) // 2
    return size, max(1, size, count * (width + usual))


def _ranges(chunks: list[Any], owners: list[str]) -> dict[str, tuple[int, int]]:
    """``owners`` names the column that each of the stored leaves is part of."""
    ranges: dict[str, tuple[int, int]] = {}
    for name, chunk in zip(owners, chunks, strict=True):
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        stop = start + chunk.total_compressed_size
        first, last = ranges.get(name, (start, stop))
        ranges[name] = min(first, start), max(last, stop)
    return ranges
