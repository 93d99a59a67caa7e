"""What the process's surroundings say about how many CPUs are this rank's to use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MAX_DEFAULT_WORKERS = 8


def default_workers(root: Path = Path("/")) -> int:
    return min(usable_cpus(root), _MAX_DEFAULT_WORKERS)


def usable_cpus(root: Path = Path("/")) -> int:
    """This rank's share of the usable CPUs. ``root`` is where ``proc`` and ``sys`` are."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cpus = min([len(affinity) if affinity else os.cpu_count() or 1, *_quotas(root)])
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = cpus // max(1, int(ranks)) if ranks.isdecimal() else cpus
    return max(1, share)


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quotas of this process's control group and of those above it, versions 2 and 1."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with contextlib.suppress(OSError, ValueError):  # No such file, or no limit.
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
