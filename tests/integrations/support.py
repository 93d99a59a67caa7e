"""Data for the scenarios. Workers import it."""

import asyncio
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import aloader


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def of_all_ranks(value):
    if not torch.distributed.is_initialized():
        return [value]
    torch.distributed.all_gather_object(values := [None, None], value)
    return values


def row(index):
    """The index, and a draw from each global generator, as an augmentation would make."""
    draws = int(torch.randint(999, ())), random.randrange(999), int(np.random.randint(999))
    return torch.tensor([index, *draws])


def drawn(index):
    """For a ``Loader``, whose state doesn't hold the global generators."""
    return torch.tensor([index, *aloader.rng().integers(999, size=3).tolist()])


def indices(batches):
    return [sample[0] for batch in batches for sample in batch]


class Rows(data.Dataset):
    def __init__(self, length, make=row):
        self.length, self.make, self.reads = length, make, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


class Stream(data.IterableDataset):
    """It has no length, splits itself among workers, and differs from epoch to epoch."""

    def __init__(self, length, make=None, first=0):
        self.length, self.make, self.first, self.epoch = length, make, first, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = data.get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        for at in range(start, self.length, step):
            index = self.first + (at + self.epoch) % self.length
            yield self.make(index) if self.make else torch.tensor([index])


class Overtaken(Rows):
    """One of its samples waits for the loop's word, so a later batch comes first."""

    def __init__(self, length, slow):
        super().__init__(length, drawn)
        self.slow, self.word = slow, Path(tempfile.mkdtemp(dir=".")).resolve() / "word"

    async def __getitem__(self, index):
        async with asyncio.timeout(30):
            while index == self.slow and not self.word.exists():
                await asyncio.sleep(0.005)
        return super().__getitem__(index)


class Unsized:
    """A sampler with no length, whose order comes from torch's global generator."""

    def __iter__(self):
        return iter(torch.randperm(6).tolist())


def read_shard(shard):
    return (np.array([100 * shard + at]) for at in range(4))
