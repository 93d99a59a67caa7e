"""Taking a handler's result apart into one row for each item: the reverse of collation.

What a value is never depends on its length, or a result that happened to fit both readings would
give callers each other's answers. A list is always one entry for each item. A tuple is a container
of such fields, unless it holds nothing but single values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aloader.batch import tensors, tree
from aloader.errors import LoaderError


def split_rows(result: Any, count: int, path: str = "result") -> list[Any]:
    if _has_fields(result):
        fields = {
            key: [None] * count
            if x is None
            else split_rows(x, count, path + tree.step(result, key))
            for key, x in tree.children(result).items()
        }
        return [
            tree.rebuild(result, {key: rows[place] for key, rows in fields.items()})
            for place in range(count)
        ]
    if not _has_rows(result):
        raise LoaderError(
            f"the handler's {path} must have one row for each item, "
            f"but is a {type(result).__name__}"
        )
    if len(result) != count:
        raise LoaderError(
            f"the handler's {path} has {len(result)} rows for {count} items. A list holds one "
            "entry for each item, and a tuple or mapping holds fields."
        )
    if len(rows := list(map(_own, result))) != count or hasattr(result, "columns"):
        raise LoaderError(f"iterating the handler's {path} doesn't give its rows: make it a list")
    return rows


def _has_fields(value: Any) -> bool:
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return any(_has_rows(part) or tree.is_container(type(part)) for part in value)
    return not isinstance(value, list) and tree.is_container(type(value))


def _has_rows(value: Any) -> bool:
    if isinstance(value, (str, bytes, bytearray, Mapping)):
        return False
    return isinstance(value, Sequence) or len(getattr(value, "shape", ())) > 0


def _own(row: Any) -> Any:
    """A view would keep the whole batch alive, and its slab leased, for as long as one answer."""
    if isinstance(row, np.ndarray):
        return row if row.base is None else row.copy()
    return row.clone() if tensors.is_plain(row) else row
