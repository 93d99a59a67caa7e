"""Collating a column that a dataset has read whole, with no step for each sample."""

from __future__ import annotations

from typing import Any

import numpy as np

from aloader.batch import stacking
from aloader.batch.padding import Padding
from aloader.datasets.columns import Ragged


def is_whole(values: Any) -> bool:
    return type(values) is Ragged or (type(values) is np.ndarray and values.dtype.kind in "biufc")


def stack_whole(
    column: np.ndarray | Ragged, pad: Padding | None, space: stacking.Space
) -> np.ndarray:
    """What stacking its rows would give. It is the column's own memory, where that can be."""
    if not isinstance(column, Ragged):
        if stacking.padded_shape(column.shape[1:], pad) != column.shape[1:]:
            return stacking.stack_arrays(list(column), column.dtype, space, pad)
        return column if column.flags.writeable else column.copy()
    if (stacked := column.stacked()) is not None:
        return stack_whole(stacked, pad, space)
    return stacking.stack_arrays(list(column), column.values.dtype, space, pad)
