"""What a worker does before its first batch, in order to be as one of torch's would be."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate, worker as torch_worker

from aloader import context
from aloader.compat.collation import adopt_registry
from aloader.order.ranks import torchs_group
from aloader.worker.torch_context import stand_in_for_group, stand_in_for_torch


class Variables:
    """The environment variables that have changed since workers were first started."""

    def __init__(self) -> None:
        self._first: dict[str, str] | None = None
        self._changed: set[str] = set()

    def changed(self) -> dict[str, str | None]:
        """With those that have been changed back, which a worker may still have."""
        now = dict(os.environ)
        if self._first is None:
            self._first = now
        self._changed.update(name for name, _ in now.items() ^ self._first.items())
        return {name: now.get(name) for name in self._changed}


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


@dataclass(frozen=True)
class WorkerStart:
    base_seed: int
    worker_init_fn: Callable[[int], Any] | None
    # Settings that a forked worker inherits, and a fresh interpreter has to be given.
    variables: dict[str, str | None]
    folder: str | None = field(default_factory=_folder)
    group: tuple[int, int] | None = field(default_factory=torchs_group)
    registry: dict[Any, Any] = field(default_factory=torch_collate.default_collate_fn_map.copy)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def __call__(self, number: int) -> None:
        self._inherit()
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

    def _inherit(self) -> None:
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self.folder is not None:
            os.chdir(self.folder)
        stand_in_for_group(self.group)
        adopt_registry(self.registry)
        torch.set_default_dtype(self.default_dtype)
