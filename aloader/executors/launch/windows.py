"""Starting and killing a worker on Windows.

The lifeline is a job object that kills its members when its last handle closes, and only the
parent keeps a handle. The worker joins it by name, so no launcher in between can inherit the
handle or be taken for the worker. A sample's own children are left out of it.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import msvcrt
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from aloader._util import win32

assert sys.platform == "win32"

HAS_TEMPLATES = False
KILLED = 1
"""The exit code of a worker that its parent killed. ``Popen.kill`` gives the same."""
STAGGER = 0.1
"""Seconds from one worker's start to the next one's: loading CUDA all at once can crash it."""

_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
# A crash ends the worker at once, where it could otherwise wait behind a dialog.
_DIE_ON_UNHANDLED_EXCEPTION, _SILENT_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x400, 0x1000, 0x2000
_STATUSES = {
    0x80000003: "STATUS_BREAKPOINT",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC000012D: "STATUS_COMMITMENT_LIMIT",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN",
}


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
        ("counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class Lifeline:
    """The parent's end of one worker's lifeline."""

    def __init__(self) -> None:
        self._job: int | None = None

    @contextlib.contextmanager
    def starting(
        self, stdout: int, passed: list[int], environment: dict[str, str]
    ) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        """The program to start, its words for the lifeline and ``stdout``, and Popen's options."""
        (pickled,) = passed
        name = f"Local\\aloader-worker-{os.urandom(8).hex()}"
        with win32.owner_only() as security:
            self._job = win32.CreateJobObject(security, name)
        limits = _Limits(
            flags=_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK | _DIE_ON_UNHANDLED_EXCEPTION
        )
        win32.SetInformationJobObject(
            self._job,
            *(_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)),
        )
        program = sys.executable
        if sys.prefix != sys.base_prefix:
            # A venv's python.exe only starts the real one, in this way. Doing that here makes the
            # process that is waited for the very one that writes to slabs.
            environment = environment | {"__PYVENV_LAUNCHER__": program}
            program = getattr(sys, "_base_executable", program)
        flags = subprocess.CREATE_NEW_PROCESS_GROUP  # Deaf to Ctrl-C until `set_up`.
        if not win32.GetConsoleCP():
            flags |= subprocess.DETACHED_PROCESS  # Or each worker would open a window.
        handles = [msvcrt.get_osfhandle(stdout), pickled]
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        options = {"startupinfo": startup, "creationflags": flags, "env": environment}
        try:
            for handle in handles:
                os.set_handle_inheritable(handle, True)
            yield program, [name, str(handles[0])], options
        finally:
            os.set_handle_inheritable(pickled, False)

    def kill(self, transport: asyncio.SubprocessTransport) -> None:
        win32.TerminateJobObject(self._job, KILLED)
        # It may not have joined yet. A process that is already ending refuses.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            transport.kill()

    def close(self, transport: asyncio.SubprocessTransport | None) -> None:
        job, self._job = self._job, None
        if job is not None:
            win32.CloseHandle(job)
        if transport is not None and transport.get_returncode() is not None:
            transport.get_extra_info("subprocess")._handle.Close()  # Popen waits to be collected.


def describe_exit(code: int) -> str:
    if code in _STATUSES:
        return f"was killed by {_STATUSES[code]} (0x{code:08X})"
    return f"exited with status {code if code < 1 << 30 else f'0x{code:08X}'}"
