"""The samplers of sources that are read in lanes: what their positions are, and their states."""

from __future__ import annotations

import abc
import copy
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

from aloader.batch import tree
from aloader.datasets.protocol import checksum, relative_names
from aloader.datasets.sources import Shards
from aloader.errors import StateError
from aloader.order import state as states
from aloader.order.consumption import Consumption
from aloader.order.lane_pass import LaneCursor, LanePass, LanePlan, LaneProgress
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import Sampler, SamplerPass

_LANES_PER_RANK = 8


class _LaneOrder(Sampler):
    """A state is one rank's own, except between epochs."""

    def __init__(self, batch_size: int, drop_last: bool, seed: int, placement: Placement) -> None:
        super().__init__(seed, placement)
        self._batch_size, self._drop_last = batch_size, drop_last
        self._owner: Ranks | None = None
        """Whose lanes the position describes."""

    @abc.abstractmethod
    def _plan(self, ranks: Ranks) -> LanePlan: ...

    @abc.abstractmethod
    def _settings(self, ranks: Ranks) -> dict[str, Any]:
        """What must be the same to go on from the middle of an epoch."""

    @abc.abstractmethod
    def _ranks(self) -> Ranks: ...

    def _new_pass(self, start: Point, ranks: Ranks, ordered: bool) -> SamplerPass:
        if start.detail is not None and ranks != self._owner:
            if start.offset:
                raise _other_rank(self._owner, ranks)
            start = Point(start.epoch)
        self._owner = ranks
        return LanePass(self._position, start, self._plan(ranks), ordered)

    def _describe(self, point: Point) -> dict[str, Any]:
        cycle, turn, cursors, *_ = (point.detail or LaneProgress(0, 0, (), ())).settled()
        ranks = self._owner if point.detail and self._owner else self._ranks()
        saved = [None if cursor is None else list(cursor) for cursor in cursors]
        fields = {"cycle": cycle, "turn": turn, "cursors": copy.deepcopy(saved)}
        return ranks._asdict() | self._settings(ranks) | fields

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._owner = self._ranks()

    def _restore(self, state: Mapping[str, Any]) -> Point:
        if state["offset"] == 0:
            return Point(state["epoch"])
        theirs, ranks = Ranks(state["rank"], state["world_size"]), self._ranks()
        if theirs != ranks:
            raise _other_rank(theirs, ranks)
        settings = self._settings(ranks)
        if state["version"] == 1:
            settings.pop("shard_places_checksum", None)
        states.require_same(state, settings)
        return Point(state["epoch"], state["offset"], self._progress(state))

    def _progress(self, state: Mapping[str, Any]) -> LaneProgress:
        saved = copy.deepcopy(state["cursors"])
        cursors = tuple(None if cursor is None else LaneCursor(*cursor) for cursor in saved)
        return LaneProgress(state["cycle"], state["turn"], cursors, (None,) * len(cursors))


class ShardOrder(_LaneOrder):
    _kind = "shards"

    def __init__(
        self,
        shards: Shards,
        batch_size: int,
        *,
        shuffle: bool,
        drop_last: bool,
        even: bool,
        seed: int,
        placement: Placement,
    ) -> None:
        super().__init__(batch_size, drop_last, seed, placement)
        self._shards, self._shuffle, self._even = shards, shuffle, even
        self._names_checksum = zlib.crc32(repr(list(map(_name_of, shards._shards))).encode())
        self._places_checksum = checksum(_places_of(shards._shards))
        self._plan(placement.get())  # To refuse at once what can't work.

    def __len__(self) -> int:
        if self._shards._steps is None:
            raise TypeError("the loader has no length, unless Shards is given steps")
        return self._shards._steps

    def _ranks(self) -> Ranks:
        return self._placement.get()

    def _is_foreseeable(self, ordered: bool) -> bool:
        return ordered  # Otherwise its steps depend on which worker asks.

    def _plan(self, ranks: Ranks) -> LanePlan:
        shards, (rank, world_size) = self._shards, ranks
        lanes = shards._lanes or min(len(shards._shards), _LANES_PER_RANK * world_size)
        if lanes < world_size:
            raise ValueError(
                f"{lanes} lanes, of {len(shards._shards)} shards, can't feed {world_size} ranks: "
                "each rank needs a lane, and each lane a shard"
            )
        if world_size > 1 and self._even and shards._steps is None:
            raise ValueError(
                "even=True needs Shards(..., steps=...) on several ranks: otherwise one rank runs "
                "out first, and the others hang in their all-reduce. To evaluate, pass even=False."
            )
        return LanePlan(
            range(rank, lanes, world_size),
            lanes,
            1,
            self._seed,
            self._batch_size,
            self._shuffle,
            self._drop_last,
            shards._steps,
        )

    def _settings(self, ranks: Ranks) -> dict[str, Any]:
        return {
            "shards": len(self._shards._shards),
            "shard_names_checksum": self._names_checksum,
            "shard_places_checksum": self._places_checksum,
            "lanes": self._plan(ranks).lanes,
            "shuffle": self._shuffle,
            "shuffle_buffer": self._shards._shuffle_buffer,
            "steps": self._shards._steps,
            # What is left of a lane could be a full batch at one size and be dropped at another.
            "drop_below": self._batch_size if self._drop_last else 0,
        }


class IterableOrder(_LaneOrder):
    """A torch ``IterableDataset``: one lane for each worker. It splits itself by rank, or not."""

    _kind = "iterable"
    _keeps_pass = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        workers: int,
        drop_last: bool,
        seed: int,
        placement: Placement,
    ) -> None:
        super().__init__(batch_size, drop_last, seed, placement)
        self._dataset, self._lanes = dataset, max(1, workers)
        restarts = hasattr(dataset, "set_epoch") or hasattr(dataset, "load_state_dict")
        self._consumption = None if restarts else Consumption(dataset)
        self.on_demand = False
        """Whether the next pass is read on the consumer's thread, as batches are asked for."""

    def __len__(self) -> int:
        if self._lanes > 1:
            raise TypeError("the loader has no length: each worker may end with a short batch")
        full, rest = divmod(len(self._dataset), self._batch_size)
        return full + (rest > 0 and not self._drop_last)

    def _ranks(self) -> Ranks:
        return self._placement.identity()

    _ranks_for_pass = _ranks

    def _goes_on(self) -> bool:
        return bool(self._consumption)

    def _plan(self, ranks: Ranks) -> LanePlan:
        lanes, size = self._lanes, self._batch_size
        scope = 1 + ranks.rank * lanes
        how = False, self._drop_last, None, self.on_demand
        return LanePlan(range(lanes), lanes, scope, self._seed, size, *how)

    def _settings(self, ranks: Ranks) -> dict[str, Any]:
        return {
            "workers": self._lanes,
            "batch_size": self._batch_size,
            "drop_last": self._drop_last,
        }

    # A lane's place is [a checksum, the dataset's own state], and the second is saved apart.

    def _describe(self, point: Point) -> dict[str, Any]:
        fields = super()._describe(point)
        finals = copy.deepcopy(point.detail.settled().finals) if point.detail else ()
        places = [c[1] if c else final for c, final in zip(fields["cursors"], finals, strict=True)]
        return fields | {states.FOREIGN: [place and place.pop() for place in places]}

    def _restore(self, state: Mapping[str, Any]) -> Point:
        own = state.get(states.FOREIGN)
        if not isinstance(own, list) or len(own) != len(state["cursors"]):
            raise StateError(f"the state is damaged: its {states.FOREIGN!r} is missing or changed")
        point = super()._restore(state)
        # Between epochs, the dataset's own states are of use only to the same lanes.
        same = (state["rank"], state["world_size"]) == self._ranks() and len(own) == self._lanes
        return point._replace(detail=self._progress(state)) if same else point

    def _progress(self, state: Mapping[str, Any]) -> LaneProgress:
        progress, finals = super()._progress(state), []
        own = copy.deepcopy(state[states.FOREIGN])
        for cursor, saved in zip(progress.cursors, own, strict=True):
            if cursor is not None and cursor.place is not None:
                cursor.place.append(saved)
            finals.append([None, saved] if cursor is None and saved is not None else None)
        return progress._replace(finals=tuple(finals))


def _other_rank(theirs: Any, here: Ranks) -> StateError:
    return StateError(
        f"a stream's state is per rank. This one is from rank {theirs[0]} of {theirs[1]}, and "
        f"here is rank {here.rank} of {here.world_size}. Save and load each rank's own, and "
        "change the number of ranks only between epochs."
    )


def _name_of(shard: Any) -> Any:
    """What stays the same when the data is moved or a URL is signed again."""
    if isinstance(shard, (str, os.PathLike)):
        return ascii(os.fsdecode(shard).partition("?")[0].replace("\\", "/").rpartition("/")[2])
    return shard if type(shard) is int else None


def _places_of(shards: list[Any]) -> list[str]:
    """More of the same: folders below the common one, and the parts of tuples and dicts.

    A query may be signed anew, so it counts only where shards differ in nothing else.
    """
    leaves: list[Any] = []
    tree.map_leaves(leaves.append, shards)
    texts = [os.fsdecode(each) for each in leaves if isinstance(each, (str, os.PathLike))]
    bare = [re.sub(r"//[^/]*@", "//", text.partition("?")[0]) for text in texts]
    places = relative_names(texts if len(set(bare)) < len(set(texts)) else bare)
    return places + [repr(each) for each in leaves if type(each) in (int, range)]
