"""The errors that aloader raises, and its warnings. Any module may import this one."""

from __future__ import annotations

import importlib
import sys
import warnings
from types import FrameType, ModuleType


class LoaderError(Exception):
    """The base of aloader's own errors.

    By itself it means a closed loader, a dataset that can't be pickled, or too little memory.
    """


class CollateError(LoaderError):
    """The samples of a batch don't fit together."""


class WorkerError(LoaderError, RuntimeError):
    """A worker failed, with an error that can't be raised here under its own type."""


class WorkerDied(LoaderError, RuntimeError):
    """A sample keeps killing workers, or workers keep dying as they start."""


class WorkerTimeout(LoaderError, RuntimeError):
    """A worker took longer than ``timeout``."""


class Overloaded(LoaderError):
    """A batcher already has ``max_pending`` unanswered requests."""


class StateError(LoaderError):
    """A state can't be saved now, or doesn't fit this loader."""


class DataError(LoaderError):
    """A file or folder is damaged, is ambiguous, is over a limit or can't be fetched."""


def can_be_raised(error: BaseException) -> bool:
    """False for those that would end a loop, task or program as though nothing were wrong."""
    stops = (StopIteration, StopAsyncIteration)
    return isinstance(error, Exception) and not isinstance(error, stops)


def is_interruption(error: BaseException) -> bool:
    """Whether it is a Ctrl-C or a signal handler's exit, which is no fault of the sample's."""
    if not isinstance(error, SystemExit):
        return isinstance(error, KeyboardInterrupt)
    import signal
    import traceback

    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        handler = getattr(handler, "func", handler)
        codes |= {getattr(each, "__code__", None) for each in (handler, type(handler).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def summary(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def deliverable(error: BaseException, where: str) -> Exception:
    """``error`` as the consumer gets it. ``where`` reads like "while making sample 7"."""
    if not (isinstance(error, Exception) and can_be_raised(error)):
        cause, error = error, WorkerError(f"{summary(error)} (raised {where})")
        error.__cause__ = cause
    add_note(error, f"Raised {where}.")
    return error


def add_note(error: Exception, note: str) -> None:
    """Once, and also where the error's own ``add_note`` refuses, as in a frozen dataclass."""
    notes = vars(error).setdefault("__notes__", [])
    if isinstance(notes, list) and note not in notes:
        notes.append(note)


def warn(message: str) -> None:
    """Warn at the user's own line, by whichever path it led here."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("aloader."):
        frame, level = frame.f_back, level + 1
    del frame  # It would keep the user's loader alive, in the traceback of a warning that raises.
    warnings.warn(message, stacklevel=level)


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0] and error.name != module:
            raise  # It is installed but broken, and its own message says more.
        raise ModuleNotFoundError(
            f"{purpose} needs {package}. Install it with: pip install {package}", name=module
        ) from None
