"""The order of datasets that are stored in blocks."""

import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

from aloader import Loader, StateError
from aloader.datasets.protocol import Blocks, Indexed, default_window
from tests.resuming import assert_resumes, with_draw


class Stored(Indexed):
    def __init__(self, sizes, window=4):
        self._blocks = Blocks(np.cumsum(sizes, dtype=np.int64), window)
        self.announced = []

    def __len__(self):
        return int(self._blocks.ends[-1])

    def __getitem__(self, index):
        return index

    def blocks(self):
        return self._blocks

    def read_ahead(self, numbers):
        self.announced.append(numbers)

    def block_of(self, indices):
        return self._blocks.ends.searchsorted(indices, "right").tolist()


def ranks_of(dataset, size, world_size, state=None, **options):
    options = {"shuffle": True, "workers": 0, "world_size": world_size, **options}
    loaders = [Loader(dataset, size, rank=rank, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


topologies = st.tuples(st.integers(1, 7), st.integers(1, 5))
layouts = st.builds(Stored, st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 5))


@given(layouts, topologies, topologies, st.integers(0, 6))
def test_any_topology_finishes_an_epoch_exactly(dataset, before, after, steps):
    loaders = ranks_of(dataset, *before, even=False)
    steps = min(steps, max(0, len(loaders[-1]) - 2))
    seen = [index for loader in loaders for index in flat(itertools.islice(loader, steps))]
    for loader in ranks_of(dataset, *after, loaders[0].state_dict(), even=False):
        seen += flat(loader)
    assert sorted(seen) == list(range(len(dataset)))


@given(layouts, topologies)
def test_a_rank_stays_within_a_window_and_shares_only_the_blocks_at_the_seams(dataset, topology):
    touched = 0
    for loader in ranks_of(dataset, *topology, even=False):
        blocks = dataset.block_of(flat(loader))
        touched += len(set(blocks))
        for at in range(len(blocks)):
            assert len(set(blocks[: at + 1]) & set(blocks[at:])) <= dataset._blocks.window
    assert touched <= len(dataset._blocks.ends) + topology[1] - 1


def test_batches_mix_the_blocks_of_a_window_and_epochs_differ():
    dataset = Stored([5000] * 16)
    (loader,) = ranks_of(dataset, 64, 1)
    first, second = list(loader), list(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(80000))
    assert min(len(set(dataset.block_of(batch))) for batch in first) == 4
    assert set(dataset.block_of(first[0])) != set(dataset.block_of(second[0]))


def test_it_resumes():
    dataset = Stored([3, 1, 4, 1, 5, 9], 2)
    assert_resumes(lambda: ranks_of(dataset, 2, 2, transform=with_draw)[1])


@pytest.mark.parametrize(("before", "after"), [(None, 2), (2, None), (2, 3)])
def test_an_epoch_keeps_its_order_when_the_data_moves(before, after):
    (whole,), (old,) = (ranks_of(Stored([5] * 8, before), 4, 1) for _ in range(2))
    seen = flat(itertools.islice(old, 3))
    (new,) = ranks_of(Stored([5] * 8, after), 4, 1, old.state_dict())
    assert seen + flat(new) == flat(whole)
    (fresh,) = ranks_of(Stored([5] * 8, after), 4, 1)
    fresh.set_epoch(1)
    assert flat(new) == flat(fresh)


@pytest.mark.parametrize("other", [Stored([4] * 10), range(40)])
def test_other_blocks_are_refused_within_an_epoch_only(other):
    (loader,) = ranks_of(Stored([5] * 8), 4, 1)
    batches = iter(loader)
    next(batches)
    with pytest.raises(StateError, match="storage blocks"):
        ranks_of(other, 4, 1, loader.state_dict())
    list(batches)
    assert ranks_of(other, 4, 1, loader.state_dict())[0].epoch == 1


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_every_block_is_announced_before_it_is_needed(shuffle, concurrency):
    dataset = Stored([10] * 12, 2)
    (loader,) = ranks_of(dataset, 5, 1, shuffle=shuffle, concurrency=concurrency)
    with loader:
        needed = list(dict.fromkeys(dataset.block_of(flat(loader))))
    assert len(set(dataset.announced)) == len(dataset.announced)
    assert max(map(len, dataset.announced)) <= 4
    assert set(needed[:3]) <= set(dataset.announced[0])
    assert set(itertools.chain(*dataset.announced)) == set(needed)


def test_a_wrapper_of_another_length_gets_the_plain_order():
    class Half(Stored):
        def __len__(self):
            return 20

    assert flat(ranks_of(Half([5] * 8), 4, 1)[0]) == flat(ranks_of(range(20), 4, 1)[0])


def test_the_order_and_the_state_never_change():
    dataset = Stored([3, 1, 4, 1, 5, 9, 2, 6], 2)
    assert [flat(loader) for loader in ranks_of(dataset, 3, 2, seed=7)] == [
        [3, 28, 0, 29, 27, 26, 30, 2, 25, 1, 4, 5, 7, 24, 6, 23],
        [8, 10, 14, 15, 9, 16, 19, 21, 17, 12, 11, 13, 18, 22, 20, 23],
    ]
    state = {
        "version": 1,
        "kind": "indexed",
        "seed": 7,
        "epoch": 0,
        "offset": 12,
        "length": 31,
        "shuffle": True,
        "blocks": {"window": 2, "batch_size": 3, "world_size": 2, "checksum": 3503380331},
        "checksum": 3010346768,
    }
    assert flat(ranks_of(dataset, 4, 1, state)[0]) == [
        30,
        2,
        25,
        19,
        21,
        17,
        1,
        4,
        5,
        12,
        11,
        13,
        7,
        24,
        6,
        18,
        22,
        20,
        23,
    ]
    sizes = [(1, 0), (64, 1 << 20), (64, 1 << 36), (1000, 1 << 33), (10**5, 1 << 30)]
    assert [default_window(*size) for size in sizes] == [8, 8, 4, 31, 128]
