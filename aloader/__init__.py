"""An asyncio-native streaming data loader for machine learning.

Names are imported on first use, because every worker imports this package and needs few of them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from aloader.errors import (
    CollateError,
    DataError,
    LoaderError,
    Overloaded,
    StateError,
    WorkerDied,
    WorkerError,
    WorkerTimeout,
)

if TYPE_CHECKING:
    from aloader.batch.collation import collate, pad_collate
    from aloader.batcher import Batcher
    from aloader.checkpoint import load_state, save_state
    from aloader.compat.data_loader import DataLoader as DataLoader
    from aloader.context import rng, worker_info
    from aloader.datasets.formats.arrays.dataset import Arrays
    from aloader.datasets.formats.arrays.tokens import Tokens
    from aloader.datasets.formats.csv.dataset import Csv
    from aloader.datasets.formats.images.dataset import ImageFolder
    from aloader.datasets.formats.jsonl.dataset import JsonLines
    from aloader.datasets.formats.parquet.dataset import Parquet
    from aloader.datasets.formats.tar.dataset import TarShards
    from aloader.datasets.mix import mix
    from aloader.datasets.opening import open_dataset
    from aloader.datasets.sources import Shards
    from aloader.executors.ray.settings import RayWorkers
    from aloader.loader import Loader
    from aloader.order.batch_sampler import BatchSampler
    from aloader.order.token_batches import TokenBatches
    from aloader.stats import Stats
    from aloader.storage.async_read import read_bytes

__all__ = [
    "Arrays",
    "BatchSampler",
    "Batcher",
    "CollateError",
    "Csv",
    "DataError",
    "ImageFolder",
    "JsonLines",
    "Loader",
    "LoaderError",
    "Overloaded",
    "Parquet",
    "RayWorkers",
    "Shards",
    "StateError",
    "Stats",
    "TarShards",
    "TokenBatches",
    "Tokens",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "collate",
    "load_state",
    "mix",
    "open_dataset",
    "pad_collate",
    "read_bytes",
    "rng",
    "save_state",
    "worker_info",
]

_HOMES = {
    "Arrays": "datasets.formats.arrays.dataset",
    "BatchSampler": "order.batch_sampler",
    "Batcher": "batcher",
    "Csv": "datasets.formats.csv.dataset",
    "DataLoader": "compat.data_loader",  # Not in __all__, so that `import *` needs no torch.
    "ImageFolder": "datasets.formats.images.dataset",
    "JsonLines": "datasets.formats.jsonl.dataset",
    "Loader": "loader",
    "Parquet": "datasets.formats.parquet.dataset",
    "RayWorkers": "executors.ray.settings",
    "Shards": "datasets.sources",
    "Stats": "stats",
    "TarShards": "datasets.formats.tar.dataset",
    "TokenBatches": "order.token_batches",
    "Tokens": "datasets.formats.arrays.tokens",
    "collate": "batch.collation",
    "load_state": "checkpoint",
    "mix": "datasets.mix",
    "open_dataset": "datasets.opening",
    "pad_collate": "batch.collation",
    "read_bytes": "storage.async_read",
    "rng": "context",
    "save_state": "checkpoint",
    "worker_info": "context",
}

if not TYPE_CHECKING:  # Hidden, so that type checkers still catch a misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'aloader' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"aloader.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
