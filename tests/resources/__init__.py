"""What this process holds that a loader could leak."""

import sys
import threading

import psutil

if sys.platform == "win32":
    from tests.resources.windows import descriptors, mappings, names, private_bytes
else:
    from tests.resources.linux import descriptors, mappings, names, private_bytes

__all__ = ["children", "descriptors", "held", "is_gone", "mappings", "names", "private_bytes"]


def children():
    return psutil.Process().children(recursive=True)


def held():
    return {
        *(f"process {child.pid}" for child in children()),
        *(f"thread {thread.name} {thread.ident}" for thread in threading.enumerate()),
        *(f"mapping {where}" for where in mappings()),
        *(f"name {name}" for name in names()),
        *descriptors(),
    }


def is_gone(pid):
    if sys.platform == "win32":
        return not psutil.pid_exists(pid)
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
