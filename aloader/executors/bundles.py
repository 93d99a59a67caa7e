"""A bundle's reply, taken apart into an outcome for each of its jobs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aloader.batch import layout
from aloader.batch.tape import cut
from aloader.executors.base import Outcome
from aloader.wire.messages import Bundled, JobReply


def outcomes_of(
    reply: Bundled, known: list[Any], read_error: Callable[[tuple[Any, ...]], Exception]
) -> list[Outcome]:
    """The batches are copies, so that keeping one doesn't keep the others, or the slab."""
    batches = cut(reply.joined, reply.sizes) if reply.sizes else []
    outcomes = [
        tuple.__new__(Outcome, (batch, None, None, None, size, ()))  # At half the usual cost.
        for batch, size in zip(batches, reply.sizes, strict=True)
    ]
    for tree, samples, bad, error in map(JobReply._make, reply.parts):
        if tree is None:
            outcomes.append(Outcome(error=read_error(error)))
        else:
            batch = layout.unpack(tree, known, reply.written)
            outcomes.append(Outcome(batch, None, None, None, samples, tuple(map(read_error, bad))))
    return outcomes
