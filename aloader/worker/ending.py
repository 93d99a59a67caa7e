"""What every worker and template runs inside: its output, and its one way to end.

Only the standard library is imported.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import io
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from aloader.worker.channel import ParentGone


def set_up_output() -> None:
    with contextlib.suppress(Exception):
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A killed worker flushes nothing.
    with contextlib.suppress(Exception):
        faulthandler.enable(2)


def run(work: Callable[[], Any]) -> NoReturn:
    """Then run exit hooks, but wait neither for the user's threads nor for modules' teardown."""
    status = 1
    try:
        try:
            with contextlib.suppress(ParentGone):
                work()
            status = 0
        except BaseException:
            traceback.print_exc()
        atexit._run_exitfuncs()
        flush_streams()
    finally:
        os._exit(status)


def flush_streams() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
