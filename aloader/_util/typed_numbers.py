"""Python's own numbers and lists, marked with the dtype that they were stored in.

A table's sample holds these and not NumPy's, because code that is written for the one goes wrong
silently on the other: ``ids + [eos]`` would add to every token, and a ``uint8`` would wrap round.
Only collation looks at the mark. Whatever is computed from a marked value is plain.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


class _List(list[Any]):
    __slots__ = ()

    def __getitem__(self, at: Any) -> Any:
        found = list.__getitem__(self, at)
        return type(self)(found) if type(at) is slice else found

    def copy(self) -> _List:
        return type(self)(self)


def _marked(base: type, dtype: np.dtype[Any], suffix: str) -> type:
    name = dtype.name.title() + suffix
    globals()[name] = kind = type(name, (base,), {"__slots__": ()})  # For pickle to find it.
    return kind


_NARROW = [*map(np.dtype, ["i1", "i2", "i4", "u1", "u2", "u4", "u8", "f2", "f4"])]
NUMBERS = {dtype: _marked(float if dtype.kind == "f" else int, dtype, "") for dtype in _NARROW}
"""Plain numbers collate to the other dtypes."""
LISTS = {
    dtype: _marked(_List, dtype, "List") for dtype in [*_NARROW, np.dtype("f8"), np.dtype("?")]
}
DTYPES = {kind: dtype for kinds in (NUMBERS, LISTS) for dtype, kind in kinds.items()}


def list_marker(dtype: np.dtype[Any]) -> Callable[[list[Any]], list[Any]]:
    """Marks a list, at any level, only if it wouldn't collate to ``dtype`` as it is."""
    if dtype in NUMBERS:
        return LISTS[dtype]
    empty = LISTS.get(dtype, list)
    return lambda items: items or empty()


def marked_list(array: np.ndarray) -> list[Any]:
    items = array.tolist() if array.ndim == 1 else [*map(marked_list, array)]
    return list_marker(array.dtype)(items)
