"""The random generators that a dataset or the user's functions hold, seeded for each job.

Every worker starts with the same copy of one, and would repeat the others' draws. A job's seed is
made from the generator's first state, so generators that began equal stay equal, and no others do.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aloader.context import Job
from aloader.datasets.sources import SourceKind
from aloader.wire.recipe import Recipe
from aloader.worker.finding import find
from aloader.worker.seeding import job_seed


class _Controls(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    draw: Callable[[], int]


class HeldGenerators:
    def __init__(self, recipe: Recipe, own_process: bool) -> None:
        is_indexed = recipe.kind is SourceKind.INDEXED
        # A stream's own generators go on from sample to sample, and may decide how it is split.
        self._roots = [recipe.dataset if is_indexed else None, recipe.transform, recipe.collate]
        # The second search is for those that the first job made.
        self._searches = 0 if recipe.like_torch else 2
        # The caller's code, or a stream's reader, may draw from the same ones between jobs.
        self._puts_back = not own_process or recipe.kind in (SourceKind.SHARDS, SourceKind.ITERABLE)
        self._held: dict[int, tuple[_Controls, int]] = {}
        self._saved: list[tuple[_Controls, Any]] = []
        self._jobs = 0

    def enter(self, job: Job) -> None:
        """Before a job's first draw."""
        if self._searches:
            self._search()
            self._searches -= 1
        self._jobs += 1
        if self._held:
            if self._puts_back and self._jobs == 1:
                self._saved = [(controls, controls.get()) for controls, _ in self._held.values()]
            self.seed(job)

    def seed(self, job: Job) -> None:
        for controls, first in self._held.values():
            controls.seed(job_seed(job, first))

    def leave(self) -> None:
        self._jobs -= 1
        while self._saved and not self._jobs:
            controls, state = self._saved.pop()
            controls.set(state)

    def _search(self) -> None:
        kinds = [random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator]
        # A worker seeds the global ones anyway, and the caller's are never touched.
        shared = [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        if hasattr(torch := sys.modules.get("torch"), "default_generator"):
            kinds.append(torch.Generator)  # type: ignore[union-attr]
            shared.append(torch.default_generator)  # type: ignore[union-attr]
        for found in find(self._roots, tuple(kinds)):
            generator = found.bit_generator if isinstance(found, np.random.Generator) else found
            known = id(generator) in self._held or any(generator is each for each in shared)
            if not (known or isinstance(generator, random.SystemRandom)):
                controls = _controls(generator)
                state, first = controls.get(), controls.draw()
                controls.set(state)
                self._held[id(generator)] = controls, first


def _controls(generator: Any) -> _Controls:
    if isinstance(generator, random.Random):
        return _Controls(
            generator.getstate,
            generator.setstate,
            generator.seed,
            lambda: generator.getrandbits(64),
        )
    if issubclass(type(generator), np.random.BitGenerator):
        # Its pickled state, which also has the sequence that `spawn` takes children from.
        return _Controls(
            generator.__getstate__,
            generator.__setstate__,
            lambda seed: generator.__setstate__(type(generator)(seed).__getstate__()),
            lambda: int(generator.random_raw()),
        )
    if isinstance(generator, np.random.RandomState):
        return _Controls(
            lambda: generator.get_state(legacy=False),
            generator.set_state,
            lambda seed: _seed_legacy(generator, seed),
            lambda: int.from_bytes(generator.bytes(8)),
        )
    torch = sys.modules["torch"]
    return _Controls(
        generator.get_state,
        generator.set_state,
        generator.manual_seed,
        lambda: int(torch.randint(2**62, (), generator=generator, device=generator.device)),
    )


def _seed_legacy(generator: np.random.RandomState, seed: int) -> None:
    kind = type(generator._bit_generator)
    if kind is np.random.MT19937:
        generator.seed(divmod(seed, 2**32))
    else:
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
