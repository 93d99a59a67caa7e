"""The standard order: an epoch's positions cut into steps, and each step shared among the ranks.

Step ``k`` is positions ``[k * G, (k + 1) * G)`` of one order that all ranks share, where ``G`` is
``batch_size * world_size``. After a resume the steps count from the saved position. Rank ``r``
takes the ``r``th slice of each. A short last step is split as evenly as it goes.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from aloader._util import checks
from aloader.context import Job
from aloader.datasets.protocol import Blocks
from aloader.errors import StateError
from aloader.order import state as states
from aloader.order.block_order import BlockOrder, BlockShape, next_in_turn
from aloader.order.feed import Step
from aloader.order.permutation import Permutation, derive_key
from aloader.order.position import Point
from aloader.order.ranks import Placement, Ranks
from aloader.order.sampler import IndexSampler
from aloader.order.weights import Draws, Weights

# Indices are computed for up to this many samples at a time, to spread NumPy's cost per call.
_CHUNK = 4096
_new = tuple.__new__  # Half of what a named tuple's own constructor costs, for each tiny batch.
_Lookup = Callable[[np.ndarray], Any]


class _Order(NamedTuple):
    """An epoch's order, as functions of its positions."""

    indices: _Lookup
    ahead: _Lookup | None = None
    """For each position, the storage blocks that are needed now and next."""
    shape: BlockShape | None = None


class SplitSampler(IndexSampler):
    """A sampler of aloader's own: it splits one order among the ranks, and can be iterated."""

    def __init__(
        self, length: int, placement: Placement, *, shuffle: bool, seed: int, even: bool
    ) -> None:
        self._length = checks.integer("length", length, 0, checks.MAX_COUNT)
        super().__init__(seed, placement)
        self._shuffle = checks.boolean("shuffle", shuffle)
        self._even = checks.boolean("even", even)

    def __iter__(self) -> Iterator[list[int]]:
        """One pass over this rank's batches of indices. Each one moves the position."""
        sampler_pass = self._begin()
        while not sampler_pass.exhausted and (step := sampler_pass.next_step()) is not None:
            sampler_pass.delivered(step)
            yield list(step.job.indices)
            sampler_pass.check_current()
        sampler_pass.finish()


class BatchSampler(SplitSampler):
    """This rank's batches of indices into ``range(length)``, in constant memory.

    It is what a ``Loader`` uses by default. Each pass is one epoch, and the state loads under any
    batch size and number of ranks.

    It also serves as a torch ``batch_sampler``. torch's workers draw batches ahead, so there its
    state is exact only with ``num_workers=0`` or between epochs.

    Args:
        length: The number of samples.
        batch_size: Indices in a batch, for each rank.
        shuffle: A new order in each epoch.
        seed: Chooses that order.
        drop_last: Leave out an epoch's last batch if it is short.
        distributed: Split among the ranks of ``torch.distributed`` or of the launcher. Where there
            are several, give this or ``rank``, here or to the ``Loader``.
        rank: This process's number, to split among ranks that you name.
        world_size: The number of those ranks.
        even: Give every rank the same number of steps. Only where the last step has fewer samples
            than ranks does that repeat any. With False, each sample comes exactly once.
    """

    _kind = "indexed"
    _blocks: Blocks | None = None
    _weights: Weights | None = None
    _checked: tuple[np.ndarray | None, int] = None, 0
    _pads = False
    """Whether the epoch's first samples fill up a short last step, to one size on every rank."""

    def __init__(
        self,
        length: int,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even: bool = True,
    ) -> None:
        self._batch_size = checks.integer("batch_size", batch_size, 1, checks.MAX_COUNT)
        self._drop_last = checks.boolean("drop_last", drop_last)
        placement = Placement(distributed, rank, world_size)
        super().__init__(length, placement, shuffle=shuffle, seed=seed, even=even)

    def __len__(self) -> int:
        full, last = self._plan(0, self._placement.get())
        return full + bool(last)

    def _is_foreseeable(self, ordered: bool) -> bool:
        return True

    def _plan(self, offset: int, ranks: Ranks) -> tuple[int, range]:
        """From ``offset``: the number of full steps, and this rank's positions in a short one."""
        rank, world_size = ranks
        full, rest = divmod(self._length - offset, self._batch_size * world_size)
        if self._drop_last or rest == 0:
            return full, range(0)
        start = self._length - rest
        if self._pads:
            share = -(-rest // world_size)
            return full, range(start + rank * share, start + (rank + 1) * share)
        if rest < world_size and self._even:
            return full, range(start + rank % rest, start + rank % rest + 1)
        share, extra = divmod(rest, world_size)
        start += rank * share + min(rank, extra)
        return full, range(start, start + share + (rank < extra))

    def _steps(self, start: Point, ranks: Ranks) -> Iterator[Step]:
        size, seed, epoch = self._batch_size, self._seed, start.epoch
        stride, own = size * ranks.world_size, size * ranks.rank
        full, last = self._plan(start.offset, ranks)
        order, ahead_of, shape = self._order(start, ranks)

        def indices_at(positions: np.ndarray) -> Any:
            return self._listed(order(positions.ravel()).reshape(positions.shape))

        done, count = 0, 1  # The first batch doesn't wait for the indices of later ones.
        while (count := min(count, full - done)) > 0:
            bases = range(start.offset + done * stride, self._length, stride)[:count]
            firsts = np.array(bases) + own
            rows = indices_at(firsts[:, None] + np.arange(size))
            hints = [()] * count if ahead_of is None else ahead_of(firsts)
            for base, indices, ahead in zip(bases, rows, hints, strict=True):
                done += 1
                more = done < full or last
                after = _new(Point, (epoch, base + stride, shape)) if more else Point(epoch + 1)
                job = _new(Job, (indices, seed, epoch, base + own, 0, None, ahead, None, None))
                yield _new(Step, (job, after, None, False, None))
            count = max(1, min(8 * count, _CHUNK // size))
        if last:
            indices = indices_at(np.arange(last.start, last.stop) % self._length)
            yield Step(Job(indices, seed, epoch, last.start), Point(epoch + 1))

    def _listed(self, indices: np.ndarray) -> Any:
        return indices.tolist()

    def _stored(self) -> tuple[Blocks | None, np.ndarray | None]:
        """The blocks, and their numbers in the dataset if those differ."""
        mix = self._mix.mix
        return self._blocks if mix is None else mix.blocks_from(self._mix.at(0)), None

    def _order(self, start: Point, ranks: Ranks) -> _Order:
        """An epoch that has begun keeps the kind of order that it began with."""
        key, shape = derive_key(self._seed, start.epoch), start.detail
        blocks, numbers = self._stored()
        if self._shuffle and start.offset == 0 and blocks is not None and blocks.windowed:
            shape = BlockShape(blocks.window or 1, self._batch_size, ranks.world_size)
        draws = None
        if self._weights is not None:
            draws = Draws(self._weights, shape and blocks, key)
            if shape is not None:
                blocks, numbers = draws.blocks, draws.numbers
        order: _Lookup = Permutation(self._length, key) if self._shuffle else np.asarray
        ahead: _Lookup | None = None
        if blocks is not None and shape is not None:
            order = by_blocks = BlockOrder(blocks, shape, key)
            ahead = by_blocks.ahead
        elif blocks is not None and blocks.window is not None:
            if not self._shuffle and blocks.arrange is None:
                ahead = functools.partial(next_in_turn, blocks.ends, blocks.window)
            elif not blocks.windowed:
                ahead = functools.partial(_every_block, range(len(blocks.ends)))
        if ahead is not None and numbers is not None:
            ahead = functools.partial(_renumbered, ahead, numbers)
        return _Order(order if draws is None else lambda at: draws(order(at)), ahead, shape)

    def _blocks_checksum(self) -> int | None:
        blocks = self._stored()[0]
        if blocks is not None and self._checked[0] is not blocks.ends:
            self._checked = blocks.ends, zlib.crc32(blocks.ends.astype("<i8").tobytes())
        return blocks and self._checked[1]

    def _settings(self) -> dict[str, Any]:
        """What can change only between epochs."""
        weights = {} if self._weights is None else {"weights_checksum": self._weights.checksum}
        return {"shuffle": self._shuffle, **weights}

    def _describe(self, point: Point) -> dict[str, Any]:
        fields: dict[str, Any] = {"length": self._length, **self._settings()}
        if point.detail is not None:
            fields["blocks"] = point.detail._asdict() | {"checksum": self._blocks_checksum()}
        return fields

    def _restore(self, state: Mapping[str, Any]) -> Point:
        epoch, offset = state["epoch"], state["offset"]
        if offset or "sources" not in state.get("mix", ()):  # A mix's length follows its weights.
            states.require_same(state, {"length": self._length})
        if offset == 0:
            return Point(epoch)
        states.require_same(state, {"weights_checksum": None} | self._settings())
        if self._drop_last and self._plan(offset, self._placement.get())[0] == 0:
            return Point(epoch + 1)  # What is left makes no step of this size.
        if (saved := state.get("blocks")) is None:
            return Point(epoch, offset)
        if saved["checksum"] != self._blocks_checksum():
            raise StateError(
                "the state was saved in an epoch that was shuffled by storage blocks, and this "
                "dataset isn't stored in the same ones. Finish the epoch on the same files."
            )
        return Point(epoch, offset, BlockShape(*map(saved.__getitem__, BlockShape._fields)))


def _every_block(numbers: range, positions: np.ndarray) -> list[range]:
    return [numbers] * len(positions)


def _renumbered(ahead: _Lookup, numbers: np.ndarray, positions: np.ndarray) -> list[Any]:
    hints = ahead(positions)
    known = {hint: tuple(numbers[list(hint)].tolist()) for hint in set(hints)}
    return [known[hint] for hint in hints]
