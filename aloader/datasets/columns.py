"""A batch of dict samples held by column. Any module may import this."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from aloader.datasets.protocol import Out


class Ragged(Sequence[np.ndarray]):
    """Arrays of different lengths, end to end: row ``n`` is ``values[ends[n] : ends[n + 1]]``."""

    def __init__(self, values: np.ndarray, ends: np.ndarray) -> None:
        self.values, self.ends = values, ends

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], like: np.ndarray, out: Out | None = None) -> Ragged:
        """A copy of ``rows``, whose dtype and later axes are those of ``like``."""
        lengths = [*map(len, rows)]
        ends = np.array([0, *itertools.accumulate(lengths)], np.int64)
        # Rows of one length are the batch as they lie. Others are copied again to be padded.
        empty = out.empty if out is not None and len(set(lengths)) == 1 else np.empty
        values = empty((ends.item(-1), *like.shape[1:]), like.dtype)
        return cls(np.concatenate(rows, out=values) if lengths else values, ends)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        return self.values[self.ends[row] : self.ends[row + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        values = self.values
        return (values[start:stop] for start, stop in itertools.pairwise(self.ends.tolist()))

    def views(self, rows: np.ndarray) -> list[np.ndarray]:
        values, starts, stops = self.values, self.ends[:-1][rows], self.ends[1:][rows]
        return [values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def stacked(self) -> np.ndarray | None:
        """A view with an axis for the rows, if there are any and they have one length."""
        lengths = np.diff(self.ends)
        if not len(lengths) or lengths.min() != lengths.max():
            return None
        values = self.values[self.ends[0] : self.ends[-1]]
        return values.reshape(len(lengths), lengths.item(0), *values.shape[1:])


Column = np.ndarray | Ragged | list[Any]
_SMALL_ROW = 4096  # Up to this, a second copy costs less than a loop in Python.
_AS_PYTHON = frozenset(map(np.dtype, (np.int64, np.float64, np.bool_)))


def _values(column: Column) -> Iterable[Any]:
    """Numbers are Python's own wherever those collate to the same dtype."""
    is_flat = isinstance(column, np.ndarray) and column.ndim == 1
    return column.tolist() if is_flat and column.dtype in _AS_PYTHON else column  # type: ignore[union-attr]


class Columns(Sequence[dict[str, Any]]):
    """A batch of dict samples, held by column, for ``read_batch`` to return.

    Collation takes the columns whole. A dict is made for each sample only if one is asked for.

    Args:
        columns: For each key, an array or a list with an entry for each sample.
        values_of: Turns a column into its values as the dataset's single samples hold them.
    """

    def __init__(
        self, columns: dict[str, Column], values_of: Callable[[Column], Iterable[Any]] = _values
    ) -> None:
        self.columns, self.values_of = columns, values_of

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, place: Any) -> Any:
        return self._dicts[place]

    @functools.cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        names, values = list(self.columns), map(self.values_of, self.columns.values())
        return [dict(zip(names, row)) for row in zip(*values)]  # noqa: B905


def joined(parts: Sequence[Columns], places: Sequence[np.ndarray], out: Out) -> Columns | None:
    """One batch, whose rows ``places[k]`` are those of ``parts[k]``. None if their keys differ."""
    first = parts[0]
    if any(part.columns.keys() != first.columns.keys() for part in parts):
        return None
    sources = np.concatenate(places).argsort().tolist()

    def in_order(pieces: Iterable[Iterable[Any]]) -> list[Any]:
        return [*map([*itertools.chain.from_iterable(pieces)].__getitem__, sources)]

    columns: dict[str, Column] = {}
    for name, like in first.columns.items():
        pieces = [part.columns[name] for part in parts]
        if isinstance(like, list) or any(_kind(piece) != _kind(like) for piece in pieces):
            columns[name] = in_order(part.values_of(part.columns[name]) for part in parts)
        elif isinstance(like, Ragged):
            columns[name] = Ragged.of(in_order(pieces), like.values, out)
        else:
            columns[name] = whole = out.empty((len(sources), *like.shape[1:]), like.dtype)
            for rows, piece in zip(places, pieces, strict=True):
                whole[rows] = piece
    if all(part.values_of is first.values_of for part in parts):
        return Columns(columns, first.values_of)
    names = {id(column): name for name, column in columns.items()}
    return Columns(
        columns,
        lambda column: in_order(part.values_of(part.columns[names[id(column)]]) for part in parts),
    )


def parts_of(rising: np.ndarray, ends: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each ``n`` for which ``rising[start:stop]`` lie from ``ends[n]`` up to ``ends[n + 1]``."""
    indices, stop = rising.tolist(), 0
    while (start := stop) < len(indices):
        part = bisect.bisect_right(ends, indices[start])
        stop = bisect.bisect_left(indices, ends[part], start)
        yield part - 1, start, stop


def copy_rows(source: np.ndarray, rows: np.ndarray, target: np.ndarray, places: np.ndarray) -> None:
    if target[:1].nbytes <= _SMALL_ROW:
        target[places] = source[rows]
    else:
        for place, row in zip(places.tolist(), rows.tolist(), strict=True):
            target[place] = source[row]


def _kind(column: Column) -> Any:
    array = column.values if isinstance(column, Ragged) else column
    return None if isinstance(array, list) else (type(column), array.dtype, array.shape[1:])
