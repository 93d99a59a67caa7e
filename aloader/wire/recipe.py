"""The user's code that turns a job into a batch. Every worker gets one copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aloader.batch.collation import Collator, collate
from aloader.datasets.sources import SourceKind, has_torchs, is_async, reading_awaits
from aloader.wire.logs import LogSetUp

SHORTEST_LAP = 0.002


@dataclass(frozen=True, slots=True)
class Recipe:
    kind: SourceKind
    dataset: Any
    """None where the jobs carry their items."""
    transform: Callable[[Any], Any] | None
    collate: Callable[[Any], Any] | None
    """None only where each sample is already a batch."""
    worker_init: Callable[[int], Any] | None
    batched: bool
    """False where each sample is already a batch. ``collate`` then gets that one sample."""
    concurrency: int
    serving: bool = False
    """Whether a bad sample fails alone, and a job gives as many batches as its samples need."""
    timeout: float | None = None
    on_error: str = "raise"
    spares: int = 0
    """A bad sample may be replaced by any of this many. With 0, only by one from its batch."""
    group: tuple[int, int] | None = None
    """The rank and size of the parent's ``torch.distributed``, if that is running."""
    shortest_lap: float = SHORTEST_LAP
    """Seconds between a worker's reports of where its time went."""
    like_torch: bool = False
    """Whether the dataset is treated as torch's loader treats it: never told or rewound."""
    logs: LogSetUp | None = None
    """The parent's, as its workers start."""

    @property
    def takes_any_batch(self) -> bool:
        """Whether only the user's ``collate`` sees what ``__getitems__`` returns, list or not."""
        return self.transform is None and not is_built_in(self.collate)

    @property
    def collates_plainly(self) -> bool:
        return self.batched and self.collate is collate

    @property
    def read_many(self) -> Callable[[Any], Any] | None:
        if self.kind is not SourceKind.INDEXED or not self.batched:
            return None
        inner = self.dataset
        while has_torchs(inner, "__getitems__", "Subset"):
            inner = inner.dataset  # Over a dataset that has none, it is only a loop.
        if getattr(inner, "__getitems__", None) is None:
            return None
        return self.dataset.__getitems__  # type: ignore[no-any-return]

    @property
    def samples_await(self) -> bool:
        return samples_await(self.kind, self.dataset, self.transform)

    @property
    def runs_in_turn(self) -> bool:
        """Whether a job is run by plain calls on one thread, with no event loop."""
        return self.concurrency == 1 and not (is_async(self.worker_init) or self.samples_await)

    @property
    def runner_modules(self) -> list[str]:
        """What a worker will import to run it, and a template had better have."""
        return [] if self.runs_in_turn else ["aloader.worker.concurrent_runner", "uvloop"]

    @property
    def on_threads(self) -> bool:
        """Whether samples are made side by side on several threads."""
        return self.concurrency > 1 and not self.samples_await


def is_built_in(function: Any) -> bool:
    return function is collate or type(function) is Collator


def samples_await(kind: SourceKind, dataset: Any, transform: Any) -> bool:
    return is_async(transform) or reading_awaits(kind, dataset)
