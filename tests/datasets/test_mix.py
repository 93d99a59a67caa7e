"""Mixing datasets."""

import asyncio
import pickle
import threading
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from aloader import DataLoader, Loader, StateError, TokenBatches, WorkerError, mix
from aloader.datasets.protocol import Out
from aloader.order.permutation import Permutation
from tests.datasets.test_dataset import Stored
from tests.resuming import assert_resumes, plain, with_draw
from tests.support import Awaited, Made, lists

APART = 10**13
sources = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=6)


def source(number, size):
    return range(number * APART, number * APART + size)


def mixed(sizes, weights, **options):
    return mix([source(*each) for each in enumerate(sizes)], weights, **options)


def epochs_of(dataset, count):
    loader = Loader(dataset, len(dataset), workers=0)
    return [batch.tolist() for _ in range(count) for batch in loader]


def spread(uses, samples):
    counts = [uses[sample] for sample in samples]
    return max(counts) - min(counts)


@given(sources, st.integers(54, 150))
def test_each_epoch_has_the_proportions_and_uses_each_source_evenly(parts, length):
    sizes, weights = zip(*parts, strict=True)
    uses = Counter()
    for epoch in epochs_of(mixed(sizes, weights, length=length), 4):
        uses.update(epoch)
        counts = Counter(sample // APART for sample in epoch)
        for number, (size, weight) in enumerate(parts):
            assert abs(counts[number] - Fraction(length * weight, sum(weights))) < 1
            assert spread(uses, source(number, size)) <= 1
            assert spread(Counter(epoch), source(number, size)) <= 1


@given(sources, st.integers(54, 300))
def test_without_shuffle_the_sources_are_interleaved(parts, length):
    numbers = np.array(list(mixed(*zip(*parts, strict=True), length=length))) // APART
    for number in range(len(parts)):
        so_far = np.cumsum(numbers == number)
        assert abs(so_far - np.linspace(0, so_far[-1], length + 1)[1:]).max() <= 1.5


def test_decimal_weights_give_their_exact_shares():
    dataset = mixed([5, 5, 5], np.array([0.7, 0.2, 0.1], np.float32), length=1000)
    assert Counter(sample // APART for sample in dataset) == {0: 700, 1: 200, 2: 100}


async def test_a_large_source_is_read_further_in_each_epoch(workers):
    dataset = mixed([5000, 3], [1, 1], length=2000)
    async with Loader(dataset, 1000, shuffle=True, workers=workers) as loader:
        found = [await lists(loader) for _ in range(5)]
    samples = np.ravel(found)
    assert sorted(samples[samples < APART]) == list(range(5000))
    assert sorted(np.ravel(found[0])) == sorted(dataset), "outside a loader, it is epoch 0"


@given(st.integers(2, 30), st.integers(2, 30))
def test_a_mix_within_a_mix_uses_its_sources_evenly_too(inner_length, outer_length):
    inner = mixed([23, 3], [1, 1], length=inner_length)
    uses = Counter()
    for epoch in epochs_of(mix([inner, source(2, 4)], [1, 1], length=outer_length), 8):
        uses.update(epoch)
        assert spread(uses, source(0, 23)) <= 1
        assert spread(uses, source(1, 3)) <= 1


@pytest.mark.parametrize("nested", [False, True])
async def test_async_and_sync_sources_give_what_sync_ones_do(workers, nested):
    async def samples(kind):
        first = mix([kind(7), source(2, 3)], [2, 1]) if nested else kind(7)
        dataset = mix([first, Made(5, lambda index: with_draw(index)[1])], [1, 1])
        async with Loader(dataset, 4, shuffle=True, workers=workers) as loader:
            return [await lists(loader), await lists(loader)]

    assert await samples(Awaited) == await samples(Made)


async def test_a_sync_source_beside_an_async_one_does_not_block_the_loop():
    loop, release = asyncio.get_running_loop(), threading.Event()

    def needs_the_loop(index):
        loop.call_soon_threadsafe(release.set)
        return release.wait(20)

    dataset = mix([Made(1, needs_the_loop), Awaited(1, lambda index: True)], [1, 1])
    async with Loader(dataset, 2, workers=0) as loader:
        assert await lists(loader) == [[True, True]]


async def test_a_sync_sources_stop_iteration_is_an_error():
    dataset = mix([Made(1, lambda index: next(iter(()))), Awaited(1)], [1, 1])
    async with Loader(dataset, 2, workers=0) as loader:
        with pytest.raises((RuntimeError, WorkerError), match="StopIteration"):
            await lists(loader)


@pytest.mark.parametrize("kind", [Made, Awaited])
def test_it_can_be_pickled_after_use(kind):
    dataset = mix([kind(5000), source(1, 4)], [1, 2], length=9)
    assert epochs_of(dataset, 2) == epochs_of(pickle.loads(pickle.dumps(dataset)), 2)


def test_it_resumes():
    dataset = mixed([50, 3], [2, 1], length=10)
    assert_resumes(lambda: Loader(dataset, 3, shuffle=True, transform=with_draw, workers=0))


def test_it_is_a_dataset_for_torch():
    dataset = mixed([5, 3], [1, 1])
    assert plain(list(torch.utils.data.DataLoader(dataset, 8))) == [list(dataset)]


def test_huge_sources_take_no_room():
    dataset = mixed([10**12, 10**11], [1, 3], length=2**63 - 1)
    assert len(pickle.dumps(dataset)) < 2000
    assert dataset[-1] == dataset[2**63 - 2]


def test_a_source_without_weight_is_left_out_even_if_it_is_empty_or_async():
    assert sorted(mix([[], range(4), Awaited(9)], [0, 2, 0])) == [0, 1, 2, 3]
    assert list(mix([range(4)], [1], length=0)) == []


@pytest.mark.parametrize(("index", "error"), [(4, IndexError), (-5, IndexError), (1.0, TypeError)])
def test_a_bad_index_is_an_error(index, error):
    with pytest.raises(error):
        mix([range(4)], [1])[index]


@given(st.integers(1, 5000) | st.integers(1, 2**63 - 1), st.integers(0, 2**64 - 1), st.data())
def test_one_position_is_permuted_as_many_are(length, key, data):
    order, position = Permutation(length, key), data.draw(st.integers(0, length - 1))
    assert [order.at(position)] == order(np.array([position])).tolist()


def test_the_order_is_the_same_in_every_release():
    inner = mix([range(100, 105), range(200, 203)], [1, 1], length=4, seed=1)
    dataset = mix([range(10), inner, range(10**6, 10**9)], [0.5, 0.3, 0.2], length=9, seed=7)
    assert epochs_of(dataset, 2) == [
        [103, 4, 57044471, 8, 200, 2, 713418431, 7, 100],
        [201, 5, 200897429, 1, 101, 0, 603909781, 6, 202],
    ]


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield 0

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([], []), ValueError, "weights"),
        (([[1]], [0]), ValueError, "above zero"),
        (([[1], [2]], [1]), ValueError, "2 datasets but 1 weights"),
        (([[1], []], [1, 1]), ValueError, r"datasets\[1\] has no samples"),
        (([[1], [2]], [1, 1e-3]), ValueError, r"weights\[1\].*none of an epoch's 2"),
        (([[1]], [-1]), ValueError, r"weights\[0\]"),
        (([[1]], [float("nan")]), ValueError, r"weights\[0\]"),
        (([[1]], ["1"]), TypeError, r"weights\[0\]"),
        (([[1]], 1), TypeError, "weights"),
        (({"a": [1]}, [1]), TypeError, "datasets"),
        (([iter([1])], [1]), TypeError, r"datasets\[0\]"),
        (([Streamed()], [1]), TypeError, r"datasets\[0\]"),
        ((["a folder"], [1]), TypeError, r"datasets\[0\]"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        mix(*arguments)


def test_token_batches_are_refused_where_their_lengths_would_not_hold():
    def loader(dataset, lengths):
        return Loader(dataset, batch_sampler=TokenBatches([1] * lengths, 4))

    assert len(loader(mix([range(4), range(2)], [1, 1], length=8), 8)) == 2
    with pytest.raises(ValueError, match="other samples in each epoch"):
        loader(mix([range(9), range(2)], [1, 1], length=8), 8)
    with pytest.raises(ValueError, match="for 7 samples, but there are 8"):
        loader(range(8), 7)


async def test_an_async_source_is_seen_behind_torchs_wrappers():
    from torch.utils.data import ConcatDataset, Subset

    sources = [Subset(Awaited(9), [7, 8]), ConcatDataset([Awaited(1), Made(1, lambda _: 5)])]
    async with Loader(mix(sources, [1, 1]), 4, workers=0) as loader:
        assert [sorted(batch) async for batch in loader] == [[0, 5, 7, 8]]


@given(sources, st.integers(54, 150), st.integers(0, 5))
def test_sources_in_blocks_are_used_evenly_and_a_batch_equals_its_samples(parts, length, window):
    stored = [Stored(n * APART, size, 3, window or None) for n, (size, _) in enumerate(parts)]
    dataset = mix([mix(stored, [weight for _, weight in parts], length=length)], [1], length=70)
    assert list(dataset.read_batch(np.arange(70), Out(range(70)))) == list(dataset)
    loader, uses = Loader(dataset, 35, shuffle=True, workers=0), Counter()
    for _ in range(4):
        uses.update(x for batch in loader for x in batch["x"].tolist())
        assert all(spread(uses, source(n, len(each))) <= 1 for n, each in enumerate(stored))


@pytest.mark.parametrize("count", [8, 200])
def test_scattered_indices_of_a_huge_mix_are_read_together_as_singly(count):
    dataset = mix([Stored(0, 100, 10**10), [{"x": -1}] * 5000], [1, 3], length=2**63 - 1)
    indices = np.random.default_rng(0).integers(0, len(dataset), count)
    assert list(dataset.read_batch(indices, Out(range(count)))) == [dataset[i] for i in indices]


def test_a_run_goes_on_under_new_weights_with_each_source_where_it_was():
    def loader(weights, length):
        every = [Stored(0, 10, 10), Stored(100, 10, 10, None), Stored(200, 10, 10)]
        return Loader(
            mix(every[: len(weights)], weights, length=length), 10, shuffle=True, workers=0
        )

    state, found = None, []
    for weights, length, epochs in ([3, 1], 40, 2), ([0, 1], 30, 1), ([4, 5, 10], 190, 1):
        with loader(weights, length) as run:
            if state is not None:
                run.load_state_dict(state)
            found += [x for _ in range(epochs) for batch in run for x in batch["x"].tolist()]
            state = run.state_dict()
    assert sorted(found) == list(range(300))
    with pytest.raises(StateError, match=r"datasets\[2\]"):
        loader([1, 1], 10).load_state_dict(state)


def test_it_moves_on_under_a_data_loader_and_resumes_there():
    def loader():
        seeded = torch.Generator().manual_seed(0)
        return DataLoader(mixed([30, 2], [1, 1], length=12), 4, shuffle=True, generator=seeded)

    next(iter(run := loader()))
    assert {x for _ in range(5) for x in torch.cat(list(run)).tolist()} >= set(range(30))
    assert_resumes(loader)
