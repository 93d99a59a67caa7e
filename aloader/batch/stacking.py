"""Stacking one field's arrays, numbers or tensors: dtype promotion, shape checks and padding.

No result depends on which sample comes first.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from aloader._util.typed_numbers import DTYPES
from aloader.batch import tensors
from aloader.batch.padding import Padding, held_in

# Below this size a row costs less in NumPy's own loop, with one more copy, than in ours.
SMALL_ROW = 4096
_EXACT_IN_FLOATS = 2**53
_INTEGERS, _INT64 = {int}, np.dtype(np.int64)
_dtype, _shape = attrgetter("dtype"), attrgetter("shape")


class Space:
    """Where stacked arrays go. This one is the heap; ``staging`` has one that is a slab."""

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        return np.empty(shape, dtype)

    def already_stacked(self, rows: Sequence[Any]) -> Any:
        """The array or tensor whose rows these are, if they were written into one."""
        return None


class Joinable:
    """A value of the library's own that knows how to become a batch with others of its type."""

    __slots__ = ()

    @staticmethod
    def join(values: Sequence[Any], space: Space) -> Any:
        raise NotImplementedError


class Misfit(Exception):
    """Why a field can't be collated: a description for each of one or two samples, by place."""

    def __init__(self, found: dict[int, str], advice: str = "") -> None:
        self.found, self.advice, self.path = found, advice, ""


def differing(
    values: Sequence[Any], key: Callable[[Any], Any], text: Callable[[Any], str], advice: str = ""
) -> Misfit:
    """The misfit between the first value and the first one with another ``key``."""
    other = next(place for place, value in enumerate(values) if key(value) != key(values[0]))
    return Misfit({0: text(values[0]), other: text(values[other])}, advice)


def stack_numbers(numbers: Sequence[Any], kinds: set[type]) -> np.ndarray:
    """Python's ``bool``, ``int`` and ``float``, in their marked dtype or the narrowest of three."""
    dtype = _number_dtype(kinds)
    try:
        array = np.fromiter(numbers, dtype, len(numbers))
    except OverflowError:
        place = max(range(len(numbers)), key=lambda place: abs(numbers[place] * 2 + 1))
        raise Misfit({place: f"an integer that doesn't fit in {dtype}"}) from None
    if len(kinds) > 1 and dtype.kind == "f":
        for place in np.flatnonzero(np.abs(array) >= _EXACT_IN_FLOATS).tolist():
            if numbers[place] != float(array[place]):
                found = {place: f"the integer {numbers[place]}, which float64 would change"}
                raise Misfit(found, "The field also has floats: give it one type.")
    return array


def _number_dtype(kinds: set[type]) -> np.dtype[Any]:
    if kinds == _INTEGERS:
        return _INT64
    if len(kinds) == 1 and (marked := DTYPES.get(next(iter(kinds)))):
        return marked
    if any(issubclass(kind, float) for kind in kinds):
        return np.dtype(np.float64)
    return np.dtype(np.bool_) if kinds == {bool} else _INT64


def stack_arrays(
    arrays: Sequence[np.ndarray], dtype: np.dtype[Any], space: Space, pad: Padding | None = None
) -> np.ndarray:
    may_fit = pad is None or (pad.multiple_of == 1 and arrays[0].shape == arrays[-1].shape)
    if may_fit and arrays[0].nbytes <= SMALL_ROW and not dtype.hasobject:
        try:
            return np.array(arrays, dtype)
        except ValueError:
            pass  # The shapes differ.
    shape, ragged = _common_shape(arrays, pad)
    out = space.allocate((len(arrays), *shape), dtype)
    if ragged and pad is not None:
        out[...] = filling(pad, dtype, len(shape))
        is_usual = len(shape) == 1 and pad.side == "right"
        for place, array in enumerate(arrays):
            if is_usual:  # At a third of the cost.
                out[place, : len(array)] = array
            else:
                out[place][_filled(array.shape, shape, pad)] = array
    else:
        for place, array in enumerate(arrays):
            out[place, ...] = array
    return out


def stack_tensors(rows: Sequence[Any], space: Space, pad: Padding | None = None) -> Any:
    torch = sys.modules["torch"]
    shape, ragged = _common_shape(rows, pad)
    if len({row.device for row in rows}) > 1:
        raise differing(rows, attrgetter("device"), lambda row: f"a tensor on {row.device}")
    try:
        dtype = functools.reduce(torch.promote_types, set(map(_dtype, rows)))
    except RuntimeError:
        raise differing(rows, _dtype, lambda row: f"dtype {row.dtype}") from None
    if not ragged and (rows[0].is_sparse or rows[0].nbytes <= SMALL_ROW):
        return torch.stack(tuple(rows))
    if all(map(tensors.is_plain, rows)):
        block = space.allocate((len(rows), *shape), tensors.carrier(dtype))
        out = tensors.from_array(block, tensors.dtype_name(dtype))
    elif ragged:
        out = rows[0].new_empty((len(rows), *shape), dtype=dtype)
    else:
        return torch.stack(tuple(rows))
    if ragged and pad is not None:
        exact = np.dtype(float) if dtype.is_floating_point else tensors.carrier(dtype)
        out.fill_(filling(pad, exact, len(shape)).item())
    for place, row in enumerate(rows):
        out[(place, *_filled(row.shape, shape, pad))] = row
    return out


def common_dtype(arrays: Sequence[np.ndarray | None]) -> np.dtype[Any]:
    """NumPy's promotion, except where it would change values. None stands for any dtype."""
    places = {array.dtype: place for place, array in enumerate(arrays) if array is not None}
    if len(places) == 1:
        return next(iter(places))
    for a, b in itertools.combinations(places, 2):
        if not _promotable(a, b):
            raise Misfit({places[a]: f"dtype {a}", places[b]: f"dtype {b}"})
    return np.result_type(*sorted(places, key=str)) if places else np.dtype(np.int64)


def _promotable(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    try:
        result = np.result_type(a, b)
    except TypeError:
        return False
    if result.kind in "SUT":
        return a.kind in "SUT" and b.kind in "SUT"
    return not (result.kind == "f" and a.kind in "iu" and b.kind in "iu")


def _common_shape(rows: Sequence[Any], pad: Padding | None) -> tuple[tuple[int, ...], bool]:
    """The shape that holds every row, and whether any row is smaller."""
    shapes = set(map(_shape, rows))
    if len(shapes) == 1:
        shape = tuple(shapes.pop())
        return (rounded := padded_shape(shape, pad)), rounded != shape

    def text(row: Any) -> str:
        return f"shape {tuple(row.shape)}"

    if len(set(map(len, shapes))) > 1:
        raise differing(rows, attrgetter("ndim"), text)
    if pad is None:
        advice = (
            "Give them one shape, as size= does for a dataset's images, or pass "
            "collate=aloader.pad_collate()."
        )
        raise differing(rows, _shape, text, advice)
    return padded_shape(tuple(map(max, *shapes)), pad), True


def padded_shape(largest: tuple[int, ...], pad: Padding | None) -> tuple[int, ...]:
    if pad is None or not largest:
        return largest
    axis = padded_axis(pad, len(largest))
    return (*largest[:axis], pad.rounded(largest[axis]), *largest[axis + 1 :])


def padded_axis(pad: Padding, axes: int) -> int:
    if not -axes <= pad.axis < axes:
        found = {0: "1 axis" if axes == 1 else f"{axes} axes"}
        raise Misfit(found, f"So it has no axis={pad.axis}. Give axis= as a dict by field.")
    return pad.axis % axes


def _filled(own: Sequence[int], shape: tuple[int, ...], pad: Padding | None) -> tuple[slice, ...]:
    """The part of a padded row that a sample takes."""
    parts = [*map(slice, own)]
    if pad is not None and pad.side == "left" and shape:
        parts[pad.axis] = slice(shape[pad.axis] - own[pad.axis], None)
    return tuple(parts)


def filling(pad: Padding, dtype: np.dtype[Any], axes: int) -> np.ndarray:
    value = pad.value_for(dtype, axes)
    if (cast := held_in(value, dtype)) is None:
        advice = "Give the field another dtype, or its own value in a dict by field."
        raise Misfit(
            {0: f"dtype {dtype}"}, f"That can't hold the padding value {value!r}. {advice}"
        )
    return cast
