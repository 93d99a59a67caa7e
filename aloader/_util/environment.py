"""What the process's surroundings say about how many CPUs are this rank's to use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from aloader._util.launchers import ranks_on_this_machine

_MAX_DEFAULT_WORKERS = 8


def default_workers(root: Path = Path("/")) -> int:
    return min(usable_cpus(root), _MAX_DEFAULT_WORKERS)


def usable_cpus(root: Path = Path("/")) -> int:
    """This rank's share of the usable CPUs. ``root`` is where ``proc`` and ``sys`` are."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    # A launcher may have bound this rank to its share already, so that isn't divided again.
    shared = [os.cpu_count() or 1, *_limits(root)]
    if (allotted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        shared.append(int(allotted))
    share = min(shared) // ranks_on_this_machine()
    return max(1, min(share, len(affinity)) if affinity else share)


def _limits(root: Path) -> Iterator[int]:
    """The CPU quotas and sets of this process's control group and those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller, count, files in _CONTROLS:
            if controller in controllers.split(","):
                for level in (group, *group.parents):
                    folder = root / "sys/fs/cgroup" / controller / level
                    with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                        if (cpus := count(" ".join((folder / f).read_text() for f in files))) > 0:
                            yield cpus


def _quota(text: str) -> int:
    quota, period = map(int, text.split())
    return math.ceil(quota / period) if quota > 0 else 0


def _members(text: str) -> int:
    """Of a list such as "0-3,8"."""
    runs = [[*map(int, run.split("-"))] for run in text.split(",")]
    return sum(run[-1] - run[0] + 1 for run in runs)


_CONTROLS = (
    ("", _quota, ["cpu.max"]),
    ("", _members, ["cpuset.cpus.effective"]),
    ("cpu", _quota, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ("cpuset", _members, ["cpuset.cpus"]),
)
