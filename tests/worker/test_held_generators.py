"""A generator that a dataset or a transform holds is seeded for each job."""

import copy
import functools
import logging
import random
import sys
import types

import numpy as np
import pytest

import aloader
from aloader import Loader, Shards
from aloader.worker.finding import find
from tests import faults
from tests.optional import torch
from tests.support import Awaited, Made

faults.send_by_value(__name__)
COUNT = 24


def generators(seed):
    """Functions that each draw from a generator of their own."""
    new, spawning = np.random.default_rng(seed), np.random.default_rng(seed + 100)
    draws = [
        new.random,
        np.random.RandomState(seed).standard_normal,
        np.random.RandomState(np.random.Philox(seed)).rand,
        random.Random(seed).random,
    ]
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        draws.append(lambda: spawning.spawn(1)[0].random())
    return draws


class Drawing(Made):
    def __init__(self, draws):
        self.length, self.draws = COUNT, draws

    def __call__(self, _):
        return [draw() for draw in self.draws]

    __getitem__ = __call__


def epochs(source, count=1, **options):
    with Loader(source, 4, **options) as loader:
        return np.concatenate([batch for _ in range(count) for batch in loader])


def all_differ(draws):
    return len(np.unique(draws)) == draws.size


def test_draws_differ_by_sample_and_epoch_but_not_by_worker_count():
    here, *elsewhere = (epochs(Drawing(generators(1)), 2, workers=n) for n in (0, 1, 2))
    assert all_differ(here) and all((here == draws).all() for draws in elsewhere)
    for other in (
        epochs(Drawing(generators(1)), workers=0, seed=1),
        epochs(Drawing(generators(2)), workers=0),
    ):
        assert all_differ(np.concatenate([here, other]))


@pytest.mark.torch
def test_torchs_too():
    def dataset():
        generator = torch.Generator().manual_seed(0)
        return Drawing([lambda: torch.rand((), generator=generator, dtype=float).item()])

    here = epochs(dataset(), workers=0)
    assert all_differ(here) and (here == epochs(dataset(), workers=2)).all()


@pytest.mark.torch
def test_a_data_loader_leaves_them_as_torch_does():
    with aloader.DataLoader(Drawing([random.Random(0).random]), 4) as loader:
        found = [draw for [batch] in loader for draw in batch.tolist()]
    expected = random.Random(0)
    assert found == [expected.random() for _ in range(COUNT)]


def test_generators_that_began_equal_stay_equal(workers):
    draws = epochs(Drawing(generators(1) + generators(1)), workers=workers)
    images, masks = np.split(draws, 2, axis=1)
    assert all_differ(images) and (images == masks).all()


def test_ranks_differ_and_a_resumed_run_doesnt():
    ranks = [epochs(Drawing(generators(1)), workers=0, rank=n, world_size=2) for n in (0, 1)]
    assert all_differ(np.concatenate(ranks))
    with Loader(Drawing(generators(1)), 4, workers=0) as loader:
        batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    with Loader(Drawing(generators(1)), 4, workers=0) as loader:
        loader.load_state_dict(states[2])
        assert np.array_equal(list(loader), batches[3:])


def test_the_callers_own_draws_go_on_as_if_there_were_no_loader():
    used, unused = generators(1), generators(1)
    state = random.getstate()
    with Loader(Drawing([*used, lambda: random.getstate() == state]), 4, workers=0) as loader:
        for batch in loader:
            assert batch[:, -1].all() and Drawing(used)(0) == Drawing(unused)(0)


@pytest.mark.parametrize("kind", ["live", "shards", "async", "threads"])
def test_a_transforms_draws_differ_for_any_source(kind):
    source = {
        "live": iter(range(COUNT)),
        "shards": Shards([0, 1], lambda _: range(COUNT)),
        "async": Awaited(4 * COUNT),
        "threads": range(4 * COUNT),
    }[kind]
    options = {"concurrency": 3} if kind == "threads" else {}
    assert all_differ(epochs(source, transform=Drawing(generators(1)[:4]), workers=2, **options))


def test_a_reader_keeps_its_own_sequence_though_the_transform_shares_it():
    shared = random.Random(0)
    expected = copy.copy(shared)
    shards = Shards([0], lambda _: (shared.random() for _ in range(COUNT)))
    draws = epochs(shards, transform=lambda x: [x, shared.random()], workers=1)
    assert all_differ(draws) and draws[:, 0].tolist() == [expected.random() for _ in range(COUNT)]


def test_those_of_an_imported_module_and_of_worker_init(tmp_path, monkeypatch):
    (tmp_path / "augmenting.py").write_text(
        "import random\n"
        "NOISE = random.Random(0)\n"
        "def start(worker): global LATE; LATE = random.Random(1)\n"
        "def noise(): return [NOISE.random(), LATE.random()]\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("augmenting")
    monkeypatch.setitem(globals(), "augmenting", module)
    dataset = Made(COUNT, lambda _: augmenting.noise())  # noqa: F821
    here, there = (epochs(dataset, workers=n, worker_init=module.start) for n in (0, 2))
    del sys.modules["augmenting"]
    assert all_differ(here) and (here == there).all()


def test_one_that_is_made_on_first_use_is_seeded_from_the_next_job_on():
    made = {}
    dataset = Made(COUNT, lambda _: made.setdefault("it", random.Random(0)).random())
    assert len(np.unique(epochs(dataset, workers=2))) >= COUNT - 4


def test_where_the_search_looks():
    a, b, c, d, e, f, hidden = (random.Random() for _ in range(7))

    class Base:
        shared = a

    class Slotted(Base):
        __slots__ = ("own",)

        def draw(self, generator=b):
            return generator

    holder = Slotted()
    holder.own = {"parts": [(functools.partial(print, c),), types.SimpleNamespace(x=d.random)]}
    holder.many = [*range(5000), [e], *range(5000)]
    holder.logger = logging.Logger("held")
    holder.logger.leads_to, holder.loader = hidden, Loader(Drawing([hidden.random]))
    each = [[random.Random()] for _ in range(1500)]
    found = find([holder, lambda: f, each], (random.Random,))
    assert set(found) == {a, b, c, d, e, f, *(one for [one] in each)}
