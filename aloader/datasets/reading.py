"""Reading many samples, or one field of all, in the quickest way that a dataset allows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from aloader._util.typed_numbers import DTYPES
from aloader.datasets.columns import Columns, joined
from aloader.datasets.protocol import Indexed, Out, Singly, batch_reader_of, reads_as_stored, within
from aloader.datasets.sources import SourceKind, reading_awaits

_STEP = 256
_NUMBERS = (bool, int, float, np.number, np.bool_)


def awaits(dataset: Any) -> bool:
    return reading_awaits(SourceKind.INDEXED, dataset)


def read_together(dataset: Indexed, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
    read = batch_reader_of(dataset)
    return None if read is None else read(indices, out)


def read_samples(dataset: Indexed, indices: np.ndarray, out: Out) -> Sequence[Any]:
    """As a batch if the dataset can, and otherwise each when it is asked for."""

    def read_one(at: int) -> Any:
        out.turn_to(at)
        return dataset[indices.item(at)]

    samples = read_together(dataset, indices, out)
    return Singly(read_one, len(indices)) if samples is None else samples


def read_from_parts(
    parts: Sequence[Indexed], numbers: np.ndarray, indices: np.ndarray, out: Out
) -> Sequence[Any]:
    """One batch, whose sample ``k`` is ``parts[numbers[k]][indices[k]]``."""
    listed = numbers.tolist()
    used = sorted(set(listed))
    if len(used) == 1:
        return read_samples(parts[used[0]], indices, out)
    first: Indexed = parts[used[0]]
    if (together := first._read_with(parts, listed, indices, out)) is not None:
        return together
    places = [(numbers == number).nonzero()[0] for number in used]
    read: list[Any] = [
        read_samples(parts[number], indices[rows], out._apart(rows.tolist()))
        for number, rows in zip(used, places, strict=True)
    ]
    if all(type(part) is Columns for part in read) and (whole := joined(read, places, out)):
        return whole
    found = {
        place: (part, at)
        for part, rows in zip(read, places, strict=True)
        for at, place in enumerate(rows.tolist())
    }
    return Singly(lambda place: found[place][0][found[place][1]], len(indices))


def gives_arrays(dataset: Indexed) -> bool:
    """Whether rows that come as one array in a batch do so in all. Joined parts may differ."""
    return all(len(each._inners) < 2 for each in within(dataset))


def as_columns(samples: Sequence[Any], arrays: bool) -> dict[str, Any]:
    """For a batched function: numbers and a format's ``arrays`` as arrays, all else as lists."""
    if type(samples) is Columns:
        return {
            name: column
            if isinstance(column, np.ndarray) and (arrays or column.ndim == 1)
            else _listed([*samples.values_of(column)])
            for name, column in samples.columns.items()
        }
    rows = list(samples)
    for row in rows:
        if not isinstance(row, Mapping):
            raise TypeError(f"batched=True needs samples that are dicts, not {type(row).__name__}")
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: _listed([row.get(name) for row in rows]) for name in names}


def stored_column(dataset: Indexed, name: Any, method: str = "read_column") -> np.ndarray | None:
    """Where later code changes the samples, only a field that they lack is taken as stored."""
    if not reads_as_stored(dataset, method) and has_field(dataset, name):
        return None
    column: np.ndarray | None = getattr(dataset, method)(name)
    return column


def column_of(dataset: Indexed, name: Any) -> np.ndarray:
    if (column := stored_column(dataset, name)) is not None:
        return column
    return as_array([_own(value) for value in _values(dataset, name)])


def lengths_of(dataset: Indexed, name: Any) -> np.ndarray:
    if (lengths := stored_column(dataset, name, "read_lengths")) is not None:
        return lengths
    lengths = np.empty(len(dataset), np.int64)
    for index, value in enumerate(_values(dataset, name)):
        try:
            lengths[index] = len(value)
        except TypeError:
            found = f"sample {index} has a {type(value).__name__} there"
            raise TypeError(f"{name!r} has no lengths: {found}") from None
    return lengths


def has_field(dataset: Indexed, name: Any) -> bool:
    _refuse_async(dataset)
    sample = dataset[0] if len(dataset) else {name: None}
    return name in sample if isinstance(sample, Mapping) else not isinstance(name, str)


def end_to_end(columns: Sequence[np.ndarray]) -> np.ndarray:
    """With no value changed: NumPy would make text of numbers that stand beside text."""
    columns = [column for column in columns if len(column)] or columns[:1]
    kinds = {(column.dtype.kind, column.shape[1:]) for column in columns}
    if len(kinds) == 1:
        return np.concatenate(columns)
    return as_array([*itertools.chain(*(c.tolist() if c.ndim == 1 else c for c in columns))])


def _values(dataset: Indexed, name: Any) -> Iterator[Any]:
    _refuse_async(dataset)
    for start in range(0, len(dataset), _STEP):
        indices = np.arange(start, min(start + _STEP, len(dataset)))
        samples = read_samples(dataset, indices, Out(range(len(indices))))
        for at in range(len(indices)):
            sample = samples[at]
            try:
                value = sample if name is None else sample[name]
            except (LookupError, TypeError):
                has = list(sample) if isinstance(sample, Mapping) else None
                found = f"has {has}" if has else f"is a {type(sample).__name__}"
                raise ValueError(f"sample {start + at} has no field {name!r}: it {found}") from None
            yield value


def _refuse_async(dataset: Indexed) -> None:
    if awaits(dataset):
        raise TypeError("an async dataset can't be read by column. Give the values as an array.")


def _own(value: Any) -> Any:
    """The dataset may fill the same array again."""
    if not hasattr(value, "__array__"):
        return value.copy() if isinstance(value, (list, dict)) else value
    return np.asarray(value).copy()[()]


def _listed(values: list[Any]) -> Any:
    array = _numbers(values)
    return values if array is None else array


def _numbers(values: list[Any]) -> np.ndarray | None:
    """None unless they are numbers that one array holds unchanged."""
    kinds = set(map(type, values))
    if not all(issubclass(kind, _NUMBERS) for kind in kinds):
        return None
    array = np.array(values, DTYPES.get(next(iter(kinds))) if len(kinds) == 1 else None)
    if array.dtype.kind in "biu":
        return array
    integers = [value for value in values if isinstance(value, (int, np.integer))]
    is_changed = len(integers) == len(values) or any(float(n) != int(n) for n in integers)
    return None if array.dtype.hasobject or (integers and is_changed) else array


def as_array(values: list[Any]) -> np.ndarray:
    if (array := _numbers(values)) is not None:
        return array
    arrays = all(isinstance(value, np.ndarray) for value in values)
    if arrays and len({(value.shape, value.dtype) for value in values}) == 1:
        return np.stack(values)
    return np.fromiter(values, object, len(values))
