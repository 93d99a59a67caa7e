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
    from aloader.data.arrays import Arrays
    from aloader.data.csv_rows import Csv
    from aloader.data.image_folder import ImageFolder
    from aloader.data.json_lines import JsonLines
    from aloader.data.mix import mix
    from aloader.data.opening import open_dataset
    from aloader.data.parquet import Parquet
    from aloader.data.storage.reading import read_bytes
    from aloader.data.tar_shards import TarShards
    from aloader.data.tokens import Tokens
    from aloader.loader import Loader
    from aloader.order.batch_sampler import BatchSampler
    from aloader.order.token_batches import TokenBatches
    from aloader.sources import Shards
    from aloader.stats import Stats
    from aloader.workers.ray.settings import RayWorkers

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
    "Arrays": "data.arrays",
    "BatchSampler": "order.batch_sampler",
    "Batcher": "batcher",
    "Csv": "data.csv_rows",
    "DataLoader": "compat.data_loader",  # Not in __all__, so that `import *` needs no torch.
    "ImageFolder": "data.image_folder",
    "JsonLines": "data.json_lines",
    "Loader": "loader",
    "Parquet": "data.parquet",
    "RayWorkers": "workers.ray.settings",
    "Shards": "sources",
    "Stats": "stats",
    "TarShards": "data.tar_shards",
    "TokenBatches": "order.token_batches",
    "Tokens": "data.tokens",
    "collate": "batch.collation",
    "load_state": "checkpoint",
    "mix": "data.mix",
    "open_dataset": "data.opening",
    "pad_collate": "batch.collation",
    "read_bytes": "data.storage.reading",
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
