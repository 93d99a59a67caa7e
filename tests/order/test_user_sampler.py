"""Users' own samplers, torch's and torchdata's among them."""

import asyncio
import io
import itertools
import random
import threading

import numpy as np
import pytest

import aloader
from aloader import Loader, LoaderError, StateError
from tests.optional import stateful, torch, with_torch
from tests.resuming import assert_resumes, plain, with_draw
from tests.support import Made, lists, soon

N = 11


def seeded():
    return torch.Generator().manual_seed(5)


class Told:
    """Its order depends on the epoch that it was told."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(N), N))


class SavesItsEpoch(Told):
    done = 0

    def __iter__(self):
        for index in list(super().__iter__())[self.done :]:
            self.done += 1
            yield index
        self.done = 0

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done = state["epoch"], state["done"]


class DrawsOn:
    """One stream of random numbers runs through all its epochs."""

    def __init__(self):
        self.random, self.done = random.Random(1), 0

    def __iter__(self):
        while self.done < N:
            self.done += 1
            yield self.random.randrange(N)
        self.done = 0

    def state_dict(self):
        return {"random": self.random.getstate(), "done": self.done}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.done = state["done"]


PLAIN = {
    "list": lambda: [3, 1, 4, 1, 5, 9, 2, 6],
    "array": lambda: np.arange(N)[::-1],
    "told": Told,
    "saves its epoch": SavesItsEpoch,
    "draws on": DrawsOn,
}
TORCHS = {
    "tensor": lambda: torch.arange(N),
    "random": lambda: torch.utils.data.RandomSampler(range(N), generator=seeded()),
    "replacement": lambda: torch.utils.data.RandomSampler(range(N), True, generator=seeded()),
    "subset": lambda: torch.utils.data.SubsetRandomSampler(range(2, N), generator=seeded()),
    "weighted": lambda: torch.utils.data.WeightedRandomSampler(
        range(1, N + 1), N, generator=seeded()
    ),
    "distributed": lambda: torch.utils.data.DistributedSampler(range(N), 2, 1),
    "stateful random": lambda: stateful().RandomSampler(range(N), generator=seeded()),
    "stateful distributed": lambda: stateful().StatefulDistributedSampler(range(N), 2, 1),
}
SAMPLERS = PLAIN | TORCHS
each_sampler = pytest.mark.parametrize(
    "make", [*PLAIN.values(), *map(with_torch, TORCHS.values())], ids=SAMPLERS
)


def loader_over(sampler, batch_size=3, **options):
    return Loader(range(N), batch_size, sampler=sampler, **{"workers": 0, **options})


def alone(sampler, epochs):
    """What the sampler gives in torch's usual loop."""
    orders = []
    for epoch in range(epochs):
        getattr(sampler, "set_epoch", int)(epoch)
        orders.append([int(index) for index in sampler])
    return orders


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


def saved_after(loader, count):
    passes = itertools.chain.from_iterable(itertools.repeat(loader))
    with loader:
        list(itertools.islice(passes, count))
        return loader.state_dict()


@each_sampler
def test_it_is_used_as_it_is_told_the_epoch(make):
    loader = loader_over(make())
    assert [flat(loader) for _ in range(3)] == alone(make(), 3)


@each_sampler
@pytest.mark.parametrize("drop_last", [False, True])
def test_it_resumes(make, drop_last):
    assert_resumes(lambda: loader_over(make(), drop_last=drop_last, transform=with_draw))


@each_sampler
def test_it_resumes_though_it_runs_ahead_on_a_thread(make):
    assert_resumes(lambda: loader_over(make(), concurrency=2), [[1, 2, 1, 5], [4, 4], [2, 2]])


@each_sampler
@pytest.mark.torch
@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_batch_sampler_around_it_resumes(make, keeps_state):
    batcher = (stateful() if keeps_state else torch.utils.data).BatchSampler

    def loader():
        return Loader(range(N), batch_sampler=batcher(make(), 3, False), workers=0)

    if make is DrawsOn and not keeps_state:  # It hides the state within an epoch.
        assert_resumes(loader, [[2], [4, 4]])
        with pytest.raises(StateError, match="didn't repeat"):
            assert_resumes(loader, [[5]])
    else:
        assert_resumes(loader)


@pytest.mark.torch
def test_it_resumes_with_worker_processes():
    make = SAMPLERS["random"]
    assert_resumes(lambda: loader_over(make(), workers=2, transform=with_draw), [[2, 4]])


def test_a_sampler_of_whole_batches_resumes():
    def make():
        batches = aloader.BatchSampler(N, 3, shuffle=True)
        return Loader(np.arange(N), None, sampler=batches, workers=0)

    assert_resumes(make)


@each_sampler
def test_it_resumes_under_another_batch_size(make):
    loader = loader_over(make(), 2)
    loader.load_state_dict(saved_after(loader_over(make()), 1))
    first, second = alone(make(), 2)
    assert [flat(loader), flat(loader)] == [first[3:], second]


@pytest.mark.parametrize(
    "name", ["list", *map(with_torch, ["random", "distributed", "stateful distributed"])]
)
def test_a_rest_that_drop_last_would_drop_is_no_empty_pass(name):
    make = SAMPLERS[name]
    size = len(make()) - 1
    loader = loader_over(make(), size, drop_last=True)
    loader.load_state_dict(saved_after(loader_over(make()), 1))
    assert loader.epoch == 1
    assert flat(loader) == alone(make(), 2)[1][:size]


@each_sampler
@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.torch
async def test_its_state_survives_torch_save_and_save_state(make, count, tmp_path):
    state, file = saved_after(loader_over(make()), count), io.BytesIO()
    torch.save(state, file)
    await aloader.save_state(state, tmp_path / "state")
    file.seek(0)
    found = []
    for kept in (
        state,
        torch.load(file, weights_only=True),
        await aloader.load_state(tmp_path / "state"),
    ):
        loader = loader_over(make())
        loader.load_state_dict(kept)
        found.append(flat(loader))
    assert found[0] == found[1] == found[2]


@each_sampler
@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_used_loader_goes_back_to_a_state_from_between_epochs(make, epochs_before):
    loader = loader_over(make())
    for _ in range(epochs_before):
        flat(loader)
    state, expected = loader.state_dict(), flat(loader)
    next(iter(loader))
    loader.load_state_dict(state)
    assert next(iter(loader)).tolist() == expected[:3]
    loader.set_epoch(epochs_before)
    assert flat(loader) == expected


@pytest.mark.torch
def test_a_state_from_before_the_first_batch_holds_the_samplers_generator():
    first, second = (loader_over(stateful().RandomSampler(range(N))) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert flat(second) == flat(first)


@pytest.mark.torch
async def test_a_state_saved_while_the_first_batch_is_awaited_gives_that_batch(gate):
    def held(index):
        gate.note(index)
        gate.wait()
        return index

    make = SAMPLERS["random"]
    async with loader_over(make(), transform=held) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await soon(gate.notes)
        state = loader.state_dict()
        gate.open()
        await first
    resumed = loader_over(make())
    resumed.load_state_dict(state)
    assert flat(resumed) == alone(make(), 1)[0]


@pytest.mark.torch
def test_a_sampler_saved_when_spent_gives_a_whole_later_epoch():
    make = SAMPLERS["stateful distributed"]
    loader = loader_over(make())
    loader.load_state_dict(saved_after(loader_over(make()), 2))
    loader.set_epoch(3)
    assert flat(loader) == alone(make(), 4)[3]


def test_an_unbroken_run_loads_nothing_into_the_sampler():
    sampler = SavesItsEpoch()
    sampler.load_state_dict = pytest.fail
    loader = loader_over(sampler)
    assert [flat(loader), flat(loader)] == alone(Told(), 2)


@pytest.mark.torch
def test_seeding_its_generator_between_epochs_counts_after_a_load_too():
    loader = loader_over(sampler := SAMPLERS["random"]())
    loader.load_state_dict(saved_after(loader_over(SAMPLERS["random"]()), 4))
    sampler.generator.manual_seed(5)
    assert flat(loader) == list(SAMPLERS["random"]())


def test_the_epoch_may_be_set_on_the_sampler_itself():
    loader = loader_over(sampler := Told())
    sampler.set_epoch(4)
    assert [flat(loader), flat(loader)] == alone(Told(), 6)[4:]
    loader.load_state_dict(saved_after(loader_over(Told()), 5))
    sampler.set_epoch(1)
    assert flat(loader) == alone(Told(), 2)[1][3:]


def test_the_later_choice_of_epoch_wins():
    loader = loader_over(sampler := Told())
    sampler.set_epoch(4)
    loader.set_epoch(2)
    assert flat(loader) == alone(Told(), 3)[2]
    sampler.set_epoch(4)
    loader.load_state_dict(saved_after(loader_over(Told()), 1))
    assert flat(loader) == alone(Told(), 1)[0][3:]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.utils.data.WeightedRandomSampler([1] * N, 100),
        lambda: torch.utils.data.RandomSampler(range(N), num_samples=100),
    ],
)
@pytest.mark.torch
async def test_a_sampler_that_does_not_repeat_itself_is_an_error_and_never_other_data(make):
    state = saved_after(loader_over(make()), 10)
    async with loader_over(make()) as loader:
        loader.load_state_dict(state)
        for _ in range(2):
            with pytest.raises(StateError, match="didn't repeat the 30 indices"):
                await anext(aiter(loader))
        assert loader.state_dict() == state


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        with_torch("distributed", lambda: torch.utils.data.DistributedSampler(range(N), 2, 0)),
        ("list", lambda: [3, 1]),
        with_torch("random", lambda: torch.utils.data.RandomSampler(range(N))),
        ("draws on", Told),
        ("draws on", SavesItsEpoch),
        with_torch("stateful random", SAMPLERS["random"]),
    ],
)
def test_another_samplers_state_is_refused(saved, other):
    state, loader = saved_after(loader_over(SAMPLERS[saved]()), 1), loader_over(other())
    with pytest.raises(StateError):
        loader.load_state_dict(state)
        next(iter(loader))


def test_no_skipped_sample_is_read():
    read = []
    loader = Loader(
        Made(N, lambda index: read.append(index) or index), 3, sampler=Told(), workers=0
    )
    loader.load_state_dict(saved_after(loader_over(Told()), 2))
    assert flat(loader) == read == alone(Told(), 1)[0][6:]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_endless_sampler_resumes_and_has_no_length(concurrency):
    def make():
        return loader_over(itertools.cycle(range(N)), concurrency=concurrency, transform=with_draw)

    assert_resumes(make, limit=6)
    with pytest.raises(TypeError, match="no length"):
        len(make())


def test_its_length_is_in_batches():
    assert len(loader_over(range(N))) == 4
    assert len(loader_over(range(N), drop_last=True)) == 3
    assert len(Loader(range(N), batch_sampler=[[1], [2, 3]])) == 2


def test_keys_need_not_be_integers():
    dataset = {"a": 1, ("b", 2): 2, "c": 3}
    assert_resumes(lambda: Loader(dataset, 2, sampler=list(dataset), workers=0))


def test_a_used_up_iterator_is_an_error_and_not_an_empty_epoch():
    loader = loader_over(iter(range(N)))
    assert flat(loader) == list(range(N))
    with pytest.raises(LoaderError, match="used up"):
        flat(loader)


@pytest.mark.parametrize(("batch", "error"), [(3, TypeError), ("ab", TypeError), ([], ValueError)])
def test_a_batch_that_is_no_list_of_indices_is_an_error(batch, error):
    with pytest.raises(error, match="batch_sampler"):
        flat(Loader(range(N), batch_sampler=[batch], workers=0))


async def test_a_failing_samplers_error_comes_after_its_batches_and_the_state_resumes(workers):
    def failing():
        yield from range(6)
        raise OSError("no more")

    async with loader_over(failing(), workers=workers) as loader:
        batches = aiter(loader)
        assert plain([await anext(batches), await anext(batches)]) == [[0, 1, 2], [3, 4, 5]]
        with pytest.raises(OSError, match="no more"):
            await anext(batches)
    mended = loader_over(range(N))
    mended.load_state_dict(loader.state_dict())
    assert flat(mended) == list(range(6, N))


async def test_a_blocking_sampler_stops_neither_the_loop_nor_earlier_batches(workers):
    blocked, release = threading.Event(), threading.Event()

    def blocking():
        yield from range(6)
        blocked.set()
        assert release.wait(60)
        yield from range(6, 9)

    async with loader_over(blocking(), workers=workers) as loader:
        batches = aiter(loader)
        assert (await anext(batches)).tolist() == [0, 1, 2]
        await soon(blocked.is_set)
        assert loader.state_dict()["offset"] == 3
        release.set()
        assert await lists(batches) == [[3, 4, 5], [6, 7, 8]]


async def test_a_replaced_pass_that_is_still_drawing_does_not_spoil_a_loaded_state():
    blocked, release, threads = threading.Event(), threading.Event(), set()

    class Slow(DrawsOn):
        def __iter__(self):
            for index in super().__iter__():
                threads.add(threading.get_ident())
                yield index
                if self.done == 7 and not release.is_set():
                    blocked.set()
                    assert release.wait(60)

    state = saved_after(loader_over(DrawsOn()), 4)
    async with loader_over(Slow()) as loader:
        await anext(aiter(loader))
        await soon(blocked.is_set)
        loader.load_state_dict(state)
        release.set()
        assert flat(loader) == alone(DrawsOn(), 2)[1] and len(threads) == 1


def test_ranks_that_count_alone_get_different_draws():
    draws = [
        plain(list(loader_over(range(N), N, rank=rank, world_size=2, transform=with_draw)))[0][1]
        for rank in range(2)
    ]
    assert not set(draws[0]) & set(draws[1])


@pytest.mark.torch
def test_torchs_own_set_epoch_loop_wins_after_a_peek():
    def epochs(peek):
        sampler = torch.utils.data.DistributedSampler(range(12), num_replicas=2, rank=0)
        loader, found = Loader(range(12), 2, sampler=sampler, workers=0), []
        if peek:
            next(iter(loader))
        for epoch in 0, 1, 1:
            sampler.set_epoch(epoch)
            found.append([batch.tolist() for batch in loader])
        return found

    assert epochs(True) == epochs(False)
    assert epochs(False)[0] != epochs(False)[1] == epochs(False)[2]


@pytest.mark.torch
def test_a_samplers_own_state_is_refused_under_another_number_of_ranks():
    def fresh(ranks):
        sampler = stateful().StatefulDistributedSampler(range(12), num_replicas=ranks, rank=0)
        return Loader(range(12), 2, sampler=sampler, workers=0)

    loader = fresh(2)
    list(loader)
    with pytest.raises(StateError, match="world_size=2"):
        fresh(1).load_state_dict(loader.state_dict())


def test_a_sampler_may_start_before_epoch_0_and_reuse_its_list():
    class Reusing:
        epoch = -1

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            indices = []
            for start in 0, 2, 4:
                indices[:] = start, start + 1
                yield indices

    loader = Loader(np.arange(6), None, sampler=Reusing(), workers=0)
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_generator_as_sampler_loses_nothing_to_a_break(concurrency):
    sampler = (index for index in range(60))
    with Loader(range(60), 2, sampler=sampler, workers=0, concurrency=concurrency) as loader:
        found = [next(iter(loader)).tolist() for _ in range(30)]
    assert [index for batch in found for index in batch] == list(range(60))
