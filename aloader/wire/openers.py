"""Telling from its code whether a function opens something on first use.

Such a function reads a name that it also sets. What it has opened in the parent needn't travel,
since a worker opens its own. A plain setter reads nothing, and nor does a constructor count.
"""

from __future__ import annotations

import dis
import itertools
import types
from typing import Any, NamedTuple

_READS = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"  # The last, as for `hasattr`.
_ADDS = "setdefault", "append"


class Opener(NamedTuple):
    names: frozenset[str]
    """The globals that it sets, and the attributes of anything but ``self``."""
    attributes: frozenset[str]
    """Those of ``self``."""
    keys: frozenset[Any]
    """Of the items that it sets, where those are constants."""
    reads: frozenset[str]
    tables: frozenset[str]
    """The globals and attributes that it sets items of, or adds to."""

    def may_set(self, name: str, path: tuple[tuple[bool, Any], ...], is_handle: bool) -> bool:
        """For the global or class attribute ``name``, or for the part of it at ``path``."""
        if not path:
            return name in self.names
        is_item, key = path[-1]
        if not is_item:
            return key in self.names or key in self.attributes
        holders = {name, *(step for _, step in path[:-1])}
        return bool(holders & self.tables) and (key in self.keys or is_handle)


def opener_of(code: types.CodeType, steps: list[dis.Instruction]) -> Opener | None:
    names, attributes, reads, tables = set[str](), set[str](), set[str](), set[str]()
    keys = set[Any]()
    read_at: dict[Any, set[str]] = {}  # In `a.b[c] = d`, a, b and the store begin in one column.
    for before, step in itertools.pairwise(steps):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname == "STORE_ATTR" and _last_name(before) == "self":
            attributes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            names.add(step.argval)
        elif step.opname == "STORE_SUBSCR":
            tables |= read_at.get(start, set())
            if before.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                keys.add(before.argval)
        elif step.opname in _READS and type(step.argval) is str:
            if step.argval in _ADDS and before.opname in _READS:
                tables.add(str(before.argval))
            reads.add(step.argval)
            read_at.setdefault(start, set()).add(step.argval)
    is_constructor = code.co_name in ("__init__", "__post_init__")
    if is_constructor or not (tables or reads & (names | attributes)):
        return None
    return Opener(*map(frozenset, (names, attributes, keys, reads, tables)))


def _last_name(step: dis.Instruction) -> Any:
    """From Python 3.13, one instruction may load two."""
    return step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
