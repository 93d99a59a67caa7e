"""A progress bar that leaves no thread or semaphore behind. Any module may import this."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from aloader._util.threads import holding
from aloader.errors import require

_BAR_DELAY = 1.0


@contextlib.contextmanager
def progress_bar(progress: bool | None, **options: Any) -> Iterator[Callable[[int], None]]:
    """A function that any thread may call with an amount done. ``options`` are tqdm's.

    With None, the bar shows after a moment, on a terminal, if tqdm is installed.
    """
    tqdm: Any = None
    if progress:
        tqdm = require("tqdm", "tqdm", "progress=True").tqdm
    elif progress is None and getattr(sys.stderr, "isatty", bool)():
        with contextlib.suppress(ImportError):
            tqdm = require("tqdm", "tqdm", "A progress bar").tqdm
    if tqdm is None:
        yield lambda count: None
        return

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # Its thread would stay for good.

    Bar.set_lock(_NoLock())
    with Bar(unit_scale=True, delay=0 if progress else _BAR_DELAY, **options) as bar:
        yield functools.partial(holding, threading.RLock(), bar.update)


class _NoLock(contextlib.nullcontext[None]):
    """In place of tqdm's lock, which a Ctrl-C while it draws leaves held."""

    def acquire(self) -> None: ...

    def release(self) -> None: ...
