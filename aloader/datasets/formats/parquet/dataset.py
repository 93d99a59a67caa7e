"""A dataset of Parquet files, in which a block is a row group."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.columnar.dataset import ColumnarFiles, RecentCache
from aloader.datasets.formats.columnar.reading import damage_named
from aloader.datasets.formats.numbers import Nulls
from aloader.datasets.formats.parquet import decoding
from aloader.datasets.formats.parquet.partitions import partition_values, table_files
from aloader.datasets.formats.parquet.scan import ParquetScanner
from aloader.media.decoding import Decode
from aloader.storage import File


class Parquet(ColumnarFiles):
    """The rows of Parquet files, as dicts of Python's values. Batches keep the stored dtypes.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them. Folders that are
            named ``key=value`` become columns.
        columns: The columns to keep, in this order. No others are read.
        nulls: For some columns of numbers, what a null becomes in place of NaN: a number, or None.
        decode: Decode Hugging Face's media columns. An ``aloader.Image`` or ``aloader.Audio`` says
            how. A dict of those and ``aloader.Mask`` names the columns, which may be plain bytes.
        size: An int or (height, width), to scale and crop images to, as ``ImageFolder`` does.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".parquet", ".parq", ".pq"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        nulls: Nulls | None = None,
        decode: Decode = True,
        size: int | tuple[int, int] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._footers = RecentCache(4)
        super().__init__(source, ParquetScanner(), columns, nulls, decode, size, options)

    def _table_files(self, files: list[File]) -> list[File]:
        return table_files(files)

    def _partition_values(self) -> list[dict[str, Any]]:
        return partition_values(self._files)

    def _group_name(self, number: int, group: int) -> str:
        return f"row group {group}"

    def _window_bytes(self) -> int:
        """The chosen columns, decoded."""
        size, chosen = 0, set(self._columns)
        for number, each in enumerate(self._index.summaries):
            if each.samples:
                names, guesses = self._stored(number), each.facts["guesses"]
                sums = zip(names, self._sizes(number).sum(0).tolist(), strict=True)
                size += sum(guesses.get(name, total) for name, total in sums if name in chosen)
        return max(size, 1)

    def _sizes(self, number: int) -> np.ndarray:
        return self._index.of(number, "sizes").reshape(-1, len(self._stored(number)))

    def _fetch(self, number: int, offset: int, length: int) -> None:
        names, chosen = self._stored(number), set(self._columns)
        ranges = self._index.of(number, "ranges").reshape(-1, len(names), 2)[offset]
        ranges = ranges[[name in chosen for name in names]]
        for run in np.split(ranges, np.flatnonzero(ranges[1:, 0] != ranges[:-1, 1]) + 1):
            if len(run):
                self._files[number].read_ahead(int(run[0, 0]), int(run[-1, 1] - run[0, 0]))

    def _arrays(self, number: int, group: int, names: list[str], where: str) -> Iterator[list[Any]]:
        file, (_, size, facts) = self._files[number], self._index.summaries[number]
        read = functools.partial(self._read, number)
        stored = decoding.Stored(
            read, size, self._footers.get(number), 0 if file.remote else 1 << 20
        )
        if stored.footer is None:
            with damage_named(where, "Parquet"):
                stored = stored._replace(footer=self._footers.keep(number, stored.open().metadata))
        sizes = dict(zip(self._stored(number), self._sizes(number)[group].tolist(), strict=True))
        is_sure = facts["guesses"].keys().isdisjoint(names)
        size = sum(sizes[name] for name in names)
        return decoding.decode(stored, group, names, size, is_sure, where)
