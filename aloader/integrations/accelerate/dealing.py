"""Giving every rank the same number of steps where that number isn't known beforehand.

A stream is read by the first process, which deals it out to the ranks a batch each.
No other way gives every sample once and every rank the same number of steps, whatever the stream
does. Nothing is read ahead, so the reader's state is always that of the last step.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import (
    broadcast_object_list,
    find_batch_size,
    gather_object,
    recursively_apply,
)

from aloader.errors import LoaderError, summary
from aloader.integrations.accelerate.repeats import MarkedBatch
from aloader.order.ranks import Ranks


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


def in_step(batches: Iterator[MarkedBatch]) -> Iterator[MarkedBatch]:
    """For a loop that gathers at each step: a rank that runs out repeats its last batch."""
    latest = None
    while True:
        own = next(batches, None)
        latest = own or (latest and MarkedBatch(latest.batch, True, kept=0))
        ranks = gather_object([(own is not None, latest and latest.last)])
        has_new, lasts = zip(*ranks, strict=True)
        if not any(has_new):
            return
        if latest is None or None in lasts:
            raise LoaderError(
                f"process {lasts.index(None)} has no batch at all, and the others would wait for "
                "it. Evaluate more data, or on fewer ranks."
            )
        yield latest._replace(last=all(lasts))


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
    sizes, lacking = [rows_of(batch) for batch in taken], count - len(taken)
    if len(set(sizes[:-1])) <= 1 and 0 < sizes[-1] <= sizes[0]:
        taken[-1] = _grown(taken[-1], sizes[-1], sizes[0])
        return [MarkedBatch(batch, True, sum(sizes)) for batch in taken + taken[:1] * lacking]
    repeats = itertools.islice(itertools.cycle(taken), lacking)
    own = [MarkedBatch(batch, True) for batch in taken]
    return own + [MarkedBatch(batch, True, kept=0) for batch in repeats]


def _grown(batch: Any, size: int, goal: int) -> Any:
    def grow(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[torch.arange(goal) % size] if tensor.shape[:1] == (size,) else tensor

    return recursively_apply(grow, batch)
