"""Datasets and comparisons for the tests of ``DataLoader``. Workers import this module."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils import data


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draws():
    """One number from each global generator."""
    return [int(torch.randint(2**31, ())), random.getrandbits(31), int(np.random.randint(2**31))]


def augmented(index):
    return torch.tensor([index, *draws()])


def exact(value):
    """``value`` in a form that is equal only if types, dtypes, shapes and contents all are."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Mapping):
        return type(value), [(key, exact(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [exact(item) for item in value]
    return type(value), value


class Stream(data.IterableDataset):
    """``make`` of each number below ``length``, split among the workers."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __iter__(self):
        info = data.get_worker_info()
        first, step = (0, 1) if info is None else (info.id, info.num_workers)
        return map(self.make, range(first, self.length, step))


class Eager:
    """A sampler that draws its order in ``__iter__`` itself, from NumPy's global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(np.random.permutation(self.length).tolist())


class Lazy(Eager):
    """One that draws each index as it is asked for."""

    def __iter__(self):
        return (random.randrange(self.length) for _ in range(self.length))


def _own():
    return torch.Generator().manual_seed(int(torch.randint(1000, ())))


ORDERS = {
    "in order": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "shuffle, generator": lambda n: {"shuffle": True, "generator": _own()},
    "sampler's generator": lambda n: {"sampler": data.RandomSampler(range(n), generator=_own())},
    "weighted": lambda n: {
        "sampler": data.WeightedRandomSampler(range(1, n + 1), n),
        "generator": _own(),
    },
    "subset": lambda n: {"sampler": data.SubsetRandomSampler(range(0, n, 2))},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "list": lambda n: {"sampler": list(range(n))[::-1]},
    "eager": lambda n: {"sampler": Eager(n)},
    "lazy": lambda n: {"sampler": Lazy(n)},
}
