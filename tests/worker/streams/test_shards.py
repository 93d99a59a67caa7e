"""Shards: lanes read in the workers, with the same batches and resume for any worker count."""

import asyncio
import itertools
import json
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import aloader
from aloader import DataError, Loader, Shards, StateError
from tests.support import assert_whole, collect, lists, outcomes, picture, soon


def spans(sizes):
    return [range(100 * number, 100 * number + size) for number, size in enumerate(sizes)]


def read(shard):
    yield from shard


async def read_async(shard):
    for sample in shard:
        await asyncio.sleep(0)
        yield sample


def epoch(loader):
    return [batch.tolist() for batch in loader]


def flat(batches):
    return [sample for batch in batches for sample in batch]


def through_json(state):
    return json.loads(json.dumps(state))


@pytest.mark.parametrize("reader", [read, read_async])
async def test_lanes_take_turns_and_may_end_short(reader, workers):
    shards = Shards(spans([3, 0, 5, 2]), reader, lanes=3)
    async with Loader(shards, 2, workers=workers) as loader:
        seen = [(batch.tolist(), loader.epoch) async for batch in loader]
    expected = [[0, 1], [200, 201], [2, 300], [202, 203], [301], [204]]
    assert seen == list(zip(expected, [0, 0, 0, 0, 0, 1], strict=True))


async def test_large_samples_arrive_whole():
    shards = Shards(spans([9, 9, 9]), lambda shard: map(picture, shard))
    async with Loader(shards, 4, workers=2) as loader:
        for batch in await collect(loader):
            assert_whole(batch)


def test_batches_and_draws_do_not_depend_on_workers_or_concurrency():
    def drawing(shard):
        for sample in shard:
            yield [sample, aloader.rng().integers(2**40)]

    async def drawing_async(shard):
        for sample in drawing(shard):
            await asyncio.sleep(0)
            yield sample

    def epochs(reader, **mode):
        shards = Shards(spans([7, 0, 12, 3, 9]), reader, lanes=3, shuffle_buffer=5)
        options = {"transform": lambda s: [*s, aloader.rng().integers(2**40)], **mode}
        with Loader(shards, 4, shuffle=True, **options) as loader:
            return [epoch(loader), epoch(loader)]

    expected = epochs(drawing, workers=0)
    for workers in 0, 1, 2, 5:
        assert epochs(drawing, workers=workers, concurrency=workers % 3 + 1) == expected
        assert epochs(drawing_async, workers=workers) == expected
    assert len(set(np.array(flat(flat(expected)))[:, 1:].flat)) == 4 * 31


def test_each_lane_is_shuffled_in_consecutive_windows():
    samples = flat(
        epoch(Loader(Shards(spans([25]), read, shuffle_buffer=10), 4, shuffle=True, workers=0))
    )
    windows = [samples[start : start + 10] for start in (0, 10, 20)]
    assert [sorted(w) for w in windows] == [list(range(s, min(s + 10, 25))) for s in (0, 10, 20)]
    assert windows[0] != sorted(windows[0]) and windows[0] != [s - 10 for s in windows[1]]


def test_the_order_for_a_seed_and_a_saved_state_are_fixed():
    def fresh():
        shards = Shards(spans([4, 3, 5, 2]), read, lanes=2, shuffle_buffer=4)
        return Loader(shards, 3, shuffle=True, seed=7, workers=0)

    expected = [[102, 0, 101], [200, 203, 201], [100, 3, 1], [202, 300, 204], [2], [301]]
    assert epoch(fresh()) == expected
    loader = fresh()
    loader.load_state_dict(
        {
            "version": 1,
            "kind": "shards",
            "seed": 7,
            "epoch": 0,
            "offset": 2,
            "rank": 0,
            "world_size": 1,
            "shards": 4,
            "shard_names_checksum": 2024651242,
            "lanes": 2,
            "shuffle": True,
            "shuffle_buffer": 4,
            "steps": None,
            "drop_below": 0,
            "cycle": 0,
            "turn": 2,
            "cursors": [[3, [0, 0, [1, 0, 0]]], [3, [0, 0, [0, 3, 0]]]],
            "checksum": 1411099695,
        }
    )
    assert epoch(loader) == expected[2:]


@st.composite
def setups(draw):
    sizes = draw(st.lists(st.integers(0, 9), min_size=1, max_size=6))
    lanes = draw(st.integers(1, len(sizes)))
    return {
        "sizes": sizes,
        "shards": {"lanes": lanes, "shuffle_buffer": draw(st.integers(0, 7))},
        "loader": {"batch_size": draw(st.integers(1, 4)), "shuffle": draw(st.booleans())},
        "world_size": draw(st.integers(1, lanes)),
    }


def loader_for(setup, rank, steps=None, **more):
    shards = Shards(spans(setup["sizes"]), read, steps=steps, **setup["shards"])
    ranks = {"rank": rank, "world_size": setup["world_size"], "even": steps is not None}
    return Loader(shards, **{"workers": 0, **setup["loader"], **ranks, **more})


@given(setups())
def test_each_sample_comes_exactly_once_over_all_ranks(setup):
    seen = [flat(epoch(loader_for(setup, rank))) for rank in range(setup["world_size"])]
    assert sorted(flat(seen)) == flat(spans(setup["sizes"]))


@settings(max_examples=200)
@given(setups(), st.booleans(), st.none() | st.integers(1, 25), st.data())
def test_saving_and_loading_at_every_step_equals_an_unbroken_run(setup, drop_last, steps, data):
    rank = data.draw(st.integers(0, setup["world_size"] - 1))

    def fresh(**more):
        return loader_for(setup, rank, steps, drop_last=drop_last, **more)

    unbroken = fresh()
    try:
        expected = [epoch(unbroken), epoch(unbroken)]
    except DataError:
        return
    state = fresh().state_dict()
    for number, batches in enumerate(expected):
        assert steps is None or len(batches) == steps == len(unbroken)
        if not batches:
            return
        for batch in batches:
            loader = fresh(seed=99)
            loader.load_state_dict(through_json(state))
            assert loader.epoch == number
            assert next(iter(loader)).tolist() == batch
            state = loader.state_dict()
    assert (state["epoch"], state["offset"]) == (2, 0)


@pytest.mark.parametrize("reader", [read, read_async])
@pytest.mark.parametrize("steps", [None, 30])
async def test_resume_is_exact_under_any_worker_count(reader, steps):
    def fresh(workers):
        shards = Shards(spans([7, 0, 12, 3, 9, 8]), reader, lanes=4, shuffle_buffer=5, steps=steps)
        return Loader(shards, 3, shuffle=True, workers=workers)

    expected, seen, state = await lists(fresh(0)), [], fresh(0).state_dict()
    for workers in [2, 3, 0, 1] * 2:
        async with fresh(workers) as loader:
            loader.load_state_dict(through_json(state))
            async for batch in loader:
                seen.append(batch.tolist())
                if len(seen) % 4 == 0:
                    break
            if (state := loader.state_dict())["epoch"]:
                break
    assert seen == expected


@pytest.mark.parametrize("window", [0, 10])
def test_resume_reads_only_the_current_window_and_transforms_nothing_skipped(window):
    opened, transformed = [], []

    def noting(shard):
        opened.append(shard.start)
        yield from shard

    def fresh(batch_size):
        shards = Shards(spans([10] * 8), noting, lanes=1, shuffle_buffer=window)
        options = {"transform": lambda sample: transformed.append(sample) or sample}
        return Loader(shards, batch_size, shuffle=True, workers=0, **options)

    whole = flat(epoch(fresh(5)))
    order = opened[:]
    for steps in 6, 7:
        loader = fresh(5)
        for _ in zip(range(steps), loader, strict=False):
            pass
        resumed = fresh(7)
        resumed.load_state_dict(loader.state_dict())
        opened.clear(), transformed.clear()
        assert flat(epoch(resumed)) == transformed == whole[5 * steps :]
        assert opened == order[3:]


async def test_steps_cycles_through_all_the_data_before_repeating_any(workers):
    async with Loader(Shards(spans([2, 6]), read, steps=10), 2, workers=workers) as loader:
        cycle = [[0, 1], [100, 101], [102, 103], [104, 105]]
        assert await lists(loader) == (cycle * 3)[:10]
    async with Loader(Shards(spans([0, 0]), read, steps=3), workers=workers) as loader:
        with pytest.raises(DataError, match="no batch"):
            await collect(loader)


async def test_an_abandoned_pass_leaves_nothing_in_the_next(workers):
    async with Loader(Shards(spans([9, 9, 9]), read), 2, workers=workers) as loader:
        expected = await lists(loader)
        await anext(aiter(loader))
        assert await lists(loader) == expected


@pytest.mark.parametrize("reader", [read, read_async])
async def test_unordered_lanes_give_each_sample_once(reader):
    shards = Shards(spans([9, 1, 0, 30]), reader)
    async with Loader(shards, 2, ordered=False, workers=2) as loader:
        seen = [(batch.tolist(), loader.epoch) async for batch in loader]
    assert sorted(flat(batch for batch, _ in seen)) == flat(spans([9, 1, 0, 30]))
    assert [epoch for _, epoch in seen] == [0] * (len(seen) - 1) + [1]


async def test_async_lanes_are_read_side_by_side(gate):
    async def waiting(shard):
        gate.note(shard.start)
        await soon(lambda: len(gate.notes()) == 8)
        yield shard.start

    async with Loader(Shards(spans([1] * 8), waiting), 64, workers=1) as loader:
        assert len(await collect(loader)) == 8


async def test_a_readers_error_names_the_shard_and_the_lane_goes_on(workers):
    def failing(shard):
        yield from shard
        if shard.start == 0:
            raise OSError("cut short")

    shards = Shards(spans([3, 4]), failing, lanes=1)
    async with Loader(shards, 2, workers=workers) as loader:
        first, error, *rest = await outcomes(loader)
        assert loader.epoch == 1
    assert [batch.tolist() for batch in (first, *rest)] == [[0, 1], [100, 101], [102, 103]]
    assert type(error) is OSError and "shard range(0, 3)" in error.__notes__[0]


async def test_a_transforms_error_costs_one_batch(workers):
    options = {"transform": lambda sample: 6 // (sample - 2), "workers": workers}
    async with Loader(Shards(spans([6]), read), 2, **options) as loader:
        first, error, last = await outcomes(loader)
    assert (first.tolist(), type(error), last.tolist()) == ([-3, -6], ZeroDivisionError, [3, 2])


@pytest.mark.parametrize("window", [0, 8])
def test_a_shard_that_has_changed_is_an_error_and_never_other_data(window):
    def fresh(size):
        shards = Shards(["a.tar"], lambda name: range(size), shuffle_buffer=window)
        return Loader(shards, 6, shuffle=True, workers=0)

    loader = fresh(20)
    next(iter(loader))
    resumed = fresh(5)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match=r"shard '?a\.tar"):
        epoch(resumed)
    assert resumed.state_dict() == loader.state_dict()


def test_a_state_is_per_rank_and_for_the_same_shards_except_between_epochs():
    def fresh(rank, count=4, world_size=2):
        shards = Shards(spans([4] * count), read, steps=3)
        return Loader(shards, 2, rank=rank, world_size=world_size, workers=0)

    loader = fresh(0)
    batches = iter(loader)
    next(batches)
    with pytest.raises(StateError, match="from rank 0 of 2, and here is rank 1"):
        fresh(1).load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="shards=4"):
        fresh(0, 5).load_state_dict(loader.state_dict())
    list(batches)
    other = fresh(2, world_size=3)
    other.load_state_dict(loader.state_dict())
    assert other.epoch == 1


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_closing_closes_the_readers(workers, gate, kind, monkeypatch):
    for grace in "_BUSY_GRACE", "_IDLE_GRACE":  # The workers end by themselves, however slowly.
        monkeypatch.setattr(f"aloader.executors.pool.{grace}", 60)

    def endless(shard):
        try:
            while True:
                yield 0
        finally:
            gate.note(shard)

    async def endless_async(shard):
        try:
            while True:
                yield 0
        finally:
            gate.note(shard)

    async with Loader(
        Shards([7], endless if kind == "sync" else endless_async), workers=workers
    ) as loader:
        await anext(aiter(loader))
    assert gate.notes() == [7]


def test_what_cannot_work_is_refused_with_advice():
    three = spans([1, 1, 1])
    with pytest.raises(ValueError, match=r"steps=.*all-reduce"):
        Loader(Shards(three, read), rank=0, world_size=2)
    with pytest.raises(ValueError, match="can't feed 4 ranks"):
        Loader(Shards(three, read, steps=1), rank=0, world_size=4)
    with pytest.raises(ValueError, match="sampler"):
        Loader(Shards(three, read), sampler=[0])
    with pytest.raises(TypeError, match="steps"):
        len(Loader(Shards(three, read)))
    for name, value in {"shards": [], "lanes": 4, "shuffle_buffer": -1, "steps": 0}.items():
        with pytest.raises(ValueError, match=name):
            Shards(**{"shards": three, "read": read, name: value})
    for name, value in [("shards", "a.tar"), ("shards", {1, 2}), ("read", asyncio.sleep)]:
        with pytest.raises(TypeError, match=name):
            Shards(**{"shards": three, "read": read, name: value})


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_reader_may_refill_one_array_if_each_sample_is_a_batch(batch_size):
    def refilling(shard):
        array = np.zeros(1, int)
        for array[0] in shard:
            yield array

    loader = Loader(Shards(spans([4]), refilling), batch_size, workers=0)
    assert [batch.item() for batch in loader] == [0, 1, 2, 3]


async def test_no_readers_error_is_hidden_behind_another():
    shards = Shards(["a", "b"], lambda name: iter([{}[name]]), lanes=1)
    (error,) = await outcomes(Loader(shards, 4, workers=0))
    assert error.args == ("a",) and "KeyError: 'b'" in error.__notes__[0]


def test_shards_may_move_but_not_be_reordered():
    def fresh(*names):
        return Loader(Shards(names, lambda name: range(4)), 2, workers=0)

    loader = fresh("here/a.tar", "here/b.tar")
    next(iter(loader))
    fresh("s3://there/a.tar?signed", "s3://there/b.tar").load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="shard_names"):
        fresh("here/b.tar", "here/a.tar").load_state_dict(loader.state_dict())


def test_a_rank_that_is_dealt_too_small_a_shard_still_takes_every_step():
    for rank in range(4):
        shards = Shards(spans([40, 40, 40, 5]), read, steps=12)
        options = {"shuffle": True, "drop_last": True, "rank": rank, "world_size": 4}
        assert len(epoch(Loader(shards, 8, workers=0, **options))) == 12


async def test_a_reader_stays_on_one_thread_or_task(workers):
    def on_a_thread(shard):
        thread = threading.get_ident()
        yield from (thread == threading.get_ident() for _ in shard)

    async def in_a_task(shard):
        task = asyncio.current_task()
        for _ in shard:
            yield task is asyncio.current_task()

    for reader in on_a_thread, in_a_task:
        shards = Shards(spans([20, 20]), reader)
        async with Loader(shards, 2, concurrency=4, workers=workers) as loader:
            assert flat(await lists(loader)) == [True] * 40


@pytest.mark.parametrize("asynchronous", [False, True])
def test_out_of_order_a_stalled_lane_holds_up_no_other(gate, asynchronous):
    def stalling(shard):
        if not shard.start:
            gate.wait()
        yield from shard

    async def stalling_async(shard):
        await soon(lambda: shard.start or gate.is_open())
        for sample in shard:
            yield sample

    # Sync lanes of one worker share its thread, so there each has a worker of its own.
    shards = Shards(
        spans([30] * (4 if asynchronous else 2)), stalling_async if asynchronous else stalling
    )
    with Loader(shards, 1, workers=2, ordered=False) as loader:
        batches, others = iter(loader), 30 * (len(shards._shards) - 1)
        early = [next(batches).item() for _ in range(others - 1)]
        gate.open()
        assert min(early) >= 100
        assert len({*early, *flat(epoch(batches))}) == others + 30


def test_the_work_for_a_batch_does_not_grow_with_the_lanes():
    def lines_run(lanes):
        count = itertools.count()

        def trace(frame, event, argument):
            next(count)
            return trace

        with Loader(Shards(range(lanes), lambda n: [n] * 2, lanes=lanes), 1, workers=0) as loader:
            sys.settrace(trace)
            try:
                assert sum(1 for _ in loader) == 2 * lanes
            finally:
                sys.settrace(None)
        return next(count)

    assert lines_run(600) < 11 * lines_run(60)


def test_a_peek_leaves_the_epoch_whole():
    with Loader(Shards(spans([3, 3]), read), 2, shuffle=True, workers=0) as loader:
        first = next(iter(loader)).tolist()
        assert (batches := epoch(loader))[0] == first
        assert (len(flat(batches)), loader.epoch) == (6, 1)


@pytest.mark.parametrize(
    "pair",
    [
        ["en/train.jsonl", "fr/train.jsonl"],
        ["http://127.0.0.1/get?file=a", "http://127.0.0.1/get?file=b"],
        [("a.jsonl", 0), ("a.jsonl", 8)],
        [{"path": "a"}, {"path": "b"}],
    ],
)
def test_a_state_is_refused_over_the_same_shards_in_another_order(pair):
    def loader(shards):
        return Loader(Shards(shards, lambda shard: range(8)), 4, workers=0)

    next(iter(saver := loader(pair)))
    loader(pair).load_state_dict(saver.state_dict())
    with pytest.raises(StateError, match="shard"):
        loader(pair[::-1]).load_state_dict(saver.state_dict())
