"""The standard order, on any number of ranks."""

import itertools
import pickle
from collections import Counter

import pytest
from hypothesis import given, strategies as st

from aloader import BatchSampler, LoaderError
from tests.optional import torch

lengths = st.integers(0, 60) | st.integers(4090, 4200)
topologies = st.tuples(st.integers(1, 9) | st.just(500), st.integers(1, 7))


def ranks_of(length, batch_size, world_size, **options):
    return [
        BatchSampler(length, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def order_of(length, **options):
    return next(iter(BatchSampler(length, length + 1, **options)), [])


def by_step(batches_by_rank):
    steps = itertools.zip_longest(*batches_by_rank, fillvalue=[])
    return [[index for batch in step for index in batch] for step in steps]


@given(lengths, topologies, st.booleans(), st.booleans(), st.booleans())
def test_each_step_is_the_next_slice_of_one_order(length, topology, shuffle, even, drop_last):
    size, world_size = topology
    samplers = ranks_of(length, size, world_size, shuffle=shuffle, even=even, drop_last=drop_last)
    batches = [list(sampler) for sampler in samplers]
    assert [len(sampler) for sampler in samplers] == [len(own) for own in batches]
    assert all(sampler.epoch == 1 for sampler in samplers)
    assert all(1 <= len(batch) <= size for own in batches for batch in own)
    if even or drop_last:
        assert len({len(own) for own in batches}) == 1

    order, stride = order_of(length, shuffle=shuffle), size * world_size
    assert sorted(order) == list(range(length))
    expected = [order[start : start + stride] for start in range(0, length, stride)]
    if drop_last and length % stride:
        expected.pop()
    elif even and expected and len(expected[-1]) < world_size:
        expected[-1] = list(itertools.islice(itertools.cycle(expected[-1]), world_size))
    assert by_step(batches) == expected
    last = [len(own[-1]) for own in batches if expected and len(own) == len(expected)]
    assert max(last, default=0) - min(last, default=0) <= 1


@given(lengths, st.lists(st.tuples(topologies, st.integers(0, 4))), topologies, st.booleans())
def test_any_chain_of_topologies_covers_the_epoch_exactly_once(length, chain, final, even):
    state, seen = BatchSampler(length, 1, shuffle=True, seed=9).state_dict(), []
    for (size, world_size), count in [*chain, (final, None)]:
        samplers = ranks_of(length, size, world_size, shuffle=True, even=even)
        for sampler in samplers:
            sampler.load_state_dict(state)
        steps = by_step([list(itertools.islice(sampler, count)) for sampler in samplers])
        seen += itertools.chain.from_iterable(steps)
        state = samplers[0].state_dict()
        if even:
            assert all(sampler.state_dict() == state for sampler in samplers)
        if state["epoch"] == 1:
            break
    assert (state["epoch"], state["offset"]) == (1, 0)
    assert seen[:length] == order_of(length, shuffle=True, seed=9)
    if repeats := seen[length:]:
        assert even
        assert len(steps[-1]) == world_size
        assert set(repeats) <= set(seen[length - world_size + len(repeats) : length])


@given(st.integers(1, 60), topologies, topologies, st.integers(0, 5))
def test_with_drop_last_a_resume_is_never_an_empty_pass(length, before, after, count):
    [saver, *_] = ranks_of(length, *before, drop_last=True)
    list(itertools.islice(saver, count))
    for sampler in ranks_of(length, *after, drop_last=True):
        sampler.load_state_dict(saver.state_dict())
        assert bool(list(sampler)) == bool(len(sampler))


@pytest.mark.parametrize("length", [10**12, 2**63 - 1])
def test_a_huge_length_is_never_laid_out(length):
    batch = next(iter(BatchSampler(length, 1000, shuffle=True, rank=6, world_size=7)))
    assert len(set(batch)) == 1000
    assert 0 <= min(batch) < length // 2 < max(batch) < length


def test_each_epoch_and_seed_has_its_own_order():
    samplers = [BatchSampler(50, 50, shuffle=True, seed=seed) for seed in range(3)]
    orders = Counter(tuple(batch) for sampler in samplers * 3 for batch in sampler)
    assert len(orders) == 9


def test_it_can_be_pickled_in_mid_epoch():
    sampler = BatchSampler(10, 3, shuffle=True)
    next(iter(sampler))
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == sampler.state_dict()


def test_a_replaced_iterator_raises():
    sampler = BatchSampler(10, 3)
    next(old := iter(sampler))
    next(iter(sampler))
    with pytest.raises(LoaderError, match="newer pass"):
        next(old)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.torch
def test_it_is_a_batch_sampler_for_torch(num_workers):
    def make():
        return BatchSampler(21, 4, shuffle=True, rank=1, world_size=2)

    sampler, alone = make(), make()
    loader = torch.utils.data.DataLoader(range(21), batch_sampler=sampler, num_workers=num_workers)
    assert len(loader) == 3
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == list(alone)
    next(batches := iter(alone))
    sampler.load_state_dict(alone.state_dict())
    assert [batch.tolist() for batch in loader] == list(batches)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"length": -1}, ValueError),
        ({"length": [1, 2]}, TypeError),
        ({"batch_size": 0}, ValueError),
        ({"seed": -1}, ValueError),
        ({"shuffle": "yes"}, TypeError),
        ({"even": None}, TypeError),
        ({"drop_last": 2}, TypeError),
        ({"rank": 2, "world_size": 2}, ValueError),
        ({"world_size": 2}, ValueError),
    ],
)
def test_a_bad_argument_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        BatchSampler(**{"length": 5, "batch_size": 1, **options})
