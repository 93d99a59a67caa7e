"""A dataset of the documents in Megatron's ``.bin`` and ``.idx`` files."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from aloader.datasets.columns import Columns, Ragged
from aloader.datasets.formats import limits
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source, storage_for
from aloader.datasets.formats.columns import check_known
from aloader.datasets.formats.fingerprint import files_fingerprint
from aloader.datasets.formats.megatron.header import beside, check_size, stem_of
from aloader.datasets.formats.megatron.scan import MegatronScanner
from aloader.datasets.protocol import Fingerprint, Out
from aloader.errors import DataError
from aloader.storage import File, find_files

_FIELD = "input_ids"


class Megatron(IndexedFiles):
    """``{"input_ids": tokens}`` for each document, in the dtype that the ``.idx`` file states.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them. It may name either
            file of a pair or, for local files, the prefix that they share.
        **options: ``window``, ``progress``, ``cache_dir``, ``cache_size``, ``storage_options``.
    """

    _suffixes = frozenset({".bin", ".idx"})

    def __init__(self, source: Source | Found, **options: Unpack[FileOptions]) -> None:
        if not isinstance(source, Found):
            storage, wanted = storage_for(options), self._suffixes.__contains__
            source = Found(find_files(with_suffixes(source), storage, wanted), storage)
        pairs = [*_pairs(source.files)]
        # The index is made from the .idx files, which are ``_files``. Samples are read from these.
        self._data = [data for data, _ in pairs]
        indexes = Found([index for _, index in pairs], source.storage)
        super().__init__(indexes, MegatronScanner(), options)
        for (data, index), summary in zip(pairs, self._index.summaries, strict=True):
            check_size(data, index, summary.size)
        self._dtypes = [np.dtype(summary.facts["dtype"]) for summary in self._index.summaries]
        self._dtype = np.result_type(*set(self._dtypes))
        self._bounds, self._starts = self._index.arrays["bounds"], np.array(self._firsts)

    def _sample(self, number: int, row: int) -> Any:
        start, stop = self._index.of(number, "bounds")[row : row + 2].tolist()
        [tokens] = self._tokens(number, [start], [stop - start])
        return {_FIELD: tokens.astype(self._dtype)}

    def read_batch(self, indices: np.ndarray, out: Out) -> Columns:
        documents, _ = self._ranges(indices, 0, None)
        return Columns({_FIELD: Ragged.of(documents, np.empty(0, self._dtype), out)}, iter)

    def ranged_fields(self) -> dict[Any, np.dtype[Any] | None]:
        return {_FIELD: self._dtype}

    def read_ranges(
        self, name: Any, indices: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray]:
        return self._ranges(indices, starts, stops)

    def read_lengths(self, name: str) -> np.ndarray:
        check_known("name", [name], [_FIELD])
        files = range(len(self._files))
        return np.concatenate([np.diff(self._index.of(number, "bounds")) for number in files])

    def fingerprint(self) -> Fingerprint:
        sizes = [(each.samples, each.size) for each in self._index.summaries]
        return files_fingerprint(self._data, sizes)

    def _ranges(
        self, indices: np.ndarray, starts: Any, stops: np.ndarray | None
    ) -> tuple[list[np.ndarray], np.ndarray]:
        numbers = self._starts.searchsorted(indices, "right") - 1
        places = indices + numbers  # Each file has one more bound than documents.
        firsts = self._bounds[places]
        lengths = self._bounds[places + 1] - firsts
        ends = lengths if stops is None else np.minimum(stops, lengths)
        starts = np.minimum(starts, ends)
        offsets, counts = (firsts + starts).tolist(), (ends - starts).tolist()
        found: list[np.ndarray] = []
        for number, run in itertools.groupby(numbers.tolist()):
            span = slice(len(found), len(found) + len([*run]))
            found += self._tokens(number, offsets[span], counts[span])
        return found, lengths

    def _tokens(self, number: int, starts: list[int], counts: list[int]) -> list[np.ndarray]:
        file, dtype = self._data[number], self._dtypes[number]
        size = dtype.itemsize
        if max(counts) * size > limits.MAX_RECORD_BYTES:
            raise DataError(
                f"a document of {file.name!r} has {max(counts) * size:,} bytes, over the limit of "
                f"{limits.MAX_RECORD_BYTES:,}. Read the file in windows, with length="
            )
        read = file.read_many([n * size for n in starts], [n * size for n in counts])
        return [np.frombuffer(data, dtype) for data in read]

    def _offset(self, number: int, row: int) -> int:
        return int(self._index.of(number, "bounds").item(row)) * self._dtypes[number].itemsize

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

    def _save_index(self) -> list[str]:
        """The ``.idx`` files are that already."""
        return []


def with_suffixes(source: Any) -> Any:
    """Megatron's own arguments name a pair by its prefix."""
    if isinstance(source, (list, tuple)):
        return [*map(with_suffixes, source)]
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(os.fsdecode(source))
        if not os.path.lexists(path) and os.path.isfile(path + ".idx"):
            return path + ".idx"
    return source


def _pairs(files: list[File]) -> Iterator[tuple[File, File]]:
    """Each ``.bin`` with its ``.idx``, of which one or both were named."""
    indexes = {stem_of(file): file for file in files if file.suffix == ".idx"}
    named = {stem_of(file) for file in files if file.suffix != ".idx"}
    for file in files:
        if file.suffix != ".idx":
            yield file, indexes.get(stem_of(file)) or _other(file, ".idx")
        elif stem_of(file) not in named:
            yield _other(file, ".bin"), file


def _other(file: File, suffix: str) -> File:
    if (found := beside(file, suffix)) is None:
        advice = ". Read a flat file of tokens with length=, as Tokens" * (suffix == ".idx")
        raise DataError(f"{file.name!r} has no {stem_of(file) + suffix!r} beside it{advice}")
    return found
