"""The user's code that turns a job into a batch. Every worker gets one copy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Recipe:
    dataset: Any
    transform: Callable[[Any], Any] | None
    collate: Callable[[Any], Any] | None
    """None only where each sample is already a batch."""
    worker_init: Callable[[int], Any] | None
    batched: bool
    """False where each sample is already a batch. ``collate`` then gets that one sample."""
    concurrency: int

    @property
    def read_many(self) -> Callable[[Any], Any] | None:
        return getattr(self.dataset, "__getitems__", None) if self.batched else None

    @property
    def awaits(self) -> bool:
        """Whether any of the code needs an event loop."""
        return is_async(self.worker_init) or samples_await(self.dataset, self.transform)


def samples_await(dataset: Any, transform: Any) -> bool:
    readers = [getattr(dataset, name, None) for name in ("__getitem__", "__getitems__")]
    return any(map(is_async, [*readers, transform]))


def is_async(function: Any) -> bool:
    if not callable(function):
        return False
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(getattr(function, "func", function)).__call__
    )
