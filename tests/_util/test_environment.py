import os

import pytest

from aloader._util.environment import default_workers


@pytest.mark.parametrize(
    ("cpus", "groups", "files", "ranks", "expected"),
    [
        (6, "", {}, None, 6),
        (64, "", {}, None, 8),
        (24, "", {}, "8", 3),
        (2, "", {}, "8", 1),
        (4, "", {}, "many", 4),
        (64, "0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, None, 3),
        (64, "0::/hidden", {"cpu.max": "400000 100000"}, "2", 2),
        (
            6,
            "3:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "2", "cpu/cpu.cfs_period_us": "1"},
            None,
            2,
        ),
        (6, "3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, None, 6),
    ],
)
def test_the_default_is_this_ranks_share_of_the_usable_cpus(
    tmp_path, monkeypatch, cpus, groups, files, ranks, expected
):
    files = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert default_workers(tmp_path) == expected
