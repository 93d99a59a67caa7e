"""Which rank this process is, and of how many."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from aloader._util import checks
from aloader.errors import warn


class Ranks(NamedTuple):
    rank: int
    world_size: int

    @property
    def scope(self) -> int:
        """For the jobs of a rank that counts its positions alone."""
        return self.rank + 1 if self.world_size > 1 else 0


ALONE = Ranks(0, 1)


def check_ranks(rank: Any, world_size: Any) -> Ranks:
    world_size = checks.integer("world_size", world_size, 1, 2**31)
    return Ranks(checks.integer("rank", rank, 0, world_size - 1), world_size)


def torchs_group() -> Ranks | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    return None


def launched() -> Ranks | None:
    """The ranks of ``torch.distributed`` if it is running, or else those in the environment."""
    if (ranks := torchs_group()) is not None:
        return ranks
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not rank and world_size in ("", "1"):
        return None
    try:
        return check_ranks(int(rank), int(world_size))
    except ValueError:
        raise ValueError(
            f"RANK={rank!r} and WORLD_SIZE={world_size!r} in the environment don't name a rank"
        ) from None


def as_launched() -> Ranks:
    try:
        return launched() or ALONE
    except ValueError:  # No one asked us to read these variables.
        return ALONE


class Placement:
    """The ranks that data is split among, found when first needed and then fixed."""

    def __init__(self, distributed: Any, rank: Any, world_size: Any) -> None:
        if distributed is not None:
            distributed = checks.boolean("distributed", distributed)
        if (rank is None) != (world_size is None):
            raise ValueError("rank and world_size must be given together")
        self._ranks = None if rank is None else check_ranks(rank, world_size)
        if distributed is False and self._ranks not in (None, ALONE):
            raise ValueError("distributed=False contradicts rank and world_size")
        self._distributed = distributed
        self.chosen = distributed is not None or self._ranks is not None
        self._alone_by_default = False

    @property
    def asks_for_split(self) -> bool:
        return bool(self._distributed) or self._ranks not in (None, ALONE)

    def get(self) -> Ranks:
        if self._ranks is None and self._distributed:
            self._ranks = launched()  # If nothing is launched yet, look again next time.
        return self._ranks or ALONE

    def settle(self) -> Ranks:
        """``get``, for the start of a pass."""
        if not self.chosen and self.identity().world_size > 1:
            self.chosen = True
            warn(
                "This process is one of several ranks, and each will get the same batches. Pass "
                "distributed=True to split the data, or distributed=False to keep it this way."
            )
        if self._alone_by_default and launched() not in (None, ALONE):
            self._alone_by_default = False
            warn(
                "The ranks were launched after this loader's first pass, so it doesn't split the "
                "data among them. Make the loader after init_process_group."
            )
        elif self._ranks is None and self._distributed:
            self._alone_by_default = launched() is None
        self._ranks = self.get()
        return self._ranks

    def identity(self) -> Ranks:
        """Which rank this is, whether or not the loader splits the data."""
        return self.get() if self.chosen else as_launched()
