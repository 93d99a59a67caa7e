"""An asyncio-native streaming data loader for machine learning.

Names are imported on first use, because every worker imports this package and needs few of them.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aloader.batch.collation import collate as collate, pad_collate as pad_collate
    from aloader.batcher import Batcher as Batcher
    from aloader.batcher_stats import BatcherStats as BatcherStats
    from aloader.checkpoint import load_state as load_state, save_state as save_state
    from aloader.compat.data_loader import DataLoader as DataLoader
    from aloader.context import rng as rng, worker_info as worker_info
    from aloader.datasets.columns import Columns as Columns
    from aloader.datasets.dataset import Dataset as Dataset
    from aloader.datasets.formats.arrays.dataset import Arrays as Arrays
    from aloader.datasets.formats.arrays.tokens import Tokens as Tokens
    from aloader.datasets.formats.arrow.dataset import Arrow as Arrow
    from aloader.datasets.formats.audio.dataset import AudioFolder as AudioFolder
    from aloader.datasets.formats.csv.dataset import Csv as Csv
    from aloader.datasets.formats.folder.texts import TextFolder as TextFolder
    from aloader.datasets.formats.images.dataset import ImageFolder as ImageFolder
    from aloader.datasets.formats.jsonl.dataset import JsonLines as JsonLines
    from aloader.datasets.formats.megatron.dataset import Megatron as Megatron
    from aloader.datasets.formats.parquet.dataset import Parquet as Parquet
    from aloader.datasets.formats.tar.dataset import TarShards as TarShards
    from aloader.datasets.formats.text.dataset import TextLines as TextLines
    from aloader.datasets.mix import mix as mix
    from aloader.datasets.opening import open_dataset as open_dataset
    from aloader.datasets.packing.arguments import pack as pack
    from aloader.datasets.packing.rows import cu_seqlens as cu_seqlens
    from aloader.datasets.protocol import Blocks as Blocks, Fingerprint as Fingerprint
    from aloader.datasets.sources import Shards as Shards
    from aloader.errors import (
        CollateError as CollateError,
        DataError as DataError,
        LoaderError as LoaderError,
        Overloaded as Overloaded,
        StateError as StateError,
        WorkerDied as WorkerDied,
        WorkerError as WorkerError,
        WorkerTimeout as WorkerTimeout,
    )
    from aloader.executors.ray.settings import RayWorkers as RayWorkers
    from aloader.loader import Loader as Loader
    from aloader.media.specs import Audio as Audio, Image as Image, Mask as Mask
    from aloader.order.batch_sampler import BatchSampler as BatchSampler
    from aloader.order.token_batches import TokenBatches as TokenBatches
    from aloader.stats import Stats as Stats
    from aloader.storage.async_read import read_bytes as read_bytes

_NAMES = {
    "batch.collation": "collate pad_collate",
    "batcher": "Batcher",
    "batcher_stats": "BatcherStats",
    "checkpoint": "load_state save_state",
    "compat.data_loader": "DataLoader",
    "context": "rng worker_info",
    "datasets.columns": "Columns",
    "datasets.dataset": "Dataset",
    "datasets.protocol": "Blocks Fingerprint",
    "datasets.formats.arrays.dataset": "Arrays",
    "datasets.formats.arrays.tokens": "Tokens",
    "datasets.formats.arrow.dataset": "Arrow",
    "datasets.formats.audio.dataset": "AudioFolder",
    "datasets.formats.csv.dataset": "Csv",
    "datasets.formats.folder.texts": "TextFolder",
    "datasets.formats.images.dataset": "ImageFolder",
    "datasets.formats.jsonl.dataset": "JsonLines",
    "datasets.formats.megatron.dataset": "Megatron",
    "datasets.formats.parquet.dataset": "Parquet",
    "datasets.formats.tar.dataset": "TarShards",
    "datasets.formats.text.dataset": "TextLines",
    "datasets.mix": "mix",
    "datasets.opening": "open_dataset",
    "datasets.packing.arguments": "pack",
    "datasets.packing.rows": "cu_seqlens",
    "datasets.sources": "Shards",
    "errors": "CollateError DataError LoaderError Overloaded StateError WorkerDied WorkerError "
    "WorkerTimeout",
    "executors.ray.settings": "RayWorkers",
    "loader": "Loader",
    "media.specs": "Audio Image Mask",
    "order.batch_sampler": "BatchSampler",
    "order.token_batches": "TokenBatches",
    "stats": "Stats",
    "storage.async_read": "read_bytes",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:  # Hidden, so that type checkers still catch a misspelt name.
    __all__ = sorted(_HOMES.keys() - {"DataLoader"})  # So that `import *` needs no torch.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'aloader' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"aloader.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
