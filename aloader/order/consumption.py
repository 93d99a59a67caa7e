"""Whether a source starts again when it is iterated again, or is used up by being read.

Trying it would take an item. So this looks at what its iteration can reach: its attributes, and the
variables that its own code names.
"""

from __future__ import annotations

import contextlib
import inspect
import io
import numbers
import os
import types
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

_VALUES = (numbers.Number, str, bytes, os.PathLike, range, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_COLLECTIONS = (list, tuple, dict, set, frozenset, np.ndarray)


def is_consumed(dataset: Any) -> bool:
    """Whether an ``IterableDataset`` that hasn't been read yet holds a queue or an iterator.

    A file doesn't count, since a dataset can go back in one.
    """
    if hasattr(dataset, "set_epoch") or hasattr(dataset, "load_state_dict"):
        return False
    return any(
        hasattr(type(each), "get_nowait")
        or (isinstance(each, Iterator) and not isinstance(each, io.IOBase))
        for each in _held(dataset)
    )


def plain_state(source: Any) -> list[Any] | None:
    """What reading would change if it used the source up. None if that may be out of sight."""
    if isinstance(source, Sized):
        return [len(source)]
    state: list[Any] = []
    for each in _held(source):
        if isinstance(each, _COLLECTIONS):
            state.append(each.shape if isinstance(each, np.ndarray) else len(each))
        elif isinstance(each, _VALUES):
            state.append(each)
        elif not isinstance(each, _CODE):
            return None
    return state


def _held(source: Any) -> list[Any]:
    kind = type(source)
    names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    held = [*getattr(source, "__dict__", {}).values(), *(getattr(source, n, None) for n in names)]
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
    return held
