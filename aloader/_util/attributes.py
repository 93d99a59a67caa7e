"""What an object of the user's holds. Any module may import this."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any


def attributes_of(value: Any) -> Iterator[Any]:
    """The values in its ``__dict__`` and its slots. No property is run."""
    yield from getattr(value, "__dict__", {}).values()
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if inspect.ismemberdescriptor(slot):
                yield getattr(value, name, None)
