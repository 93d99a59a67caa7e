"""A dataset with a function applied to its samples as they are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from aloader._util.functions import source_of
from aloader.datasets.columns import Column, Columns
from aloader.datasets.protocol import Indexed, Out, Singly, digest
from aloader.datasets.reading import as_columns, gives_arrays, has_field, read_samples
from aloader.datasets.sources import is_async
from aloader.datasets.views.forwarding import Forwarding


class Mapped(Forwarding):
    _changes_labels = True

    def __init__(self, inner: Indexed, function: Callable[[Any], Any], batched: bool) -> None:
        super().__init__(inner)
        self._function, self._batched = function, batched
        self._arrays = batched and gives_arrays(inner)
        self._awaits |= is_async(function)
        if self._awaits and batched:
            raise TypeError("batched=True needs a sync function and a sync dataset")

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"<{name} of {self._inner!r}>"

    def read_sample(self, index: int) -> Any:
        if self._batched:
            return self._together(np.array([index]), Out.here())[0]
        return self._awaited(index) if self._awaits else self._function(self._inner[index])

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[Any] | None:
        if self._batched:
            return self._together(indices, out._apart())
        if self._awaits or (samples := super().read_batch(indices, out._apart())) is None:
            return None

        def make(at: int) -> Any:
            out.turn_to(at)
            return self._function(samples[at])

        return Singly(make, len(indices))

    def read_column(self, name: str) -> np.ndarray | None:
        return None if has_field(self, name) else super().read_column(name)

    def read_lengths(self, name: str) -> np.ndarray | None:
        return None if has_field(self, name) else super().read_lengths(name)

    def version(self) -> str | None:
        return (inner := super().version()) and digest([inner, source_of(self._function)])

    async def _awaited(self, index: int) -> Any:
        sample = self._inner[index]
        made = self._function(await sample if inspect.iscoroutine(sample) else sample)
        return await made if inspect.iscoroutine(made) else made

    def _together(self, indices: np.ndarray, out: Out) -> Columns:
        columns = as_columns(read_samples(self._inner, indices, out), self._arrays)
        out.turn_to(0)
        return checked_columns(self._function(columns), len(indices))


def checked_columns(made: Any, rows: int) -> Columns:
    """What a batched function returned."""
    if not isinstance(made, Mapping) or not made:
        found = "an empty one" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        raise TypeError(f"a batched function must return a dict of columns, not {found}")
    columns: dict[str, Column] = {}
    for name, column in made.items():
        sized = isinstance(column, Sequence) or len(getattr(column, "shape", ())) > 0
        if isinstance(column, (str, bytes)) or not sized:
            raise TypeError(
                f"a batched function must give a list or an array for each column, but {name!r} "
                f"is a {type(column).__name__}"
            )
        if len(column) != rows:
            raise ValueError(
                f"a batched function must keep the number of rows, but {name!r} has "
                f"{len(column):,} for {rows:,}"
            )
        # A copy, since the function may fill the same array again.
        plain = type(column) is np.ndarray and column.dtype.kind in "biufc"
        columns[name] = column.copy() if plain else list(column)
    return Columns(columns)
