"""What the usual launchers of ranks say in the environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple


class RankVariables(NamedTuple):
    """The names of its variables."""

    rank: str
    world_size: str
    on_this_machine: str


# The first that is set counts, since one launcher often runs inside another. Slurm sets the size
# of a step only under srun: a script under sbatch is one process, whatever --ntasks says.
_LAUNCHERS = (
    RankVariables("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    RankVariables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    RankVariables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    RankVariables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    RankVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_TORCHRUN, _SLURM = _LAUNCHERS[0], _LAUNCHERS[-1]


def launcher() -> RankVariables | None:
    get = os.environ.get
    if get(_TORCHRUN.rank):
        return _TORCHRUN
    # A shell under `srun --pty` is one task of its step, and the others do nothing.
    for each in _LAUNCHERS:
        shell = get("SLURM_PTY_PORT") and get(each.world_size) == get(_SLURM.world_size)
        from_srun = each is _SLURM or (each.rank == "PMI_RANK" and not get(each.on_this_machine))
        if get(each.rank) and get(each.world_size) and not (shell and from_srun):
            return each
    # Lightning starts its ranks with LOCAL_RANK and no RANK. They are alone until it joins them.
    unfinished = get(_TORCHRUN.world_size, "") not in ("", "1") and not get("LOCAL_RANK")
    return _TORCHRUN if unfinished else None


def ranks_on_this_machine() -> int:
    get, launched = os.environ.get, launcher() is not None
    for each in _LAUNCHERS[:-1]:
        if get(each.on_this_machine, "").isdecimal():
            return max(1, int(os.environ[each.on_this_machine]))
    node = get("SLURM_NODEID", "")
    left = int(node) if node.isdecimal() else 0
    # "2(x3),1" is three machines with two tasks each, and one with one.
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", get(_SLURM.on_this_machine, "")):
        if launched and (left := left - int(nodes or 1)) < 0:
            return max(1, int(tasks))
    return 1
