"""What has run out, with the amounts that are needed and free."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys

DESCRIPTORS = errno.EMFILE, errno.ENFILE
MEMORY = errno.ENOMEM, errno.ENOSPC, errno.EFBIG


def explain(error: OSError, descriptors: int) -> str:
    """``error`` and what to do about it, for a call that needed so many new descriptors."""
    text = f"{error}."
    if error.errno in DESCRIPTORS and (limit := _descriptor_limit()) is not None:
        free = sum(not _is_open(number) for number in range(limit)) if limit <= 1 << 20 else 0
        return (
            f"{text} That needs {descriptors} of this process's {limit:,} descriptors, and "
            f"{free:,} are free. Raise `ulimit -n`, or close files."
        )
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if error.errno == errno.ENOSPC:
            usage = shutil.disk_usage("/dev/shm")
            text += f" /dev/shm has {usage.free:,} bytes free of {usage.total:,}: enlarge it."
        elif error.errno == errno.ENOMEM:
            text += _free_memory()
    return f"{text} To use less, lower batch_size, prefetch less, or use fewer workers."


def _free_memory() -> str:
    if sys.platform == "win32":
        from aloader._util import win32

        free, limit = win32.commit_room()
        return f" The commit limit has {free:,} bytes free of {limit:,}: enlarge the paging file."
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f" The machine has {free:,} bytes free, and `ulimit -v` may allow fewer."


def _descriptor_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _is_open(descriptor: int) -> bool:
    """Listing them would take one."""
    try:
        os.fstat(descriptor)
    except OSError:
        return False
    return True
