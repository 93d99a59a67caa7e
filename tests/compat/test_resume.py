"""A ``DataLoader``'s state: a resumed run equals an unbroken one, whatever it was seeded with."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import sampler as stateful

from aloader import DataLoader, Loader, StateError, load_state
from tests.compat.support import ORDERS, Stream, augmented, seed_all
from tests.resuming import assert_resumes, plain, steps
from tests.support import Made

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
N = 8


def restarts(make):
    """``make`` as a program calls it that is seeded differently each time that it is resumed."""

    def fresh():
        seed_all(0)
        loader = make()
        load = loader.load_state_dict

        def load_elsewhere(state):
            seed_all(99)
            for owner in loader, loader.sampler:
                if getattr(owner, "generator", None) is not None:
                    owner.generator.manual_seed(99)
            load(state)

        loader.load_state_dict = load_elsewhere
        return loader

    return fresh


@pytest.mark.parametrize("order", sorted(ORDERS.keys() - {"lazy"}))
@pytest.mark.parametrize("size", [2, 3, None])
def test_it_resumes_with_the_same_order_and_augmentation(order, size):
    assert_resumes(restarts(lambda: DataLoader(Made(N, augmented), size, **ORDERS[order](N))))


@pytest.mark.parametrize("order", sorted(ORDERS))
def test_it_resumes_though_the_sampler_is_drawn_ahead(order):
    assert_resumes(restarts(lambda: DataLoader(range(N), 2, device="cpu", **ORDERS[order](N))))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: stateful.StatefulDistributedSampler(range(N), 1, 0),
        lambda: stateful.RandomSampler(range(N)),
    ],
    ids=["distributed", "random"],
)
def test_a_samplers_own_state_is_used(make, device):
    def loader():
        batches = stateful.BatchSampler(make(), 3, False)
        return DataLoader(range(N), batch_sampler=batches, device=device)

    assert_resumes(restarts(loader))


@pytest.mark.parametrize(("kind", "persistent"), [(Made, False), (Made, True), (Stream, False)])
def test_it_resumes_with_workers(kind, persistent):
    dataset = kind(N, augmented)
    options = {"shuffle": type(dataset) is Made, "persistent_workers": persistent}
    assert_resumes(restarts(lambda: DataLoader(dataset, 2, num_workers=1, **options)), [[5]])


def test_an_iterable_dataset_resumes():
    assert_resumes(restarts(lambda: DataLoader(Stream(N), 3)))


def test_a_pass_that_has_delivered_nothing_resumes_and_a_peek_moves_nothing():
    loader, other = (DataLoader(range(N), 2, **ORDERS["eager"](N)) for _ in range(2))
    batches = iter(loader)
    state = loader.state_dict()
    first = next(batches)
    next(iter(loader))
    second = next(batches)
    later = loader.state_dict()
    rest = list(batches)
    other.load_state_dict(state)
    assert plain(list(other)) == plain([first, second, *rest])
    other.load_state_dict(later)
    assert plain(list(other)) == plain(rest)


def test_a_load_counts_for_an_iterator_that_has_not_begun_and_stops_one_that_has():
    loader = DataLoader(range(N), 2)
    begun, waiting = iter(loader), iter(loader)
    next(begun)
    loader.load_state_dict(loader.state_dict())
    assert next(waiting).tolist() == [2, 3]
    with pytest.raises(Exception, match="state was loaded"):
        next(begun)


def test_telling_the_sampler_another_epoch_leaves_the_loaded_one():
    def make():
        return DataLoader(range(N), 2, sampler=data.DistributedSampler(range(N), 1, 0))

    loader, other = make(), make()
    loader.sampler.set_epoch(3)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    other.load_state_dict(state)
    assert plain(list(other)) == plain(list(batches))
    other.load_state_dict(state)
    other.sampler.set_epoch(4)
    assert len(list(other)) == 4


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    loader = DataLoader(range(N), 2, True, generator=torch.Generator())
    next(iter(loader))
    state = loader.state_dict()
    for other, given, message in [
        (DataLoader(range(N + 1), 2), state, "length"),
        (DataLoader(range(N), 3), state, "batch_size"),
        (DataLoader(range(N), 2), state, "with a generator"),
        (DataLoader(Stream(N), 2), state, "iterable"),
        (loader, state | {"epoch": 1}, "damaged"),
        (loader, Loader(range(N)).state_dict(), "indexed"),
    ]:
        before = other.state_dict()
        with pytest.raises(StateError, match=message):
            other.load_state_dict(given)
        assert other.state_dict() == before


def test_a_sampler_that_does_not_repeat_itself_is_an_error():
    loader = DataLoader(range(N), 2, sampler=[0, 1, 2, 3])
    next(iter(loader))
    other = DataLoader(range(N), 2, sampler=[3, 2, 1, 0])
    other.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="didn't repeat"):
        next(iter(other))


def test_a_state_leaves_alone_the_generators_that_the_loader_does_not_use():
    options = {"num_workers": 1, "generator": torch.Generator()}
    assert list(DataLoader(range(N), 2, True, **options).state_dict()["generators"]) == ["loader"]


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_rank_0s_state_resumes_a_distributed_sampler_on_every_rank(kind, monkeypatch):
    def on(rank, seed=0):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        sampler = data.DistributedSampler(range(30), 3, rank, seed=seed)
        return kind(range(30), 2, sampler=sampler, **({"workers": 0} if kind is Loader else {}))

    def state_after(loader, count):
        list(itertools.islice(loader, count))
        return loader.state_dict()

    state = state_after(on(0), 2)
    for rank in 1, 2:
        resumed, again = on(rank), on(rank)
        resumed.load_state_dict(state)
        again.load_state_dict(state_after(resumed, 1))
        assert plain(list(again)) == plain(list(on(rank))[3:])
    other = on(1, seed=7)
    other.load_state_dict(state)
    with pytest.raises(StateError, match="didn't repeat"):
        list(other)


def test_a_rank_that_was_seeded_apart_does_not_take_rank_0s_random_numbers(monkeypatch):
    def on(rank):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        torch.manual_seed(rank)
        return DataLoader(range(100), 10, True)

    next(iter(first := on(0)))
    state, second = first.state_dict(), on(1)
    second.load_state_dict(state)
    assert torch.initial_seed() == 1
    with pytest.raises(StateError, match="each rank's own"):
        next(iter(second))


async def test_a_stored_state_still_loads_and_gives_the_same_batches():
    stored = await load_state(Path(__file__).parents[1] / "order/states/data_loader-1.json")
    loader = DataLoader(Made(N, augmented), 3, True)
    loader.load_state_dict(stored["state"])
    assert json.loads(json.dumps(list(steps(loader, 3)))) == stored["after"]
