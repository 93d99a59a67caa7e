"""The kinds of thing that a loader reads from. Any module may import this one."""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from aloader._util import checks


class Shards:
    """A stream that the workers read, in pieces: ``read(shard)`` yields one piece's samples.

    The shards are dealt to a fixed number of lanes, and the lanes to ranks and workers. Each batch
    comes from one lane, and the lanes take turns, so no batch depends on the number of workers.

    Args:
        shards: Anything that ``read`` understands, such as paths.
        read: A sync or async generator function. It must give the same samples each time, so
            draw from ``aloader.rng()``, which here is the shard's own.
        lanes: By default 8 for each rank, or as many as there are shards if that is fewer. Fewer
            lanes than ranks are refused, and workers beyond a rank's lanes are idle.
        shuffle_buffer: With ``shuffle=True``, shuffle each lane in windows of this many samples.
            Every lane holds one window in memory.
        steps: Give every rank this many batches in an epoch, and read the shards again if need be.
            It is the loader's ``len()``. Each epoch starts from the beginning.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any] | AsyncIterable[Any]],
        *,
        lanes: int | None = None,
        shuffle_buffer: int = 0,
        steps: int | None = None,
    ) -> None:
        if isinstance(shards, (str, bytes, set, frozenset)) or not hasattr(shards, "__iter__"):
            raise TypeError(
                "shards must be a list or the like, in an order that every rank agrees on, "
                f"not a {type(shards).__name__}"
            )
        if not callable(read) or inspect.iscoroutinefunction(read):
            raise TypeError(f"read must be a generator function, sync or async, not {read!r}")
        self._shards, self._read = list(shards), read
        if not self._shards:
            raise ValueError("shards is empty")
        self._lanes = (
            None if lanes is None else checks.integer("lanes", lanes, 1, len(self._shards))
        )
        self._shuffle_buffer = checks.integer("shuffle_buffer", shuffle_buffer, 0)
        self._steps = None if steps is None else checks.integer("steps", steps, 1)


class SourceKind(enum.Enum):
    INDEXED = "an indexed dataset"
    SHARDS = "Shards"
    ITERABLE = "a torch IterableDataset"
    LIVE = "a live source"


def is_torch_iterable(dataset: Any) -> bool:
    """Ask this first: some of these have a ``__getitem__`` that doesn't do what the name says."""
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ()))


def kind_of(dataset: Any, *, has_sampler: bool) -> SourceKind:
    kind = type(dataset)
    if isinstance(dataset, (str, bytes)):
        raise TypeError(f"dataset must be a dataset, not {dataset!r}. See aloader.open_dataset.")
    if isinstance(dataset, Shards):
        return SourceKind.SHARDS
    if is_torch_iterable(dataset):
        return SourceKind.ITERABLE
    if not has_sampler and _is_by_column(dataset):
        raise TypeError(
            f"dataset must give a sample for each index, but this {kind.__name__} gives a column "
            "for each name. Pass a list of its rows, or save it as a file for open_dataset."
        )
    if hasattr(kind, "__getitem__") and (has_sampler or hasattr(kind, "__len__")):
        return SourceKind.INDEXED
    if hasattr(kind, "__aiter__") or hasattr(kind, "__iter__"):
        return SourceKind.LIVE
    advice = " Call it, to get its generator." if inspect.isfunction(dataset) else ""
    if hasattr(kind, "get_nowait"):
        advice = " Wrap it in a generator that yields what it gets."
    raise TypeError(
        "dataset must have __len__ and __getitem__, or be a sync or async iterable, "
        f"and a {kind.__name__} is neither.{advice}"
    )


def _is_by_column(dataset: Any) -> bool:
    if type(dataset) is dict:
        return bool(dataset) and 0 not in dataset
    return type(dataset) is getattr(sys.modules.get("pandas"), "DataFrame", None)


def reading_awaits(kind: SourceKind, dataset: Any) -> bool:
    if kind is SourceKind.SHARDS:
        return _is(inspect.isasyncgenfunction, dataset._read)
    if kind is not SourceKind.INDEXED:
        return False
    if getattr(type(dataset), "_awaits", None) is not None and dataset._awaits:
        return True
    # These two pass on whatever their datasets return, coroutines included.
    if has_torchs(dataset, "__getitem__", "Subset"):
        return reading_awaits(kind, dataset.dataset)
    if has_torchs(dataset, "__getitem__", "ConcatDataset"):
        return any(reading_awaits(kind, part) for part in dataset.datasets)
    return any(is_async(getattr(dataset, name, None)) for name in ("__getitem__", "__getitems__"))


def has_torchs(dataset: Any, method: str, owner: str) -> bool:
    theirs = getattr(getattr(sys.modules.get("torch.utils.data"), owner, None), method, None)
    return theirs is not None and getattr(type(dataset), method, None) is theirs


def is_async(function: Any) -> bool:
    return _is(inspect.iscoroutinefunction, function)


def _is(test: Callable[[Any], bool], function: Any) -> bool:
    if not callable(function):
        return False
    return test(function) or test(type(getattr(function, "func", function)).__call__)
