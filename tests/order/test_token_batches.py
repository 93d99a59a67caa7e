"""Batches under a budget of padded tokens."""

import itertools
import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st

from aloader import Loader, StateError, TokenBatches, pad_collate
from tests.optional import torch, with_torch
from tests.resuming import assert_resumes, plain, with_draw
from tests.support import Made

LENGTHS = [5, 1, 9, 3, 3, 12, 0, 7, 2, 2, 6, 4, 1, 8, 3]
problems = st.sampled_from([1, 7, 40, 300, 70_000]).flatmap(
    lambda most: st.tuples(st.lists(st.integers(0, most), max_size=80), st.integers(most, 9 * most))
)


def ranks_of(lengths, budget, world_size, **options):
    return [
        TokenBatches(lengths, budget, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def padded(lengths, batch):
    return len(batch) * max(lengths[index] for index in batch)


@given(problems, st.integers(1, 9), st.booleans(), st.booleans())
def test_every_epoch_keeps_the_budget_the_length_and_every_sample(problem, world, shuffle, even):
    lengths, budget = problem
    samplers = ranks_of(lengths, budget, world, shuffle=shuffle, even=even)
    for _ in range(2):
        batches = [list(sampler) for sampler in samplers]
        assert [len(own) for own in batches] == [len(sampler) for sampler in samplers]
        assert not even or len({len(own) for own in batches}) == 1
        assert all(padded(lengths, batch) <= budget for own in batches for batch in own)
        uses = Counter(index for own in batches for batch in own for index in batch)
        assert sorted(uses) == list(range(len(lengths)))
        if uses.total() > len(lengths):
            last = [own[-1] for own in batches]
            assert even
            assert {len(batch) for batch in last} == {1}
            assert uses.total() - len(lengths) == world - len({index for [index] in last})


@given(problems, st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3))), st.booleans())
def test_any_chain_of_world_sizes_gives_one_order(problem, chain, even):
    lengths, budget = problem
    alone = TokenBatches(lengths, budget, shuffle=True, seed=3)
    state, seen = alone.state_dict(), []
    for world, count in [*chain, (3, None)]:
        samplers = ranks_of(lengths, budget, world, shuffle=True, even=even)
        for sampler in samplers:
            sampler.load_state_dict(state)
        batches = [list(itertools.islice(sampler, count)) for sampler in samplers]
        for step in itertools.zip_longest(*batches, fillvalue=[]):
            seen += dict.fromkeys(itertools.chain(*step))
        state = samplers[0].state_dict()
        assert not even or all(sampler.state_dict() == state for sampler in samplers)
        if state["epoch"]:
            break
        assert state["offset"] == len(seen)
    assert seen == [index for batch in alone for index in batch]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rank", [0, 2])
def test_it_resumes(shuffle, rank):
    def make():
        batches = TokenBatches(LENGTHS, 12, shuffle=shuffle, rank=rank, world_size=3)
        return Loader(range(15), batch_sampler=batches, transform=with_draw, workers=0)

    assert_resumes(make)


def test_each_sample_has_its_own_draws_on_any_number_of_ranks():
    def draws(world):
        found = {}
        for batches in ranks_of(LENGTHS, 12, world, shuffle=True):
            for batch in Loader(range(15), batch_sampler=batches, transform=with_draw, workers=0):
                found.update(zip(*plain(batch), strict=True))
        return found

    assert draws(1) == draws(4)
    assert len(set(draws(1).values())) == 15


async def test_padded_batches_from_workers_are_within_the_budget(workers):
    dataset = Made(15, lambda index: np.ones(LENGTHS[index], np.int64))
    batches = TokenBatches(LENGTHS, 12, shuffle=True)
    async with Loader(
        dataset, batch_sampler=batches, collate=pad_collate(), workers=workers
    ) as loader:
        found = [batch async for batch in loader]
    assert len(found) == len(loader)
    assert max(batch.size for batch in found) <= 12
    assert sum(batch.sum() for batch in found) == sum(LENGTHS)


@pytest.mark.parametrize("lengths", [range(1, 301), [20] * 300, [*range(1, 301)] * 40])
def test_shuffled_batches_hold_other_samples_in_each_epoch(lengths):
    batches = TokenBatches(lengths, 3000, shuffle=True)
    first, second = ({frozenset(batch) for batch in batches} for _ in range(2))
    assert len(first & second) <= 1


def test_without_shuffle_the_longest_come_first_in_every_epoch():
    batches = TokenBatches(LENGTHS, 12)
    first, second = list(batches), list(batches)
    assert first == second
    assert list(itertools.chain(*first)) == sorted(range(15), key=lambda index: -LENGTHS[index])


def test_little_of_the_budget_goes_unused_on_many_samples():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 2_000_000).clip(1, 2048).astype(np.int32)
    assert lengths.sum() / (len(TokenBatches(lengths, 16384, shuffle=True)) * 16384) > 0.97


def test_the_order_is_the_same_in_every_release():
    batches = TokenBatches(LENGTHS, 12, shuffle=True, seed=7)
    assert [list(batches), list(batches)] == [
        [[0, 3], [5], [9, 1, 12], [10, 11], [13], [2], [14, 6, 4, 8], [7]],
        [[13], [7], [6, 14, 4, 9], [0, 10], [12, 1, 8], [5], [11, 3], [2]],
    ]
    split = ranks_of(LENGTHS, 24, 7, shuffle=True, seed=7)
    assert [list(own) for own in split] == [
        [[12, 1, 6]],
        [[0, 3]],
        [[9, 4]],
        [[5, 7]],
        [[2, 13]],
        [[10, 11]],
        [[14, 8]],
    ]
    large = TokenBatches(np.arange(60_000) ** 2 % 101, 300, shuffle=True, seed=7)
    assert (len(large), zlib.crc32(repr(list(large)).encode())) == (11215, 1368795262)


def test_the_order_by_seconds_and_rows_is_the_same_in_every_release():
    seconds = (np.arange(60_000) ** 2 % 1009 + 1) / 50
    large = TokenBatches(seconds, 90.5, max_rows=24, shuffle=True, seed=7)
    assert (len(large), zlib.crc32(repr(list(large)).encode())) == (7565, 1766034776)


@given(problems, st.integers(1, 9), st.integers(1, 3))
def test_seconds_and_rows_keep_both_limits_and_every_sample(problem, rows, world):
    lengths, budget = problem
    seconds = np.array(lengths) / 100
    samplers = ranks_of(seconds, budget / 100, world, max_rows=rows, shuffle=True, even=False)
    batches = [batch for sampler in samplers for batch in sampler]
    assert all(len(batch) <= rows and padded(lengths, batch) <= budget for batch in batches)
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_floats_rounding_costs_no_row(dtype):
    assert list(map(len, TokenBatches(np.full(20, 0.1, dtype), 1))) == [10, 10]
    assert list(TokenBatches(np.array([30.1], dtype), 30.1)) == [[0]]


def test_batches_that_max_rows_limits_are_full_and_still_of_like_lengths():
    seconds = np.random.default_rng(0).uniform(1, 20, 16_000)
    batches = list(TokenBatches(seconds, 1e6, max_rows=16, shuffle=True))
    assert {len(batch) for batch in batches} == {16}
    assert seconds.sum() / sum(padded(seconds, batch) for batch in batches) > 0.96


def test_a_state_saved_under_max_rows_needs_it():
    saver = TokenBatches(LENGTHS, 12.0, max_rows=2)
    next(batches := iter(saver))
    with pytest.raises(StateError, match="max_rows=2"):
        TokenBatches(LENGTHS, 12).load_state_dict(saver.state_dict())
    other = TokenBatches(LENGTHS, 12, max_rows=2)
    other.load_state_dict(saver.state_dict())
    assert list(other) == list(batches)


@pytest.mark.parametrize(
    "convert",
    [tuple, with_torch(lambda x: torch.tensor(x)), np.uint8, lambda x: np.array(x, ">i2")],
)
def test_the_type_of_the_lengths_changes_nothing(convert):
    given, listed = TokenBatches(convert(LENGTHS), 12), TokenBatches(LENGTHS, 12)
    assert list(given) == list(listed)
    assert given.state_dict() == listed.state_dict()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lengths": LENGTHS[::-1]}, "lengths"),
        ({"max_tokens": 13}, "max_tokens=12"),
        ({"max_rows": 2}, "max_rows"),
        ({"shuffle": True}, "shuffle"),
    ],
)
def test_what_decides_the_batches_can_change_only_between_epochs(change, named):
    saver = TokenBatches(LENGTHS, 12)
    other = TokenBatches(**{"lengths": LENGTHS, "max_tokens": 12, **change})
    next(batches := iter(saver))
    with pytest.raises(StateError, match=named):
        other.load_state_dict(saver.state_dict())
    list(batches)
    other.load_state_dict(saver.state_dict())
    assert other.epoch == 1


@pytest.mark.parametrize(
    ("lengths", "budget", "error", "message"),
    [
        ([3, 11, 2], 10, ValueError, "sample 1 has 11 tokens.*max_tokens=10"),
        ([3, -1], 10, ValueError, r"lengths\[1\]"),
        (["1"], 10, TypeError, "lengths"),
        ([1.5, 10.25], 10, ValueError, "sample 1 has 10.25 seconds.*max_tokens=10"),
        ([1.5, np.inf], 10, ValueError, "sample 1 has inf"),
        ([1.5, np.nan], 10, ValueError, r"lengths\[1\] is NaN"),
        ([1.5], np.nan, ValueError, "max_tokens"),
        ([0], 0.5, ValueError, "max_tokens"),
        ([[1], [1, 2]], 10, TypeError, "lengths"),
        (iter([1]), 10, TypeError, "lengths"),
        (5, 10, TypeError, "lengths"),
        ([1], 0, ValueError, "max_tokens"),
    ],
)
def test_a_bad_argument_is_named(lengths, budget, error, message):
    with pytest.raises(error, match=message):
        TokenBatches(lengths, budget)
