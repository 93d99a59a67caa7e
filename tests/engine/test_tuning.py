"""Real workers come and go as the tuner chooses, and the data stays the same."""

import itertools
import os
import time

import numpy as np
import pytest

import aloader
from aloader import Loader, config
from aloader.engine import tuner, tuning
from aloader.engine.tuner import Choice, Tuner
from tests import faults, resources
from tests.resuming import plain, with_draw
from tests.support import Made, eventually

faults.send_by_value(__name__)


@pytest.fixture
def four_cpus(monkeypatch):
    monkeypatch.setattr(config, "usable_cpus", lambda: 4)
    monkeypatch.setattr(config, "default_workers", lambda: 1)


def until(condition, loader, batches):
    """The stats that met ``condition``. The tuner may have chosen again since."""
    deadline = time.monotonic() + 60
    while not condition(stats := loader.stats()):
        assert time.monotonic() < deadline
        next(batches)
    return stats


def test_any_run_of_choices_gives_the_same_batches_and_states(four_cpus, monkeypatch):
    choices = itertools.cycle([Choice(4, 2), Choice(1, 16, 4), Choice(3, 8, 2), Choice(2, 3)])
    made = []

    def hear(self, _):
        self.choice = next(choices)
        made.append(self.choice)

    monkeypatch.setattr(Tuner, "hear", hear)
    monkeypatch.setattr(tuning, "_LONGEST_READING", 0)
    options = {"batch_size": 3, "shuffle": True, "transform": with_draw}
    with Loader(range(200), **options) as tuned, Loader(range(200), workers=0, **options) as fixed:
        while len(made) < 10:
            for batch, expected in zip(tuned, fixed, strict=True):
                assert plain(batch) == plain(expected)
                assert tuned.state_dict() == fixed.state_dict()
        assert tuned.stats().restarts == 0


def test_workers_are_added_while_the_consumer_waits_and_ended_once_it_is_slow(
    four_cpus, monkeypatch
):
    def make(_):
        time.sleep(0.01)
        return aloader.worker_info().num_workers

    monkeypatch.setattr(tuner, "_CALM_FOR_WORKERS", 0)
    monkeypatch.setattr(tuner, "_LONGEST_PAUSE", 1)  # Noise may spoil any number of trials.
    with Loader(Made(10**9, make)) as loader:
        batches = iter(loader)
        assert next(batches) == 4 and loader.stats().workers == 1
        until(lambda now: now.workers == 4 == len(resources.workers()), loader, batches)
        slowly = (time.sleep(0.04) for _ in batches)
        stats = until(lambda now: now.workers == 1 == len(resources.workers()), loader, slowly)
        assert "Workers: 1. Prefetch: " in str(stats)


def test_tiny_batches_come_to_be_bundled_unless_prefetch_leaves_no_room():
    with Loader(range(10**9), 4, workers=1) as loader:
        stats = until(lambda now: now.batches_per_message >= 8, loader, iter(loader))
        assert stats.prefetch >= 32
    with Loader(range(2000), 4, workers=1, prefetch=3) as loader:
        list(loader)
        assert (loader.stats().prefetch, loader.stats().batches_per_message) == (3, 1)


def test_a_live_source_or_the_users_sampler_is_read_no_further_ahead():
    for dataset, sampler in (iter(range(2000)), None), (range(2000), iter(range(2000))):
        with Loader(dataset, 4, sampler=sampler, workers=1) as loader:
            list(loader)
            assert loader.stats().prefetch == 2


@pytest.mark.parametrize("when", ["within a pass", "between passes"])
def test_a_prefetch_for_tiny_batches_is_not_kept_for_large_ones(when, gate, monkeypatch):
    def hear(self, _):
        if not gate.is_open():
            self.choice = Choice(1, 256, 64)

    def large(index):
        time.sleep(0.01)
        return np.full(1 << 18, gate.note(index), np.int32)

    monkeypatch.setattr(Tuner, "hear", hear)
    dataset = Made(10**9, lambda index: large(index) if gate.is_open() else np.array([index]))
    with Loader(dataset, workers=1) as loader:
        until(lambda now: now.prefetch == 256, loader, batches := iter(loader))
        for _ in range(300):  # Past the jobs that went out singly.
            next(batches)
        if when == "between passes":
            dataset.make, batches = large, iter(loader)
        gate.open()
        while (batch := next(batches)).size == 1:
            pass
        eventually(lambda: not loader._engine.driver._scheduler.oldest)
        assert len(gate.notes()) < 40
        found = [int(next(batches)[0, 0]) - int(batch[0, 0]) for _ in range(40)]
        assert found == [*range(1, 41)]


def test_workers_that_dont_fit_in_memory_are_ended(monkeypatch):
    monkeypatch.setattr(config, "usable_cpus", lambda: 2)
    monkeypatch.setattr(config, "default_workers", lambda: 2)
    monkeypatch.setattr(config, "usable_memory", lambda: 1 << 20)
    with Loader(Made(10**9, lambda _: os.urandom(200_000))) as loader:
        until(lambda now: now.workers == 1, loader, batches := iter(loader))
        for _ in range(20):
            next(batches)
        eventually(lambda: len(resources.workers()) == 1)
