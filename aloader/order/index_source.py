"""A user's ``sampler`` or ``batch_sampler``: its parts, its own state, and drawing it again."""

from __future__ import annotations

import contextlib
import copy
import operator
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aloader.errors import StateError
from aloader.order import state as states

# What torch's and Accelerate's samplers call the share that they take.
_RANK_NAMES = "rank", "process_index"


class Replay(NamedTuple):
    """An epoch that has been drawn again, as far as it was delivered."""

    iterator: Iterator[Any]
    offset: int
    drawn: int
    """The checksum of those indices."""


class IndexSource:
    def __init__(self, sampler: Any, kind: str) -> None:
        """``kind`` is the name of the argument that it was given as."""
        self.sampler, self.kind = sampler, kind
        self._wrapped = getattr(sampler, "sampler", sampler)
        # torch's BatchSampler keeps its epoch and its generator in the sampler that it wraps.
        self._parts = [sampler]
        for name in "batch_sampler", "sampler":
            if hasattr(self._parts[-1], name):
                self._parts.append(getattr(self._parts[-1], name))

    def part_with(self, attribute: str) -> Any:
        return next((part for part in self._parts if hasattr(part, attribute)), None)

    def epoch(self) -> int | None:
        """What its ``set_epoch`` was last given, where that shows."""
        epoch = getattr(self.part_with("set_epoch"), "epoch", None)
        return epoch if isinstance(epoch, int) and epoch >= 0 else None

    def own(self, iterator: Any) -> dict[str, Any] | None:
        """The ``state_dict`` of the "sampler" and of its "iterator", where they have one.

        Between epochs, that of the sampler it has "wrapped" too. Within one, that may be far ahead.
        """
        holders = {"sampler": self.sampler, "iterator": iterator}
        if iterator is self.sampler:
            del holders["iterator"]
        if iterator is None and not hasattr(self.sampler, "state_dict"):
            holders["wrapped"] = self._wrapped
        return states.own_states(holders)

    def load_own(self, own: dict[str, Any] | None) -> None:
        self._load(own, sampler=self.sampler, wrapped=self._wrapped)

    def load_iterators(self, own: dict[str, Any] | None, iterator: Any) -> None:
        self._load(own, iterator=iterator)

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise StateError(f"the {self.kind} refused its saved state: {error!r}") from error

    def replay(self, draw_again: Callable[[], Replay], offset: int, drawn: int) -> Replay:
        """Call ``draw_again`` and check that it repeats what was delivered.

        Trainers save only rank 0's state. Another rank's indices differ, so it proves that it has
        the same order by drawing rank 0's share.
        """
        found = draw_again()
        if found[1:] == (offset, drawn):
            return found
        for name in _RANK_NAMES:
            part = self.part_with(name)
            if type(rank := getattr(part, "__dict__", {}).get(name)) is int and rank > 0:
                setattr(part, name, 0)
                try:
                    repeats = draw_again()[1:] == (offset, drawn)
                finally:
                    setattr(part, name, rank)
                if repeats:
                    return draw_again()
        raise StateError(
            f"the {self.kind} didn't repeat the {offset} indices that were delivered before "
            "the state was saved. Seed it, or give it state_dict and load_state_dict. If it "
            "differs from rank to rank, save and load each rank's own state."
        )

    def _load(self, own: dict[str, Any] | None, **holders: Any) -> None:
        with self.refusals():
            for name, holder in holders.items():
                if own is not None and name in own:
                    holder.load_state_dict(copy.deepcopy(own[name]))


def indices_of(batch: Any) -> list[Any]:
    if isinstance(batch, (str, bytes)) or not hasattr(batch, "__iter__"):
        raise TypeError(f"batch_sampler must give lists of indices, but gave {batch!r}")
    return plain(batch)


def plain(indices: Any) -> list[Any]:
    """With NumPy's and torch's integers as Python's. Any other key is the dataset's business."""
    return [index if type(index) is int else _plain_index(index) for index in indices]


def _plain_index(index: Any) -> Any:
    if getattr(index, "ndim", None) == 0:
        try:
            return operator.index(index)
        except TypeError:
            pass
    return index[:] if type(index) is list else index  # The sampler may fill the same list again.


def checksum(indices: list[Any], so_far: int) -> int:
    """It doesn't depend on how the indices are cut into batches."""
    if not set(map(type, indices)) <= {int}:
        indices = [index.tolist() if hasattr(index, "tolist") else index for index in indices]
    return zlib.crc32(",".join([*map(repr, indices), ""]).encode(errors="replace"), so_far)
