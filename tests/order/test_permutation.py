"""The shuffle is a permutation, is well mixed, and never changes."""

import collections
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

import aloader
from aloader.order.permutation import Permutation, derive_key
from tests.support import Made


def order(length, seed, epoch=0, stop=None):
    return Permutation(length, derive_key(seed, epoch))(np.arange(stop or length))


def assert_uniform(counts):
    """Chi-squared is within five standard deviations of its mean, on either side."""
    counts = np.ravel(counts)
    chi = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(chi - (counts.size - 1)) < 5 * math.sqrt(2 * (counts.size - 1))


@given(st.integers(0, 20_000), st.integers(0, 2**64 - 1))
def test_every_index_comes_once(length, seed):
    assert (np.sort(order(length, seed)) == np.arange(length)).all()


@given(st.integers(10**4, 2**63 - 1), st.integers(0, 9))
def test_huge_ranges_stay_in_range_and_distinct(length, seed):
    positions = np.concatenate([np.arange(500), length - 1 - np.arange(500)])
    indices = Permutation(length, seed)(positions)
    assert len(set(indices)) == 1000 and 0 <= indices.min() <= indices.max() < length


@pytest.mark.parametrize("length", [2, 3, 4, 5])
@pytest.mark.parametrize("varying", ["seed", "epoch"])
def test_all_orders_of_a_tiny_range_are_equally_likely(length, varying):
    counts = collections.Counter(
        tuple(order(length, **{"seed": 0, varying: number})) for number in range(6000)
    )
    assert len(counts) == math.factorial(length)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [97, 4096, 4097, 4099, 65 * 65 + 1, 2**16 + 1, 10**12 + 39])
def test_positions_neighbours_and_epochs_are_unrelated_to_indices(length):
    count = min(length, 4000)
    runs = np.array([order(length, 1, epoch, count) for epoch in range(400)])
    bins = 97 if length == 97 else 16
    assert_uniform(np.bincount(runs[:, :4].ravel() * bins // length, minlength=bins))
    for gap in 1, 2, 64, 65:
        # The distance from one index to a later one is uniform over 1 to length - 1.
        distances = (runs[:, gap:] - runs[:, :-gap]) % length - 1
        assert_uniform(np.bincount(distances.ravel() * 16 // (length - 1), minlength=16))
    assert abs(np.corrcoef(runs[:-1].ravel(), runs[1:].ravel())[0, 1]) < 5 / math.sqrt(runs.size)
    positions = np.broadcast_to(np.arange(count), runs.shape)
    assert abs(np.corrcoef(positions.ravel(), runs.ravel())[0, 1]) < 5 / math.sqrt(runs.size)


# Order format 1. Saved states depend on these values: they must never change.
@pytest.mark.parametrize(
    ("length", "seed", "epoch", "first"),
    [
        (10, 0, 0, [1, 8, 9, 3, 6, 5]),
        (10, 0, 1, [1, 0, 7, 8, 5, 4]),
        (4096, 1, 0, [1251, 381, 2858, 3348, 1932, 4010]),
        (4097, 1, 0, [2569, 2546, 1908, 3509, 1941, 2190]),
        (1281167, 42, 89, [327264, 378500, 1151838, 1239262, 708216, 355171]),
        (
            1000000000000,
            18446744073709551615,
            3,
            [141349012368, 726870498136, 402301075926, 190735529545, 74861045548, 529741963878],
        ),
    ],
)
def test_the_order_for_a_seed_is_fixed(length, seed, epoch, first):
    loader = aloader.Loader(range(length), 6, shuffle=True, seed=seed, workers=0)
    loader.set_epoch(epoch)
    assert next(iter(loader)).tolist() == first


def test_the_random_bits_for_a_seed_are_fixed():
    dataset = Made(2, lambda _: aloader.rng().bit_generator.random_raw() >> 1)
    assert next(iter(aloader.Loader(dataset, 2, seed=3, workers=0))).tolist() == [
        2317265339454785016,
        3592508988576866919,
    ]
