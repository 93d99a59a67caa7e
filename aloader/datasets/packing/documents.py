"""Reading pieces of documents from the datasets that lie beneath selections and joins."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.dataset import Dataset
from aloader.datasets.packing.plan import Portion
from aloader.datasets.packing.rows import MASK
from aloader.datasets.protocol import Indexed, Out, reads_as_stored
from aloader.datasets.reading import read_samples
from aloader.datasets.views.concat import Concat
from aloader.datasets.views.selection import Selection
from aloader.errors import DataError

_Parts = Sequence[np.ndarray]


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
        self._firsts = [0, *itertools.accumulate(map(len, self._leaves))]
        self._by_range = [*map(self._has_ranges, self._leaves)]

    def read(self, pieces: list[Portion], rows: list[int], out: Out) -> list[_Parts]:
        """Each piece's part of each field but the mask, which may be a view of stored data."""
        found = self._from_leaves(pieces, rows, out)
        if self._fields[-1].name != MASK:
            return found
        for parts, (_, _, _, document, _) in zip(found, pieces, strict=True):
            if np.count_nonzero(parts[-1]) < parts[-1].size:
                raise DataError(
                    f"can't pack document {document:,}: its {MASK!r} has zeros, so its padding "
                    "would be taken for text. Tokenise without padding"
                )
        return [parts[:-1] for parts in found]

    def _from_leaves(self, pieces: list[Portion], rows: list[int], out: Out) -> list[_Parts]:
        if len(self._leaves) == 1:
            return self._from_leaf(0, pieces, rows, out)
        by_leaf = defaultdict(list)
        for at, (*_, place) in enumerate(pieces):
            by_leaf[bisect.bisect_right(self._firsts, place) - 1].append(at)
        found: list[_Parts] = [()] * len(pieces)
        for number, mine in sorted(by_leaf.items()):
            read = self._from_leaf(number, [pieces[n] for n in mine], [rows[n] for n in mine], out)
            for at, parts in zip(mine, read, strict=True):
                found[at] = parts
        return found

    def _from_leaf(
        self, number: int, pieces: list[Portion], rows: list[int], out: Out
    ) -> list[_Parts]:
        leaf, first = self._leaves[number], self._firsts[number]
        ranges = [(place - first, start, stop) for start, stop, _, _, place in pieces]
        if not self._by_range[number]:
            indices = np.array([index for index, _, _ in ranges], np.int64)
            return self._from_samples(read_samples(leaf, indices, out._apart(rows)), pieces)
        columns, planned = [], [length for _, _, length, _, _ in pieces]
        for field in self._fields:
            parts, lengths = leaf.read_ranges(field.name, ranges)
            if lengths != planned:
                at = next(at for at, length in enumerate(lengths) if length != planned[at])
                raise self._other_length(field, pieces[at], lengths[at])
            columns.append(parts)
        return [*zip(*columns, strict=True)]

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

    def _from_samples(self, samples: Sequence[Any], pieces: list[Portion]) -> list[_Parts]:
        if type(samples) is Columns:  # Their values stay arrays.
            names, rows = samples.columns.keys(), zip(*samples.columns.values(), strict=True)
            samples = [dict(zip(names, row, strict=True)) for row in rows]
        found: list[_Parts] = []
        for piece, sample in zip(pieces, samples, strict=True):
            start, stop, _, document, _ = piece
            self._check_names(sample, document)
            values = ((f, sample if f.name is None else sample[f.name]) for f in self._fields)
            # Copies, since the dataset may fill the same arrays again.
            found.append([self._sequence(*each, piece)[start:stop].copy() for each in values])
        return found

    def _check_names(self, sample: Any, document: int) -> None:
        names = [field.name for field in self._fields]
        has = list(sample) if isinstance(sample, Mapping) else [None]
        if not self._are_ours(has):
            raise DataError(
                f"can't pack document {document:,}: it {_having(has)}, but the first one "
                f"{_having(names)}. Give all documents the same fields, or choose some with fields="
            )

    def _sequence(self, field: PackedField, value: Any, piece: Portion) -> np.ndarray:
        _, _, planned, document, _ = piece
        like, array = field.padding, as_sequence(value)
        if array is not None and len(array) != planned:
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
        raise DataError(f"can't pack document {document:,}: {_its(field)} {found}")

    def _other_length(self, field: PackedField, piece: Portion, length: int) -> DataError:
        _, _, planned, document, _ = piece
        if field is self._fields[0]:
            cause = "when the rows were planned. Its length must be the same whenever it is read"
        else:
            cause = f"in {_its(self._fields[0])}. Choose fields of one length with fields="
        return DataError(
            f"can't pack document {document:,}: {_its(field)} has {length:,} values, but it "
            f"had {planned:,} {cause}"
        )


def _holds(dtype: np.dtype[Any], array: np.ndarray) -> bool:
    if array.dtype == np.uint64 and dtype == np.int64:
        return bool(array.max() < 1 << 63)
    return bool(np.can_cast(array.dtype, dtype, "same_kind"))


def _its(field: PackedField) -> str:
    return "the sample" if field.name is None else f"its {field.name!r}"


def _having(names: list[Any]) -> str:
    return "is no dict" if names == [None] else f"has the fields {names}"
