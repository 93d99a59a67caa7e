"""The consumer that every loader feeds, and the one rule by which all are timed."""

import asyncio
import inspect
import math
import mmap
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchmarks.contenders.reading import read_batch, read_batch_async
from benchmarks.workloads import Workload

WARM_UP_SECONDS = 0.3
WARM_UP_ROUNDS = 8  # Enough for a loader that reuses buffers to have touched them all.
MAX_WARM_UP_SECONDS = 1.0


class Stopwatch:
    """Measures samples per second in the steady state.

    The warm-up starts at the first batch, and lasts both `WARM_UP_SECONDS` and `WARM_UP_ROUNDS`,
    up to `MAX_WARM_UP_SECONDS`. A round is the batches that are made side by side. Only whole
    rounds are timed, since part of a burst would count samples without the time that they took.
    """

    def __init__(self, workload: Workload, seconds: float) -> None:
        self.rate = math.nan
        self._seconds = seconds
        self._batch_size = workload.batch_size
        self._round = workload.batches_at_once
        self._batches = 0
        self._warm = False
        self._start = math.nan

    def tick(self) -> bool:
        """Count one batch. Return whether the measurement is over."""
        if math.isnan(self._start):
            self._start = time.perf_counter()
        self._batches += 1
        if self._batches % self._round:
            return False
        elapsed = time.perf_counter() - self._start
        if self._warm:
            self.rate = self._batches * self._batch_size / elapsed
            return elapsed >= self._seconds
        enough_rounds = self._batches >= WARM_UP_ROUNDS * self._round
        if elapsed >= (WARM_UP_SECONDS if enough_rounds else MAX_WARM_UP_SECONDS):
            self._warm, self._batches, self._start = True, 0, self._start + elapsed
        return False


class Consumer:
    """Reads every page of each batch and checks its form; compares the last with the dataset."""

    def __init__(self, workload: Workload, dataset: Any, seconds: float) -> None:
        self.stopwatch = Stopwatch(workload, seconds)
        self._dataset = dataset
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        example, _ = self._read(range(workload.batch_size))
        self._form = example.shape, example.dtype, (workload.batch_size,)
        self._page = mmap.PAGESIZE // example.itemsize

    def take(self, batch: Sequence[Any]) -> bool:
        """Consume one batch of arrays or tensors. Return whether the measurement is over."""
        data, labels = np.asarray(batch[0]), np.asarray(batch[1])
        if (form := (data.shape, data.dtype, labels.shape)) != self._form:
            raise ValueError(f"expected a batch of the form {self._form}, but got {form}")
        if not 0 < data.reshape(-1)[:: self._page].sum() < math.inf:
            raise ValueError(f"the batch of samples {labels} is blank or not finite")
        if over := self.stopwatch.tick():
            self._last = data.copy(), labels.copy()
        return over

    def drain(self, batches: Iterable[Sequence[Any]]) -> float:
        """Consume batches until the measurement is over, and return the result."""
        for batch in batches:
            if self.take(batch):
                break
        return self.result()

    def result(self) -> float:
        """Return samples per second, once the last batch has proved to be right."""
        if self._last is None:
            raise ValueError("the loader ran out of batches before the measurement was over")
        data, labels = self._last
        indices = labels.tolist()
        if len(set(indices)) < len(indices) or not np.array_equal(data, self._read(indices)[0]):
            raise ValueError(f"the batch of samples {labels} differs from the dataset")
        return self.stopwatch.rate

    def _read(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        if inspect.iscoroutinefunction(self._dataset.__getitem__):
            return asyncio.run(read_batch_async(self._dataset, indices))
        return read_batch(self._dataset, indices)
