"""Making torch's own questions, which worker and which rank, get true answers in a worker."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from aloader.context import WorkerInfo


def stand_in_for_torch(worker: WorkerInfo, seed: int) -> None:
    """Make ``torch.utils.data.get_worker_info()`` describe this worker process."""
    module: Any = importlib.import_module("torch.utils.data._utils.worker")

    class Watched(module.WorkerInfo):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in ("id", "num_workers"):
                worker._asked.add(name)
            return super().__getattribute__(name)

    module._worker_info = Watched(
        id=worker.id, num_workers=worker.num_workers, seed=seed, dataset=worker.dataset
    )


def stand_in_for_group(ranks: tuple[int, int] | None) -> None:
    """Datasets ask ``torch.distributed`` for their rank, and would all read rank 0's share.

    The group has no backend, so a collective raises.
    """
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available():
        distributed.group.WORLD = ranks and distributed.ProcessGroup(*ranks)
