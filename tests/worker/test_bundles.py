"""A job gives in a bundle exactly what it gives alone."""

import asyncio
import random
import threading
from random import getstate, setstate

import numpy as np
import pytest

import aloader
from aloader import Loader, config
from aloader.engine.tuner import Tuner
from aloader.errors import WorkerDied, WorkerTimeout
from aloader.executors.pool import WorkerPool
from tests import faults
from tests.support import Made, outcomes

faults.send_by_value(__name__)
SIZE, BUNDLE, LENGTH = 3, 8, 100
ODD = 40  # In the middle of a batch, in the middle of the second bundle.


@pytest.fixture
def run(monkeypatch):
    """Gives a pass's outcomes, bundled from the start or not at all."""
    bundle, sent, real = [1], [], WorkerPool.run_bundle

    def scheduler(workers, prefetch, *rest, make=config.Scheduler):
        (made := make(workers, prefetch, *rest)).resize(workers, prefetch, bundle[0])
        return made

    monkeypatch.setattr(config, "Scheduler", scheduler)
    monkeypatch.setattr(Tuner, "hear", lambda *_: None)
    monkeypatch.setattr(WorkerPool, "run_bundle", lambda *a: sent.append(1) or real(*a))

    def run(make, bundled=True, **options):
        bundle[0], sent[:] = BUNDLE if bundled else 1, []
        options = {"workers": 1, "prefetch": 2 * BUNDLE} | options
        with Loader(Made(LENGTH, make), SIZE, **options) as loader:
            found = asyncio.run(outcomes(loader))
            assert bool(sent) == bundled
            return found, loader.stats().skipped

    return run


def described(value):
    if isinstance(value, Exception):
        return type(value), str(value), getattr(value, "sample_index", None)
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(key, described(child)) for key, child in items]
    if isinstance(value, np.ndarray):
        assert value.flags.writeable and value.flags.c_contiguous
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.shape, value.tolist()
    return value


def row(index, width=300, dtype=np.int32):
    return np.full(width, index, dtype)


def refilled(index, buffer=np.zeros((2, 2))):  # noqa: B008
    buffer[:] = index
    buffer[0, 1] = -1
    return buffer.T, index


def raising(index):
    raise KeyError(index)


def saved_and_put_back():
    state, drawn = getstate(), random.random()
    setstate(state)
    return drawn


# Each of these makes one sample, in a bundle of its own.
ODDITIES = [
    lambda i: (row(i, dtype=np.float64), i),
    lambda i: (row(i, 7), i),
    lambda i: (row(i)[:, None], i),
    lambda i: (row(i), 0.5),
    lambda i: (row(i), None),
    lambda i: (row(i), 2**70),
    lambda i: (row(i), i, i),
    lambda i: (row(i), threading.Lock()),
    raising,
]
CASES = {
    "fields": lambda i: {"x": row(i), "y": (i, i / 2, str(i), None, np.int8(1)), "z": row(i, 0)},
    "refilled": refilled,
    "strided now and then": lambda i: (i, np.arange(i, i + 12)[:: 2 if i % 11 == 10 else 1][:6]),
    "transposed now and then": lambda i: np.arange(i, i + 4).reshape(2, 2, order="CF"[i % 9 == 8]),
    "keys in another order": lambda i: {"x": i, "y": 0} if i % 7 else {"y": 0, "x": i},
    "lists": lambda i: {"ids": [i, i], "name": np.str_("a" * (i % 7))},
    "growing": lambda i: row(i, 1 << 14 if i > 90 else 2),
    "draws": lambda i: (aloader.rng().random(), np.random.random(), random.random()),
    "a late draw": lambda i: (i, random.random() if i in (ODD, 80) else 0.0),
    "a hidden draw": lambda i: (i, saved_and_put_back() if i >= ODD else 0.0),
    "a held generator": lambda i, held=np.random.default_rng(1): (i, held.random()),  # noqa: B008
}


@pytest.mark.parametrize("case", CASES)
def test_batches_are_the_same(run, case):
    assert described(run(CASES[case])) == described(run(CASES[case], bundled=False))


def test_a_sample_that_differs_or_fails_affects_only_its_batch(run, monkeypatch):
    def make(index):
        run, place = divmod(index, SIZE * BUNDLE)
        return ODDITIES[run](index) if place == 7 + run else (row(index), index)

    monkeypatch.setitem(globals(), "LENGTH", SIZE * BUNDLE * len(ODDITIES))
    found = described(run(make))
    assert found == described(run(make, bundled=False))
    assert "KeyError" in str(found) and "CollateError" in str(found)


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "skip", "transform": lambda sample: (*sample, aloader.rng().random())},
        {"on_error": "replace"},
        {"collate": lambda samples: refilled(samples[0][1])},
        {"collate": aloader.pad_collate(), "shuffle": True, "workers": 2},
        {"sampler": [float(index) for index in range(LENGTH)]},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_mean_the_same(run, options):
    def make(index):
        return raising(index) if index in (0, ODD, 60, 61, 62) else (row(index), index)

    assert described(run(make, **options)) == described(run(make, False, **options))


@pytest.mark.torch
def test_tensors_and_their_generator(run):
    import torch

    def make(index):
        return torch.rand(2, 3), torch.ones(2, dtype=torch.bfloat16 if index == ODD else None)

    assert described(run(make)) == described(run(make, bundled=False))


def test_no_sample_is_read_twice_and_no_batches_share_memory(run, gate):
    def make(index):
        random.random()
        return raising(index) if gate.note(index) == ODD else row(index, 2500)

    found, _ = run(make, on_error="skip")
    assert sorted(gate.notes()) == list(range(LENGTH))
    assert not any(np.shares_memory(found[1], batch) for batch in found[2:])


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
@pytest.mark.parametrize(
    ("fault", "kind", "timeout"),
    [(faults.crash, WorkerDied, None), (faults.hang, WorkerTimeout, 4)],
)
def test_a_death_or_a_timeout_names_its_sample(run, fault, kind, timeout):
    found, _ = run(lambda index: fault() if index == ODD else (index, 0), timeout=timeout)
    error = found.pop(ODD // SIZE)
    assert type(error) is kind and error.sample_index == ODD
    others = [index for index in range(LENGTH) if index // SIZE != ODD // SIZE]
    assert np.concatenate([batch[0] for batch in found]).tolist() == others


def test_slow_jobs_in_a_bundle_each_have_the_whole_timeout(run):
    def make(index):
        return index, threading.Event().wait(0.6 if index < 24 and index % SIZE == 0 else 0)

    found, _ = run(make, timeout=4)  # A replaced worker would be a warning, and so an error.
    assert np.concatenate([batch[0] for batch in found]).tolist() == list(range(LENGTH))
