"""Giving each numeric column one dtype in every batch, from what the scans of all files found.

No value is ever rounded: a column that no dtype holds exactly is refused.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aloader.errors import DataError

Nulls: TypeAlias = Mapping[str, float | None]


class Numbers(NamedTuple):
    """What one file has in a column of numbers. It is stored in indexes."""

    dtype: str | None
    """None if it has only nulls."""
    has_nulls: bool = False
    least: int = 0
    greatest: int = 0
    """These two matter only for integers of 64 bits or more."""
    depth: int = 0
    """How many lists the numbers are inside."""


class Plan(NamedTuple):
    dtype: np.dtype[Any]
    fill: float | None
    """What a null becomes, if there are any."""
    depth: int = 0


def check_nulls(nulls: Any) -> dict[str, Any]:
    if nulls is None:
        return {}
    if isinstance(nulls, Mapping):
        plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in nulls.items()}
        if all(value is None or isinstance(value, (int, float)) for value in plain.values()):
            return plain
    raise TypeError(
        f"nulls must give columns a number or None, as in {{'parent_id': -1}}, not {nulls!r}"
    )


def plan_for(name: str, files: Sequence[tuple[str, Any]], nulls: Nulls) -> Plan | None:
    """``files`` are names, each with its ``Numbers``, or None if it has other values there."""
    fill = nulls.get(name, math.nan)
    found = [(file, Numbers(*facts)) for file, facts in files if facts is not None]
    depths = {each.depth for _, each in found if each.dtype or each.depth} or {0}
    if name in nulls and fill is not None and (len(found) < len(files) or depths != {0}):
        raise ValueError(f"nulls has {name!r}, which isn't a column of numbers or booleans")
    if fill is None or len(found) < len(files) or len(depths) > 1:
        return None
    (depth,), dtypes = depths, {np.dtype(each.dtype) for _, each in found if each.dtype}
    has_nulls = not depth and any(each.has_nulls for _, each in found)
    kinds = {dtype.kind for dtype in dtypes}
    if "b" in kinds and len(kinds) > 1:
        return None
    if name not in nulls and (not kinds or (has_nulls and kinds == {"b"})):
        return None  # NaN would count as true.
    if has_nulls and not (dtypes and _holds(_common(dtypes, found), fill)):
        dtypes.add(np.result_type(type(fill)))
        found += [("nulls=", Numbers(None, False, fill, fill))] if isinstance(fill, int) else []
    dtype = _common(dtypes, found)
    for file, each in found:
        for value in (each.least, each.greatest):
            if value and not _holds(dtype, value):
                raise inexact(f"{file!r} has {value} in column {name!r}", name, dtype)
    return Plan(dtype, fill if has_nulls else None, depth)


def inexact(what: str, name: str, dtype: np.dtype[Any]) -> DataError:
    return DataError(
        f"{what}. Its nulls or other values make that column {dtype}, which can't hold this "
        f"exactly. Give its nulls a number with nulls={{{name!r}: -1}}, keep its values as "
        f"stored with nulls={{{name!r}: None}}, or leave it out with columns="
    )


def _common(dtypes: set[np.dtype[Any]], found: list[tuple[str, Numbers]]) -> np.dtype[Any]:
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind != "f" for each in dtypes):  # uint64, and signed ones.
        return np.dtype(np.uint64 if any(each.greatest >> 63 for _, each in found) else np.int64)
    return dtype


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind == "f":
        return isinstance(value, float) or abs(value) <= 2 ** (np.finfo(dtype).nmant + 1)
    if dtype.kind == "b":
        return isinstance(value, bool)
    return isinstance(value, int) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
