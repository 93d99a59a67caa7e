"""What can be told about a function of the user's without running it."""

from __future__ import annotations

import functools
import inspect
import textwrap
from typing import Any


def source_of(function: Any) -> str:
    """Its source where that can be found, and otherwise its name."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = type(function)
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return str(function.__qualname__)
