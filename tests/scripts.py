"""Running a user's script in a process of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
WITH_A_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {}
"""Where a program has none, Windows sends the output of its children to new ones."""
_IMPORTS = """\
import asyncio, gc, os, signal, sys, time
import numpy as np
import aloader
from tests.support import *
from {} import run
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
"""


def started(folder, source, loop_module="asyncio", *, env=None, prefix=(), **options):
    """The script, leading a new process group, with every warning an error."""
    path = Path(folder) / "script.py"
    path.write_text(_IMPORTS.format(loop_module) + textwrap.dedent(source), "utf-8")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    return in_own_group(
        [*prefix, sys.executable, "-W", "error", path], environment, folder, **options
    )


@contextlib.contextmanager
def in_own_group(command, env, cwd=None, **options):
    """The command's process. If it is still running afterwards, its whole group is killed."""
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if sys.platform == "win32":
                process.kill()  # Its job objects do the rest.
                process.wait()
                process._handle.Close()
            elif process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_script(folder, source, loop_module="asyncio", *, quiet=True, **options):
    """The script's stdout and stderr. They close only when its workers have ended too."""
    with started(folder, source, loop_module, **options) as process:
        out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert not (quiet and err), err
    return out, err
