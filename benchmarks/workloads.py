"""The throughput workloads, and what aloader must reach on each."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import datasets

WORKERS = 2


@dataclass(frozen=True)
class Workload:
    """A dataset and a batch size.

    `targets` gives the least ratio of aloader's speed to that of "torch" with workers, the best
    "peer", the "limit", or the "ideal". `in_flight` is set for an async dataset only.
    """

    title: str
    dataset: Callable[..., Any]
    batch_size: int
    targets: dict[str, float]
    in_flight: int = 0

    @property
    def batches_at_once(self) -> int:
        """How many batches are made side by side, and so tend to arrive together."""
        return self.in_flight // self.batch_size or WORKERS


WORKLOADS = {
    "ready": Workload(
        "Ready 3x224x224 float32 images",
        datasets.ReadyImages,
        batch_size=64,
        targets={"torch": 8, "peer": 1.8, "limit": 0.75},
    ),
    "fresh": Workload(
        "Freshly computed images",
        datasets.FreshImages,
        batch_size=64,
        targets={"torch": 8, "peer": 2},
    ),
    "clips": Workload(
        "4x3x112x112 float32 clips",
        datasets.Clips,
        batch_size=60,
        targets={"torch": 10},
    ),
    "tokens": Workload(
        "128 int32 tokens and a label",
        datasets.Tokens,
        batch_size=32,
        targets={"torch": 10, "peer": 1.5},
    ),
    "python": Workload(
        "0.25 ms of Python per sample",
        datasets.PythonWork,
        batch_size=32,
        targets={"torch": 1.3, "peer": 1},
    ),
    "photos": Workload(
        "500x375 JPEG: decode and resize",
        datasets.Photographs,
        batch_size=32,
        targets={"torch": 1.1, "peer": 1},
    ),
    "async": Workload(
        "20 ms async wait, 256 in flight",
        datasets.AsyncWait,
        batch_size=32,
        targets={"ideal": 0.85},
        in_flight=256,
    ),
}


@contextlib.contextmanager
def prepare(workload: Workload) -> Iterator[dict[str, Any]]:
    """Give the dataset's arguments. They are made once, so that every run does the same work."""
    if workload.dataset is datasets.Photographs:
        with tempfile.TemporaryDirectory() as folder:
            datasets.write_photographs(folder)
            yield {"folder": folder}
    elif workload.dataset is datasets.PythonWork:
        yield {"spins": datasets.spins_for(datasets.PYTHON_SECONDS)}
    else:
        yield {}
