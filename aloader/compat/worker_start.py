"""What a worker does before its first batch, in order to be as one of torch's would be."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate, worker as torch_worker

from aloader import context
from aloader.compat.collation import adopt_registry
from aloader.worker.torch_context import stand_in_for_torch


@dataclass(frozen=True)
class WorkerStart:
    base_seed: int
    worker_init_fn: Callable[[int], Any] | None
    # Settings that a forked worker inherits, and a fresh interpreter has to be given.
    registry: dict[Any, Any] = field(default_factory=torch_collate.default_collate_fn_map.copy)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def __call__(self, number: int) -> None:
        adopt_registry(self.registry)
        torch.set_default_dtype(self.default_dtype)
        torch.set_num_threads(1)
        seed = self.base_seed + number
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self.base_seed, number))  # type: ignore[no-untyped-call]
        cursor = context.cursor.get()
        assert cursor is not None
        stand_in_for_torch(cursor.worker, seed)
        if self.worker_init_fn is not None:
            self.worker_init_fn(number)
