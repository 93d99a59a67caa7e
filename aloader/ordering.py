"""From a loader's arguments about order to the sampler that holds its position."""

from __future__ import annotations

from typing import Any

from aloader._util import checks
from aloader.datasets.sources import Kind, blocks_of
from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.lane_order import IterableOrder, ShardOrder
from aloader.order.live_order import LiveOrder
from aloader.order.ranks import Placement
from aloader.order.sampler import Sampler
from aloader.order.token_batches import TokenBatches
from aloader.order.user_sampler import UserSampler


def choose_sampler(
    kind: Kind,
    dataset: Any,
    batch_size: Any,
    placement: Placement,
    *,
    shuffle: Any,
    seed: Any,
    drop_last: Any,
    even: Any,
    sampler: Any,
    batch_sampler: Any,
    max_wait: Any,
    workers: int,
) -> Sampler:
    shuffle, even = checks.boolean("shuffle", shuffle), checks.boolean("even", even)
    drop_last, seed = checks.boolean("drop_last", drop_last), checks.seed(seed)
    size = 1 if batch_size is None else checks.integer("batch_size", batch_size, 1)
    if batch_size is None:
        refuse("batch_size=None", drop_last=drop_last)
    refuse(kind.value, max_wait=max_wait is not None and kind is not Kind.LIVE)
    if kind is not Kind.INDEXED:
        refuse(kind.value, sampler=sampler is not None, batch_sampler=batch_sampler is not None)
        common = {"drop_last": drop_last, "seed": seed, "placement": placement}
        if kind is Kind.SHARDS:
            return ShardOrder(dataset, size, shuffle=shuffle, even=even, **common)
        split = {"distributed, rank or world_size": placement.asks_for_split}
        refuse(f"{kind.value}, which is read as it comes", shuffle=shuffle, even=not even, **split)
        if kind is Kind.ITERABLE:
            return IterableOrder(dataset, size, workers=workers, **common)
        if max_wait is not None:
            max_wait = checks.seconds("max_wait", max_wait)
            refuse("max_wait, which asks for short batches", drop_last=drop_last)
        return LiveOrder(dataset, size, max_wait=max_wait, **common)

    length = len(dataset) if hasattr(dataset, "__len__") else None
    if sampler is None and batch_sampler is None:
        assert length is not None
        own = BatchSampler(length, size, shuffle=shuffle, seed=seed, drop_last=drop_last, even=even)
        own._placement, own._blocks = placement, blocks_of(dataset)
        return own

    name, source = (
        ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
    )
    if isinstance(source, (str, bytes)) or not hasattr(source, "__iter__"):
        raise TypeError(f"{name} must be iterable, and {type(source).__name__} is not")
    refuse(f"a {name}, which chooses the order", shuffle=shuffle, even=not even)
    if batch_sampler is not None:
        refuse(
            "a batch_sampler, which chooses the batches",
            sampler=sampler is not None,
            batch_size=batch_size != 1,
            drop_last=drop_last,
        )
    if not isinstance(source, SplitSampler) or batch_size is None:
        return UserSampler(
            source,
            size if batch_sampler is None else None,
            drop_last=drop_last,
            length=length,
            seed=seed,
            placement=placement,
        )
    if batch_sampler is None:
        raise TypeError(
            f"sampler gives indices, so pass a {type(source).__name__} as batch_sampler"
        )
    refuse(
        f"a {type(source).__name__}, which takes that argument itself",
        seed=seed not in (0, source._seed),
        **{
            "distributed, rank or world_size": placement.asks_for_split and source._placement.chosen
        },
    )
    if isinstance(source, TokenBatches) and getattr(dataset, "_moves", False):
        raise ValueError(
            "batch_sampler can't be TokenBatches over this mix: its indices give other samples in "
            "each epoch, so the lengths and the budget wouldn't hold"
        )
    if length is not None and source._length != length:
        raise ValueError(f"batch_sampler is for {source._length} samples, but there are {length}")
    if placement.chosen and not source._placement.chosen:
        source._placement = placement
    return source


def refuse(context: str, **given: bool) -> None:
    """An option that can't be honoured is an error, and never ignored."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} can't be used with {context}")
