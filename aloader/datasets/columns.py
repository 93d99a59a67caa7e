"""A batch of dict samples held by column. Any module may import this."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np


class Ragged(Sequence[np.ndarray]):
    """Arrays of different lengths, end to end: row ``n`` is ``values[ends[n] : ends[n + 1]]``."""

    def __init__(self, values: np.ndarray, ends: np.ndarray) -> None:
        self.values, self.ends = values, ends

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: Any) -> Any:
        row = range(len(self))[row]
        return self.values[self.ends[row] : self.ends[row + 1]]


Column = np.ndarray | Ragged | list[Any]
_AS_PYTHON = frozenset(map(np.dtype, (np.int64, np.float64, np.bool_)))


class Columns(Sequence[dict[str, Any]]):
    """Samples with the same keys, which are made only if someone asks. Collation needn't."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, place: Any) -> Any:
        return self._dicts[place]

    @functools.cached_property
    def _dicts(self) -> list[dict[str, Any]]:
        names, values = list(self.columns), map(_values, self.columns.values())
        return [dict(zip(names, row)) for row in zip(*values)]  # noqa: B905


def _values(column: Column) -> Any:
    """Numbers are Python's own wherever those collate to the same dtype."""
    is_flat = isinstance(column, np.ndarray) and column.ndim == 1
    return column.tolist() if is_flat and column.dtype in _AS_PYTHON else column  # type: ignore[union-attr]
