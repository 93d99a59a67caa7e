"""What a loader delivers, for each way of running samples and of looping."""

import asyncio
import collections
import functools
import os
import random
import sys
import threading
import time

import numpy as np
import pytest

import aloader
from aloader import Loader
from tests import resources
from tests.optional import torch, with_torch
from tests.scripts import run_script
from tests.support import Awaited, Made, assert_whole, collect, lists, picture, soon

MODES = [
    pytest.param(kind, {"workers": workers, "concurrency": concurrency}, id=f"{name}-{workers}")
    for name, kind, concurrency in [
        ("sync", Made, None),
        ("threads", Made, 3),
        ("async", Awaited, None),
    ]
    for workers in (0, 2)
]
every_mode = pytest.mark.parametrize(("kind", "mode"), MODES)


@every_mode
@pytest.mark.both_loops
async def test_batches_come_whole_and_in_order(kind, mode):
    async with Loader(kind(23, picture), 4, **mode) as loader:
        batches = await collect(loader)
    assert len(loader) == len(batches) == 6
    assert np.concatenate([batch["index"] for batch in batches]).tolist() == list(range(23))
    for batch in batches:
        assert_whole(batch)
        assert batch["image"].flags.writeable and batch["index"].flags.writeable


@every_mode
def test_sync_for_gives_the_same_batches(kind, mode):
    with Loader(kind(7), 3, **mode) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2], [3, 4, 5], [6]]


@every_mode
@pytest.mark.both_loops
async def test_sync_for_works_inside_a_running_loop_and_beside_async_for(kind, mode):
    with Loader(kind(4), 2, **mode) as loader:
        for _ in range(2):
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
            assert await lists(loader) == [[0, 1], [2, 3]]
        assert loader.epoch == 4


@pytest.mark.both_loops
async def test_a_bare_async_for_cleans_up(workers):
    before = resources.held()
    assert await lists(Loader(range(5), 2, workers=workers)) == [[0, 1], [2, 3], [4]]
    async for _ in Loader(range(500), 2, workers=workers):
        break
    await soon(lambda: resources.held() <= before)


async def test_drop_last_and_empty_datasets(workers):
    for length, expected in [(5, [[0, 1], [2, 3]]), (1, []), (0, [])]:
        async with Loader(range(length), 2, drop_last=True, workers=workers) as loader:
            assert await lists(loader) == expected
            assert (len(loader), loader.epoch) == (len(expected), 1)


async def test_without_a_batch_size_each_sample_is_a_batch(workers):
    async with Loader(Made(3, picture), None, workers=workers) as loader:
        batches = await collect(loader)
    assert [(b["image"].shape, b["index"]) for b in batches] == [((200, 100), i) for i in range(3)]
    async with Loader(range(3), None, collate=str, workers=workers) as loader:
        assert await collect(loader) == ["0", "1", "2"]


@every_mode
@pytest.mark.parametrize("style", ["sync", "async", "partial", "object"])
async def test_transforms_of_every_style(kind, mode, style):
    async def add(number, sample):
        return sample + number

    async def add_ten(sample):
        return await add(10, sample)

    class AddTen:
        async def __call__(self, sample):
            return sample + 10

    transform = {
        "sync": lambda sample: sample + 10,
        "async": add_ten,
        "partial": functools.partial(add, 10),
        "object": AddTen(),
    }[style]
    async with Loader(kind(4), 2, transform=transform, **mode) as loader:
        assert await lists(loader) == [[10, 11], [12, 13]]


async def test_a_custom_collate_may_return_any_object_and_keep_its_samples(workers):
    kept = collections.deque(maxlen=8)

    class Batch:
        def __init__(self, samples):
            kept.extend(samples)
            assert all((s["image"] == s["index"]).all() for s in kept)
            self.fields = aloader.collate(samples)

    async with Loader(Made(40, picture), 2, collate=Batch, workers=workers) as loader:
        async for batch in loader:
            assert type(batch) is Batch
            assert_whole(batch.fields)


async def test_padding_in_a_loader(workers):
    dataset = Made(4, lambda i: {"ids": np.ones(9000 * i, np.int32)})
    collate = aloader.pad_collate(-1, lengths=True)
    async with Loader(dataset, 4, collate=collate, workers=workers) as loader:
        ((ids, lengths),) = [batch["ids"] async for batch in loader]
    assert lengths.tolist() == [0, 9000, 18000, 27000]
    assert (ids == np.where(np.arange(27000) < lengths[:, None], 1, -1)).all()


@pytest.mark.torch
async def test_tensors_arrive_as_tensors(workers):
    data = torch.arange(6 * 20000).reshape(6, 20000).to(torch.bfloat16)
    dataset = torch.utils.data.TensorDataset(data, torch.arange(6))
    async with Loader(dataset, 3, workers=workers) as loader:
        batches = await collect(loader)
    assert torch.equal(torch.cat([x for x, _ in batches]), data)
    assert batches[1][0].dtype == torch.bfloat16
    assert batches[1][1].tolist() == [3, 4, 5]


@every_mode
async def test_getitems_is_used_where_present(kind, mode):
    class Many(Made):
        def __getitems__(self, indices):
            return [index * 100 + len(indices) for index in indices]

    class AsyncMany(Made):
        async def __getitems__(self, indices):
            return [index * 100 + len(indices) for index in indices]

    dataset = (Many if kind is Made else AsyncMany)(3)
    async with Loader(dataset, 2, transform=lambda sample: -sample, **mode) as loader:
        assert await lists(loader) == [[-2, -102], [-201]]


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_getitems_may_give_a_custom_collate_anything(workers, concurrency):
    class Whole(Made):
        def __getitems__(self, indices):
            return {"x": np.array(indices)}

    options = {"collate": lambda b: b["x"], "workers": workers, "concurrency": concurrency}
    async with Loader(Whole(5), 3, **options) as loader:
        assert await lists(loader) == [[0, 1, 2], [3, 4]]


def test_draws_do_not_depend_on_workers_or_concurrency():
    def epochs(kind, seed=5, **mode):
        dataset = kind(20, lambda i: (i, aloader.rng().integers(2**40)))
        options = {"transform": lambda s: [*s, aloader.rng().integers(2**40)], **mode}
        with Loader(dataset, 3, shuffle=True, seed=seed, **options) as loader:
            return [[batch.tolist() for batch in loader] for _ in range(2)]

    expected = epochs(Made, workers=0)
    for mode in MODES:
        assert epochs(mode.values[0], **mode.values[1]) == expected
    assert epochs(Made, workers=3, prefetch=1) == expected
    assert epochs(Made, seed=6, workers=0) != expected
    rows = np.concatenate([batch for epoch in expected for batch in epoch])
    assert sorted(rows[:20, 0]) == sorted(rows[20:, 0]) == list(range(20))
    assert rows[:20, 0].tolist() != rows[20:, 0].tolist()
    assert len(set(rows[:, 1:].flat)) == 80


@pytest.mark.parametrize("uses_torch", [False, with_torch(True)])
def test_workers_seed_the_global_generators_for_each_job(uses_torch):
    third = (lambda: torch.rand(()).item()) if uses_torch else (lambda: random.random())

    def draw(_):
        words = next(iter({"a", "b", "c", "d", "e", "f"}))
        return [random.random(), np.random.rand(), third(), ord(words)]

    def epochs(workers):
        with Loader(Made(12, draw), 2, workers=workers) as loader:
            return np.concatenate([*loader, *loader])

    draws = epochs(1)
    assert (draws == epochs(2)).all()
    assert len(set(draws[:, :3].flat)) == 72


async def test_the_callers_generators_and_settings_are_left_alone(workers):
    def state():
        numpy = np.random.get_state()[1].tobytes()
        return random.getstate(), numpy, torch and torch.get_rng_state().tolist(), dict(os.environ)

    before = state()
    async with Loader(range(8), 2, shuffle=True, workers=workers) as loader:
        await collect(loader)
    assert state() == before


def test_rng_and_worker_info_outside_a_loader():
    assert aloader.worker_info() is None
    assert aloader.rng().random() != aloader.rng().random()


@every_mode
async def test_worker_init_runs_once_in_each_worker_before_its_samples(kind, mode, gate):
    def initialise(number):
        assert aloader.worker_info().id == number
        aloader.worker_info().dataset.mark = gate.note(number)

    def make(_):
        info = aloader.worker_info()
        return info.id, info.num_workers, info.dataset.mark

    count = mode["workers"] or 1
    async with Loader(kind(8, make), 1, worker_init=initialise, **mode) as loader:
        for _ in range(2):
            async for number, workers, mark in loader:
                assert (number, workers) == (mark, count)
        await soon(lambda: len(gate.notes()) == count)
    assert sorted(gate.notes()) == list(range(count))
    assert aloader.worker_info() is None


@pytest.mark.both_loops
async def test_an_async_worker_init_shares_the_samples_loop(workers):
    async def initialise(_):
        aloader.worker_info().dataset.loop = asyncio.get_running_loop()

    def make(_):
        loop = asyncio.get_running_loop()
        return loop is aloader.worker_info().dataset.loop, type(loop).__module__

    here = type(asyncio.get_running_loop()).__module__
    async with Loader(Awaited(1, make), worker_init=initialise, workers=workers) as loader:
        ((same, module),) = await collect(loader)
    there = "asyncio.windows_events" if sys.platform == "win32" else "uvloop"
    assert same.all() and module == [there if workers else here]


async def test_workers_are_kept_across_epochs():
    async with Loader(range(8), 2, workers=2) as loader:
        await collect(loader)
        await soon(lambda: len(resources.workers()) == 2)
        first = resources.children()
        await collect(loader)
        assert resources.children() == first


async def test_async_samples_overlap_across_batches_up_to_the_concurrency(workers, gate):
    async def make(index):
        gate.note(index)
        await soon(gate.is_open)
        return index

    in_flight = 10 * (workers or 1)
    async with Loader(Awaited(100, make), 3, concurrency=10, workers=workers) as loader:
        reading = asyncio.create_task(lists(loader))
        await soon(lambda: len(gate.notes()) >= in_flight)
        await asyncio.sleep(0.1)
        assert len(gate.notes()) == in_flight
        gate.open()
        assert np.concatenate(await reading).tolist() == list(range(100))


async def test_sync_samples_overlap_on_threads(workers, gate):
    def make(index):
        gate.note(index)
        gate.wait()
        return index

    async with Loader(Made(40, make), 2, concurrency=5, workers=workers) as loader:
        reading = asyncio.create_task(lists(loader))
        await soon(lambda: len(gate.notes()) == 5 * (workers or 1))
        gate.open()
        assert len(await reading) == 20


@pytest.mark.both_loops
async def test_without_workers_sync_code_runs_off_the_loop_and_async_code_on_it():
    here = threading.get_ident()

    def on_loop(sample):
        return [*sample, threading.get_ident() == here]

    def collate(samples):
        return on_loop(samples[0])

    for kind, expected in [(Made, [False, False, False]), (Awaited, [True, False, False])]:
        dataset = kind(1, lambda _: on_loop([]))
        async with Loader(dataset, transform=on_loop, collate=collate, workers=0) as loader:
            assert await collect(loader) == [expected]
            assert not resources.children() and not resources.mappings()


def test_without_workers_sync_for_makes_each_batch_on_demand_in_the_callers_thread():
    made, threads = [], threading.active_count()
    batches = iter(Loader(Made(9, lambda i: made.append(threading.get_ident())), 2, workers=0))
    assert made == []
    next(batches)
    assert made == [threading.get_ident()] * 2
    assert threading.active_count() == threads


async def test_a_slow_batch_does_not_idle_the_other_worker(gate):
    def make(index):
        if index == 0:
            gate.wait()
        return gate.note(index)

    async with Loader(Made(100, make), workers=2) as loader:
        reading = asyncio.create_task(lists(loader))
        # All that may be undelivered, but for the two that the slow worker holds.
        await soon(lambda: len(gate.notes()) == 14)
        await asyncio.sleep(0.1)
        assert len(gate.notes()) == 14
        gate.open()
        assert await reading == [[index] for index in range(100)]


async def test_unordered_batches_come_as_they_finish(gate):
    dataset = Made(30, lambda index: gate.wait() or 0 if index == 0 else index)
    async with Loader(dataset, ordered=False, prefetch=1, workers=2) as loader:
        batches = aiter(loader)
        assert [(await anext(batches)).item() for _ in range(29)] == list(range(1, 30))
        assert loader.epoch == 0
        gate.open()
        assert (await anext(batches)).item() == 0
        assert loader.epoch == 1


async def test_a_slow_consumer_stops_the_workers(gate):
    async with Loader(Made(1000, gate.note), workers=1, prefetch=3) as loader:
        await anext(aiter(loader))
        await soon(lambda: len(gate.notes()) == 4)
        await asyncio.sleep(0.1)
        assert len(gate.notes()) == 4


@pytest.mark.both_loops
async def test_loading_goes_on_while_the_consumer_blocks_the_loop(workers, gate):
    def make(index):
        gate.note(index)
        return "x" * 500_000 * (index + 1)  # Each is larger than a pipe, and than the last slab.

    async with Loader(Made(12, make), workers=workers) as loader:
        taken = 0
        async for (text,) in loader:
            taken += 1
            assert len(text) == 500_000 * taken
            deadline = time.monotonic() + 60
            while len(gate.notes()) < min(12, taken + 2 * (workers or 1)):
                assert time.monotonic() < deadline
                time.sleep(0.001)


@pytest.mark.both_loops
async def test_other_tasks_run_even_when_every_batch_is_ready(gate):
    async with Loader(Made(6, gate.note), prefetch=6, workers=1) as loader:
        batches = aiter(loader)
        await anext(batches)
        await soon(lambda: len(gate.notes()) == 6)
        other = asyncio.create_task(asyncio.sleep(0))
        async for _ in batches:
            time.sleep(0.005)
        assert other.done()


@every_mode
@pytest.mark.both_loops
async def test_cancelling_next_loses_nothing(kind, mode):
    chance, seen, cancelled = random.Random(0), [], 0
    async with Loader(kind(300, picture), 2, **mode) as loader:
        batches = aiter(loader)
        while len(seen) < 300:
            task = asyncio.ensure_future(anext(batches))
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(chance.choice([0, 0, 0.001]))
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                cancelled += 1
            else:
                assert_whole(task.result())
                seen += task.result()["index"].tolist()
    assert seen == list(range(300)) and cancelled > 20


@pytest.mark.both_loops
async def test_several_tasks_can_share_one_iterator(workers):
    async with Loader(range(200), workers=workers) as loader:
        batches = aiter(loader)
        shares = await asyncio.gather(*(lists(batches) for _ in range(4)))
        assert loader.epoch == 1
    assert sorted(batch for share in shares for batch in share) == [[i] for i in range(200)]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dataset": object()}, TypeError),
        ({"dataset": "photos/"}, TypeError),
        ({"batch_size": 0}, ValueError),
        ({"batch_size": 2.0}, TypeError),
        ({"batch_size": True}, TypeError),
        ({"shuffle": "no"}, TypeError),
        ({"seed": -1}, ValueError),
        ({"seed": None}, TypeError),
        ({"drop_last": True, "batch_size": None}, ValueError),
        ({"transform": 3}, TypeError),
        ({"collate": asyncio.sleep}, TypeError),
        ({"collate": aloader.pad_collate}, TypeError),
        ({"workers": -1}, ValueError),
        ({"concurrency": 0}, ValueError),
        ({"prefetch": 0}, ValueError),
        ({"ordered": None}, TypeError),
        ({"worker_init": "x"}, TypeError),
    ],
    ids=lambda value: str(value).partition(" at 0x")[0],  # The same in every process.
)
def test_a_bad_argument_is_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Loader(**{"dataset": range(3), **options})


def test_importing_the_package_is_light_and_so_are_its_workers(tmp_path):
    source = """
        import subprocess
        heavy = {"torch", "PIL", "uvloop", "aiofiles", "filelock", "bracex", "platformdirs"}
        probe = "import aloader, sys; print('numpy' in sys.modules or 'asyncio' in sys.modules)"
        subprocess.run([sys.executable, "-c", probe])

        class Modules:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return str(sorted({*heavy, "asyncio"} & set(sys.modules)))

        print(*aloader.Loader(Modules(), None, workers=1), sorted(heavy & set(sys.modules)))
    """
    assert run_script(tmp_path, source)[0] == "False\n[] []\n"


def test_every_public_name_exists():
    assert all(getattr(aloader, name) for name in aloader.__all__)
    assert set(aloader.__all__) <= set(dir(aloader))
    with pytest.raises(AttributeError):
        aloader.Loadr  # noqa: B018


@pytest.mark.torch
async def test_torchs_wrappers_keep_a_dataset_async_and_its_samples_apart(workers):
    def draw(index):
        return index, aloader.rng().integers(2**40)

    expected = await collect(Loader(Made(6, draw), 3, workers=0))
    for kind in Made, Awaited:
        joined = torch.utils.data.ConcatDataset([kind(4, draw), Made(2, lambda i: draw(i + 4))])
        subset = torch.utils.data.Subset(joined, range(6))
        async with Loader(subset, 3, workers=min(workers, 1)) as loader:
            assert np.array_equal(await collect(loader), expected)


@pytest.mark.torch
async def test_an_empty_container_of_transforms_is_still_called():
    async with Loader(
        range(2), 2, transform=torch.nn.Sequential(), concurrency=2, workers=0
    ) as loader:
        assert await lists(loader) == [[0, 1]]


async def test_one_short_batch_does_not_deepen_prefetching_for_good(gate):
    batches = [[0], *(range(start, start + 64) for start in range(0, 6400, 64))]
    async with Loader(Awaited(6400, gate.note), batch_sampler=batches, workers=0) as loader:
        await anext(aiter(loader))
        await asyncio.sleep(0.2)
    assert len(gate.notes()) <= 5 * 64


async def test_a_collate_may_reuse_its_buffer(workers):
    buffer = np.empty(2, int)
    options = {"collate": lambda samples: np.stack(samples, out=buffer), "workers": workers}
    async with Loader(range(6), 2, **options) as loader:
        assert np.array(await collect(loader)).tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_dict_of_columns_is_refused_but_one_of_samples_is_read():
    with pytest.raises(TypeError, match="gives a column for each name"):
        aloader.Loader({"x": np.arange(2), "y": np.arange(2)})
    assert list(aloader.Loader({0: "a", 1: "b"}, None, workers=0)) == ["a", "b"]
    assert list(aloader.Loader({"x": "a"}, None, sampler=["x"], workers=0)) == ["a"]
