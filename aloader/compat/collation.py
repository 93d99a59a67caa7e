"""torch's ``default_collate``, with its large fields written straight into the slab.

torch's own function walks the samples, so containers, registered types and errors are torch's.
Only the stacking of arrays and tensors is replaced.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as theirs

from aloader.batch import stacking, tensors
from aloader.batch.collation import Collator
from aloader.batch.stacking import Space

_STOCK: dict[type, Any] = {
    torch.Tensor: theirs.collate_tensor_fn,
    np.ndarray: theirs.collate_numpy_array_fn,
    dict: None,
    tuple: None,
}
_HEAP = Space()


class TorchCollator(Collator):
    def __call__(
        self, samples: Sequence[Any], space: Space = _HEAP, names: Sequence[Any] | None = None
    ) -> Any:
        functions = theirs.default_collate_fn_map | {
            torch.Tensor: functools.partial(stack_tensors, space=space),
            np.ndarray: functools.partial(_stack_arrays, space=space),
        }
        return theirs.collate(samples, collate_fn_map=functions)

    def join(self, columns: Any, holder: type = list) -> Any:
        """``holder`` is what torch would put a field's values in, and keep for text."""
        if type(columns) is dict:
            return {key: self.join(child) for key, child in columns.items()}
        if type(columns) is tuple:
            return [self.join(child, tuple) for child in columns]
        if type(columns) is list:
            return self(holder(columns))
        return torch.from_numpy(columns) if type(columns) is np.ndarray else columns


def for_workers(collate_fn: Any) -> Any:
    """``collate_fn``, or a faster equal."""
    if collate_fn is not theirs.default_collate:
        return collate_fn
    # A function of the user's must not get a staged row: it could keep it, and the slab is reused.
    for key, function in theirs.default_collate_fn_map.items():
        if any(issubclass(kind, key) and function is not own for kind, own in _STOCK.items()):
            return collate_fn
    return TorchCollator()


def adopt_registry(functions: dict[Any, Any]) -> None:
    """In a worker: take over the parent's ``default_collate_fn_map``, as a forked one would."""
    theirs.default_collate_fn_map.clear()
    # torch's makes a file in /dev/shm for each batch, also under a collate_fn of the user's.
    theirs.default_collate_fn_map.update(
        (key, stack_tensors if function is theirs.collate_tensor_fn else function)
        for key, function in functions.items()
    )


def stack_tensors(rows: Sequence[Any], *, collate_fn_map: Any = None, space: Space = _HEAP) -> Any:
    if (block := space.already_stacked(rows)) is not None:
        return block
    if not tensors.is_plain(first := rows[0]):
        return theirs.collate_tensor_fn(rows, collate_fn_map=collate_fn_map)
    # As in torch's workers, the batch has the first sample's dtype.
    shape = len(rows), *first.shape
    if space is _HEAP or not first.numel():
        out = first.new_empty(shape)
    else:
        block = space.allocate(shape, tensors.carrier(first.dtype))
        out = tensors.from_array(block, tensors.dtype_name(first.dtype))
    return torch.stack(tuple(rows), out=out)


def _stack_arrays(rows: Sequence[Any], *, collate_fn_map: Any, space: Space) -> Any:
    first = rows[0]
    if first.dtype.kind in "biufc" and first.dtype.isnative:
        block = space.already_stacked(rows)
        if block is None and all(_alike(row, first) for row in rows):
            block = stacking.stack_arrays(rows, first.dtype, space)
        if block is not None:
            return torch.from_numpy(block)
    return theirs.collate_numpy_array_fn(rows, collate_fn_map=collate_fn_map)


def _alike(row: Any, first: np.ndarray) -> bool:
    return type(row) is np.ndarray and row.dtype == first.dtype and row.shape == first.shape
