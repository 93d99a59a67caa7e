"""``on_error`` and ``max_errors``."""

import asyncio

import numpy as np
import pytest

from aloader import CollateError, Loader, Shards, WorkerDied
from aloader.testing import SimulatedDevice
from tests import faults
from tests.resuming import assert_resumes, plain, with_draw
from tests.support import Awaited, Made, assert_whole, outcomes, picture

faults.send_by_value(__name__)
ignore_replacements = pytest.mark.filterwarnings(faults.REPLACEMENTS)


def failing(*bad, make=int, fault=None):
    def read(index):
        if index in bad:
            if fault is not None:
                fault()
            raise ValueError(f"{index} is corrupt")
        return make(index)

    return read


class Many(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class Columns(Made):
    """What it reads is already a batch."""

    def __getitems__(self, indices):
        return {"index": [self.make(index) for index in indices]}


def columns(batch):
    return batch["index"]


INDEXED = {
    "sync": lambda read: (Made(12, read), {}),
    "threads": lambda read: (Made(12, read), {"concurrency": 3}),
    "async": lambda read: (Awaited(12, read), {}),
    "transform": lambda read: (range(12), {"transform": read}),
    "getitems": lambda read: (Many(12, read), {}),
    "getitems and transform": lambda read: (Many(12), {"transform": read}),
    "getitems on threads": lambda read: (Many(12, read), {"concurrency": 2, "transform": int}),
    "columns": lambda read: (Columns(12, read), {"collate": columns}),
}
OTHERS = {
    "sampler": lambda read: (Made(99, read), {"sampler": range(12)}),
    "live": lambda read: (iter(range(12)), {"transform": read}),
    "shards": lambda read: (Shards([range(12)], iter), {"transform": read}),
    "shards on threads": lambda read: (
        Shards([range(12)], iter),
        {"transform": read, "concurrency": 2},
    ),
}
ALL = INDEXED | OTHERS


def run(source, read, **options):
    dataset, own = ALL[source](read)
    with Loader(dataset, 4, **own, **options) as loader:
        return plain(list(loader)), loader.stats()


@pytest.mark.parametrize("source", ALL)
def test_skip_gives_shorter_batches_and_leaves_out_an_empty_one(source, workers, caplog):
    bad = 1, 2, 4, 5, 6, 7
    batches, stats = run(source, failing(*bad), on_error="skip", workers=workers)
    assert batches == [[0, 3], [8, 9, 10, 11]]
    assert (stats.skipped, stats.bad_samples, stats.batches, stats.samples) == (bad, 6, 2, 6)
    assert "ValueError: 1 is corrupt" in stats.errors[0]
    logged = [record.getMessage() for record in caplog.records if record.name == "aloader"]
    assert [line.split(":")[0] for line in logged] == [f"Skipped sample {at}" for at in bad]


@pytest.mark.parametrize("source", INDEXED)
def test_replace_takes_samples_that_the_seed_chooses_for_good(source, workers):
    batches, stats = run(source, failing(1, 4, 5, 6, 7), on_error="replace", workers=workers)
    assert batches == [[0, 11, 2, 3], [8, 10, 2, 3], [8, 9, 10, 11]]
    assert set(stats.skipped) == {1, 4, 5, 6, 7} and stats.samples == 12


@pytest.mark.parametrize("source", OTHERS)
def test_replace_stays_within_the_batch_where_other_samples_may_not_be_its_to_take(source, workers):
    batches, stats = run(source, failing(1, 2, 11), on_error="replace", workers=workers)
    assert batches == [[0, 3, 3, 3], [4, 5, 6, 7], [8, 9, 10, 9]]
    assert stats.skipped == (1, 2, 11)


@ignore_replacements
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("source", ["sync", "async", "getitems", "shards"])
def test_a_sample_that_kills_its_worker_is_treated_as_one_that_raises(source, on_error):
    options = {"on_error": on_error, "workers": 1}
    expected, stats = run(source, failing(5, 6), **options)
    batches, found = run(source, failing(5, 6, fault=faults.exit_quietly), **options)
    assert (batches, found.skipped) == (expected, stats.skipped)
    assert "WorkerDied: sample 5 kills" in found.errors[0]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_large_samples_stay_whole(on_error):
    dataset = Made(12, failing(0, 6, 11, make=picture))
    with Loader(dataset, 4, on_error=on_error, workers=1) as loader:
        batches = list(loader)
    for batch in batches:
        assert_whole(batch)
    assert [len(batch["index"]) for batch in batches] == [4 - (on_error == "skip")] * 3


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_resuming_is_exact(on_error):
    options = {"shuffle": True, "transform": with_draw, "on_error": on_error, "workers": 0}
    assert_resumes(lambda: Loader(Made(12, failing(1, 8)), 3, **options))


@pytest.mark.parametrize("device", [None, SimulatedDevice])
def test_a_batch_that_is_left_out_moves_the_position(workers, device):
    options = {"on_error": "skip", "workers": workers, "device": device and device()}
    with Loader(Made(7, failing(0, 1, 3, 4, 6)), **options) as loader:
        for epoch in range(2):
            assert [loader.state_dict()["offset"] for _ in loader] == [3, 6]
            assert loader.epoch == epoch + 1


async def test_ranks_keep_equal_steps():
    dataset = Made(12, failing(2, 3, 4))
    for rank, expected in enumerate([[[0, 1], [5], [8, 9]], [None, [6, 7], [10, 11]]]):
        async with Loader(
            dataset, 2, on_error="skip", workers=0, rank=rank, world_size=2
        ) as loader:
            found = await outcomes(loader)
        assert [None if type(at) is ValueError else at.tolist() for at in found] == expected
    assert "a step short" in found[0].__notes__[-1]


async def test_ranks_are_also_those_of_the_launch(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    options = {"sampler": [1, 3], "distributed": False, "on_error": "skip", "workers": 0}
    async with Loader(Made(4, failing(1)), **options) as loader:
        assert type((await outcomes(loader))[0]) is ValueError


async def test_max_errors_counts_each_pass_afresh(workers):
    options = {"on_error": "skip", "max_errors": 2, "workers": workers}
    async with Loader(Made(8, failing(0, 2, 6)), 2, **options) as loader:
        for _ in range(2):
            *batches, error = await outcomes(loader)
            assert plain(batches) == [[1], [3], [4, 5]]
            assert (type(error), error.sample_index) == (ValueError, 6)
            assert "max_errors=2" in error.__notes__[-1]


@ignore_replacements
def test_max_errors_bounds_the_search_for_killers():
    dataset = Made(64, lambda index: faults.exit_quietly())
    with Loader(dataset, 64, on_error="skip", max_errors=1, workers=1) as loader:
        with pytest.raises(WorkerDied, match="max_errors=1"):
            list(loader)
        assert loader.stats().restarts == 5


@ignore_replacements
@pytest.mark.parametrize("source", [range(6), Shards([range(6)], iter)], ids=["indexed", "shards"])
def test_a_killer_past_max_errors_is_named_and_costs_only_its_batch(source):
    options = {"transform": failing(3, fault=faults.exit_quietly), "workers": 1}
    with Loader(source, 2, on_error="skip", max_errors=0, **options) as loader:
        first, error, last = asyncio.run(outcomes(loader))
    assert (first.tolist(), error.sample_index, last.tolist()) == ([0, 1], 3, [4, 5])
    assert type(error) is WorkerDied and "max_errors=0" in "".join(error.__notes__)


def test_replace_raises_where_nothing_is_good():
    with (
        Loader(Made(4, failing(0, 1, 2, 3)), on_error="replace", workers=0) as loader,
        pytest.raises(ValueError, match="No good sample"),
    ):
        list(loader)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_readers_error_is_raised_since_the_reader_cannot_go_on(on_error, workers):
    def broken(shard):
        yield from shard[:5]
        raise ConnectionError

    with Loader(Shards([range(10)], broken), 4, on_error=on_error, workers=workers) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1, 2, 3]
        with pytest.raises(ConnectionError, match=r"shard range\(0, 10\)"):
            next(batches)
        state = loader.state_dict()
    with Loader(Shards([range(10)], iter), 4, workers=0) as mended:
        mended.load_state_dict(state)
        assert np.concatenate(list(mended)).tolist() == list(range(4, 10))


def test_an_error_of_the_whole_batch_is_still_raised():
    with (
        Loader(Made(2, np.zeros), 2, on_error="skip", workers=0) as loader,
        pytest.raises(CollateError),
    ):
        list(loader)


@pytest.mark.parametrize("kind", [Made, Many, Awaited])
def test_ctrl_c_is_not_a_bad_sample(kind):
    presses = [KeyboardInterrupt()]

    def make(index):
        if index == 1 and presses:
            raise presses.pop()
        return index

    with Loader(kind(2, make), 2, on_error="replace", workers=0) as loader:
        batches = aiter(loader) if kind is Awaited else iter(loader)

        async def take():
            return await anext(batches) if kind is Awaited else next(batches)

        with pytest.raises(KeyboardInterrupt):
            asyncio.run(take())
        assert asyncio.run(take()).tolist() == [0, 1]


@pytest.mark.parametrize("options", [{"on_error": "ignore"}, {"max_errors": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Loader(range(4), **options)
