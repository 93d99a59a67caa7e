"""What the process's surroundings say about the CPUs and memory that this rank may use."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aloader._util.launchers import ranks_on_this_machine

_MAX_DEFAULT_WORKERS = 8
_USUAL_PROCESS = 256 << 20


def default_workers(root: Path = Path("/")) -> int:
    """How many to start, before anything is known of their work."""
    return min(usable_cpus(root), _MAX_DEFAULT_WORKERS)


def usable_cpus(root: Path = Path("/")) -> int:
    """This rank's share of the usable CPUs. ``root`` is where ``proc`` and ``sys`` are."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    # A launcher may have bound this rank to its share already, so that isn't divided again.
    shared = [os.cpu_count() or 1, *_limits(root, _CPU_CONTROLS)]
    if (allotted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        shared.append(int(allotted))
    share = min(shared) // ranks_on_this_machine()
    return max(1, min(share, len(affinity)) if affinity else share)


def usable_memory(root: Path = Path("/")) -> int:
    """This rank's share of the machine's bytes, or of its control group's."""
    if sys.platform == "win32":
        from aloader._util.win32 import physical_memory

        installed = physical_memory()
    else:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_limits(root, _MEMORY_CONTROLS)]) // ranks_on_this_machine()


def private_memory(pid: int) -> int:
    """The bytes of a process that no file backs. Only Linux says; elsewhere it is a guess."""
    if sys.platform != "linux":
        return _USUAL_PROCESS if pid else 0
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except (OSError, ValueError):  # It has gone.
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _limits(root: Path, controls: Any) -> Iterator[int]:
    """The limits of this process's control group and those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller, count, files in controls:
            if controller in controllers.split(","):
                for level in (group, *group.parents):
                    folder = root / "sys/fs/cgroup" / controller / level
                    with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                        if (most := count(" ".join((folder / f).read_text() for f in files))) > 0:
                            yield most


def _quota(text: str) -> int:
    quota, period = map(int, text.split())
    return math.ceil(quota / period) if quota > 0 else 0


def _members(text: str) -> int:
    """Of a list such as "0-3,8"."""
    runs = [[*map(int, run.split("-"))] for run in text.split(",")]
    return sum(run[-1] - run[0] + 1 for run in runs)


_MEMORY_CONTROLS = ("", int, ["memory.max"]), ("memory", int, ["memory.limit_in_bytes"])
_CPU_CONTROLS = (
    ("", _quota, ["cpu.max"]),
    ("", _members, ["cpuset.cpus.effective"]),
    ("cpu", _quota, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ("cpuset", _members, ["cpuset.cpus"]),
)
