"""A worker that dies costs nothing, and a sample that keeps killing workers is named."""

import asyncio
import os
import random
import signal

import numpy as np
import pytest

import aloader
from aloader import Loader, Shards, StateError, WorkerDied
from aloader.engine.recovery import MAX_SUSPECTS
from tests import faults, resources
from tests.faults import first_times
from tests.resuming import plain
from tests.support import Awaited, Made, collect, lists, outcomes, picture, soon

faults.send_by_value(__name__)
ignore_replacements = pytest.mark.filterwarnings(faults.REPLACEMENTS)


def drawn(index):
    return picture(index) | {"own": aloader.rng().random()}


def read_shard(shard):
    for index in aloader.rng().permutation(shard):
        yield drawn(int(index))


async def read_shard_async(shard):
    for sample in read_shard(shard):
        yield sample


class Many(Made):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


def with_global_draws(index):
    return drawn(index) | {"global": (random.random(), np.random.random())}


SPANS = [range(start, start + 10) for start in range(0, 40, 10)]
SOURCES = {
    "indexed": lambda: (Made(40, with_global_draws), {"shuffle": True}),
    "getitems": lambda: (Many(40, with_global_draws), {}),
    "async": lambda: (Awaited(40, drawn), {"concurrency": 7}),
    "threads": lambda: (Made(40, drawn), {"concurrency": 3}),
    "live": lambda: (map(picture, range(40)), {}),
    "shards": lambda: (Shards(SPANS, read_shard, lanes=3), {}),
    "windows": lambda: (Shards(SPANS, read_shard, lanes=2, shuffle_buffer=7), {"shuffle": True}),
    "async shards": lambda: (Shards(SPANS, read_shard_async, lanes=2), {}),
}


def same(batches, others):
    def bytes_of(batch):
        return plain(batch | {"image": [batch["image"].tobytes()]})

    return list(map(bytes_of, batches)) == list(map(bytes_of, others))


@pytest.mark.parametrize("source", SOURCES)
def test_the_batches_are_those_of_an_undisturbed_run(source, gate):
    def deadly(sample):
        if sample["index"] == 17 and gate.is_open():
            first_times(gate, faults.be_killed, 2)
        return sample

    def run():
        dataset, options = SOURCES[source]()
        with Loader(dataset, 3, transform=deadly, workers=2, **options) as loader:
            return list(loader), loader.stats()

    undisturbed, _ = run()
    gate.open()
    with pytest.warns(UserWarning, match="is replaced") as warned:
        batches, stats = run()
    assert same(batches, undisturbed)
    assert (len(warned), stats.restarts, stats.skipped) == (1, 2, ())


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        (faults.exit_quietly, "exited with status 0"),
        (faults.crash, faults.CRASH),
        (faults.hang_up, "closed its pipe"),
        (faults.garble, "makes no sense"),
    ],
)
def test_any_end_of_a_worker_is_one_warning(fault, how, gate):
    dataset = Made(6, lambda index: (index == 3 and first_times(gate, fault)) or index)
    with pytest.warns(UserWarning, match=how) as warned, Loader(dataset, 2, workers=1) as loader:
        assert plain(list(loader)) == [[0, 1], [2, 3], [4, 5]]
    assert len(warned) == 1


async def test_a_warning_that_is_an_error_costs_no_batch(gate):
    dataset = Made(6, lambda index: (index == 3 and first_times(gate, faults.be_killed)) or index)
    async with Loader(dataset, 2, workers=1) as loader:
        found = await outcomes(loader)
    assert [batch.tolist() for batch in found if type(batch) is not UserWarning] == [
        [0, 1],
        [2, 3],
        [4, 5],
    ]
    assert len(found) == 4


@ignore_replacements
async def test_a_worker_killed_between_epochs_costs_nothing():
    async with Loader(range(4), 2, workers=1) as loader:
        await collect(loader)
        (worker,) = resources.workers()
        worker.kill()
        await soon(lambda: loader.stats().restarts)
        assert await lists(loader) == [[0, 1], [2, 3]]


@ignore_replacements
def test_a_crowd_of_jobs_is_run_again_together(gate):
    waiting = []

    async def make(index):
        """The last of the crowd ends the first worker. In the next, they wait for each other."""
        if gate.notes() and index < MAX_SUSPECTS:
            return index
        waiting.append(asyncio.Event())
        if index == 15:
            first_times(gate, faults.exit_quietly)
            for event in waiting:
                event.set()
        await asyncio.wait_for(waiting[-1].wait(), 10)
        return index

    with Loader(Awaited(16, make), 1, workers=1, concurrency=16) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(16))
        assert loader.stats().restarts == 1


@ignore_replacements
def test_a_sample_that_kills_workers_is_found_in_a_crowd():
    async def make(index):
        await asyncio.sleep(0.02 * (index != 12))
        return faults.exit_quietly() if index == 12 else index

    with Loader(Awaited(16, make), 1, workers=1, concurrency=16, on_error="skip") as loader:
        assert np.concatenate(list(loader)).tolist() == [*range(12), 13, 14, 15]
        assert loader.stats().skipped == (12,)


@ignore_replacements
@pytest.mark.posix
def test_a_replacement_keeps_its_own_handlers_of_fatal_signals(gate):
    def make(index):
        first_times(gate, faults.exit_quietly)
        signal.raise_signal(signal.SIGFPE)
        return index

    def handle(number):
        signal.signal(signal.SIGFPE, lambda *_: None)

    with Loader(Made(3, make), 1, workers=1, worker_init=handle) as loader:
        assert plain(list(loader)) == [[0], [1], [2]]
        assert loader.stats().restarts == 1


def sample_seven_crashes(index):
    return faults.crash() if index == 7 else index


async def sample_seven_crashes_among_others(index):
    await asyncio.sleep(0.001 * (index != 7))
    return sample_seven_crashes(index)


@ignore_replacements
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Made(15, sample_seven_crashes), {}),
        (Made(15, sample_seven_crashes), {"concurrency": 4}),
        (Awaited(15, sample_seven_crashes_among_others), {}),
        (Many(15, sample_seven_crashes), {}),
        (Many(15, sample_seven_crashes), {"concurrency": 2}),
        (Shards([range(15)], iter), {"transform": sample_seven_crashes}),
        (
            type("Live", (), {"__iter__": lambda _: iter(range(15))})(),
            {"transform": sample_seven_crashes},
        ),
    ],
    ids=["sync", "threads", "async", "getitems", "getitems on threads", "shards", "live"],
)
def test_a_sample_that_kills_workers_is_named_and_costs_only_its_batch(dataset, options):
    with Loader(dataset, 5, workers=2, **options) as loader:
        first, error, last = asyncio.run(outcomes(loader))
    assert (first.tolist(), last.tolist()) == ([0, 1, 2, 3, 4], [10, 11, 12, 13, 14])
    assert type(error) is WorkerDied and error.sample_index == 7
    for expected in "sample 7 kills", faults.CRASH, "in sample_seven_crashes":
        assert expected in str(error)
    assert "out-of-memory" not in str(error)


@ignore_replacements
@pytest.mark.posix
def test_sigkill_needs_more_proof_and_points_at_memory(gate):
    dataset = Made(2, lambda index: index and first_times(gate, faults.be_killed, 99))
    with Loader(dataset, 2, workers=1) as loader, pytest.raises(WorkerDied) as raised:
        list(loader)
    assert "SIGKILL" in str(raised.value) and "out-of-memory" in str(raised.value)
    assert (raised.value.sample_index, len(gate.notes())) == (1, 4)


@ignore_replacements
def test_a_large_batch_isnt_blamed_for_the_one_after_it():
    dataset = Made(6, lambda index: faults.exit_quietly() if index == 2 else picture(index))
    with Loader(dataset, 2, workers=1) as loader:
        first, error, last = asyncio.run(outcomes(loader))
    assert (first["index"].tolist(), last["index"].tolist()) == ([0, 1], [4, 5])
    assert error.sample_index == 2


@ignore_replacements
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_collate_that_kills_workers_blames_no_sample(on_error):
    def collate(samples):
        return faults.exit_quietly() if 2 in samples else samples

    with Loader(range(6), 2, collate=collate, workers=1, on_error=on_error) as loader:
        first, error, last = asyncio.run(outcomes(loader))
    assert (first, last, error.sample_index) == ([0, 1], [4, 5], None)
    assert type(error) is WorkerDied and "collating samples 2, 3" in str(error)


@ignore_replacements
def test_a_reader_that_kills_workers_ends_the_pass_where_it_can_be_resumed(gate):
    def read(shard):
        for index in shard:
            yield faults.exit_quietly() if index == 5 and not gate.is_open() else index

    with Loader(Shards([range(10)], read), 2, workers=1) as loader:
        *batches, error = asyncio.run(outcomes(loader))
        assert type(error) is WorkerDied and "of lane 0" in str(error)
        gate.open()
        loader.load_state_dict(loader.state_dict())
        assert np.concatenate([*batches, *loader]).tolist() == list(range(10))


@ignore_replacements
@pytest.mark.parametrize("ordered", [True, False])
def test_a_lane_that_has_ended_the_pass_isnt_read_for_the_jobs_behind(gate, ordered):
    def read(shard):
        yield gate.note(1) and faults.exit_quietly()

    with Loader(Shards([0], read), 2, workers=1, prefetch=8, ordered=ordered) as loader:
        (error,) = asyncio.run(outcomes(loader))
    assert type(error) is WorkerDied and len(gate.notes()) == 3


@ignore_replacements
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_lanes_batch_fails_at_its_first_culprit(concurrency):
    def deadly(index):
        return faults.exit_quietly() if index < 8 else index

    options = {"transform": deadly, "workers": 1, "concurrency": concurrency}
    with Loader(Shards([range(12)], iter), 8, **options) as loader:
        error, last = asyncio.run(outcomes(loader))
        assert (error.sample_index, last.tolist()) == (0, [8, 9, 10, 11])
        assert loader.stats().restarts <= 4


@ignore_replacements
@pytest.mark.parametrize("prefetch", [1, 4])
def test_a_stream_that_comes_out_differently_raises(gate, prefetch):
    def read(shard):
        return (os.getpid() * 100 + index for index in shard)

    def deadly(sample):
        return (sample % 100 == 5 and first_times(gate, faults.exit_quietly)) or sample

    options = {"transform": deadly, "workers": 1, "prefetch": prefetch}
    with Loader(Shards([range(20)], read), 2, **options) as loader:
        *batches, error = asyncio.run(outcomes(loader))
    assert (np.concatenate(batches) % 100).tolist() == [0, 1, 2, 3]
    assert type(error) is StateError and "gave other samples" in str(error)


def torch_stream(draw, stateful, reading=int):
    """Each worker's share of 24 numbers, with a tensor from ``draw``."""
    from torch.utils.data import IterableDataset, get_worker_info

    class Stream(IterableDataset):
        done = 0

        def __iter__(self):
            info = get_worker_info()
            for number in range(24)[info.id :: info.num_workers][self.done :]:
                self.done += stateful
                yield reading(number), draw(number)
            self.done = 0

    class Stateful(Stream):
        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    return Stateful() if stateful else Stream()


@pytest.mark.torch
@pytest.mark.parametrize(("stateful", "where"), [(False, "transform"), (True, "reading")])
def test_a_torch_iterable_dataset_gives_the_same_batches_after_a_kill(stateful, where, gate):
    import torch

    def draw(number):
        if stateful:
            return torch.full((3,), number / 7)
        return torch.rand(3) + random.random() + np.random.random()

    def deadly(number, here):
        if number == 13 and here == where and gate.is_open():
            first_times(gate, faults.be_killed)
        return number

    dataset = torch_stream(draw, stateful, lambda number: deadly(number, "reading"))
    options = {"transform": lambda sample: (deadly(sample[0], "transform"), sample[1])}
    with Loader(dataset, 2, workers=2, **options) as loader:
        undisturbed = plain(list(loader))
        gate.open()
        loader.set_epoch(0)
        with pytest.warns(UserWarning, match="is replaced"):
            assert plain(list(loader)) == undisturbed
        assert loader.stats().restarts == 1
    assert sorted(number for numbers, _ in undisturbed for number in numbers) == list(range(24))


@ignore_replacements
@pytest.mark.torch
@pytest.mark.parametrize("stateful", [False, True])
def test_a_torch_iterable_dataset_that_cant_be_replayed_raises(stateful, gate):
    import torch

    def deadly(sample):
        return (sample[0] == 7 and first_times(gate, faults.be_killed)) or sample

    dataset = torch_stream(lambda _: torch.tensor([os.getpid()]), stateful)
    with Loader(dataset, 2, transform=deadly, workers=1) as loader:
        *batches, error = asyncio.run(outcomes(loader))
    assert [numbers.tolist() for numbers, _ in batches] == [[0, 1], [2, 3], [4, 5]]
    assert type(error) is StateError and "lost" in str(error)


@ignore_replacements
def test_deaths_with_no_one_culprit_are_bounded(gate):
    def make(index):
        if index == len(gate.notes()) % 2:
            first_times(gate, faults.exit_quietly, 99)
        return index

    with Loader(Made(2, make), 2, workers=1) as loader:
        (error,) = asyncio.run(outcomes(loader))
    assert type(error) is WorkerDied and "no one" in str(error) and error.sample_index is None
    assert len(gate.notes()) == 10


def test_a_worker_that_dies_once_while_starting_is_started_again(gate):
    def initialise(number):
        first_times(gate, faults.be_killed)

    with (
        pytest.warns(UserWarning, match="is replaced") as warned,
        Loader(range(4), 2, worker_init=initialise, workers=1) as loader,
    ):
        assert plain(list(loader)) == [[0, 1], [2, 3]]
        assert len(warned) == loader.stats().restarts == 1


@pytest.mark.posix
def test_a_worker_that_is_always_killed_while_starting_points_at_memory():
    with (
        Loader(range(4), worker_init=lambda _: faults.be_killed(), workers=1) as loader,
        pytest.raises(WorkerDied, match=r"starting.*out-of-memory"),
    ):
        list(loader)


def test_a_worker_that_cant_start_is_an_error_while_the_others_work(gate):
    def initialise(number):
        if number == 1:
            first_times(gate, lambda: os._exit(3), 99)

    with (
        Loader(range(10**12), worker_init=initialise, workers=2) as loader,
        pytest.raises(WorkerDied, match=r"status 3 while it was starting.*worker_init"),
    ):
        for _ in loader:
            pass
    assert len(gate.notes()) == 3
