"""What an object of the user's holds. Any module may import this."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any


def slots_of(value: Any) -> dict[str, Any]:
    """Each slot's descriptor, by name."""
    return {
        name: slot
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, slot in vars(kind).items()
        if inspect.ismemberdescriptor(slot)
    }


def named_attributes(value: Any) -> Mapping[str, Any]:
    """What is in its ``__dict__`` and its slots. No property is run."""
    own, filled = getattr(value, "__dict__", {}), {}
    for name, slot in slots_of(value).items():
        with contextlib.suppress(AttributeError):
            filled[name] = slot.__get__(value)
    return {**own, **filled} if filled else own


def attributes_of(value: Any) -> Iterator[Any]:
    yield from named_attributes(value).values()
