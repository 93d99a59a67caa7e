"""The Windows calls that the package makes. Import this on Windows only.

Every signature is declared, since ctypes would cut a handle or an address to 32 bits. They are
declared on libraries of this module's own, which other users of ctypes can't change.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR, UINT
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_ERROR_ALREADY_EXISTS = 183
# Not enough memory, out of memory, no system resources, and the commit limit.
_OUT_OF_MEMORY = 8, 14, 1450, 1455


def _check(result: Any, function: Any, arguments: Any) -> Any:
    if not result:
        error = ctypes.WinError(ctypes.get_last_error())
        if error.winerror in _OUT_OF_MEMORY:
            error.errno = errno.ENOMEM  # Python takes most of them for EINVAL.
        raise error
    return result


def _check_new(handle: Any, function: Any, arguments: Any) -> Any:
    """Windows answers a name that is taken with the other object, whoever made it."""
    if _check(handle, function, arguments) and ctypes.get_last_error() == _ERROR_ALREADY_EXISTS:
        CloseHandle(handle)
        raise ctypes.WinError(_ERROR_ALREADY_EXISTS)
    return handle


def _declare(function: Any, check: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    if check is not None:
        function.errcheck = check
    return function


CloseHandle = _declare(_kernel32.CloseHandle, None, BOOL, HANDLE)
GetCurrentProcess = _declare(_kernel32.GetCurrentProcess, None, HANDLE)

CreateFileMapping = _declare(
    _kernel32.CreateFileMappingW, _check_new, HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR
)
OpenFileMapping = _declare(_kernel32.OpenFileMappingW, _check, HANDLE, DWORD, BOOL, LPCWSTR)
MapViewOfFile = _declare(
    _kernel32.MapViewOfFile, _check, c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t
)
UnmapViewOfFile = _declare(_kernel32.UnmapViewOfFile, None, BOOL, c_void_p)

CreateJobObject = _declare(_kernel32.CreateJobObjectW, _check_new, HANDLE, c_void_p, LPCWSTR)
OpenJobObject = _declare(_kernel32.OpenJobObjectW, _check, HANDLE, DWORD, BOOL, LPCWSTR)
SetInformationJobObject = _declare(
    _kernel32.SetInformationJobObject, _check, BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD
)
AssignProcessToJobObject = _declare(
    _kernel32.AssignProcessToJobObject, _check, BOOL, HANDLE, HANDLE
)
TerminateJobObject = _declare(_kernel32.TerminateJobObject, None, BOOL, HANDLE, UINT)

GetConsoleCP = _declare(_kernel32.GetConsoleCP, None, UINT)
SetConsoleCtrlHandler = _declare(_kernel32.SetConsoleCtrlHandler, None, BOOL, c_void_p, BOOL)
SetStdHandle = _declare(_kernel32.SetStdHandle, _check, BOOL, DWORD, HANDLE)

_GlobalMemoryStatus = _declare(_kernel32.GlobalMemoryStatusEx, _check, BOOL, c_void_p)
_LocalFree = _declare(_kernel32.LocalFree, None, c_void_p, c_void_p)
_OpenProcessToken = _declare(
    _advapi32.OpenProcessToken, _check, BOOL, HANDLE, DWORD, POINTER(HANDLE)
)
_GetTokenInformation = _declare(
    _advapi32.GetTokenInformation, _check, BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD, c_void_p
)
_ConvertSidToStringSid = _declare(
    _advapi32.ConvertSidToStringSidW, _check, BOOL, c_void_p, POINTER(LPWSTR)
)
_ParseSecurityDescriptor = _declare(
    _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW,
    *(_check, BOOL, LPCWSTR, DWORD, c_void_p, c_void_p),
)


class _SecurityAttributes(ctypes.Structure):
    _fields_ = (("length", DWORD), ("descriptor", c_void_p), ("inherit", BOOL))


def _memory_status() -> Any:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size.
    _GlobalMemoryStatus(status)
    return status


def physical_memory() -> int:
    return int(_memory_status()[1])


def commit_room() -> tuple[int, int]:
    """The bytes that can still be committed, and the limit: memory and paging files together."""
    status = _memory_status()
    return status[4], status[3]


@contextlib.contextmanager
def owner_only() -> Iterator[Any]:
    """Security attributes for a new object that only this process's user may open."""
    descriptor = c_void_p()
    _ParseSecurityDescriptor(f"D:P(A;;GA;;;{user()})", 1, byref(descriptor), None)
    try:
        yield byref(_SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False))
    finally:
        _LocalFree(descriptor)


@functools.cache
def user() -> str:
    """The security identifier of this process's user."""
    token, text = HANDLE(), LPWSTR()
    record = (c_void_p * 32)()  # The identifier's address comes first. It takes 68 bytes at most.
    _OpenProcessToken(GetCurrentProcess(), _TOKEN_QUERY, byref(token))
    try:
        _GetTokenInformation(token, _TOKEN_USER, record, ctypes.sizeof(record), byref(DWORD()))
    finally:
        CloseHandle(token)
    _ConvertSidToStringSid(record[0], byref(text))
    try:
        return str(text.value)
    finally:
        _LocalFree(text)
