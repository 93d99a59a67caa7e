"""From a loader's arguments about order to the sampler that holds its position."""

from __future__ import annotations

import sys
from typing import Any

from aloader import checks
from aloader.order.batch_sampler import BatchSampler, SplitSampler
from aloader.order.ranks import Placement
from aloader.order.sampler import Sampler
from aloader.order.user_sampler import UserSampler


def choose_sampler(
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
) -> Sampler:
    shuffle, even = checks.boolean("shuffle", shuffle), checks.boolean("even", even)
    drop_last, seed = checks.boolean("drop_last", drop_last), checks.seed(seed)
    size = 1 if batch_size is None else checks.integer("batch_size", batch_size, 1)
    if batch_size is None:
        refuse("batch_size=None", drop_last=drop_last)
    length = _length(dataset, needed=sampler is None and batch_sampler is None)
    if sampler is None and batch_sampler is None:
        assert length is not None
        own = BatchSampler(length, size, shuffle=shuffle, seed=seed, drop_last=drop_last, even=even)
        own._placement = placement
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
        **{"distributed, rank or world_size": placement.asks_for_split},
    )
    if length is not None and source._length > length:
        raise ValueError(f"batch_sampler is for {source._length} samples, but there are {length}")
    return source


def refuse(context: str, **given: bool) -> None:
    """An option that can't be honoured is an error, and never ignored."""
    for name, is_given in given.items():
        if is_given:
            raise ValueError(f"{name} can't be used with {context}")


def _length(dataset: Any, *, needed: bool) -> int | None:
    # Some iterable datasets have a __getitem__ too, which doesn't do what the name says.
    iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    kind = type(dataset)
    if isinstance(dataset, (str, bytes)):
        raise TypeError(f"dataset must be a dataset, not {dataset!r}. See aloader.ImageFolder.")
    sized = hasattr(kind, "__len__")
    if isinstance(dataset, iterable) or not hasattr(kind, "__getitem__") or (needed and not sized):
        raise TypeError(
            f"dataset must be indexed, with __len__ and __getitem__, and {kind.__name__} is not"
        )
    return len(dataset) if sized else None
