"""A stream that the first process reads, and deals out to the ranks a batch each.

No other way gives every sample once and every rank the same number of steps, whatever the stream
does. Nothing is read ahead, so the reader's state is always that of the last step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list, find_batch_size, recursively_apply

from aloader.errors import LoaderError, summary
from aloader.order.ranks import Ranks


class MarkedBatch(NamedTuple):
    batch: Any
    last: bool
    real: int = -1
    """In a last step that was filled up, how many samples of all ranks come before the repeats."""


def dealt(batches: Iterator[MarkedBatch] | None, ranks: Ranks) -> Iterator[MarkedBatch]:
    """``batches`` is None on every process but the first."""
    while True:
        hands: Any = None
        if batches is not None:
            try:
                hands = _step(batches, ranks.world_size)
            except Exception as error:
                broadcast_object_list([summary(error)])  # Or the others would wait for ever.
                raise
        [hands] = broadcast_object_list([hands])
        if isinstance(hands, str):
            raise LoaderError(f"the first process, which reads the stream for all, failed: {hands}")
        if not hands:
            return
        yield hands[ranks.rank]
        if hands[0].last:
            return


def rows_of(batch: Any) -> int:
    """-1 if it has none to count or repeat."""
    try:
        return int(find_batch_size(batch))
    except (TypeError, ValueError, IndexError):
        return -1


def _step(batches: Iterator[MarkedBatch], count: int) -> list[MarkedBatch]:
    hands = list(itertools.islice(batches, count))
    if not hands or (len(hands) == count and not hands[-1].last):
        return hands
    taken = [hand.batch for hand in hands]
    filled, real = list(itertools.islice(itertools.cycle(taken), count)), -1
    sizes = [rows_of(batch) for batch in taken]
    if len(set(sizes[:-1])) <= 1 and 0 < sizes[-1] <= sizes[0]:
        filled[len(taken) - 1], real = _grown(taken[-1], sizes[-1], sizes[0]), sum(sizes)
        filled[len(taken) :] = [taken[0]] * (count - len(taken))
    return [MarkedBatch(batch, True, real) for batch in filled]


def _grown(batch: Any, size: int, goal: int) -> Any:
    def grow(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[torch.arange(goal) % size] if tensor.shape[:1] == (size,) else tensor

    return recursively_apply(grow, batch)
