"""States, and the rules of passes that involve one."""

import asyncio
import io
import itertools
import json

import pytest
from hypothesis import given, strategies as st

from aloader import Loader, LoaderError, StateError, TokenBatches
from tests.optional import torch, with_torch
from tests.resuming import assert_resumes, plain, with_draw
from tests.support import Awaited, Made, lists, soon


class Rotated:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        return ((index + self.epoch) % 12 for index in range(12))


KINDS = {
    "indexed": lambda: {"batch_size": 3, "shuffle": True},
    "tokens": lambda: {"batch_sampler": TokenBatches([2] * 12, 6, shuffle=True)},
    "sampler": lambda: {"batch_size": 3, "sampler": Rotated()},
    "batch_sampler": lambda: {"batch_sampler": torch.utils.data.BatchSampler(Rotated(), 3, False)},
}


@pytest.fixture(params=["indexed", "tokens", "sampler", with_torch("batch_sampler")])
def make(request):
    """Makes loaders of four batches."""

    def make(dataset=range(12), **options):
        return Loader(dataset, **{"workers": 0, **KINDS[request.param](), **options})

    return make


def take(loader, count=None):
    return plain(list(itertools.islice(loader, count)))


def order(make, epoch):
    loader = make()
    loader.set_epoch(epoch)
    return take(loader)


def state_at(make, epoch, count):
    loader = make()
    loader.set_epoch(epoch)
    take(loader, count)
    return loader.state_dict()


def resumed(make, epoch, count, **options):
    loader = make(**options)
    loader.load_state_dict(state_at(make, epoch, count))
    return loader


def test_any_chain_of_saves_and_loads_equals_an_unbroken_run(make):
    assert_resumes(lambda: make(transform=with_draw))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 2, "rank": 2, "world_size": 3},
        {"batch_size": 2, "rank": 2, "world_size": 3, "even": False},
    ],
)
def test_so_it_does_with_a_short_last_step(options):
    assert_resumes(
        lambda: Loader(range(13), shuffle=True, transform=with_draw, workers=0, **options)
    )


def test_so_it_does_when_the_workers_change_with_each_load(make):
    counts = itertools.cycle([0, 2, 1])
    assert_resumes(lambda: make(Awaited(12), transform=with_draw, workers=next(counts)), [[3, 3]])


@given(st.integers(1, 60), st.lists(st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(0, 3))))
def test_the_same_global_batch_gives_the_same_steps_and_draws(length, chain):
    def run(world_size, state, count):
        by_rank = []
        for rank in range(world_size):
            ranks = {"rank": rank, "world_size": world_size}
            loader = Loader(
                range(length),
                6 // world_size,
                shuffle=True,
                transform=with_draw,
                workers=0,
                **ranks,
            )
            loader.load_state_dict(state)
            by_rank.append(take(loader, count))
        steps = [
            {sample: draw for batch in step for sample, draw in zip(*batch, strict=True)}
            for step in zip(*by_rank, strict=True)
        ]
        return [list(step.items()) for step in steps], loader.state_dict()

    state = Loader(range(length), shuffle=True, seed=4).state_dict()
    (unbroken, _), found = run(1, state, None), []
    for world_size, count in [*chain, (2, None)]:
        if state["epoch"] == 0:
            steps, state = run(world_size, state, count)
            found += steps
    assert found == unbroken


async def test_no_skipped_sample_is_read(make, gate, workers):
    async with resumed(make, 1, 3, dataset=Made(12, gate.note), workers=workers) as loader:
        assert await lists(loader) == [gate.notes()] == order(make, 1)[3:]


async def test_prefetching_does_not_move_the_position(make, gate):
    async with make(Made(12, gate.note), prefetch=8) as loader:
        await anext(aiter(loader))
        await soon(lambda: len(gate.notes()) == 12)
        assert loader.state_dict() == state_at(make, 0, 1)


async def test_a_cancelled_wait_does_not_move_it(make, gate):
    async with make(Made(12, lambda index: (gate.note(index), gate.wait()))) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await soon(gate.notes)
        waiting.cancel()
        await asyncio.wait([waiting])
        gate.open()
        assert loader.state_dict() == make().state_dict()


@pytest.mark.parametrize("failing", [0, 1, 3])
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_state_stays_before_a_failed_batch_until_the_caller_goes_on(make, failing, concurrency):
    bad = order(make, 0)[failing][0]
    with make(
        Made(12, lambda index: index + 0 // (index != bad)), concurrency=concurrency
    ) as loader:
        take(batches := iter(loader), failing)
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert loader.state_dict() == state_at(make, 0, failing)
        assert take(batches, 1) == order(make, 0)[failing + 1 : failing + 2]
        assert loader.state_dict() == state_at(make, 0, min(failing + 2, 4))


@pytest.mark.parametrize("done", [None, 1, 3])
def test_one_look_at_a_batch_costs_nothing_and_more_move_on(make, done):
    def peeked():
        loader = make() if done is None else resumed(make, 0, done)
        assert take(loader, 1) == rest[:1]
        assert loader.epoch == 0
        return loader

    rest = order(make, 0)[done:]
    loader = peeked()
    assert [take(loader), take(loader)] == [rest, order(make, 1)]
    (loader := peeked()).set_epoch(0)
    assert take(loader) == rest
    if done is None:
        loader = peeked()
        assert [take(loader, 1) for _ in range(3)] == [order(make, n)[:1] for n in range(3)]


def test_a_pass_of_one_batch_that_runs_out_is_no_peek(make):
    loader = resumed(make, 0, 3)
    assert [take(loader), take(loader)] == [order(make, 0)[3:], order(make, 1)]


def test_the_last_batch_saves_as_the_next_epochs_start(make):
    loader = resumed(make, 2, 4)
    assert loader.epoch == 3
    assert take(loader) == order(make, 3)


def test_only_the_first_pass_after_a_load_continues(make):
    loader = resumed(make, 2, 1)
    assert (loader.epoch, len(loader)) == (2, 4)
    assert [take(loader), take(loader)] == [order(make, 2)[1:], order(make, 3)]


def test_loading_replaces_a_running_pass_and_an_earlier_set_epoch(make):
    loader = make()
    next(old := iter(loader))
    loader.set_epoch(7)
    loader.load_state_dict(state_at(make, 2, 1))
    with pytest.raises(LoaderError, match="loaded state"):
        next(old)
    assert take(loader) == order(make, 2)[1:]


def test_set_epoch_returns_to_the_loaded_position_until_its_epoch_is_completed(make):
    loader = resumed(make, 2, 1)
    for epoch, count, skipped in (2, 1, 1), (5, 4, 0), (2, 4, 1), (2, 4, 0), (0, 4, 0):
        loader.set_epoch(epoch)
        assert take(loader, count) == order(make, epoch)[skipped:][:count]


def test_an_epoch_chosen_during_a_pass_is_in_the_state_after_it(make):
    loader = make()
    next(batches := iter(loader))
    loader.set_epoch(7)
    list(batches)
    restarted = make()
    restarted.load_state_dict(loader.state_dict())
    assert take(restarted) == take(loader) == order(make, 7)


def test_going_back_before_the_loaded_epoch_warns_at_the_users_line(make):
    loader = resumed(make, 2, 1)
    with pytest.warns(UserWarning, match=r"range\(loader.epoch") as caught:
        loader.set_epoch(0)
        loader.sampler.set_epoch(1)
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert take(loader) == order(make, 1)
    loader.set_epoch(2)
    assert take(loader) == order(make, 2)[1:]


async def test_abandoning_a_resumed_epoch_warns_once_at_the_users_line(make):
    async with resumed(make, 2, 1) as loader:
        await anext(aiter(loader))  # A peek.
        await anext(aiter(loader))
        with pytest.warns(UserWarning, match="rest of epoch 2") as caught:
            assert plain(await anext(aiter(loader))) == order(make, 3)[0]
        assert [warning.filename for warning in caught] == [__file__]
        assert await lists(loader) == order(make, 4)


def test_abandoning_an_epoch_among_several_ranks_warns_unless_set_epoch_chose_the_next():
    loader = Loader(range(12), rank=0, world_size=2, workers=0)
    take(loader, 1)
    loader.set_epoch(1)
    take(loader, 1)
    with pytest.warns(UserWarning, match="rest of epoch 1") as caught:
        take(loader, 1)
        take(loader, 1)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.torch
def test_lightnings_calls_resume(make, workers):
    file = io.BytesIO()
    torch.save({"loader": state_at(make, 1, 3)}, file)
    file.seek(0)
    with make(workers=workers) as loader:
        iter(loader)
        loader.load_state_dict(torch.load(file, weights_only=True)["loader"])
        for epoch, done in (1, 3), (2, 0), (3, 0):
            loader._iterator = batches = iter(loader)
            loader.sampler.set_epoch(epoch)
            assert take(batches, len(loader) - done) == order(make, epoch)[done:]
            loader._iterator = None


def test_the_states_seed_wins():
    saver, loader = (
        Loader(range(12), 3, shuffle=True, seed=seed, transform=with_draw, workers=0)
        for seed in (1, 2)
    )
    next(batches := iter(saver))
    loader.load_state_dict(saver.state_dict())
    assert [take(loader), take(loader)] == [take(batches), take(saver)]


async def test_out_of_order_there_is_a_state_only_between_epochs(make, workers):
    async with resumed(make, 0, 1, ordered=False, workers=workers) as loader:
        assert loader.state_dict() == state_at(make, 0, 1)
        first = plain(await anext(batches := aiter(loader)))
        with pytest.raises(StateError, match="ordered=False"):
            loader.state_dict()
        assert sorted([first, *await lists(batches)]) == sorted(order(make, 0)[1:])
        assert loader.state_dict() == state_at(make, 0, 4)


def test_a_state_is_small_and_plain(make):
    state = state_at(make, 2**62, 1)
    assert {type(value) for value in state.values()} <= {int, bool, str, type(None)}
    assert len(json.dumps(state)) < 1000


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(make):
    good = state_at(make, 2, 1)
    other_kind = "sampler" if good["kind"] == "indexed" else "indexed"
    refused = [
        (None, "dict"),
        ({}, "not a loader's state"),
        ({**good, "version": 3}, "Upgrade"),
        ({**good, "extra": object()}, "damaged"),
        (Loader(range(12), **KINDS[other_kind]()).state_dict(), f"from '{other_kind}' order"),
        *(({**good, key: -1}, "damaged") for key in good),
        *(({k: v for k, v in good.items() if k != key}, "damaged") for key in good),
    ]
    loader = make()
    next(batches := iter(loader))
    for state, message in refused:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)
    assert loader.state_dict() == state_at(make, 0, 1)
    assert take(batches) == order(make, 0)[1:]


@pytest.mark.parametrize("count", [0, 1])
def test_a_state_for_another_length_is_refused_by_name(make, count):
    state = state_at(make, 0, count)
    longer = {"batch_sampler": TokenBatches([2] * 13, 6)} if state["kind"] == "tokens" else {}
    with pytest.raises(StateError, match="length=12, but here length=13"):
        make(range(13), **longer).load_state_dict(state)


def test_shuffle_can_change_only_between_epochs():
    saver, loader = Loader(range(4), 2, shuffle=True, workers=0), Loader(range(4), 2, workers=0)
    next(batches := iter(saver))
    with pytest.raises(StateError, match="shuffle"):
        loader.load_state_dict(saver.state_dict())
    next(batches)
    loader.load_state_dict(saver.state_dict())
    assert take(loader) == [[0, 1], [2, 3]]
