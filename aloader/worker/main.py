"""A worker process's start and end: take over the pipes, serve jobs, exit.

Only the standard library is imported until the pipes are private and the lifeline is held.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import io
import os
import sys
import traceback

from aloader.worker import system
from aloader.worker.channel import Channel, ParentGone


def main(lifeline: str, parents_stdout: str, patience: str) -> None:
    status = 0
    try:
        system.set_up(lifeline)
        channel = Channel(parents_stdout, float(patience))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # A killed worker flushes nothing.
        with contextlib.suppress(Exception):
            faulthandler.enable()

        from aloader.worker.serve import serve

        serve(channel)
    except ParentGone:
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    _exit(status)


def _exit(status: int) -> None:
    """Run exit hooks, but wait neither for the user's threads nor for modules to be torn down."""
    atexit._run_exitfuncs()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)
