import os

import pytest

from aloader._util.environment import default_workers, usable_cpus, usable_memory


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
        (64, "0::/", {"cpuset.cpus.effective": "0-4,9\n"}, "2", 3),
        (64, "4:cpuset:/job", {"cpuset/job/cpuset.cpus": "8-11"}, None, 4),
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
    monkeypatch.setattr(os, "cpu_count", lambda: cpus)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if ranks:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert default_workers(tmp_path) == expected


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/a/b", "a/memory.max"), ("5:memory:/", "memory/memory.limit_in_bytes")],
)
def test_memory_is_this_ranks_share_of_the_control_groups(tmp_path, monkeypatch, groups, file):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    installed = usable_memory(tmp_path)
    for limit, expected in ("max\n", installed), ("4000000\n", 1_000_000):
        for name, text in ("proc/self/cgroup", groups), (f"sys/fs/cgroup/{file}", limit):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        assert usable_memory(tmp_path) == expected


MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}
SRUN = {"SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "20", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}


@pytest.mark.parametrize(
    ("machine", "bound", "variables", "expected"),
    [
        (96, 12, {"LOCAL_WORLD_SIZE": "8"}, 12),
        (96, 12, MPI, 12),
        (16, 16, MPI, 2),
        (16, 16, {"PMI_RANK": "0", "PMI_SIZE": "4", "MPI_LOCALNRANKS": "4"}, 4),
        (16, 16, SRUN | {"SLURM_NODEID": "1"}, 2),
        (16, 16, SRUN | {"SLURM_NODEID": "2"}, 4),
        (128, 16, SRUN | {"SLURM_NODEID": "0", "SLURM_CPUS_ON_NODE": "16"}, 2),
        (16, 16, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_TASKS_PER_NODE": "8"}, 16),
    ],
)
def test_cpus_are_shared_among_a_launchers_ranks_once(
    tmp_path, monkeypatch, machine, bound, variables, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: machine)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert usable_cpus(tmp_path) == expected
