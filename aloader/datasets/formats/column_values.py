"""From pieces of a table's column to its samples' values, the whole column, or its lengths."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from aloader._util.typed_numbers import NUMBERS, marked_list
from aloader.datasets.columns import Column, Ragged


def python_values(column: Column) -> Iterable[Any]:
    """As a table's samples hold them."""
    if isinstance(column, list):
        return column
    if isinstance(column, Ragged) or column.ndim > 1:
        return map(marked_list, column)
    values: list[Any] = column.tolist()
    return map(NUMBERS[column.dtype], values) if column.dtype in NUMBERS else values


def whole_column(pieces: Iterable[Column], count: int) -> np.ndarray:
    """Numbers of one shape are stacked, and anything else is an array of objects.

    A null among text is ``""``, since None can't be sorted.
    """
    whole, done = None, 0
    for piece in map(_array, pieces):
        if whole is None:
            whole = np.empty((count, *piece.shape[1:]), piece.dtype)
        if (piece.dtype, piece.shape[1:]) != (whole.dtype, whole.shape[1:]):
            if whole.dtype != object:
                whole, earlier = np.empty(count, object), whole[:done]
                whole[:done] = _objects(earlier)
            piece = _objects(piece)
        whole[done : done + len(piece)] = piece
        done += len(piece)
    assert whole is not None
    if whole.dtype == object and {*map(type, whole)} <= {str, type(None)}:
        whole[np.equal(whole, np.array(None))] = ""
    return whole


def whole_lengths(name: str, pieces: Iterable[Column], count: int) -> np.ndarray:
    """A null's length is 0."""
    return whole_column((_lengths(name, piece) for piece in pieces), count)


def _lengths(name: str, piece: Column) -> np.ndarray:
    if isinstance(piece, Ragged):
        return np.diff(piece.ends).astype(np.int64)
    if isinstance(piece, np.ndarray) and piece.ndim > 1:
        return np.full(len(piece), piece.shape[1], np.int64)
    try:
        return np.array([0 if value is None else len(value) for value in piece], np.int64)
    except TypeError:
        value = next(v for v in piece if v is not None and not isinstance(v, Sized))
        raise ValueError(f"column {name!r} holds {value}, which has no length") from None


def _array(piece: Column) -> np.ndarray:
    if isinstance(piece, Ragged):
        stacked = piece.stacked()
        return _objects(piece) if stacked is None else stacked
    return _objects(piece) if isinstance(piece, list) else piece


def _objects(piece: Column) -> np.ndarray:
    known: dict[str, str] = {}  # A column of labels then costs a pointer for each row.
    values = (known.setdefault(v, v) if type(v) is str else v for v in piece)
    owned = (value.copy() if isinstance(value, np.ndarray) else value for value in values)
    return np.fromiter(owned, object, len(piece))
