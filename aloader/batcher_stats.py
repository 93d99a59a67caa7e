"""``BatcherStats``: how a batcher's requests have fared, and how well they filled its batches."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from aloader.engine.feeds.waiting import Request
from aloader.engine.metrics import MAX_LISTED, Metrics


@dataclass(frozen=True, kw_only=True)
class BatcherStats:
    """Totals over a batcher's life. Print it for a summary."""

    answered: int
    """Requests that got their row. Each request counts in one of the first five fields."""
    failed: int
    """Requests that got an error, other than ``Overloaded``."""
    overloaded: int
    """Requests that were refused with ``Overloaded``."""
    cancelled: int
    """Requests that their callers cancelled."""
    pending: int
    """Requests that are unanswered now."""
    latency_p50: float
    """The median seconds from ``submit`` to its answer, over the latest 10,000 answers."""
    latency_p99: float
    """The 99th percentile of the same times."""
    batches: int
    """Calls of the handler."""
    mean_batch_size: float
    """The mean number of items in those batches."""
    tokens: int
    """The sum of ``length`` over the items of those batches, or 0 without it."""
    padded_tokens: int
    """The sum of each batch's size times its longest length."""
    restarts: int
    """Workers that died or were stuck, and were replaced."""
    seconds: float
    """How long the batcher has been open."""
    handler_seconds: float
    """How long the handler has been busy."""
    transform_seconds: float
    """The time in the transform, summed over the workers."""
    collate_seconds: float
    """The time in collation, summed over the workers."""
    copy_seconds: float
    """How long any copy to the device has been under way."""

    def __str__(self) -> str:
        stages = ("handler", "transform", "collate", "copy")
        times = ", ".join(f"{name} {getattr(self, f'{name}_seconds'):.2f} s" for name in stages)
        real = f", {self.tokens / self.padded_tokens:.0%} real tokens" if self.padded_tokens else ""
        return (
            f"{self.answered:,} answered, in {1000 * self.latency_p50:.1f} ms at p50 and "
            f"{1000 * self.latency_p99:.1f} ms at p99. {self.failed:,} failed, {self.overloaded:,} "
            f"overloaded, {self.cancelled:,} cancelled, {self.pending:,} pending.\n"
            f"{self.batches:,} batches of {self.mean_batch_size:.1f} items{real}. "
            f"Workers replaced: {self.restarts:,}.\n"
            f"Open for {self.seconds:.2f} s. Time in {times}."
        )


class RequestTotals:
    """The batcher's loop adds to these, and any thread may read them."""

    def __init__(self) -> None:
        self.metrics = Metrics()
        self.opened: float | None = None
        self.closed: float | None = None
        self.failed = self.overloaded = self.cancelled = 0
        self.handler_seconds = 0.0
        self._answered = self._batches = self._items = self._tokens = self._padded_tokens = 0
        self._latencies: deque[float] = deque(maxlen=MAX_LISTED)

    def answered(self, request: Request) -> None:
        self._answered += 1
        self._latencies.append(time.monotonic() - request.arrived)

    def batched(self, requests: list[Request]) -> None:
        lengths = [request.length for request in requests]
        self._batches += 1
        self._items += len(lengths)
        self._tokens += sum(lengths)
        self._padded_tokens += len(lengths) * max(lengths)

    def summarise(self, pending: int) -> BatcherStats:
        p50, p99 = np.percentile(self._latencies.copy() or [0.0], [50, 99]).tolist()
        end = time.monotonic() if self.closed is None else self.closed
        return BatcherStats(
            answered=self._answered,
            failed=self.failed,
            overloaded=self.overloaded,
            cancelled=self.cancelled,
            pending=pending,
            latency_p50=p50,
            latency_p99=p99,
            batches=self._batches,
            mean_batch_size=self._items / max(1, self._batches),
            tokens=self._tokens,
            padded_tokens=self._padded_tokens,
            restarts=self.metrics.restarts,
            seconds=0.0 if self.opened is None else end - self.opened,
            handler_seconds=self.handler_seconds,
            transform_seconds=self.metrics.transform,
            collate_seconds=self.metrics.collate,
            copy_seconds=self.metrics.copy,
        )
