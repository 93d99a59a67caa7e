"""From a loader's arguments about order and ranks to its sampler."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from aloader._util import checks
from aloader.datasets.protocol import Blocks, Indexed, blocks_of
from aloader.datasets.reading import column_of
from aloader.datasets.sources import SourceKind
from aloader.datasets.views.picks import picks_of
from aloader.datasets.views.selection import Selection
from aloader.datasets.views.wrapped import as_indexed, fingerprint_of
from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.lane_order import IterableOrder, ShardOrder
from aloader.order.listed_sampler import ListedSampler, is_plain_sequence
from aloader.order.live_order import LiveOrder
from aloader.order.mix_position import Mixing, MixPosition
from aloader.order.ranks import Placement
from aloader.order.sampler import Sampler
from aloader.order.token_batches import TokenBatches
from aloader.order.user_sampler import UserSampler
from aloader.order.weights import Weights


@dataclass(frozen=True)
class Sampling:
    """The arguments, as they were given."""

    batch_size: Any
    placement: Placement
    shuffle: Any
    seed: Any
    drop_last: Any
    even: Any
    sampler: Any
    batch_sampler: Any
    weights: Any
    balance: Any
    max_wait: Any

    def __post_init__(self) -> None:
        for name in "shuffle", "even", "drop_last":
            object.__setattr__(self, name, checks.boolean(name, getattr(self, name)))
        checks.seed(self.seed)
        if self.batch_size is None:
            refuse("batch_size=None", drop_last=self.drop_last)

    @property
    def size(self) -> int:
        return 1 if self.batch_size is None else checks.integer("batch_size", self.batch_size, 1)

    def given(self, *names: str) -> dict[str, bool]:
        return {name: getattr(self, name) is not None for name in names}


def choose_sampler(kind: SourceKind, dataset: Any, asked: Sampling, workers: int) -> Sampler:
    refuse(kind.value, max_wait=asked.max_wait is not None and kind is not SourceKind.LIVE)
    if kind is SourceKind.INDEXED:
        sampler = _of_indices(dataset, asked)
        sampler._find_fingerprint = functools.partial(fingerprint_of, dataset)
        if sampler._mix.mix is not dataset and isinstance(dataset, Mixing):
            sampler._mix = MixPosition(dataset)
        # A mix's length follows its weights, which a state brings with it.
        grows = hasattr(dataset, "__len__") and not isinstance(dataset, Mixing)
        if grows and isinstance(sampler, (ListedSampler, UserSampler)):
            sampler._count_samples = functools.partial(len, dataset)
    else:
        sampler = _of_stream(kind, dataset, asked, workers)
    if kind in (SourceKind.INDEXED, SourceKind.SHARDS):
        sampler._position.allow_peeks()
        sampler._ranks_for_pass()  # To refuse at once what can't work.
    return sampler


def resized(sampler: Sampler, dataset: Any, asked: Sampling) -> dict[str, Any]:
    """The attributes that a loader's own sampler must take, for its dataset's length now."""
    if asked.sampler is not None or asked.batch_sampler is not None:
        return {}
    if type(sampler) is not BatchSampler or sampler._length == len(dataset):
        return {}
    weights = _weights(dataset, asked)
    return {"_length": len(dataset), "_blocks": blocks_of(dataset), "_weights": weights}


def refuse(context: str, **given: bool) -> None:
    """An option that can't be honoured is an error, and never ignored."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} can't be used with {context}")


def _of_stream(kind: SourceKind, dataset: Any, asked: Sampling, workers: int) -> Sampler:
    refuse(kind.value, **asked.given("sampler", "batch_sampler", "weights", "balance"))
    size, shuffle, max_wait = asked.size, asked.shuffle, asked.max_wait
    common = {"drop_last": asked.drop_last, "seed": asked.seed, "placement": asked.placement}
    if kind is SourceKind.SHARDS:
        return ShardOrder(dataset, size, shuffle=shuffle, even=asked.even, **common)
    split = {"distributed, rank or world_size": asked.placement.asks_for_split}
    refuse(
        f"{kind.value}, which is read as it comes", shuffle=shuffle, even=not asked.even, **split
    )
    if kind is SourceKind.ITERABLE:
        return IterableOrder(dataset, size, workers=workers, **common)
    if max_wait is not None:
        max_wait = checks.seconds("max_wait", max_wait)
        refuse("max_wait, which asks for short batches", drop_last=asked.drop_last)
    return LiveOrder(dataset, size, max_wait=max_wait, **common)


def _of_indices(dataset: Any, asked: Sampling) -> Sampler:
    length = len(dataset) if hasattr(dataset, "__len__") else None
    options = {"seed": asked.seed, "drop_last": asked.drop_last, "even": asked.even}
    own: BatchSampler
    if asked.sampler is None and asked.batch_sampler is None:
        assert length is not None
        weights = _weights(dataset, asked)
        shuffle = asked.shuffle or weights is not None
        own = BatchSampler(length, asked.size, shuffle=shuffle, **options)
        own._blocks, own._weights = blocks_of(dataset), weights
    else:
        refuse("a sampler. Use dataset.select first.", **asked.given("weights", "balance"))
        if asked.batch_sampler is not None or not is_plain_sequence(asked.sampler):
            return _of_users_sampler(dataset, length, asked)
        layout = functools.partial(_layout, dataset)
        own = ListedSampler(
            asked.sampler, asked.size, length, layout, shuffle=asked.shuffle, **options
        )
    own._placement = asked.placement
    return own


def _weights(dataset: Any, asked: Sampling) -> Weights | None:
    if asked.weights is None and asked.balance is None:
        return None
    refuse("weights", balance=asked.weights is not None and asked.balance is not None)
    if isinstance(dataset, Mixing):
        mix = "a mix, whose indices give other samples in each epoch"
        refuse(mix, **asked.given("weights", "balance"))
    values = asked.balance if asked.weights is None else asked.weights
    if isinstance(values, bool):
        raise TypeError(f"weights and balance take a column's name or an array, not {values}")
    if isinstance(values, (str, int)):
        values = column_of(as_indexed(dataset), values)
    return (Weights.balancing if asked.weights is None else Weights.given)(values, len(dataset))


def _layout(dataset: Any, indices: Any) -> tuple[Blocks, np.ndarray] | None:
    blocks = blocks_of(dataset)
    if not isinstance(dataset, Indexed) or blocks is None or blocks.in_turn:
        return None
    try:
        return Selection(dataset, picks_of(indices, len(dataset))).layout
    except (TypeError, IndexError):  # The sample's own error will name the index.
        return None


def _of_users_sampler(dataset: Any, length: int | None, asked: Sampling) -> Sampler:
    batches, placement = asked.batch_sampler is not None, asked.placement
    name, source = ("batch_sampler", asked.batch_sampler) if batches else ("sampler", asked.sampler)
    if isinstance(source, (str, bytes)) or not hasattr(source, "__iter__"):
        raise TypeError(f"{name} must be iterable, and {type(source).__name__} is not")
    refuse(f"a {name}, which chooses the order", shuffle=asked.shuffle, even=not asked.even)
    if batches:
        refuse(
            "a batch_sampler, which chooses the batches",
            sampler=asked.sampler is not None,
            batch_size=asked.batch_size != 1,
            drop_last=asked.drop_last,
        )
    if isinstance(source, SplitSampler) and placement.chosen and not source._placement.chosen:
        source._placement = placement
    if not isinstance(source, SplitSampler) or asked.batch_size is None:
        size, common = None if batches else asked.size, {"seed": asked.seed, "placement": placement}
        return UserSampler(source, size, drop_last=asked.drop_last, length=length, **common)
    kind = type(source).__name__
    if not batches:
        raise TypeError(f"sampler gives indices, so pass a {kind} as batch_sampler")
    # A sampler that has ranks of its own splits itself, unless it was told not to.
    refuse(
        f"a {kind}, which takes that argument itself",
        seed=asked.seed not in (0, source._seed),
        **{"distributed, rank or world_size": placement.contradicts(source._placement)},
    )
    if isinstance(source, TokenBatches) and isinstance(dataset, Mixing) and dataset._moves:
        raise ValueError(
            "batch_sampler can't be TokenBatches over this mix: its indices give other samples in "
            "each epoch, so the lengths and the budget wouldn't hold"
        )
    if length is not None and source._length != length:
        raise ValueError(f"batch_sampler is for {source._length} samples, but there are {length}")
    return source
