"""Which rank this process is, and of how many."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from aloader._util import checks
from aloader._util.launchers import launcher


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
    """The ranks of ``torch.distributed`` if it is running, or else those of the launcher."""
    if (ranks := torchs_group()) is not None or (names := launcher()) is None:
        return ranks
    rank, world_size = os.environ.get(names.rank, ""), os.environ.get(names.world_size, "")
    try:
        return check_ranks(int(rank), int(world_size))
    except ValueError:
        raise ValueError(
            f"{names.rank}={rank!r} and {names.world_size}={world_size!r} in the environment "
            "don't name a rank"
        ) from None


def as_launched() -> Ranks:
    try:
        return launched() or ALONE
    except ValueError:  # No one asked us to read these variables.
        return ALONE


class Placement:
    """The ranks that data is split among, as they are whenever this is asked."""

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

    @property
    def asks_for_split(self) -> bool:
        return bool(self._distributed) or self._ranks not in (None, ALONE)

    def contradicts(self, other: Placement) -> bool:
        """Whether this asks for a split that ``other`` doesn't make."""
        if self._ranks is not None and self.asks_for_split:
            return self._ranks != other._ranks
        return self.asks_for_split and not other.asks_for_split

    def get(self) -> Ranks:
        return self._ranks or (launched() if self._distributed else None) or ALONE

    def require_answer(self) -> None:
        """Only the user knows whether the ranks are data-parallel."""
        if not self.chosen and (count := as_launched().world_size) > 1:
            raise ValueError(
                f"this process is one of {count} ranks, so say whether they share out the data. "
                "Pass distributed=True to split it, or distributed=False if each is to read all "
                "that it is given."
            )

    def identity(self) -> Ranks:
        """Which rank this is, whether or not the loader splits the data."""
        return self.get() if self.chosen else as_launched()
