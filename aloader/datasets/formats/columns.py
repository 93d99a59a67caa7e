"""The ``columns`` option, and the errors about columns that all tables share."""

from __future__ import annotations

import collections
import difflib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from aloader.errors import DataError
from aloader.storage import File

_SHOWN = 50


def check_names(option: str, names: Any) -> list[str] | None:
    if names is None:
        return None
    ordered = isinstance(names, Iterable) and not isinstance(names, (str, bytes, set, frozenset))
    listed = list(names) if ordered else []
    if not ordered or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{option} must be a list of column names, not {names!r}")
    if not listed:
        raise ValueError(f"{option} is empty")
    if (twice := repeated(listed)) is not None:
        raise ValueError(f"{option} has {twice!r} twice")
    return [str(name) for name in listed]


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in collections.Counter(names).items() if count > 1), None)


def check_known(option: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, list(known), 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            shown = ", ".join(map(repr, list(known)[:_SHOWN]))
            more = f" and {len(known) - _SHOWN:,} more" if len(known) > _SHOWN else ""
            raise ValueError(
                f"{option} has {name!r}, which isn't a column. The columns are {shown}{more}.{hint}"
            )


def choose(columns: list[str] | None, tables: Sequence[tuple[File, Collection[str]]]) -> list[str]:
    """The columns of a sample, given each file's. Every file must have them, in any order."""
    holders: dict[str, File] = {}
    for file, names in tables:
        for name in names:
            holders.setdefault(name, file)
    check_known("columns", columns or (), holders)
    chosen = columns or list(holders)
    for file, names in tables:
        if lacking := set(chosen).difference(names):
            name = min(lacking, key=chosen.index)
            raise disagreement(name, holders[name], file)
    return chosen


def disagreement(name: str, holder: File, lacker: File) -> DataError:
    return DataError(
        f"{holder.name!r} has the column {name!r}, but {lacker.name!r} doesn't. "
        "Choose columns that all the files have with columns=, or open the files separately."
    )
