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


class Opener(NamedTuple):
    names: frozenset[str]
    """The globals that it sets, and the attributes of anything but ``self``."""
    attributes: frozenset[str]
    """Those of ``self``."""
    keys: frozenset[Any]
    """Of the items that it sets. ``...`` stands for one that it computes."""
    reads: frozenset[str]

    def may_set(self, name: str, path: tuple[tuple[bool, Any], ...], is_handle: bool) -> bool:
        """For the global or class attribute ``name``, or for the part of it at ``path``."""
        if not path:
            return name in self.names
        is_item, key = path[-1]
        if not is_item:
            return key in self.names or key in self.attributes
        holders = {name, *(step for _, step in path[:-1])}
        return bool(holders & self.reads) and (key in self.keys or (is_handle and ... in self.keys))


def opener_of(code: types.CodeType, steps: list[dis.Instruction]) -> Opener | None:
    names, attributes, keys, reads = set[str](), set[str](), set[Any](), set[str]()
    for before, step in itertools.pairwise(steps):
        if step.opname == "STORE_ATTR" and _last_name(before) == "self":
            attributes.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            names.add(step.argval)
        elif step.opname == "STORE_SUBSCR":
            is_constant = before.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            keys.add(before.argval if is_constant and type(before.argval) in (str, int) else ...)
        elif step.opname in _READS and type(step.argval) is str:
            reads.add(step.argval)
    if "setdefault" in reads:
        keys.add(...)
    if code.co_name in ("__init__", "__post_init__") or not (keys or reads & (names | attributes)):
        return None
    return Opener(frozenset(names), frozenset(attributes), frozenset(keys), frozenset(reads))


def _last_name(step: dis.Instruction) -> Any:
    """From Python 3.13, one instruction may load two."""
    return step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
