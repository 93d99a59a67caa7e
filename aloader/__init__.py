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
    from aloader.data.image_folder import ImageFolder
    from aloader.data.mix import mix
    from aloader.loader import Loader
    from aloader.order.batch_sampler import BatchSampler
    from aloader.order.token_batches import TokenBatches
    from aloader.sources import Shards
    from aloader.stats import Stats

__all__ = [
    "BatchSampler",
    "Batcher",
    "CollateError",
    "DataError",
    "ImageFolder",
    "Loader",
    "LoaderError",
    "Overloaded",
    "Shards",
    "StateError",
    "Stats",
    "TokenBatches",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "collate",
    "load_state",
    "mix",
    "pad_collate",
    "rng",
    "save_state",
    "worker_info",
]

_HOMES = {
    "BatchSampler": "order.batch_sampler",
    "Batcher": "batcher",
    "DataLoader": "compat.data_loader",  # Not in __all__, so that `import *` needs no torch.
    "ImageFolder": "data.image_folder",
    "Loader": "loader",
    "Shards": "sources",
    "Stats": "stats",
    "TokenBatches": "order.token_batches",
    "collate": "batch.collation",
    "load_state": "checkpoint",
    "mix": "data.mix",
    "pad_collate": "batch.collation",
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
