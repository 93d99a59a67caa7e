"""How a recipe stands when a pass begins: whether it has changed, and whether it shares memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from aloader._util.threads import PATIENCE, ThreadPool
from aloader.datasets.sources import SourceKind
from aloader.wire.digests import Digests
from aloader.wire.module_settings import settings_behind
from aloader.wire.recipe import Recipe

_AT_ONCE = 256 * 1024  # Bytes of pickle, which take about 5 ms.


@dataclass(frozen=True, slots=True)
class Snapshot:
    digest: bytes | None
    """Of all that workers would be given. None if that can't be pickled, or changed meanwhile."""
    shares_memory: bool
    """If so, samples may change at any moment, and none may be made before its pass begins."""
    _kept: list[Any] = field(repr=False)

    @property
    def holds_still(self) -> bool:
        """Whether the next snapshot would show any change to the samples."""
        return self.digest is not None and not self.shares_memory

    def same_as(self, earlier: Snapshot | None) -> bool:
        return earlier is not None and self.digest is not None and self.digest == earlier.digest


class _Spent(BaseException):
    pass


@dataclass(slots=True)
class _Budget:
    limit: float
    spent: int = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise _Spent


def snapshot(recipe: Recipe, same_machine: bool = True) -> Snapshot:
    """It takes about as long as pickling the user's part of the recipe."""
    return _snapshot(_users_part(recipe), Digests(same_machine))


async def snapshot_in_passing(recipe: Recipe, same_machine: bool) -> Snapshot:
    """A large one is taken on a thread, so that the loop goes on."""
    whole, budget = _users_part(recipe), _Budget(_AT_ONCE)
    with contextlib.suppress(_Spent):
        return _snapshot(whole, Digests(same_machine, budget.spend))
    thread, budget.limit = ThreadPool(1, "aloader-snapshot"), math.inf
    try:
        seen = await thread.run(_snapshot, whole, Digests(same_machine, budget.spend))
    finally:
        budget.limit = 0  # After a cancellation, this stops the thread.
        thread.close(PATIENCE)
    # The pass will be as long as the dataset is now, and another task may have changed that.
    return seen if _length(recipe) == whole[1] else replace(seen, digest=None)


def _length(recipe: Recipe) -> int:
    dataset = recipe.dataset
    return len(dataset) if recipe.kind is SourceKind.INDEXED and isinstance(dataset, Sized) else 0


def _users_part(recipe: Recipe) -> tuple[Any, ...]:
    return recipe.dataset, _length(recipe), recipe.transform, recipe.collate


def _snapshot(whole: tuple[Any, ...], digests: Digests) -> Snapshot:
    # Reading a sample in this process may have opened a file, which is no change for the workers.
    digest = digests(whole) or digests.without_handles(whole)
    if digest is not None:
        # worker_init has run, and is run again only for some other reason.
        parts = sorted((str(each), each.digest or b"") for each in settings_behind(digests))
        digest = xxhash.xxh3_128_digest(repr((digest, parts)).encode())
    return Snapshot(digest, digests.shares_memory, digests.by_identity)
