"""What counts as a container in a sample or a batch, and how one is taken apart and rebuilt."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def is_container(kind: type) -> bool:
    return issubclass(kind, (dict, tuple, list, Mapping)) or dataclasses.is_dataclass(kind)


def children(node: Any) -> Mapping[Any, Any]:
    """A container's values, by key, place or field name."""
    if isinstance(node, (dict, Mapping)):
        return node
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def rebuild(like: Any, values: dict[Any, Any]) -> Any:
    """A container of the same type as ``like`` that holds ``values``. ``like`` is not changed."""
    kind = type(like)
    if kind is dict:
        return values
    if kind is tuple:
        return tuple(values.values())
    if isinstance(like, Mapping):
        return _rebuild_mapping(like, values)
    if isinstance(like, (tuple, list)):
        return _rebuild_sequence(kind, values.values())
    # Not through __init__: a __post_init__ that checks a sample would refuse a batch.
    clone = copy.copy(like)
    for name, value in values.items():
        object.__setattr__(clone, name, value)
    return clone


def step(node: Any, key: Any) -> str:
    """How Python code gets from ``node`` to its child ``key``."""
    if issubclass(type(node), tuple) and hasattr(node, "_fields"):
        return f".{node._fields[key]}"
    return f"[{key!r}]" if isinstance(node, (Mapping, tuple, list)) else f".{key}"


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """``node`` with ``function`` applied to each leaf. Containers with no change are kept."""
    if not is_container(type(node)):
        return function(node)
    old = children(node)
    new = {key: map_leaves(function, child) for key, child in old.items()}
    return node if all(new[key] is child for key, child in old.items()) else rebuild(node, new)


def _rebuild_mapping(like: Mapping[Any, Any], values: dict[Any, Any]) -> Any:
    try:
        built = type(like)(values)  # type: ignore[call-arg]
        if built.keys() == values.keys():
            return built
    except Exception:
        pass  # Its constructor takes something else.
    # Only these are known to have copies that don't share their storage with the original.
    if isinstance(like, (dict, UserDict)):
        clone = copy.copy(like)
        clone.update(values)
        return clone
    return values


def _rebuild_sequence(kind: Any, values: Iterable[Any]) -> Any:
    if hasattr(kind, "_make"):
        return kind._make(values)
    try:
        return kind(values)
    except (TypeError, ValueError):  # For example torch.Size, which holds only integers.
        return tuple(values) if issubclass(kind, tuple) else list(values)
