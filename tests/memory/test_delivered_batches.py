"""Delivered batches never change, and memory stays bounded."""

import asyncio
import gc
import os

import numpy as np
import psutil
import pytest

import aloader
from aloader import Loader
from aloader.memory import segments
from tests import resources
from tests.optional import torch, with_torch
from tests.scripts import run_script
from tests.support import Awaited, Made, assert_whole, collect, eventually, picture, soon

MEMFD = resources.IS_LINUX


@pytest.fixture(params=[pytest.param("memfd", marks=pytest.mark.linux), "named"])
def segment_kind(request, monkeypatch):
    if request.param == "named":  # On Linux, as where a worker isn't allowed to look at its parent.
        monkeypatch.setattr(segments, "probe_for", lambda _: "/proc/0/fd/0#0" if MEMFD else None)
    return request.param


def is_in_a_slab(array):
    ranges = [[int(a, 16) for a in where.split("-")] for where in resources.mappings()]
    return any(start <= array.ctypes.data < stop for start, stop in ranges)


async def test_large_fields_are_views_of_reused_slabs_and_small_ones_are_copies(segment_kind):
    addresses, labels = set(), []
    async with Loader(Made(400, picture), 2, workers=2, prefetch=2) as loader:
        async for batch in loader:
            assert_whole(batch)
            assert is_in_a_slab(batch["image"]) and not is_in_a_slab(batch["index"])
            addresses.add(batch["image"].ctypes.data)
            labels.append(batch["index"])
        if MEMFD:
            with open("/proc/self/maps") as maps:
                assert ("/dev/shm/aloader" in maps.read()) == (segment_kind == "named")
    assert len(addresses) <= 24


@pytest.mark.parametrize("wrap", [np.asarray, with_torch(lambda array: torch.as_tensor(array))])
async def test_a_kept_slice_outlives_the_loader(segment_kind, wrap):
    async with Loader(Made(100, picture), 2, workers=2) as loader:
        kept = [
            [batch["image"][1, 5:7], memoryview(batch["image"][1]), wrap(batch["image"])]
            async for batch in loader
            if batch["index"][0] == 10
        ]
    del loader
    gc.collect()
    assert len(resources.mappings()) == 1
    row, view, tensor = kept.pop()
    assert (row == 11).all() and (np.asarray(view) == 11).all() and (tensor[0] == 10).all()
    row[:] = -1
    assert tensor[1, 5, 0] == -1


def test_keeping_3000_batches_takes_no_descriptor_or_mapping_each(tmp_path, loop_module):
    source = """
        from tests import resources
        if sys.platform != "win32":
            import resource
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        async def main():
            async with aloader.Loader(Made(3000, picture), workers=2, prefetch=2) as loader:
                kept = await collect(loader)
                assert len(resources.mappings()) <= 40 and len(resources.descriptors()) <= 64
            for index, batch in enumerate(kept):
                assert batch["index"] == index and batch["image"].flags.writeable
                assert_whole(batch)
            print(len(kept))

        run(main())
    """
    assert run_script(tmp_path, source, loop_module)[0] == "3000\n"


@pytest.mark.posix
def test_hundreds_of_jobs_in_flight_fit_in_256_descriptors(tmp_path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        async def make(index):
            await asyncio.sleep(0.05)
            return picture(index)

        for batch in aloader.Loader(Awaited(2000, make), concurrency=300, workers=2):
            assert_whole(batch)
    """
    run_script(tmp_path, source)


@pytest.mark.linux
def test_38_mb_batches_work_with_a_64_mb_dev_shm(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    source = """
        assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize == 64 << 20
        dataset = Made(512, lambda i: np.full((3, 224, 224), i, np.float32))
        print([int(b[-1].max()) for b in aloader.Loader(dataset, 64, workers=2)])
    """
    out, _ = run_script(tmp_path, source, prefix=prefix)
    assert out.startswith(str(list(range(63, 512, 64))))


async def test_batches_that_grow_and_shrink_keep_the_pool_bounded(segment_kind):
    sizes = [2**power * 1000 for power in range(11)] * 3 + [1000] * 600
    dataset = Made(2 * len(sizes), lambda i: np.full(sizes[i // 2], i, np.int64))
    async with Loader(dataset, 2, workers=1, prefetch=2) as loader:
        step = 0
        async for batch in loader:
            assert batch.shape == (2, sizes[step])
            assert (batch == [[2 * step], [2 * step + 1]]).all()
            step += 1
            assert step > 40 or len(resources.mappings()) <= 8
        (worker,) = resources.workers()
        for pid in os.getpid(), worker.pid:
            assert sum(resources.mappings(pid).values()) < 8 << 20


ARRAYS = {
    "empty": lambda n: np.empty((0, n)),
    "strided": lambda n: np.arange(4 * n).reshape(n, 4)[::-1, ::2],
    "fortran": lambda n: np.arange(2.0 * n).reshape(2, n).T,
    "big-endian": lambda n: np.arange(n, dtype=">i4"),
    "string": lambda n: np.arange(n).astype("U7"),
    "datetime": lambda n: np.arange(n).astype("M8[ms]"),
    "structured": lambda n: np.array([(i % 256, (1, i)) for i in range(n)], "u1,2f8"),
    "object": lambda n: np.array([{"n": i} for i in range(n)]),
    "read-only": lambda n: np.broadcast_to(np.float16(3), (n, 2)),
}


@pytest.mark.parametrize("batch_size", [None, 3])
async def test_arrays_of_every_layout_and_dtype_arrive_unchanged(workers, batch_size):
    sample = {(name, n): make(n) for name, make in ARRAYS.items() for n in (2, 500, 20000)}
    async with Loader([sample] * 3, batch_size, workers=workers) as loader:
        batch = await anext(aiter(loader))
    for key, array in sample.items():
        row = batch[key] if batch_size is None else batch[key][2]
        assert row.dtype == array.dtype and np.array_equal(row, array), key
        assert row.flags.writeable and not np.shares_memory(row, array)


@pytest.mark.parametrize("holder", ["array", with_torch("tensor"), "views"])
def test_a_large_dataset_is_copied_once_for_all_workers(holder, gate):
    size = 256 << 20
    data = np.ones((256, size // 256), np.uint8)
    held = {"array": data, "views": [*data, data[::-1]]}.get(holder)
    if holder == "tensor":
        held = torch.from_numpy(data)

    with Loader(range(1) if holder != "tensor" else torch.ones(1), workers=1) as loader:
        list(loader)
        (imports,) = (resources.private_bytes(worker.pid) for worker in resources.workers())

    def read_everything(number):
        gate.note(sum(int(row.max()) for row in held))

    with Loader(range(1), worker_init=read_everything, workers=3) as loader:
        list(loader)
        eventually(lambda: len(gate.notes()) == 3)
        assert gate.notes() == [len(held)] * 3
        for worker in resources.workers():
            (shared,) = resources.mappings(worker.pid).values()
            assert size <= shared < size * 1.01
            assert resources.private_bytes(worker.pid) - imports < size / 4
    assert psutil.Process().children() == []


def test_a_workers_writes_to_the_dataset_are_its_own_and_views_stay_views():
    data = np.zeros(100_000)
    view = data[50_000:]

    def make(index):
        data[-1] += 1
        return aloader.worker_info().id, view[-1]

    with Loader(Made(2000, make), workers=2) as loader:
        seen = np.array(list(loader))[:, :, 0]
    for worker in 0, 1:
        counts = seen[seen[:, 0] == worker, 1]
        # The jobs that a bundle had no time for are run after later ones.
        assert sorted(counts) == list(range(1, len(counts) + 1))
    assert data[-1] == 0


@pytest.mark.parametrize("mode", ["r", "r+", "c", pytest.param("deleted", marks=pytest.mark.posix)])
async def test_a_memmap_is_opened_again_by_path_where_that_gives_the_same_data(tmp_path, mode):
    np.save(tmp_path / "data.npy", np.arange(2_000_000).reshape(1000, -1))
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r" if mode == "deleted" else mode)
    if mode == "c":
        mapped[999, 4] = -1
    if mode == "deleted":
        os.unlink(tmp_path / "data.npy")
    part, plain = mapped[::-3, 4:], np.asarray(mapped)[7:]
    async with Loader(Made(4, lambda i: (part[i, :3], plain[i, :3])), 4, workers=1) as loader:
        ((from_part, from_plain),) = await collect(loader)
        copied = sum(resources.mappings(resources.workers()[0].pid).values())
    assert (from_part == part[:4, :3]).all() and (from_plain == plain[:4, :3]).all()
    assert (copied < 1 << 20) == (mode in ("r", "r+"))


@pytest.mark.parametrize("kind", [Made, Awaited])
async def test_100_short_epochs_hold_nothing_more_than_10(workers, kind):
    async with Loader(kind(12, picture), 2, workers=workers, concurrency=2) as loader:
        counts = []
        for epoch in range(100):
            async for batch in loader:
                assert_whole(batch)
                if epoch % 2:
                    break
            if epoch == 0:
                await soon(lambda: len(resources.workers()) == workers)
            held = [item.split()[0] for item in resources.held()]
            counts.append([held.count(name) for name in ("process", "thread", "descriptor")])
            assert len(resources.mappings()) <= 20
            assert len(asyncio.all_tasks()) <= 8
    assert counts[10][:2] == counts[-1][:2] and counts[-1][2] <= counts[10][2] + 16


@pytest.mark.parametrize(
    "holder", ["untouched copy-on-write", *map(with_torch, ["tensor", "loaded tensor"])]
)
@pytest.mark.linux
async def test_other_mapped_files_are_not_copied_either(tmp_path, holder):
    data = np.arange(2_000_000).reshape(1000, -1)
    np.save(tmp_path / "data.npy", data)
    if holder == "loaded tensor":
        torch.save(torch.from_numpy(data), tmp_path / "data.pt")
    mapped = {
        "untouched copy-on-write": lambda: np.load(tmp_path / "data.npy", mmap_mode="c"),
        "tensor": lambda: torch.from_numpy(np.load(tmp_path / "data.npy", mmap_mode="r+")),
        "loaded tensor": lambda: torch.load(tmp_path / "data.pt", mmap=True),
    }[holder]()[3:]
    async with Loader(Made(1, lambda _: mapped[-1, -3:].tolist()), None, workers=1) as loader:
        assert await collect(loader) == [data[-1, -3:].tolist()]
        assert sum(resources.mappings(resources.workers()[0].pid).values()) < 1 << 20


async def test_closing_frees_the_batches_that_were_made_ahead(gate):
    async with Loader(Made(99, lambda i: picture(gate.note(i))), workers=1) as loader:
        batches = aiter(loader)
        await anext(batches)
        await asyncio.to_thread(eventually, lambda: len(gate.notes()) == 3)
    assert not resources.mappings()
