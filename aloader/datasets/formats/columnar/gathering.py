"""The columns of decoded runs of rows, and copying a batch's rows out of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.columns import Column, Ragged, copy_rows
from aloader.datasets.formats.column_values import python_values
from aloader.datasets.formats.columnar import arrow_values
from aloader.datasets.formats.columnar.arrow_values import Getter, pyarrow
from aloader.datasets.formats.numbers import Plan, inexact
from aloader.datasets.protocol import Out


class Values(NamedTuple):
    """One column of one run."""

    get: Getter
    view: np.ndarray | Ragged | None
    form: Any
    """Equal for views whose rows can be put together."""
    texts: Ragged | None = None

    @classmethod
    def of(cls, get: Getter, view: np.ndarray | Ragged | None) -> Values:
        array = view.values if isinstance(view, Ragged) else view
        return cls(get, view, None if array is None else (type(view), array.shape[1:]))


class Reading(NamedTuple):
    """How a dataset's columns are read."""

    plans: dict[str, Plan | None]
    """For each column, in order."""
    as_stored: set[str]
    """The columns in which even a null float stays None."""

    def conformed(self, name: str, array: Any, where: str) -> Any:
        if (plan := self.plans.get(name)) is None:
            return array
        try:
            return arrow_values.conformed(array, plan)
        except pyarrow().ArrowInvalid as error:
            what = f"{where} has a number out of range in column {name!r} ({error})"
            raise inexact(what, name, plan.dtype) from None

    def run(self, partitions: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Values]:
        return {
            name: self.values(name, arrays[name])
            if name in arrays
            else self.constant(name, partitions[name])
            for name in self.plans
        }

    def values(self, name: str, array: Any) -> Values:
        """Of an array that has been conformed."""
        dtype = plan.dtype if (plan := self.plans.get(name)) else None
        get = arrow_values.getter(array, None if name in self.as_stored else math.nan, dtype)
        return Values.of(get, dtype and arrow_values.view(array, dtype))._replace(
            texts=arrow_values.texts(array)
        )

    def constant(self, name: str, value: Any) -> Values:
        if (plan := self.plans.get(name)) is None or plan.depth:
            return Values.of(lambda _: value, None)
        one = np.array([plan.fill if value is None else value], plan.dtype)
        (value,) = python_values(one)
        return Values.of(lambda _: value, np.broadcast_to(one, 1 << 56))


class BatchRows:
    """Some rows of each of several runs. ``order`` has their places in the batch."""

    def __init__(self, rows: list[np.ndarray], order: np.ndarray) -> None:
        self._rows, self._order, self._back = rows, order, order.argsort()

    def gather(self, runs: Sequence[Values], out: Out) -> Column:
        first, values = runs[0], list[Any]()
        if all(run.texts is not None for run in runs):
            return [*map(str, self._slices([run.texts for run in runs]), repeat("utf-8"))]
        if first.view is None or any(run.form != first.form for run in runs):
            for run, rows in zip(runs, self._rows, strict=True):
                values += map(run.get, rows.tolist())
            return self._in_order(values)
        views: list[Any] = [run.view for run in runs]
        if isinstance(first.view, Ragged):
            return Ragged.of(self._slices(views), first.view.values, out)
        if first.view.ndim == 1:
            return np.concatenate([*map(operator.getitem, views, self._rows)])[self._back]
        whole, done = out.empty((len(self._order), *first.view.shape[1:]), first.view.dtype), 0
        for view, rows in zip(views, self._rows, strict=True):
            copy_rows(view, rows, whole, self._order[done : (done := done + len(rows))])
        return whole

    def _slices(self, columns: list[Any]) -> list[Any]:
        return self._in_order([*chain.from_iterable(map(Ragged.views, columns, self._rows))])

    def _in_order(self, values: list[Any]) -> list[Any]:
        return [*map(values.__getitem__, self._back.tolist())]
