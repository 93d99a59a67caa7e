"""Drawing by weight, and balancing classes."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies as st

from aloader import Loader, StateError
from tests.order.test_block_order import Stored
from tests.resuming import assert_resumes, with_draw
from tests.support import Made


def epoch(loader):
    return [index for batch in loader for index in batch.tolist()]


@given(st.lists(st.floats(0, 1e6) | st.just(0), min_size=1, max_size=60).filter(any), st.booleans())
def test_each_sample_comes_as_often_as_its_weight_says(weights, in_blocks):
    count = len(weights)
    dataset = Stored([1, count - 1] if count > 1 else [1], window=1) if in_blocks else range(count)
    uses = Counter(epoch(Loader(dataset, 7, weights=weights, workers=0)))
    assert uses.total() == count
    for index, weight in enumerate(weights):
        assert abs(uses[index] - count * (weight / sum(weights))) <= (3 if weight else 0)


def test_light_samples_get_their_turn_over_the_epochs():
    loader = Loader(range(10), 10, weights=[1] * 9 + [91], workers=0)
    uses = Counter(index for _ in range(1000) for index in epoch(loader))
    assert all(60 < uses[index] < 140 for index in range(9))


def test_balance_gives_each_class_the_same_share_in_mixed_batches():
    labels = np.random.default_rng(0).permutation(np.repeat(["a", "b", "c"], [570, 27, 3]))
    rows = [{"label": label} for label in labels.tolist()]
    batches = [batch["label"] for batch in Loader(rows, 60, balance="label", workers=0)]
    assert Counter(itertools.chain(*batches)) == {"a": 200, "b": 200, "c": 200}
    assert all(len(set(batch)) == 3 for batch in batches)


@pytest.mark.parametrize("dataset", [range(24), Stored([4] * 6, window=2)])
def test_ranks_share_the_draws_and_a_resume_on_others_finishes_them(dataset):
    def ranks(count, size):
        options = {"weights": range(24), "workers": 0, "world_size": count}
        return [Loader(dataset, size, rank=rank, **options) for rank in range(count)]

    whole, first = [index for loader in ranks(2, 3) for index in epoch(loader)], ranks(2, 3)
    found = [index for loader in first for index in next(iter(loader)).tolist()]
    for loader in ranks(3, 2):
        loader.load_state_dict(first[0].state_dict())
        found += epoch(loader)
    assert sorted(found) == sorted(whole)
    assert_resumes(lambda: Loader(dataset, 9, weights=range(24), transform=with_draw, workers=0))


def test_weights_change_only_between_epochs():
    saver = Loader(range(4), 2, weights=[1, 2, 3, 4], workers=0)
    others = [Loader(range(4), 2, shuffle=True, weights=each) for each in ([4, 3, 2, 1], None)]
    next(batches := iter(saver))
    for other in others:
        with pytest.raises(StateError, match="weights"):
            other.load_state_dict(saver.state_dict())
    next(batches)
    others[0].load_state_dict(saver.state_dict())
    assert others[0].epoch == 1


def test_a_bad_sample_is_not_replaced_by_one_that_has_no_weight():
    dataset = Made(40, lambda index: index + 0 // index)
    loader = Loader(dataset, 40, weights=[1, 1] + [0] * 38, on_error="replace", workers=0)
    assert set(epoch(loader)) == {1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, "3 samples"),
        ({"weights": [1, -1, 1]}, r"weights\[1\]"),
        ({"weights": [1, 1, np.nan]}, r"weights\[2\]"),
        ({"weights": [0, 0, 0]}, "above zero"),
        ({"weights": list("abc")}, "use balance"),
        ({"weights": "size"}, "no field 'size'"),
        ({"balance": True}, "column's name"),
        ({"balance": [1, None, 2]}, "none missing"),
        ({"weights": [1] * 3, "balance": [1] * 3}, "balance can't be used with weights"),
        ({"weights": [1] * 3, "sampler": [0]}, "weights can't be used with a sampler"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(range(3), **options)
