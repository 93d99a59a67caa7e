"""A worker's own set-up on Windows. Its lifeline is a job object, which it joins by name."""

from __future__ import annotations

import contextlib
import io
import msvcrt
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from aloader._util import win32

if TYPE_CHECKING:
    import asyncio

assert sys.platform == "win32"

_JOB_OBJECT_ASSIGN_PROCESS = 1
_STD_INPUT_HANDLE, _STD_OUTPUT_HANDLE = -10, -11


def set_up(lifeline: str) -> None:
    """A worker's first act."""
    try:
        job = win32.OpenJobObject(_JOB_OBJECT_ASSIGN_PROCESS, False, lifeline)
    except FileNotFoundError:  # The parent has gone already.
        os._exit(1)
    win32.AssignProcessToJobObject(job, win32.GetCurrentProcess())
    win32.CloseHandle(job)
    # A sample's own children would inherit the deafness that a worker starts with, but not this.
    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, signal.SIG_IGN)
    win32.SetConsoleCtrlHandler(None, False)


def take_pipes(parents_stdout: str) -> tuple[int, int]:
    """Move stdin and stdout to where no ``print`` or child process can reach them."""
    pipes = os.dup(0), os.dup(1)
    for pipe in pipes:
        msvcrt.setmode(pipe, os.O_BINARY)
    for source, target, standard in (
        (os.open(os.devnull, os.O_RDONLY), 0, _STD_INPUT_HANDLE),
        (msvcrt.open_osfhandle(int(parents_stdout), 0), 1, _STD_OUTPUT_HANDLE),
    ):
        os.dup2(source, target)
        os.close(source)
        win32.SetStdHandle(standard, msvcrt.get_osfhandle(target))  # pythonw's dup2 doesn't.
    raw = open(1, "wb", buffering=0, closefd=False)  # noqa: SIM115
    if not isinstance(raw, io.FileIO):  # A console, which takes any text but not through a file.
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "surrogateescape")
    else:
        raw.close()
    return pipes


def give_way() -> None:
    time.sleep(0)


def new_loop() -> asyncio.AbstractEventLoop:
    import asyncio

    return asyncio.new_event_loop()


@contextlib.contextmanager
def keep_reading(
    loop: asyncio.AbstractEventLoop, pipe: int, size: int, deliver: Callable[[bytes], object]
) -> Iterator[None]:
    """Have ``loop`` deliver what each read brings, which is ``b""`` once the pipe is shut.

    No loop can wait for this pipe, so a thread does. A read can't be called off, and the thread
    ends with the process.
    """
    wanted = True

    def arrive(data: bytes) -> None:
        if wanted:
            deliver(data)

    def read() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(pipe, size):
                loop.call_soon_threadsafe(arrive, data)
        loop.call_soon_threadsafe(arrive, b"")

    threading.Thread(target=read, name="aloader-pipe", daemon=True).start()
    try:
        yield
    finally:
        wanted = False
