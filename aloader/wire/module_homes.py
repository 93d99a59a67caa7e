"""Where the program found its own modules, so that a worker imports the same ones.

``sys.path`` may no longer lead there: a notebook's names the working directory, which can change.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from aloader.wire.own_modules import is_own, scope_of

Homes = dict[str, list[str] | str]
"""For each top-level module, the folders to look in. Or its file, if that has another name."""


def here() -> Homes:
    homes: Homes = {}
    for name, module in sys.modules.copy().items():
        if "." in name or (scope := scope_of(module)) is None or not is_own(module):
            continue
        if scope["__name__"] != name:  # An alias, which the code that made it will make again.
            continue
        if isinstance(file := scope.get("__file__"), str):
            places = [os.path.dirname(file) if _stem(file) == "__init__" else file]
        else:
            places = [each for each in scope.get("__path__", ()) if isinstance(each, str)]
        if all(_stem(each) == name for each in places):
            homes[name] = [*map(os.path.dirname, places)]
        elif isinstance(file, str) and os.path.isfile(file):
            homes[name] = file
    return homes


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def look_in(homes: Homes) -> None:
    """In a worker. Import hooks still come first, and ``sys.path`` comes after."""
    _finder.homes = homes
    if homes and _finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)


class _Finder:
    homes: Homes

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if isinstance(home := self.homes.get(name), str):
            return importlib.util.spec_from_file_location(name, home)
        return PathFinder.find_spec(name, home) if home else None


_finder = _Finder()
