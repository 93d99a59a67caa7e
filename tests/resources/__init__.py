"""What this process holds that a loader could leak."""

import contextlib
import sys
import threading

import psutil

if sys.platform == "win32":
    from tests.resources import windows as _system
else:
    from tests.resources import linux as _system

IS_LINUX = sys.platform == "linux" and "as_macos" not in sys.modules
count_handles = _system.count_handles
descriptors = _system.descriptors
give_back_freed_memory = _system.give_back_freed_memory
is_segment = _system.is_segment
mappings = _system.mappings
names = _system.names
private_bytes = _system.private_bytes


def children():
    return psutil.Process().children(recursive=True)


def workers(pid=None):
    """A process's workers, without their templates. For loaders whose workers have started."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += child.children() if IS_LINUX else [child]
    return found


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
