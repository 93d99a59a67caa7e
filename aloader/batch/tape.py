"""Small samples of one form, recorded for several batches at once and cut into those afterwards.

Every sample has exactly the first one's containers, types, dtypes and shapes. So each batch that is
cut from a tape equals what ``collate`` makes of its own samples.
"""

from __future__ import annotations

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.batch.collation import NUMBERS, Collator
from aloader.batch.columns import form_of
from aloader.context import Cursor

# Not NumPy's text or times, whose dtype depends on the other samples in the batch.
_SINGLES = NUMBERS | {str, bytes, type(None)}
_SCOPE: dict[str, Any] = {}
_RECORDER = """
def record(places, dataset, transform, cursor, {names}):
    for cursor.place, index in places:
        sample = dataset[index]
        if transform is not None:
            sample = transform(sample)
        try:
            {lines}
        except (KeyError, ValueError, TypeError, RuntimeError):  # Or a tensor's refusals.
            break
    else:
        return ()
    return (sample,)
"""


class Tape:
    record: Callable[[Iterable[tuple[int, Any]], Any, Any, Cursor], tuple[Any, ...]]
    """Takes (place, index) pairs, a dataset and a transform. It stops at a sample of another form,
    which it gives back. Like ``columns``, it is written out field by field for speed."""

    def __init__(self) -> None:
        self._constants: list[Any] = []
        self._checks: list[str] = []
        self._stores: list[str] = []

    def begin(self, sample: Any, cursor: Cursor) -> bool:
        """Record the first sample. False if it has no form that a tape can take."""
        if form_of(sample, []) is None:
            return False
        self._structure = self._plan(sample, "sample")
        code = _recorder(len(self._constants), (*self._checks, *self._stores))
        self.record = FunctionType(code, _SCOPE, argdefs=tuple(self._constants))
        return not self.record([(0, 0)], [sample], None, cursor)

    def take(self, start: int, count: int) -> Any:
        """The tree of so many samples from ``start``. Nothing can be recorded after this."""
        return _tree(self._structure, slice(start, start + count)) if count else None

    def joined(self, count: int) -> Any:
        """The first so many samples as one batch, or ``Misfit``."""
        return Collator().join(self.take(0, count))

    def _named(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _plan(self, node: Any, name: str) -> Any:
        """``node``, with a function from a slice to those samples' values in each leaf's place."""
        kind, check, named = type(node), self._checks.append, self._named
        check(f"if type({name}) is not {named(kind)}: break")
        if kind is tuple or kind is dict:
            names = [f"{name}_{number}" for number in range(len(node))]
            if kind is tuple:
                check(f"{', '.join(names)}, = {name}")
                return tuple(map(self._plan, node, names))
            check(f"if [*{name}] != {named([*node])}: break")  # A batch keeps their order.
            self._checks += (f"{n} = {name}[{named(k)}]" for n, k in zip(names, node, strict=True))
            return dict(zip(node, map(self._plan, node.values(), names), strict=True))
        if kind is not np.ndarray and not tensors.is_tensor_type(kind):
            column: list[Any] = []
            self._stores.append(f"{named(column)}.append({name})")
            if kind not in _SINGLES:
                check("break")
            return column.__getitem__
        row = node if kind is np.ndarray else node.numpy()
        if row is not node:
            check(f"{name}_row = {name}.numpy()")
            name += "_row"
        dtype = named(row.dtype)
        check(f"if {name}.dtype is not {dtype} and {name}.dtype != {dtype}: break")
        if row.ndim == 1:  # Quicker than making a tuple of the shape.
            check(f"if {name}.ndim != 1 or len({name}) != {named(len(row))}: break")
        else:
            check(f"if {name}.shape != {named(row.shape)}: break")
        # A row that isn't contiguous, where the first was, is refused with a ValueError.
        rows, as_bytes = io.BytesIO(), "" if row.flags.c_contiguous else ".tobytes()"
        self._stores.append(f"{named(rows.write)}({name}{as_bytes})")
        return functools.partial(_stacked, rows, row.shape, row.dtype, row is node)


def cut(joined: Any, sizes: Sequence[int]) -> list[Any]:
    """The batches of so many samples each. None shares memory with another, or with ``joined``."""
    ends = itertools.accumulate(sizes, initial=0)
    return _cut(joined, [*itertools.starmap(slice, itertools.pairwise(ends))])


def _cut(node: Any, slices: list[slice]) -> list[Any]:
    kind = type(node)
    if kind is np.ndarray:
        return [node[each].copy() for each in slices]
    if kind is list:
        return [node[each] for each in slices]
    if kind is not tuple and kind is not dict:
        name = tensors.dtype_name(node.dtype)
        return [tensors.from_array(array, name) for array in _cut(node.numpy(), slices)]
    fields = [_cut(child, slices) for child in (node if kind is tuple else node.values())]
    batches = zip(*fields, strict=True)
    return list(batches) if kind is tuple else [dict(zip(node, b, strict=True)) for b in batches]


def _tree(node: Any, which: slice) -> Any:
    if type(node) is dict:
        return {key: _tree(child, which) for key, child in node.items()}
    return tuple(_tree(child, which) for child in node) if type(node) is tuple else node(which)


def _stacked(rows: io.BytesIO, shape: Any, dtype: Any, is_array: bool, which: slice) -> Any:
    offset, count = which.start * math.prod(shape) * dtype.itemsize, which.stop - which.start
    block: np.ndarray = np.ndarray((count, *shape), dtype, rows.getvalue(), offset)
    return block if is_array else tensors.from_array(block.copy(), dtype.name)


@functools.lru_cache(maxsize=64)
def _recorder(constants: int, lines: tuple[str, ...]) -> CodeType:
    """Nothing of the sample's own is in the text."""
    names = ", ".join(f"c{number}" for number in range(constants))
    exec(_RECORDER.format(names=names, lines=f"\n{' ' * 12}".join(lines)), _SCOPE)
    return _SCOPE.pop("record").__code__  # type: ignore[no-any-return]
