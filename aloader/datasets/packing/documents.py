"""Reading pieces of documents from the datasets that lie beneath selections and joins."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.dataset import Dataset
from aloader.datasets.packing.plan import DOCUMENT, LENGTH, PLACE, START, STOP
from aloader.datasets.protocol import Indexed, Out, reads_as_stored
from aloader.datasets.reading import read_samples
from aloader.datasets.views.concat import Concat
from aloader.datasets.views.selection import Selection
from aloader.errors import DataError

ROW = 5
"""The column after those that the plan gives for a piece: its row in the batch."""


class PackedField(NamedTuple):
    name: Any
    """None where the samples are sequences themselves."""
    padding: np.ndarray
    """A row of it, which has the field's dtype and later axes."""


def _beneath(dataset: Indexed) -> Indexed:
    return dataset._beneath("pack") if isinstance(dataset, Dataset) else dataset


def leaves_of(dataset: Indexed) -> list[Indexed]:
    if type(dataset := _beneath(dataset)) in (Selection, Concat):
        return [leaf for inner in dataset._inners for leaf in leaves_of(inner)]
    return [dataset]


def places_of(dataset: Indexed, indices: np.ndarray) -> np.ndarray:
    """Where those samples are among all that ``leaves_of`` have, end to end."""
    if type(dataset := _beneath(dataset)) is Selection:
        return places_of(dataset._inner, dataset._picks(indices))
    if type(dataset) is not Concat:
        return indices
    places, firsts = np.empty_like(indices), dataset._firsts
    numbers = np.searchsorted(firsts, indices, "right") - 1
    sizes = [sum(map(len, leaves_of(part))) for part in dataset._inners]
    for number in np.unique(numbers).tolist():
        mine, part = numbers == number, dataset._inners[number]
        places[mine] = sum(sizes[:number]) + places_of(part, indices[mine] - firsts[number])
    return places


def as_sequence(value: Any) -> np.ndarray | None:
    """None unless it is a list or an array of numbers."""
    try:
        array = None if isinstance(value, (str, bytes, Mapping)) else np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array is not None and array.ndim and array.dtype.kind in "biuf" else None


class Documents:
    def __init__(self, dataset: Indexed, fields: Sequence[PackedField], chosen: bool) -> None:
        """``chosen`` is whether the user named the fields, so that any others are left out."""
        self._leaves, self._fields, self._chosen = leaves_of(dataset), fields, chosen
        self._firsts = np.array([0, *itertools.accumulate(map(len, self._leaves))])
        self._by_range = [*map(self._has_ranges, self._leaves)]

    def read(self, pieces: np.ndarray, out: Out) -> list[list[np.ndarray]]:
        """For each field, its part of each piece. They may be views of the stored data."""
        if len(self._leaves) == 1:
            return self._from_leaf(0, pieces, pieces[:, PLACE], out)
        numbers = self._firsts.searchsorted(pieces[:, PLACE], "right") - 1
        found: list[list[Any]] = [[None] * len(pieces) for _ in self._fields]
        for number in sorted(set(numbers.tolist())):
            mine = np.flatnonzero(numbers == number)
            indices = pieces[mine, PLACE] - self._firsts[number]
            read = self._from_leaf(number, pieces[mine], indices, out)
            for column, values in zip(found, read, strict=True):
                for at, value in zip(mine.tolist(), values, strict=True):
                    column[at] = value
        return found

    def _from_leaf(
        self, number: int, pieces: np.ndarray, indices: np.ndarray, out: Out
    ) -> list[list[np.ndarray]]:
        leaf, found = self._leaves[number], []
        if not self._by_range[number]:
            return self._from_samples(leaf, pieces, indices, out)
        for field in self._fields:
            ranges, lengths = leaf.read_ranges(
                field.name, indices, pieces[:, START], pieces[:, STOP]
            )
            if lengths.tolist() != pieces[:, LENGTH].tolist():
                at = (lengths != pieces[:, LENGTH]).argmax()
                raise self._other_length(field, pieces[at], lengths[at])
            found.append(ranges)
        return found

    def _has_ranges(self, leaf: Indexed) -> bool:
        """If its fields don't fit, reading its samples tells how."""
        dtypes = leaf.ranged_fields() if reads_as_stored(leaf, "read_ranges") else None
        if dtypes is None or not self._are_ours(dtypes):
            return False
        found = ((dtypes[name], like) for name, like in self._fields)
        return all(d is not None and np.can_cast(d, to.dtype) and to.ndim == 1 for d, to in found)

    def _are_ours(self, names: Iterable[Any]) -> bool:
        has, wanted = set(names), {field.name for field in self._fields}
        return has == wanted or (self._chosen and has > wanted)

    def _from_samples(
        self, leaf: Indexed, pieces: np.ndarray, indices: np.ndarray, out: Out
    ) -> list[list[np.ndarray]]:
        samples = read_samples(leaf, indices.copy(), out._apart(pieces[:, ROW].tolist()))
        if type(samples) is Columns:  # Their values stay arrays.
            names, rows = samples.columns.keys(), zip(*samples.columns.values(), strict=True)
            samples = [dict(zip(names, row, strict=True)) for row in rows]
        found: list[list[np.ndarray]] = [[] for _ in self._fields]
        for piece, sample in zip(pieces.tolist(), samples, strict=True):
            self._check_names(sample, piece[DOCUMENT])
            for field, column in zip(self._fields, found, strict=True):
                value = sample if field.name is None else sample[field.name]
                part = self._sequence(field, value, piece)[piece[START] : piece[STOP]]
                column.append(part.copy())  # The dataset may fill the same array again.
        return found

    def _check_names(self, sample: Any, document: int) -> None:
        names = [field.name for field in self._fields]
        has = list(sample) if isinstance(sample, Mapping) else [None]
        if not self._are_ours(has):
            raise DataError(
                f"can't pack document {document:,}: it {_having(has)}, but the first one "
                f"{_having(names)}. Give all documents the same fields, or choose some with fields="
            )

    def _sequence(self, field: PackedField, value: Any, piece: Any) -> np.ndarray:
        like, array = field.padding, as_sequence(value)
        if array is not None and len(array) != piece[LENGTH]:
            raise self._other_length(field, piece, len(array))
        if array is None:
            found = f"is a {type(value).__name__}, not a list of numbers"
        elif array.shape[1:] != like.shape[1:] or not _holds(like.dtype, array):
            found = (
                f"holds {array.dtype} of shape {array.shape[1:]} for each token, but the first "
                f"document's gave {like.dtype} of shape {like.shape[1:]}"
            )
        else:
            return array
        raise DataError(f"can't pack document {piece[DOCUMENT]:,}: {_its(field)} {found}")

    def _other_length(self, field: PackedField, piece: Any, length: int) -> DataError:
        if field is self._fields[0]:
            cause = "when the rows were planned. Its length must be the same whenever it is read"
        else:
            cause = f"in {_its(self._fields[0])}. Choose fields of one length with fields="
        return DataError(
            f"can't pack document {piece[DOCUMENT]:,}: {_its(field)} has {length:,} values, but it "
            f"had {piece[LENGTH]:,} {cause}"
        )


def _holds(dtype: np.dtype[Any], array: np.ndarray) -> bool:
    if array.dtype == np.uint64 and dtype == np.int64:
        return bool(array.max() < 1 << 63)
    return bool(np.can_cast(array.dtype, dtype, "same_kind"))


def _its(field: PackedField) -> str:
    return "the sample" if field.name is None else f"its {field.name!r}"


def _having(names: list[Any]) -> str:
    return "is no dict" if names == [None] else f"has the fields {names}"
