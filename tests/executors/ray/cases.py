"""``RayWorkers`` on a real Ray. ``test_ray`` runs these, in a network namespace of their own."""

import asyncio
import dataclasses
import gc
import json
import os
import signal
import threading
import time
import traceback

import numpy as np
import psutil
import pytest

import aloader
from aloader import Loader, LoaderError, RayWorkers, WorkerDied, WorkerError, WorkerTimeout
from aloader.engine import driver
from aloader.testing import SimulatedDevice
from tests import faults
from tests.executors.ray.isolation import start_ray
from tests.support import Awaited, Gate, Made, assert_whole, collect, eventually, outcomes, picture

faults.send_by_value(__name__)


@pytest.fixture(scope="module")
def cluster():
    ray = start_ray()
    yield ray
    ray.shutdown()


def ours():
    """The actors, and their worker processes."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            words = " ".join(process.cmdline())
        except psutil.Error:
            continue
        if words.startswith("ray::WorkerActor") or "aloader.worker.main" in words:
            found.append(process)
    return found


@pytest.fixture(autouse=True)
def _nothing_is_left(cluster):
    yield
    eventually(lambda: not ours(), lambda: str(ours()))


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


def noisy(index):
    return picture(index) | {"noise": aloader.rng().random(3), "name": f"sample {index}"}


def assert_same(batches, expected):
    assert len(batches) == len(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert batch.keys() == other.keys()
        assert all(np.array_equal(batch[key], other[key]) for key in batch)


def read_shard(shard):
    return (noisy(shard * 100 + number) for number in range(9))


SOURCES = {
    "indexed": lambda: {"dataset": Made(61, noisy), "shuffle": True},
    "async": lambda: {"dataset": Awaited(61, noisy), "shuffle": True},
    "live": lambda: {"dataset": map(picture, range(61)), "transform": dict},
    "shards": lambda: {"dataset": aloader.Shards(range(7), read_shard), "shuffle": True},
}


def kill_my_actor():
    os.kill(os.getppid(), signal.SIGKILL)
    faults.hang()


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
@pytest.mark.parametrize("source", SOURCES)
async def test_the_batches_are_those_of_one_process_though_an_actor_is_killed(source, gate):
    def once(sample):
        if sample["index"] == 4:
            faults.first_times(gate, kill_my_actor)
        return sample

    async with Loader(**SOURCES[source](), batch_size=4, workers=0) as loader:
        expected = await collect(loader)
    options = SOURCES[source]() | {"transform": once}
    async with Loader(**options, batch_size=4, workers=RayWorkers(2)) as loader:
        batches = await collect(loader)
        assert loader.stats().restarts == 1
    assert_same(batches, expected)  # All were kept, and the loader has closed.
    assert all(batch["image"].flags.writeable for batch in batches)


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
def test_tiny_batches_travel_in_bundles_though_an_actor_is_killed(gate):
    def row(index):
        if index == 9000:
            faults.first_times(gate, kill_my_actor)
        return np.full(64, index)

    with Loader(Made(12_000, row), 4, workers=RayWorkers(1)) as loader:
        rows, most = [], 1
        for batch in loader:
            rows.append(batch)
            most = max(most, loader.stats().batches_per_message)
        assert most > 1 and loader.stats().restarts == 1
    assert (np.concatenate(rows) == np.arange(12_000)[:, None]).all()


def test_a_state_passes_between_ray_and_local_workers_and_epochs_share_the_actors():
    def make(workers):
        return Loader(Made(40, noisy), 4, shuffle=True, workers=workers)

    with make(0) as loader:
        expected = [*loader, *loader]
    with make(1) as loader:
        batches = iter(loader)
        got, state = [next(batches) for _ in range(3)], loader.state_dict()
    with make(RayWorkers(1)) as loader:
        loader.load_state_dict(state)
        got += loader
        processes, batches = ours(), iter(loader)
        got += [next(batches) for _ in range(4)]
        state = loader.state_dict()
        assert ours() == processes and len(processes) == 2
    with make(0) as loader:
        loader.load_state_dict(state)
        got += loader
    assert_same(got, expected)


def test_a_slow_consumer_stops_the_workers_and_slabs_are_reused_at_both_ends(gate):
    def slabs_of(process):
        return sum("aloader" in each.path for each in process.memory_maps(grouped=False))

    dataset = Made(1200, lambda index: picture(gate.note(index)))
    with Loader(dataset, 4, workers=RayWorkers(1), prefetch=3) as loader:
        batches = iter(loader)
        next(batches)
        eventually(lambda: len(gate.notes()) == 4 * 4)
        time.sleep(0.5)
        assert len(gate.notes()) == 4 * 4
        for batch in batches:
            assert_whole(batch)
        assert 0 < loader.stats().slabs <= 5
        assert all(0 < slabs_of(process) <= 8 for process in ours())


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
async def test_a_crash_a_stuck_sample_and_an_error_are_explained_as_on_one_machine(monkeypatch):
    class Mine(Exception):
        pass

    def make(index):
        if index == 1:
            raise Mine("no good")
        return {2: faults.crash, 4: faults.hold_the_gil}.get(index, lambda: index)()

    monkeypatch.setattr(driver, "_GRACE", 30)  # Time for the stuck worker to write its stack.
    async with Loader(Made(8, make), 2, workers=RayWorkers(1), timeout=4) as loader:
        raised, crashed, stuck, last = await outcomes(loader)
    assert type(raised) is Mine and raised.sample_index == 1
    assert type(crashed) is WorkerDied and crashed.sample_index == 2
    assert "SIGSEGV" in str(crashed) and "in crash" in str(crashed)
    assert type(stuck) is WorkerTimeout and "in hold_the_gil" in str(stuck)
    assert last.tolist() == [6, 7]


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
def test_an_actor_that_freezes_is_replaced_at_the_timeout(gate):
    def freeze():
        os.kill(os.getppid(), signal.SIGSTOP)

    def make(index):
        faults.first_times(gate, freeze)
        return index

    with Loader(Made(4, make), 2, workers=RayWorkers(1), timeout=1) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_options_arrays_classes_devices_and_traces_cross_over(tmp_path):
    @dataclasses.dataclass
    class Sample:
        row: np.ndarray
        word: str

    table = np.arange(400_000.0).reshape(20, -1)[::-1]
    np.save(tmp_path / "table.npy", table)
    # Not an np.memmap itself, so it must travel: the file may be on this machine alone.
    mapped = np.asarray(np.load(tmp_path / "table.npy", mmap_mode="r"))
    dataset = Made(20, lambda i: Sample(table[i] + mapped[i], os.environ["WORD"]))
    workers = RayWorkers(1, num_cpus=0.5, runtime_env={"env_vars": {"WORD": "far"}})
    trace, began = tmp_path / "trace.json", time.perf_counter()
    with Loader(dataset, 5, workers=workers, device=SimulatedDevice(), trace=trace) as loader:
        batches = list(loader)
    assert {type(batch) for batch in batches} == {Sample} and batches[0].word == ["far"] * 5
    assert np.array_equal(np.concatenate([np.asarray(batch.row) for batch in batches]), 2 * table)
    reads = [event for event in json.loads(trace.read_text()) if event["name"] == "read"]
    assert reads and all(0 < event["ts"] / 1e6 < time.perf_counter() - began for event in reads)


async def test_a_batcher_can_use_them():
    async with aloader.Batcher(
        lambda batch: batch + 1, batch_size=4, transform=lambda x: 2 * x, workers=RayWorkers(1)
    ) as batcher:
        assert await asyncio.gather(*map(batcher.submit, range(9))) == list(range(1, 18, 2))


def test_a_worker_that_cannot_start_is_an_error():
    class Unloadable(Made):
        def __reduce__(self):
            return int, ("not here",)

    loader = Loader(Unloadable(4), workers=RayWorkers(1))
    with loader, pytest.raises(WorkerError, match="can't be unpickled in a worker"):
        list(loader)


def test_an_actor_that_cannot_start_is_an_error_and_not_a_loop(cluster):
    strategies = cluster.util.scheduling_strategies
    nowhere = strategies.NodeAffinitySchedulingStrategy("ab" * 28, soft=False)
    loader = Loader(range(4), workers=RayWorkers(1, scheduling_strategy=nowhere))
    with loader, pytest.raises(WorkerDied, match=r"not schedulable.*after 3 tries"):
        list(loader)


@pytest.mark.parametrize("cpus", [1, 1000], ids=["starting", "never placed"])
async def test_closing_does_not_wait_for_an_actor_to_start(cpus):
    async with Loader(range(4), workers=RayWorkers(2, num_cpus=cpus)) as loader:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(collect(loader), 0.05)


@pytest.mark.filterwarnings(faults.REPLACEMENTS)
def test_nothing_calls_or_frees_a_thing_of_rays_while_a_shutdown_could_begin(
    cluster, gate, monkeypatch
):
    internals, guarded, unguarded = cluster._private.worker, [], []

    def core_worker(worker):
        thread = threading.current_thread()
        if thread.name == "aloader-engine" or thread is threading.main_thread():
            held = internals._connect_or_shutdown_lock._is_owned()
            (guarded if held else unguarded).append("".join(traceback.format_stack(limit=5)))
        return vars(worker)["core_worker"]

    def make(index):
        if index == 4:
            faults.first_times(gate, kill_my_actor)
        return picture(index)

    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(internals.Worker, "core_worker", property(core_worker), raising=False)
        with Loader(Made(40, make), 4, workers=RayWorkers(1)) as loader:
            assert len(list(loader)) == 10 and loader.stats().restarts == 1
        loader = Loader(range(4), workers=RayWorkers(1, num_cpus=1000))
        with loader, pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(collect(loader), 0.5))
        del loader
        gc.collect()
    assert guarded and not unguarded, "\n".join(set(unguarded))


@pytest.mark.filterwarnings("error:aloader's worker")
def test_shutting_ray_down_under_a_loader_is_an_error_and_starts_no_other(cluster, monkeypatch):
    """It comes last."""

    def delete_slowly(worker, name):
        if name == "core_worker":  # It has stopped, so to use it now ends this process.
            time.sleep(2)
        object.__delattr__(worker, name)

    monkeypatch.setattr(cluster._private.worker.Worker, "__delattr__", delete_slowly)
    with Loader(range(1000), workers=RayWorkers(1)) as loader:
        batches = iter(loader)
        next(batches)
        cluster.shutdown()
        with pytest.raises(LoaderError, match="Ray was shut down"):
            list(batches)
    loader = Loader(range(4), workers=RayWorkers(1))
    with loader, pytest.raises(LoaderError, match=r"call ray\.init"):
        list(loader)
    assert not cluster.is_initialized()
