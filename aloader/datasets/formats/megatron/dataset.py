"""A dataset of the documents in Megatron's ``.bin`` and ``.idx`` files."""

from __future__ import annotations

import bisect
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from aloader.datasets.columns import Columns, Ragged
from aloader.datasets.folders.survey import Survey
from aloader.datasets.formats import limits
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source
from aloader.datasets.formats.columns import check_known
from aloader.datasets.formats.fingerprint import files_fingerprint
from aloader.datasets.formats.megatron.finding import pairs_in, with_suffixes
from aloader.datasets.formats.megatron.header import check_size
from aloader.datasets.formats.megatron.scan import MegatronScanner
from aloader.datasets.protocol import Fingerprint, Out
from aloader.errors import DataError
from aloader.storage import File

_FIELD = "input_ids"


class Megatron(IndexedFiles):
    """``{"input_ids": tokens}`` for each document, in the dtype that the ``.idx`` file states.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them. It may name either
            file of a pair or, for local files, the prefix that they share.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset()  # No extension alone makes a file one of a pair.

    def __init__(self, source: Source | Survey, **options: Unpack[FileOptions]) -> None:
        if not isinstance(source, Survey):
            source = Survey(with_suffixes(source), options)
        pairs = [*pairs_in(source)]
        # The index is made from the .idx files, which are ``_files``. Samples are read from these.
        self._data = [data for data, _ in pairs]
        indexes = Found([index for _, index in pairs], source.storage)
        super().__init__(indexes, MegatronScanner(), options)
        for (data, index), summary in zip(pairs, self._index.summaries, strict=True):
            check_size(data, index, summary.size)
        self._dtypes: list[np.dtype[Any]] = [
            np.dtype(summary.facts["dtype"]) for summary in self._index.summaries
        ]
        self._dtype = np.result_type(*set(self._dtypes))
        self._bounds = self._index.arrays["bounds"]

    def _sample(self, number: int, row: int) -> Any:
        return {_FIELD: self._whole([self._firsts[number] + row])[0].astype(self._dtype)}

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns:
        documents = self._whole(indices.tolist())
        return Columns({_FIELD: Ragged.of(documents, np.empty(0, self._dtype), out)}, iter)

    def ranged_fields(self) -> dict[Any, np.dtype[Any] | None]:
        return {_FIELD: self._dtype}

    def read_ranges(
        self, name: Any, ranges: Sequence[tuple[int, int, int]]
    ) -> tuple[list[np.ndarray], list[int]]:
        found: list[Any] = [None] * len(ranges)
        lengths, bound, by_file = [], self._bounds.item, defaultdict(list)
        for at, (index, start, stop) in enumerate(ranges):
            number = bisect.bisect_right(self._firsts, index) - 1
            first = bound(index + number)  # Each file has one more bound than documents.
            lengths.append(length := bound(index + number + 1) - first)
            stop, size = stop if stop < length else length, self._dtypes[number].itemsize
            start = start if start < stop else stop
            by_file[number].append((at, (first + start) * size, (stop - start) * size))
        for number, reads in by_file.items():
            (places, offsets, sizes), file = zip(*reads, strict=True), self._data[number]
            if max(sizes) > limits.MAX_RECORD_BYTES:
                raise DataError(
                    f"a document of {file.name!r} has {max(sizes):,} bytes, over the limit of "
                    f"{limits.MAX_RECORD_BYTES:,}. Read the file in windows, with length="
                )
            for at, data in zip(places, file.read_many(offsets, sizes), strict=True):
                found[at] = np.frombuffer(data, self._dtypes[number])
        return found, lengths

    def read_lengths(self, name: str) -> np.ndarray:
        check_known("name", [name], [_FIELD])
        files = range(len(self._files))
        return np.concatenate([np.diff(self._index.of(number, "bounds")) for number in files])

    def fingerprint(self) -> Fingerprint:
        sizes = [(each.samples, each.size) for each in self._index.summaries]
        return files_fingerprint(self._data, sizes)

    def _every_file(self) -> list[File]:
        return [*self._data, *self._files]

    def _whole(self, indices: list[int]) -> list[np.ndarray]:
        return self.read_ranges(_FIELD, [(index, 0, sys.maxsize) for index in indices])[0]

    def _offset(self, number: int, row: int) -> int:
        return int(self._index.of(number, "bounds").item(row) * self._dtypes[number].itemsize)

    def _spans(self, number: int) -> Iterator[Any]:
        *spans, last = super()._spans(number)
        whole = last._replace(offset=0, length=last.offset + last.length)
        return iter([whole] if self._data[number].compression else [*spans, last])

    def _settings(self) -> Any:
        return [(file.name, file.size, str(file.version)) for file in self._data]

    def _is_dear(self) -> bool:
        return any(file.remote or file.compression for file in self._data)

    def _fetch(self, number: int, offset: int, length: int) -> None:
        self._data[number].read_ahead(offset, length)
