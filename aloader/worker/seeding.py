"""A worker process's global random generators, seeded for each job."""

from __future__ import annotations

import functools
import random
import sys

import numpy.random

from aloader.context import Job
from aloader.order.permutation import derive_key

_epoch_key = functools.lru_cache(maxsize=64)(derive_key)
_GLOBAL = random.random.__self__  # type: ignore[attr-defined]


def job_seed(job: Job, *keys: int) -> int:
    # An odd multiplier keeps every job of an epoch apart, also in NumPy's 32 bits.
    key = _epoch_key(*keys, job.seed, job.epoch, job.scope)
    return (key + job.start * 0x9E3779B97F4A7C15) % 2**64


def seed_globals(job: Job) -> None:
    seed = job_seed(job)
    random.seed(seed)
    _seed_libraries(seed)


def _seed_libraries(seed: int) -> None:
    numpy.random.seed(seed % 2**32)
    # Not torch.manual_seed, which costs a hundred times more because it also seeds the devices.
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None:
        # It makes the same generator from 32 bits as NumPy does, so it gets other ones.
        generator.manual_seed(~seed % 2**32)


class _Watched(random.Random):
    """Code that saves the state, draws and puts the state back would leave no other trace."""

    was_read = False

    @property
    def VERSION(self) -> int:  # type: ignore[override]  # ``getstate`` asks for it.
        _Watched.was_read = True
        return random.Random.VERSION


class Seeder:
    """``seed_globals``, but in a bundle it leaves out ``random`` until a job has used that.

    It is the slowest of the three to seed. A bundle's first job always gets it seeded. If a later
    one is the first to use it, the bundle is void, so no draw ever depends on the bundling.
    """

    def __init__(self) -> None:
        self._is_used = self._is_watching = self._is_skipping = False
        self._twin: random.Random | None = None

    def __call__(self, job: Job) -> None:
        if self._twin is not None and not self._is_skipping:
            self._is_skipping = self._is_watching = self._is_untouched()
        seed = job_seed(job)
        if not self._is_skipping:
            random.seed(seed)
            self._twin = random.Random(seed) if self._is_watching else None
        _seed_libraries(seed)

    def begin_bundle(self) -> None:
        if not self._is_used:
            _GLOBAL.__class__, _Watched.was_read, self._is_watching = _Watched, False, True

    def end_bundle(self) -> bool:
        """Whether its jobs have had the draws that they would have had alone."""
        is_valid = not self._is_skipping or self._is_untouched()
        _GLOBAL.__class__, self._twin = random.Random, None
        self._is_watching = self._is_skipping = False
        return is_valid

    def _is_untouched(self) -> bool:
        assert self._twin is not None
        self._is_used = _Watched.was_read or random.getrandbits(64) != self._twin.getrandbits(64)
        return not self._is_used
