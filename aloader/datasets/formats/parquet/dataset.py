"""A dataset of Parquet files, in which a block is a row group.

The first process to need a row group decodes its chosen columns into the cache, and all of them
map that. So it is fetched and decoded once, in whatever order its rows are read.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.formats.base import (
    FileOptions,
    Found,
    IndexedFiles,
    Source,
    Span,
    runs_of,
    storage_for,
)
from aloader.datasets.formats.columns import check_names, choose, repeated
from aloader.datasets.formats.parquet import decoding, row_groups
from aloader.datasets.formats.parquet.arrow_values import pyarrow
from aloader.datasets.formats.parquet.partitions import partition_values, table_files
from aloader.datasets.formats.parquet.row_groups import MappedGroup
from aloader.datasets.formats.parquet.scan import ParquetScanner, agree
from aloader.datasets.protocol import Out
from aloader.errors import DataError, summary
from aloader.storage import find_files

# A mapping keeps its disk space even after the cache has evicted the file.
_MAPPED_GROUPS = 1024
_MAPPED_BYTES = 256 << 20


class Parquet(IndexedFiles):
    """The rows of Parquet files, as the dicts that pyarrow's ``to_pylist`` gives.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them. Folders that are
            named ``key=value`` become columns.
        columns: The columns to keep, in this order. No others are read.
    """

    _suffixes = frozenset({".parquet", ".parq", ".pq"})
    _always_windowed = True

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        chosen = check_names("columns", columns)
        pyarrow()
        if not isinstance(source, Found):
            storage = storage_for(options)
            source = Found(find_files(source, storage, self._suffixes.__contains__), storage)
        source = source._replace(files=table_files(source.files))
        super().__init__(source, ParquetScanner(), options)
        self._partitions = partition_values(self._files)
        self._columns = self._choose(chosen)
        self._ends = self._index.arrays["ends"]
        # Map two windows, since a batch can span both, and more for orders that ignore windows.
        spare = min(_MAPPED_GROUPS, _MAPPED_BYTES * len(self._ends) // self._window_bytes())
        self._groups = _RecentCache(max(2 * (self.blocks().window or 1), spare))
        self._footers = _RecentCache(4)

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        ends, starts = self._ends.data, self._index.starts["ends"]
        at = bisect.bisect_right(ends, row, starts[number], starts[number + 1])
        group = at - starts[number]
        mapped = self._group(number, group)
        try:
            sample = mapped.row(row - ends[at - 1] if group else row)
        except (ValueError, OverflowError) as error:  # Such as bad UTF-8, or the year 10,000.
            where = f"{self._files[number].name!r}, row {row}"
            raise DataError(f"{where} has no Python value: {summary(error)}") from None
        if not self._partitions[number]:
            return sample
        sample = self._partitions[number] | sample
        return {name: sample[name] for name in self._columns}

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns:
        blocks = self._block_table
        order = indices.argsort()
        rising, columns = indices[order], {name: list[Any]() for name in self._columns}
        for block, start, stop in runs_of(blocks[:, 0].searchsorted(rising, "right")):
            _, number, group, _ = blocks[block].tolist()
            first = blocks.item(block - 1, 0) if block else 0
            self._group(number, group).extend(columns, (rising[start:stop] - first).tolist())
            for name, value in self._partitions[number].items():
                if name in columns:
                    columns[name] += [value] * (stop - len(columns[name]))
        back = order.argsort().tolist()
        return Columns({name: [*map(got.__getitem__, back)] for name, got in columns.items()})

    def _group(self, number: int, group: int) -> MappedGroup:
        at = self._index.starts["ends"][number] + group
        mapped: MappedGroup | None = self._groups.get(at)
        return mapped or self._groups.keep(at, self._map(number, group))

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

    def _spans(self, number: int) -> Iterator[Span]:
        """The offset is the row group's number, since its chosen columns aren't one range."""
        for group, end in enumerate(self._index.of(number, "ends").tolist()):
            yield Span(end, group, 0)

    def _fetch(self, number: int, offset: int, length: int) -> None:
        if self._index.starts["ends"][number] + offset in self._groups:
            return
        names, chosen = self._stored(number), set(self._columns)
        ranges = self._index.of(number, "ranges").reshape(-1, len(names), 2)[offset]
        ranges = ranges[[name in chosen for name in names]]
        for run in np.split(ranges, np.flatnonzero(ranges[1:, 0] != ranges[:-1, 1]) + 1):
            if len(run):
                self._files[number].read_ahead(int(run[0, 0]), int(run[-1, 1] - run[0, 0]))

    def _stored(self, number: int) -> list[str]:
        return [name for name, _ in self._index.summaries[number].facts["columns"]]

    def _choose(self, chosen: list[str] | None) -> list[str]:
        numbers = [number for number, each in enumerate(self._index.summaries) if each.samples]
        tables = [(self._files[n], [*self._stored(n), *self._partitions[n]]) for n in numbers]
        kinds: dict[str, list[tuple[Any, str]]] = {name: [] for name in choose(chosen, tables)}
        for number in numbers:
            file = self._files[number].name
            if (twice := repeated(n for n in self._stored(number) if n in kinds)) is not None:
                raise DataError(f"{file!r} has two columns {twice!r}. Choose others with columns=")
            for name, kind in self._index.summaries[number].facts["columns"]:
                if name not in kinds or any(kind == other for other, _ in kinds[name]):
                    continue
                for other, holder in kinds[name]:
                    if not agree(kind, other):
                        raise DataError(
                            f"column {name!r} holds {other} in {holder!r}, but {kind} in {file!r}. "
                            "Leave it out with columns=, or open the files separately."
                        )
                kinds[name].append((kind, file))
        return list(kinds)

    def _map(self, number: int, group: int) -> MappedGroup:
        stored = self._stored(number)
        # If only partitions are chosen, any column will do to count the rows.
        names = [name for name in self._columns if name in stored] or stored[:1]
        key = json.dumps([row_groups.VERSION, pyarrow().__version__, names]).encode()
        tag = f"group-{group}-{hashlib.sha256(key).hexdigest()[:32]}"
        make = functools.partial(row_groups.write_runs, self._decode(number, group, names), names)
        with self._files[number].derived(tag, make) as path:
            return MappedGroup(path)

    def _decode(self, number: int, group: int, names: list[str]) -> Iterator[list[Any]]:
        file, (_, size, facts) = self._files[number], self._index.summaries[number]
        where, read = f"{file.name!r}, row group {group},", functools.partial(self._read, number)
        stored = decoding.Stored(
            read, size, self._footers.get(number), 0 if file.remote else 1 << 20
        )
        if stored.footer is None:
            with decoding.damage_named(where):
                stored = stored._replace(footer=self._footers.keep(number, stored.open().metadata))
        sizes = dict(zip(self._stored(number), self._sizes(number)[group].tolist(), strict=True))
        is_sure = facts["guesses"].keys().isdisjoint(names)
        yield from decoding.decode(
            stored, group, names, sum(sizes[n] for n in names), is_sure, where
        )


class _RecentCache(dict[int, Any]):
    """A process's last few values. It has no lock, so a forked child can't inherit a held one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __reduce__(self) -> tuple[Any, ...]:
        return _RecentCache, (self._capacity,)

    def keep(self, key: int, value: Any) -> Any:
        self[key] = value
        for old in list(self)[: -self._capacity]:
            self.pop(old, None)
        return value
