"""Lists of numbers, nested to any depth, as arrays whose first axis is the sample."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from aloader._util.typed_numbers import DTYPES, NUMBERS
from aloader.batch import stacking
from aloader.batch.padding import Padding
from aloader.batch.stacking import Misfit

_NUMBERS = int, float, np.number, np.bool_
_MOST_AXES = 31  # With the batch's own, as many as any release of NumPy allows.


class Nest(NamedTuple):
    """Some lists, taken apart a level at a time."""

    lengths: list[list[int]]
    """For each axis, the length of every list at that depth."""
    numbers: list[Any]
    types: set[type]
    marked: np.dtype[Any] | None
    """The dtype that all the innermost lists are marked with."""

    @property
    def is_even(self) -> bool:
        return all(axis.count(axis[0]) == len(axis) for axis in self.lengths)

    def array(self, pad: Padding | None) -> np.ndarray:
        """With a row for each list. ``pad`` may be None only if the nest is even."""
        try:
            numbers = self._flat()
        except Misfit as misfit:
            found = {self._row_of(place): text for place, text in misfit.found.items()}
            if len(found) < len(misfit.found):
                found = dict.fromkeys(found, " and ".join(misfit.found.values()))
            raise Misfit(found, misfit.advice) from None
        largest = tuple(map(max, self.lengths))
        shape = stacking.padded_shape(largest, pad)
        if pad is None or (shape == largest and self.is_even):
            return numbers.reshape(len(self.lengths[0]), *shape)
        left = stacking.padded_axis(pad, len(shape)) if pad.side == "left" else None
        filled = np.ones(len(self.lengths[0]), bool)
        for number, (axis, size) in enumerate(zip(self.lengths, shape, strict=True)):
            lengths = np.zeros(filled.shape, np.intp)
            lengths[filled] = axis
            filled = np.arange(size)[:: -1 if number == left else 1] < lengths[..., None]
        array = np.full(filled.shape, stacking.filling(pad, numbers.dtype, len(shape)))
        array[filled] = numbers
        return array

    def _flat(self) -> np.ndarray:
        if (numbers := self.as_marked()) is not None:
            return numbers
        if not any(issubclass(kind, np.generic) for kind in self.types):
            return stacking.stack_numbers(self.numbers, self.types)
        # Python's integers are int64, or refused. One number of each type stands for the rest.
        stacking.stack_numbers([n if isinstance(n, int) else 0 for n in self.numbers], {int})
        examples: list[np.ndarray | None] = [None] * len(self.numbers)
        for place in dict(zip(map(type, self.numbers), count())).values():
            examples[place] = np.asarray(self.numbers[place])
        return np.array(self.numbers, stacking.common_dtype(examples))

    def as_marked(self) -> np.ndarray | None:
        """None unless the lists are marked, with a dtype that changes none of their numbers."""
        if (dtype := self.marked) is None:
            return None
        plain = {"b": bool, "f": float}.get(dtype.kind, int)
        if not self.types <= {plain, NUMBERS.get(dtype)}:
            return None
        if dtype == np.uint64:
            fits = min(self.numbers, default=0) >= 0 and max(self.numbers, default=0) < 2**64
            return np.array(self.numbers, dtype) if fits else None
        wide = stacking.stack_numbers(self.numbers, {plain})
        with np.errstate(all="ignore"):
            narrow = wide.astype(dtype)
        return narrow if np.array_equal(narrow, wide, equal_nan=plain is float) else None

    def _row_of(self, place: int) -> int:
        """The list that holds the number at ``place``."""
        for axis in reversed(self.lengths):
            place = int(np.searchsorted(np.cumsum(axis), place, "right"))
        return place


def nest_of(lists: Sequence[Any]) -> Nest | None:
    """None unless the lists hold only numbers, all at one depth. Inner ones may be tuples."""
    lengths: list[list[int]] = []
    types = set(map(type, lists))
    while len(lengths) < _MOST_AXES:
        lengths.append(list(map(len, lists)))
        lists = list(chain.from_iterable(lists))
        outer, types = types, set(map(type, lists))
        if all(issubclass(kind, _NUMBERS) for kind in types):
            return Nest(lengths, lists, types, DTYPES.get(outer.pop()) if len(outer) == 1 else None)
        if not all(issubclass(kind, list) or kind is tuple for kind in types):
            break
    return None
