"""Finding the objects of some types that a dataset or a function can get at.

The search follows attributes, containers, closures, classes, and the globals that code names. It
runs none of the user's code, and keeps out of whatever leads to the rest of the program: loggers,
threads, loops and loaders.
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from aloader.batch.copying import IMMUTABLE

# Of a longer container, only so many items and one of each type are searched, unless those lead to
# something. It is nearly always data, and there may be many millions of it.
_PROBE = 1000
_HOLDERS = {"argparse", "builtins", "collections", "functools", "itertools", "types"}
_OPAQUE_PACKAGES = sys.stdlib_module_names - _HOLDERS
_LOADERS = tuple(
    f"aloader.{part}" for part in ("batcher", "compat", "config", "engine", "loader", "order")
)
_OPAQUE = (
    *(types.ModuleType, types.FrameType, types.TracebackType, types.CodeType),
    *(types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType),
)


def find(roots: Iterable[Any], kinds: tuple[type, ...]) -> list[Any]:
    found: list[Any] = []
    seen: dict[int, Any] = {}  # It keeps them alive, so that no id is used again.

    def search(pending: list[Any]) -> None:
        while pending:
            value = pending.pop()
            if type(value) in IMMUTABLE or id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), kinds):
                found.append(value)
                continue
            parts = _parts(value, kinds)
            if len(parts) > _PROBE:
                before = len(found)
                search([*parts[:_PROBE], *dict(zip(map(type, parts), parts, strict=True)).values()])
                if len(found) == before:
                    continue
            pending += parts

    search(list(roots))
    return found


def _parts(value: Any, kinds: tuple[type, ...]) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        named = list(_named(value))
        if _is_library(value.__code__.co_filename, value.__module__):
            named = [part for part in named if issubclass(type(part), kinds)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value), *named]
    if issubclass(kind, type):
        is_standard = str(value.__module__).partition(".")[0] in sys.stdlib_module_names
        return [] if is_standard else [*vars(value).values(), *value.__bases__]
    module = str(kind.__module__)
    if module.partition(".")[0] in _OPAQUE_PACKAGES or module.startswith(_LOADERS):
        return []
    return [] if issubclass(kind, _OPAQUE) else gc.get_referents(value)


def _named(function: types.FunctionType) -> Iterator[Any]:
    """The globals that a function names, also as attributes of the user's own modules."""
    names: set[str] = set()
    codes = [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += (inner for inner in code.co_consts if type(inner) is types.CodeType)
    scopes = [function.__globals__]
    for scope in scopes:
        for value in map(scope.get, names):
            if type(value) is not types.ModuleType:
                yield value
            elif not _is_library(vars(value).get("__file__"), vars(value).get("__name__")):
                scopes += [] if any(vars(value) is each for each in scopes) else [vars(value)]


def _is_library(file: Any, module: Any) -> bool:
    """A library's code is searched only one step deep, or all of it would be."""
    package = str(module).partition(".")[0]
    if package == "aloader" or package in sys.stdlib_module_names:
        return True
    return "site-packages" in str(file) or "dist-packages" in str(file)
