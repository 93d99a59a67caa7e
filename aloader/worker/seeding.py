"""A worker process's global random generators, seeded for each job."""

from __future__ import annotations

import functools
import random
import sys

import numpy.random

from aloader.context import Job
from aloader.order.permutation import derive_key

_epoch_key = functools.lru_cache(maxsize=64)(derive_key)


def job_seed(job: Job, *keys: int) -> int:
    # An odd multiplier keeps every job of an epoch apart, also in NumPy's 32 bits.
    key = _epoch_key(*keys, job.seed, job.epoch, job.scope)
    return (key + job.start * 0x9E3779B97F4A7C15) % 2**64


def seed_globals(job: Job) -> None:
    seed = job_seed(job)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    # Not torch.manual_seed, which costs a hundred times more because it also seeds the devices.
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        # It makes the same generator from 32 bits as NumPy does, so it gets other ones.
        generator.manual_seed(~seed % 2**32)
