"""Warnings that point at the user's own line, by whichever path it led here."""

from __future__ import annotations

import inspect
import warnings


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aloader."):
        frame, level = frame.f_back, level + 1
    del frame  # It would keep the user's loader alive, in the traceback of a warning that raises.
    warnings.warn(message, stacklevel=level)
