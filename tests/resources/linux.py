"""Descriptors, mappings and names, from ``/proc`` and ``/dev/shm``."""

import ctypes
import os
import re
from pathlib import Path

import psutil

# The last two are the shared pickle where there is no memfd: a temporary file with no name.
_SEGMENT = re.compile(r"/memfd:aloader|/dev/shm/aloader|/(#\d+|aloader-\w+) \(deleted\)$")


def descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:
            continue
        # Libraries keep a few ordinary files open for good. A loader never opens one.
        if not target.startswith("/") or _SEGMENT.search(target):
            found.add(f"descriptor {name} {target}")
    return found


def is_segment(descriptor):
    return bool(_SEGMENT.search(descriptor))


def count_handles():
    return len(os.listdir("/proc/self/fd"))


def mappings(pid="self"):
    """The size of each mapped segment, by its address range."""
    found = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if _SEGMENT.search(line):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            found[line.split()[0]] = stop - start
    return found


def private_bytes(pid):
    """The memory that a process shares with no other."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def give_back_freed_memory():
    """glibc keeps a heap for each thread, so what it holds free grows with each new loader."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def names():
    """Those of this process, its children and the dead. Other test runs have their own."""
    paths = Path("/dev/shm").glob("aloader-*")
    return {path.name for path in paths if not _is_anothers(path.name) and path.exists()}


def _is_anothers(name):
    try:
        owner = psutil.Process(int(name.removeprefix("aloader-")[:6], 16))
        return psutil.Process() not in (owner, *owner.parents())
    except (psutil.NoSuchProcess, ValueError):
        return False
