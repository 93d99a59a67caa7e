"""Whether a source is used up by being read, so that a pass which was left must go on.

Trying it would take an item. So this looks at what its iteration can reach: its attributes, and the
variables that its own code names. With no sign there, a source is taken to start again.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import itertools
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aloader._util.attributes import attributes_of

# What queues, sockets and the consumers of message brokers are read with.
_TAKING = ("get_nowait", "recv", "receive", "getone", "poll")
_COLLECTIONS = (list, tuple, dict, set, deque)
_MOST_NESTED = 16


class Consumption:
    """Make it before the source is read."""

    def __init__(self, source: Any) -> None:
        held = _held(source)
        self._certain = any(map(_gives_once, held)) or _takes(source)
        self._lengths = [(each, len(each)) for each in held if isinstance(each, _COLLECTIONS)]

    def __bool__(self) -> bool:
        return self._certain or any(len(each) < length for each, length in self._lengths)


def _gives_once(held: Any) -> bool:
    """A source can go back in a file, and a counter holds no data."""
    if isinstance(held, (Iterator, AsyncIterator)):
        return not isinstance(held, (io.IOBase, itertools.count))
    return _takes(held) or (isinstance(held, deque) and bool(held))


def _takes(held: Any) -> bool:
    return any(hasattr(type(held), name) for name in _TAKING)


def _held(source: Any) -> list[Any]:
    kind, held = type(source), [*attributes_of(source)]
    code = [getattr(kind, name, None) for name in ("__iter__", "__aiter__", "__next__")] + held
    for function in code:
        if not inspect.isfunction(function):
            continue
        with contextlib.suppress(ValueError):  # A variable that isn't set yet.
            named = inspect.getclosurevars(function)
            found = [*named.nonlocals.values(), *named.globals.values()]
            found += [getattr(kind, name) for name in named.unbound if hasattr(kind, name)]
            held += found
            code += [
                each
                for each in found
                if getattr(each, "__module__", None) == function.__module__
                and not any(each is other for other in code)
            ]
    small = [each for each in held if isinstance(each, _COLLECTIONS) and len(each) <= _MOST_NESTED]
    return held + [
        part for each in small for part in (each.values() if isinstance(each, dict) else each)
    ]
