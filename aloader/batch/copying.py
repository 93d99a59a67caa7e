"""A sample's or a batch's values as they are now, which its maker can't change afterwards."""

from __future__ import annotations

import array
import copy
import dataclasses
import functools
import mmap
import sys
from collections import UserDict, deque
from collections.abc import Callable
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from aloader._util.typed_numbers import DTYPES, NUMBERS
from aloader.batch import tensors, tree

# A record of NumPy's is a view of its array, unlike its other scalars.
IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, *np.sctypeDict.values()} - {np.void}
) | {*NUMBERS.values()}


def snapshot(value: Any) -> Any:
    """A copy of the arrays, tensors, images and containers in ``value``, each of its own type.

    Read-only memory is shared with the original. So is any other object, since a copy of it could
    mean anything.
    """
    try:
        return value if (kind := type(value)) in IMMUTABLE else _copier(kind)(value)
    except RecursionError:  # It contains itself.
        return value


def writable_snapshot(value: Any) -> Any:
    def writable(leaf: Any) -> Any:
        return _own(leaf) if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf

    return tree.map_leaves(writable, snapshot(value))


def _choose_copier(kind: Any) -> Callable[[Any], Any]:
    plain = {np.ndarray: _array, dict: _dict, list: _list, tuple: _tuple}
    if kind in plain:
        return plain[kind]  # type: ignore[return-value]
    if kind in DTYPES:
        return lambda items: kind(_list(items))
    if issubclass(kind, np.ndarray):
        return lambda value: value if _is_constant(value) else _own(value)
    if tensors.is_tensor_type(kind):
        return _tensor
    if issubclass(kind, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return _image
    if kind in (np.void, np.record, bytearray, set, array.array):
        return kind.copy if issubclass(kind, np.void) else copy.copy
    if kind is memoryview:
        return lambda view: view if type(view.obj) is bytes else np.array(view).data
    if kind is deque:
        return lambda items: deque(_copies(items), items.maxlen)
    if issubclass(kind, SimpleNamespace) or tree.is_container(kind):
        return _container
    return lambda value: value


_copier: Callable[[type], Callable[[Any], Any]] = functools.lru_cache(256)(_choose_copier)


# These are written for speed: plain loops, and no call for a value that needs no copy.


def _copies(values: Any) -> list[Any]:
    copies = []
    for value in values:
        copies.append(value if (kind := type(value)) in IMMUTABLE else _copier(kind)(value))
    return copies


def _list(values: list[Any]) -> list[Any]:
    return values.copy() if IMMUTABLE.issuperset(map(type, values)) else _copies(values)


def _dict(values: dict[Any, Any]) -> dict[Any, Any]:
    copies = values.copy()
    for key, value in values.items():
        if (kind := type(value)) not in IMMUTABLE:
            copies[key] = _copier(kind)(value)
    return copies


def _tuple(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_copies(values))


def _array(value: np.ndarray) -> np.ndarray:
    return value.copy() if value.flags.writeable or not _is_constant(value) else value


def _is_constant(value: np.ndarray) -> bool:
    """Whether the memory under an array is read-only, and not merely this view of it."""
    while isinstance(value.base, np.ndarray):
        value = value.base
    return not value.flags.writeable and type(value.base) in (type(None), bytes, mmap.mmap)


def _own(value: np.ndarray) -> np.ndarray:
    return np.array(value, order="C", subok=not isinstance(value, np.memmap))


def _tensor(tensor: Any) -> Any:
    if tensor.requires_grad or type(clone := tensor.clone()) is not type(tensor):
        return tensor
    for name, value in vars(tensor).items():
        vars(clone).setdefault(name, value)
    return clone


def _image(image: Any) -> Any:
    # A file's image isn't decoded yet. Only one with frames is given again, at its next frame.
    return image if image.format and not getattr(image, "is_animated", False) else image.copy()


def _container(node: Any) -> Any:
    """One of the user's own type. It is shared, if no other like it can be made."""
    try:
        clone = _with_copies(node)
    except RecursionError:
        raise
    except Exception:
        return node
    return clone if type(clone) is type(node) else node


def _with_copies(node: Any) -> Any:
    # A mapping is copied by what it stores, since reading it may decode or fetch something.
    if isinstance(node, UserDict):
        clone: Any = copy.copy(node)
        clone.data = _dict(node.data)
    elif isinstance(node, dict) and getattr(node, "__dict__", None) is not node:
        clone, attributes = copy.copy(node), getattr(node, "__dict__", {})
        for (key, old), new in zip(dict.items(node), _copies(dict.values(node)), strict=True):
            dict.__setitem__(clone, key, new)
            if key in attributes and attributes[key] is old:
                vars(clone)[key] = new
    elif isinstance(node, SimpleNamespace):
        clone = copy.copy(node)
        vars(clone).update(_dict(vars(node)))
    elif isinstance(node, (dict, MappingProxyType, tuple, list)) or dataclasses.is_dataclass(node):
        clone = tree.rebuild(node, _dict(dict(tree.children(node))))
        if isinstance(node, (tuple, list)) and hasattr(node, "__dict__"):
            vars(clone).update(vars(node))
    else:  # Another mapping. It is copied if it only wraps a dict.
        clone = node
        for name, stored in vars(node).items():
            if type(stored) is dict and _wraps(node, stored):
                clone = copy.copy(node)
                vars(clone)[name] = _dict(stored)
    return clone


def _wraps(mapping: Any, stored: dict[Any, Any]) -> bool:
    return len(stored) == len(mapping) and all(mapping[key] is stored[key] for key in stored)
