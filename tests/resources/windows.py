"""Handles and mappings, from the kernel's own account of them."""

import ctypes
import os
from ctypes import byref, c_size_t, c_ulong, c_ushort, c_void_p, sizeof

import numpy as np
import psutil

_ntdll, _kernel32 = ctypes.WinDLL("ntdll"), ctypes.WinDLL("kernel32")
_kernel32.OpenProcess.restype = c_void_p
_kernel32.VirtualQueryEx.argtypes = [c_void_p, c_void_p, c_void_p, c_size_t]
_kernel32.K32GetMappedFileNameW.argtypes = [c_void_p, c_void_p, c_void_p, c_ulong]

_SYSTEM_EXTENDED_HANDLE_INFORMATION, _OBJECT_TYPE_INFORMATION = 64, 2
_HANDLE = np.dtype(
    {"names": ["pid", "value"], "formats": ["u8"] * 2, "offsets": [8, 16], "itemsize": 40}
)
_FILE_TYPE_PIPE = 3  # Sockets too.
# Events, threads and ordinary files are left out: the system and libraries keep some for good.
_COUNTED = {"Section", "Job", "Process", "Token", "IoCompletion"}
_PROCESS_QUERY_INFORMATION, _PROCESS_VM_READ = 0x400, 0x10
_THIS_PROCESS = -1  # Wine answers for this handle without asking its server.
_MEM_MAPPED, _PAGE_READWRITE, _PAGE_WRITECOPY = 0x40000, 4, 8


class _Text(ctypes.Structure):
    _fields_ = (("length", c_ushort), ("room", c_ushort), ("text", ctypes.c_wchar_p))


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", c_size_t),
        ("view", c_size_t),
        ("view_protection", c_ulong),
        ("size", c_size_t),
        ("state", c_ulong),
        ("protection", c_ulong),
        ("kind", c_ulong),
    )


def descriptors():
    found = set()
    for handle in _handles():
        kind = _kind_of(handle)
        if kind == "File" and _kernel32.GetFileType(c_void_p(handle)) == _FILE_TYPE_PIPE:
            kind = "Pipe"
        if kind in _COUNTED or kind == "Pipe":
            found.add(f"descriptor {handle} {kind}")
    return found


def is_segment(descriptor):
    return descriptor.endswith("Section")


def count_handles():
    return len(_handles())


def mappings(pid=None):
    """The size of each writable view of the paging file, by its address range."""
    access = _PROCESS_QUERY_INFORMATION | _PROCESS_VM_READ
    process = c_void_p(_kernel32.OpenProcess(access, False, pid) if pid else _THIS_PROCESS)
    assert process
    views, region, address, path = {}, _Region(), 0, ctypes.create_unicode_buffer(1024)
    while _kernel32.VirtualQueryEx(process, address, byref(region), sizeof(region)):
        address = region.start + region.size
        if (
            region.kind == _MEM_MAPPED
            and region.view_protection in (_PAGE_READWRITE, _PAGE_WRITECOPY)
            and not _kernel32.K32GetMappedFileNameW(process, region.view, path, len(path))
        ):
            views[region.view] = address
    _kernel32.CloseHandle(process)
    return {f"{start:x}-{stop:x}": stop - start for start, stop in views.items()}


def private_bytes(pid):
    """The memory that a process shares with no other."""
    try:
        return psutil.Process(pid).memory_full_info().uss
    except OSError:  # Wine lists no working set, and gives the same figure as the commit charge.
        return psutil.Process(pid).memory_info().pagefile


def give_back_freed_memory():
    """The heap does that by itself."""


def names():
    """A name goes with its last handle, and those are counted."""
    return set()


def _handles():
    table = np.empty(1 << 16, np.uint8)
    while status := _ntdll.NtQuerySystemInformation(
        _SYSTEM_EXTENDED_HANDLE_INFORMATION, c_void_p(table.ctypes.data), len(table), None
    ):
        assert len(table) < 1 << 30, f"can't list handles: status {status & 0xFFFFFFFF:#x}"
        table = np.empty(4 * len(table), np.uint8)
    rows = np.frombuffer(table, _HANDLE, int(table[:8].view("u8")[0]), 16)
    return rows["value"][rows["pid"] == os.getpid()].tolist()


def _kind_of(handle):
    record = (_Text * 64)()
    failed = _ntdll.NtQueryObject(
        c_void_p(handle), _OBJECT_TYPE_INFORMATION, record, sizeof(record), None
    )
    return None if failed else record[0].text
