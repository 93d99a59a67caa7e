"""What this process holds that a loader could leak."""

import os
import threading
from pathlib import Path

import psutil


def children():
    return psutil.Process().children(recursive=True)


def descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:
            continue
        # Libraries keep a few ordinary files open for good. A loader never opens one.
        if not target.startswith("/") or "aloader" in Path(target).name:
            found.add(f"descriptor {name} {target}")
    return found


def mappings(pid="self"):
    """The size of each mapped segment, by its address range."""
    found = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "memfd:aloader" in line or "/dev/shm/aloader" in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            found[line.split()[0]] = stop - start
    return found


def names():
    return {path.name for path in Path("/dev/shm").glob("aloader-*")}


def held():
    return {
        *(f"process {child.pid}" for child in children()),
        *(f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()),
        *(f"mapping {where}" for where in mappings()),
        *(f"name {name}" for name in names()),
        *descriptors(),
    }


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
