"""A dataset of files whose rows are stored in groups, by column. A block is a group.

The first process to need a group decodes its chosen columns into the cache, and all of them map
that. So it is fetched and decoded once, in whatever order its rows are read.
"""

from __future__ import annotations

import abc
import bisect
import copy
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from aloader import context
from aloader.datasets.columns import Column, Columns, parts_of
from aloader.datasets.formats.base import (
    FileOptions,
    Found,
    IndexedFiles,
    Source,
    Span,
    found_in,
)
from aloader.datasets.formats.column_values import python_values, whole_column, whole_lengths
from aloader.datasets.formats.columnar import row_groups
from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.features import class_names, main_classes, media_kinds
from aloader.datasets.formats.columnar.gathering import BatchRows, Reading, Values
from aloader.datasets.formats.columnar.media import MediaColumns, lengths_of_clips
from aloader.datasets.formats.columnar.row_groups import MappedGroup
from aloader.datasets.formats.columnar.schema import agree
from aloader.datasets.formats.columns import check_known, check_names, choose, repeated
from aloader.datasets.formats.numbers import Nulls, Numbers, check_nulls, plan_for
from aloader.datasets.index.scanner import Scanner
from aloader.datasets.protocol import Out
from aloader.errors import DataError, summary
from aloader.media.decoding import RATE, Decode, Decoding
from aloader.media.specs import Audio, Image, Mask
from aloader.storage import File

# A mapping keeps its disk space even after the cache has evicted the file.
_MAPPED_GROUPS = 4096
_MAPPED_BYTES = 256 << 20


class ColumnarFiles(IndexedFiles):
    """Its scanner's facts include ``schema_facts``, and its array ``ends`` counts the rows up to
    the end of each group."""

    _always_windowed = True
    decoding: Decoding | None
    classes: list[str]
    """Only if a column is Hugging Face's ``ClassLabel``: the names of its values."""

    def __init__(
        self,
        source: Source | Found,
        scanner: Scanner,
        columns: Iterable[str] | None,
        nulls: Nulls | None,
        decode: Decode,
        size: int | tuple[int, int] | None,
        options: FileOptions,
    ) -> None:
        chosen, nulls = check_names("columns", columns), check_nulls(nulls)
        decoding = Decoding.of(decode, size)
        pyarrow()
        source = found_in(source, self._suffixes, options)
        super().__init__(source._replace(files=self._table_files(source.files)), scanner, options)
        self._partitions = self._partition_values()
        self._columns = self._choose(chosen)
        check_known("nulls", nulls, self._columns)
        plans = {name: plan_for(name, self._numbers(name), nulls) for name in self._columns}
        self._reading = Reading(plans, {name for name in nulls if nulls[name] is None})
        self._block_ends = [0, *self._block_table[:, 0].tolist()]
        # Map two windows, since a batch can span both, and more for orders that ignore windows.
        spare = min(_MAPPED_GROUPS, _MAPPED_BYTES * len(self._block_table) // self._window_bytes())
        self._groups = RecentCache(max(2 * (self.blocks().window or 1), spare))
        pairs = zip(self._files, self._index.summaries, strict=True)
        features = [(file.name, each.facts["features"]) for file, each in pairs if each.samples]
        self.class_names = class_names(features, self._columns)
        if (classes := main_classes(self.class_names)) is not None:
            self.classes = classes
        self._media = MediaColumns(media_kinds(features, self._columns), self._columns)
        is_asked = size is not None or isinstance(decode, Image | Mask | Audio)
        self.decoding = self._media.checked(decoding, is_asked, ValueError)

    def _table_files(self, files: list[File]) -> list[File]:
        """Those of the files that hold the table's rows."""
        return files

    def _partition_values(self) -> list[dict[str, Any]]:
        """For each file, the columns that it doesn't store, since all its rows have one value."""
        return [{}] * len(self._files)

    @abc.abstractmethod
    def _arrays(self, number: int, group: int, names: list[str], where: str) -> Iterator[list[Any]]:
        """Those columns of a group, some rows at a time, as Arrow arrays with no dictionary."""

    @abc.abstractmethod
    def _group_name(self, number: int, group: int) -> str:
        """What errors call it."""

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another ``decode``."""
        other = copy.copy(self)
        other.decoding = self._media.checked(
            Decoding.of(spec), not isinstance(spec, bool), TypeError
        )
        return other

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        index = self._firsts[number] + row
        block = bisect.bisect_right(self._block_ends, index) - 1
        mapped = self._block(block)
        try:
            sample = mapped.row(index - self._block_ends[block])
        except (ValueError, OverflowError) as error:  # Such as bad UTF-8, or the year 10,000.
            raise self._no_value(number, f"row {row}", error) from None
        if self.decoding is None:
            return sample
        try:
            return self._media.sample(self.decoding, sample)
        except DataError as error:
            raise DataError(
                f"{self._files[number].name!r}, row {row}: {error}"
            ) from error.__cause__

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        if self.decoding is None:
            return self._stored_batch(indices, out)
        stored = self._stored_batch(indices, out) if self.decoding.fills_rows else None
        return None if stored is None else self._media.batch(self.decoding, stored, out)

    def _stored_batch(self, indices: np.ndarray, out: Out) -> Columns | None:
        order = indices.argsort()
        rising, runs, rows = indices[order], [], []
        needed = [*parts_of(rising, self._block_ends)]
        mapped = {block: self._block(block) for block, _, _ in _in_own_order(needed)}
        for block, start, stop in needed:
            if not mapped[block].stays_mapped:
                return None  # Together, its rows would have all their runs mapped at once.
            for values, found in mapped[block].runs(rising[start:stop] - self._block_ends[block]):
                runs.append(values)
                rows.append(found)
        gather = BatchRows(rows, order).gather
        columns = {name: gather([run[name] for run in runs], out) for name in self._columns}
        return Columns(columns, python_values)

    def read_column(self, name: str) -> np.ndarray | None:
        is_decoded = name in self._media.decoded_by(self.decoding)
        if name not in self._columns and isinstance(name, str):
            is_decoded = bool(self._media.clip_spec(self.decoding, name.removesuffix(RATE)))
        return None if is_decoded else whole_column(self._pieces(name), len(self))

    def read_lengths(self, name: str) -> np.ndarray | None:
        if spec := self._media.clip_spec(self.decoding, name):
            return lengths_of_clips(spec, name, self._pieces(name))
        is_decoded = name in self._media.decoded_by(self.decoding)
        return None if is_decoded else whole_lengths(name, self._pieces(name), len(self))

    def _pieces(self, name: str) -> Iterator[Column]:
        """Straight from the files, so that the cache keeps the row groups that it has."""
        check_known("name", [name], self._columns)
        first = 0
        for end, number, group, _ in self._block_table.tolist():
            if name not in self._stored(number):
                yield _all_of(
                    self._reading.constant(name, self._partitions[number][name]), end - first
                )
            else:
                for (array,) in self._decode(number, group, [name]):
                    try:
                        yield _all_of(self._reading.values(name, array), len(array))
                    except (ValueError, OverflowError) as error:
                        where = f"{self._group_name(number, group)},"
                        raise self._no_value(number, where, error) from None
            first = end

    def _no_value(self, number: int, where: str, error: Exception) -> DataError:
        name = self._files[number].name
        return DataError(f"{name!r}, {where} has no Python value: {summary(error)}")

    def _numbers(self, name: str) -> list[tuple[str, Any]]:
        found = []
        for number, (samples, _, facts) in enumerate(self._index.summaries):
            numbers, partitions = facts["numbers"].get(name), self._partitions[number]
            if name in partitions and name not in self._stored(number):
                if (value := partitions[name]) is None:
                    numbers = Numbers(None, has_nulls=True)
                elif isinstance(value, int):
                    numbers = Numbers("int64", False, value, value)
            found += [(self._files[number].name, numbers)] if samples else []
        return found

    def _block(self, block: int) -> MappedGroup:
        mapped: MappedGroup | None = self._groups.get(block)
        return mapped or self._groups.keep(
            block, self._map(*self._block_table[block, 1:3].tolist())
        )

    def _settings(self) -> Any:
        decoding = [self.decoding.key] if self.decoding else []
        return repr([self._reading.plans, sorted(self._reading.as_stored), *decoding])

    def _spans(self, number: int) -> Iterator[Span]:
        """The offset is the group's number, since its chosen columns aren't one range."""
        for group, end in enumerate(self._index.of(number, "ends").tolist()):
            yield Span(end, group, 0)

    def read_ahead(self, numbers: Sequence[int]) -> None:
        super().read_ahead([block for block in numbers if block not in self._groups])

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
        plans = [self._reading.plans.get(name) for name in names]
        key = json.dumps([row_groups.VERSION, pyarrow().__version__, names, plans], default=str)
        tag = f"group-{group}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        make = functools.partial(row_groups.write_runs, self._decode(number, group, names), names)
        with self._files[number].derived(tag, make) as path:
            return MappedGroup(path, functools.partial(self._reading.run, self._partitions[number]))

    def _decode(self, number: int, group: int, names: list[str]) -> Iterator[list[Any]]:
        where = f"{self._files[number].name!r}, {self._group_name(number, group)},"
        for arrays in self._arrays(number, group, names, where):
            yield [
                self._reading.conformed(*pair, where) for pair in zip(names, arrays, strict=True)
            ]


def _in_own_order(needed: list[Any]) -> list[Any]:
    """Workers need the same row groups at the same time. From one end, all but one would wait."""
    cursor = context.cursor.get()
    start = len(needed) * cursor.worker.id // max(cursor.worker.num_workers, 1) if cursor else 0
    return needed[start:] + needed[:start]


def _all_of(values: Values, count: int) -> Column:
    if values.view is None:
        return [*map(values.get, range(count))]
    return values.view[:count] if isinstance(values.view, np.ndarray) else values.view


class RecentCache(dict[int, Any]):
    """A process's last few values. It has no lock, so a forked child can't inherit a held one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentCache, (self._capacity,)

    def keep(self, key: int, value: Any) -> Any:
        self[key] = value
        for old in list(self)[: -self._capacity]:
            self.pop(old, None)
        return value
