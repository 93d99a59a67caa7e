"""Where the program found its own modules, so that a worker imports the same ones.

``sys.path`` may no longer lead there: a notebook's names the working directory, which can change.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from aloader.wire.own_modules import is_own

Homes = dict[str, list[str]]
"""By the name of a top-level module. Only a namespace package has more than one folder."""


def here() -> Homes:
    homes: Homes = {}
    for name, module in sys.modules.copy().items():
        if "." not in name and is_own(module):
            scope = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            places = scope.get("__path__") or [scope.get("__file__")]
            homes[name] = [os.path.dirname(each) for each in places if isinstance(each, str)]
    return homes


def look_in(homes: Homes) -> None:
    """In a worker. Import hooks still come first, and ``sys.path`` comes after."""

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: Any) -> ModuleSpec | None:
            return PathFinder.find_spec(name, homes[name]) if name in homes else None

    if PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder)
