"""The user's own ``sampler`` or ``batch_sampler``, with a position.

It is used as it is, and never split by rank. To resume, its own state is restored if it has one.
Otherwise the indices already delivered are drawn again and compared with their saved checksum.
It runs ahead of delivery, so what a resume needs is noted with each step, as that step is drawn.
"""

from __future__ import annotations

import base64
import copy
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from aloader.context import Job
from aloader.errors import LoaderError, StateError
from aloader.order import state as states
from aloader.order.feed import Step
from aloader.order.index_source import IndexSource, Replay, checksum, indices_of, plain
from aloader.order.listed_sampler import is_plain_sequence
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import IndexSampler, SamplerPass

_SKIP_CHUNK = 4096


class _Note(NamedTuple):
    """A point's detail."""

    drawn: int = 0
    """The checksum of the epoch's indices so far."""
    generator: str | None = None
    """The state of the sampler's ``torch.Generator`` at the start of the epoch."""
    own: dict[str, Any] | None = None
    """See ``IndexSource.own``."""


class _Told(int):
    """An epoch that the loader gave. The user's own ``set_epoch`` shows, even with the same one."""


class UserSampler(IndexSampler):
    _may_block = True

    def __init__(
        self,
        source: Any,
        batch_size: int | None,
        *,
        drop_last: bool,
        length: int | None,
        seed: int,
        placement: Placement,
    ) -> None:
        """``source`` gives indices, or without a ``batch_size``, lists of them."""
        super().__init__(seed, placement)
        self._source, self._batch_size, self._drop_last = source, batch_size, drop_last
        self._kind = "batch_sampler" if batch_size is None else "sampler"
        self._samples = length
        self._user = IndexSource(source, self._kind)
        self._told: int | None = 0
        self._used_up = False
        # An iterator of the user's own class may start again in its __iter__.
        restarts = inspect.isfunction(type(source).__iter__)
        self._keeps_pass = isinstance(source, Iterator) and not restarts
        self._midway = False
        """Whether the source is part of the way through an epoch."""
        self._stands_at: _Note | None = None
        """The note that describes the source as it is now, if it is between epochs."""

    def __len__(self) -> int:
        if not hasattr(self._source, "__len__"):
            raise TypeError(f"the loader has no length, because its {self._kind} has none")
        full, rest = divmod(len(self._source), self._batch_size or 1)
        return full + (rest > 0 and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._overrule()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._overrule()

    def _overrule(self) -> None:
        """Ignore the source's own epoch so far: the loader's has just been chosen."""
        self._told = self._user.epoch()

    def _ranks_for_pass(self) -> Ranks:
        ranks = self._placement.identity()
        if ranks.world_size > 1 and self._placement.asks_for_split and not self._splits_itself():
            raise ValueError(
                f"the loader can't split this {self._kind} among the ranks. Give the indices as a "
                "list in sampler, or use a sampler that has num_replicas. If each rank has its "
                "own already, pass distributed=False."
            )
        if is_plain_sequence(self._source):
            self._placement.require_answer()
        return ranks

    def _splits_itself(self) -> bool:
        own = self._user.part_with("_placement")
        return self._user.part_with("num_replicas") is not None or (
            own is not None and own._placement.asks_for_split
        )

    def _goes_on(self) -> bool:
        return self._keeps_pass

    def _begin(self, *, ordered: bool = True) -> SamplerPass:
        theirs = self._user.epoch()
        if theirs is not None and (theirs != self._told or type(theirs) is not type(self._told)):
            self.set_epoch(theirs)  # The user has told the sampler directly, as torch requires.
        last, sampler_pass = self._last, super()._begin(ordered=ordered)
        if sampler_pass is last:
            return sampler_pass
        self._tell(self.epoch)
        if self._position.point.detail is None:  # Noted now, for a save before the first batch.
            note = self._stands_at = self._note_start()
            self._position.point = self._position.point._replace(detail=note)
        return sampler_pass

    def _tell(self, epoch: int) -> None:
        if (part := self._user.part_with("set_epoch")) is not None:
            # Not where it could end up in a state, which must be plain.
            saves = self._user.part_with("state_dict") is not None
            part.set_epoch(epoch if saves else _Told(epoch))
            self._told = self._user.epoch()

    def _note_start(self) -> _Note:
        """The source as it is now, as the start of an epoch."""
        own = None if self._midway else self._user.own(None)
        return _Note(0, self._generator_state(), own)

    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]:
        epoch, offset, seed = start.epoch, start.offset, self._seed
        scope = ranks.scope
        note: _Note = start.detail
        if not offset:
            if note is not None and note is not self._stands_at:
                self._load_own(note)  # A replaced pass has drawn from it since.
                self._tell(epoch)
            note = _Note(generator=self._generator_state())
        self._midway, self._stands_at = True, None
        if offset:
            iterator, _, drawn = self._resume(note, offset)
            note = note._replace(drawn=drawn)
        else:
            iterator = self._open()
        batches = self._batches(iterator)
        indices = self._draw(batches)
        if indices is None and not offset and self._user.part_with("load_state_dict") is not None:
            # Its state was saved when it had run out, and some samplers take that literally.
            batches = self._batches(iterator := self._open())
            indices = self._draw(batches)
        while indices is not None:
            job = Job(indices, seed, epoch, offset, scope)
            offset += len(indices)
            note = _Note(checksum(indices, note.drawn), note.generator, self._user.own(iterator))
            after = Point(epoch, offset, note)
            try:
                indices = self._draw(batches)  # One ahead, to know which batch ends the epoch.
            except Exception:
                yield Step(job, after)
                raise
            if indices is None:
                after = self._end_of(epoch)
            yield Step(job, after)

    def _draw(self, batches: Iterator[list[Any]]) -> list[Any] | None:
        try:
            return next(batches, None)
        finally:
            self._stands_at = None  # Afterwards, since another thread may load a state meanwhile.

    def _end_of(self, epoch: int) -> Point:
        self._midway = False
        note = self._stands_at = self._note_start()
        return Point(epoch + 1, 0, note)

    def _open(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._source)
        if iterator is self._source and self._used_up:
            first = list(itertools.islice(iterator, 1))
            if not first:
                raise LoaderError(
                    f"the {self._kind} is an iterator, and is used up. For more than one epoch, "
                    "pass something that can be iterated again."
                )
            return itertools.chain(first, iterator)
        return iterator

    def _batches(self, iterator: Iterator[Any]) -> Iterator[list[Any]]:
        size = self._batch_size
        if size is None:
            yield from map(_batch_of, iterator)
        else:
            while len(batch := plain(itertools.islice(iterator, size))) == size:
                yield batch
            if batch and not self._drop_last:
                yield batch
        self._used_up = True

    def _resume(self, note: _Note, offset: int) -> Replay:
        if note.own is None:
            return self._user.replay(lambda: self._draw_again(note, offset), offset, note.drawn)
        self._load_own(note)
        iterator = self._open()
        self._user.load_iterators(note.own, iterator)
        return Replay(iterator, offset, note.drawn)

    def _draw_again(self, note: _Note, offset: int) -> Replay:
        self._load_own(note)
        iterator = self._open()
        count = drawn = 0
        while count < offset:
            if self._batch_size is None:
                indices = plain(next(iterator, ()))
            else:
                indices = plain(itertools.islice(iterator, min(_SKIP_CHUNK, offset - count)))
            if not indices:
                break
            count, drawn = count + len(indices), checksum(indices, drawn)
        return Replay(iterator, count, drawn)

    def _describe(self, point: Point) -> dict[str, Any]:
        note = point.detail or self._note_start()
        return {
            "length": self._samples_now(),
            "world_size": self._world_size(),
            "drawn": note.drawn,
            "generator": note.generator,
            states.FOREIGN: copy.deepcopy(note.own),
        }

    def _restore(self, state: Mapping[str, Any]) -> Point:
        self._require_samples(state)
        own = copy.deepcopy(state.get(states.FOREIGN, ()))
        if own is not None and not (isinstance(own, dict) and own):
            raise StateError(f"the state is damaged: its {states.FOREIGN!r} is missing or changed")
        if own:  # It may count this rank's share, and then means nothing for another.
            states.require_same(state, {"world_size": self._world_size()})
        if own and "sampler" in own and not hasattr(self._source, "load_state_dict"):
            raise StateError(
                f"the state is of a {self._kind} with load_state_dict, unlike this one"
            )
        if state["generator"] is not None and self._generator() is None:
            raise StateError(f"the state is of a {self._kind} with a generator, unlike this one")
        note = _Note(state["drawn"], state["generator"], own)
        epoch, offset = state["epoch"], state["offset"]
        if offset == 0:
            self._stands_at = note
            self._load_own(note)  # Now, so that what the user does to it before the epoch counts.
        elif self._drop_last and self._fills_no_batch(offset):
            # The rest is drawn and dropped, as in an unbroken run, for the next epoch's sake.
            self._tell(epoch)
            self._stands_at = None
            list(self._resume(note, offset).iterator)
            return self._end_of(epoch)
        return Point(epoch, offset, note)

    def _world_size(self) -> int:
        replicas = getattr(self._user.part_with("num_replicas"), "num_replicas", None)
        return replicas if type(replicas) is int else self._placement.identity().world_size

    def _fills_no_batch(self, offset: int) -> bool:
        sized = hasattr(self._source, "__len__")
        return sized and len(self._source) - offset < (self._batch_size or 0)

    def _load_own(self, note: _Note) -> None:
        self._user.load_own(note.own)
        if note.generator is not None:
            with self._user.refusals():
                state = np.frombuffer(base64.b64decode(note.generator), np.uint8)
                self._generator().set_state(sys.modules["torch"].tensor(state))

    def _generator(self) -> Any:
        generator = getattr(self._user.part_with("generator"), "generator", None)
        kind = getattr(sys.modules.get("torch"), "Generator", ())
        return generator if isinstance(generator, kind) else None

    def _generator_state(self) -> str | None:
        """torch's samplers go on drawing from one generator, so its seed repeats only epoch 0."""
        generator = self._generator()
        if generator is None:
            return None
        return base64.b64encode(generator.get_state().numpy().tobytes()).decode()


def _batch_of(item: Any) -> list[Any]:
    if not (indices := indices_of(item)):
        raise ValueError("batch_sampler gave an empty batch")
    return indices
