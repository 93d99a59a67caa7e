"""Finding the object that keeps a recipe from being pickled."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from aloader.wire.recipe import Recipe


def find_unpicklable(recipe: Recipe, pickles: Callable[[Any], bool]) -> str:
    """The path to the innermost object that can't be pickled, such as ``dataset.client._lock``."""
    path, value, seen = "", recipe, {id(recipe)}
    parts: Any = [(name, getattr(recipe, name)) for name in Recipe.__slots__]
    while found := next((p for p in parts if id(p[1]) not in seen and not pickles(p[1])), None):
        path, value = path + found[0], found[1]
        seen.add(id(value))
        parts = _parts(value)
    return f"{path or 'the dataset'} (a {type(value).__name__})"


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        scope = {name: value.__globals__.get(name) for name in value.__code__.co_names}
        scope.update((name, cell.cell_contents) for name, cell in cells)
        yield from ((f" -> {name}", part) for name, part in scope.items())
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, (list, tuple)):
        yield from ((f"[{place}]", part) for place, part in enumerate(value))
    elif isinstance(value, type):
        members = vars(value).items()
        yield from ((f".{k}", v) for k, v in members if callable(v) or not k.startswith("_"))
    elif hasattr(value, "__dict__"):
        yield from ((f".{name}", part) for name, part in vars(value).items())
        yield "", type(value)
