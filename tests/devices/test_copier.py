"""What the copier does for every back end, shown on the simulated device."""

import asyncio
import dataclasses
import gc
import threading
import weakref
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import pytest

from aloader import Loader, LoaderError, WorkerError
from aloader.devices import Device, Event, Stream
from aloader.devices.copier import AHEAD
from aloader.executors.processes import ProcessPool
from aloader.memory import pool
from aloader.testing import SimulatedDevice
from tests import resources
from tests.scripts import run_script
from tests.support import (
    Awaited,
    Made,
    assert_whole,
    collect,
    eventually,
    outcomes,
    picture,
    soon,
)


@pytest.fixture
def device():
    with SimulatedDevice() as device:
        yield device


def images(length=1000):
    """One array a batch, so that a copy is a batch."""
    return Made(length, lambda index: np.full((200, 100), index, np.int32))


def numbers(found):
    """Each batch's number, or the type of the error in its place."""
    assert all(isinstance(each, Exception) or (each == each[0, 0]).all() for each in found)
    return [type(each) if isinstance(each, Exception) else each[0, 0] for each in found]


def sync_outcomes(loader):
    found, batches = [], iter(loader)
    while len(found) < 1000:
        try:
            found.append(next(batches))
        except StopIteration:
            break
        except Exception as error:
            found.append(error)
    return found


class Wrapping(Device, Stream, Event):
    """Copies at once, and is its own stream and event."""

    def __init__(self, wrap=np.array):
        self._wrap = wrap

    def open_stream(self):
        return self

    def copy(self, array):
        return self._wrap(array)

    def record(self):
        return self

    def done(self):
        return True

    def wait(self):
        pass

    def close(self):
        pass


@pytest.mark.parametrize("dataset", [Made, Awaited])
async def test_every_batch_arrives_whole_and_in_order_in_each_epoch(device, workers, dataset):
    async with Loader(dataset(41, picture), 2, workers=workers, device=device) as loader:
        batches = await collect(loader) + await collect(loader)
    for batch in batches:
        assert_whole(batch)
    assert np.concatenate([batch["index"] for batch in batches]).tolist() == [*range(41)] * 2
    assert device.calls.count("hand_over") == device.calls.count("copy") == 2 * len(batches)
    assert device.calls.count("open_stream") == 1


@pytest.mark.parametrize("length", [0, 1, 2, 9])
def test_sync_loops_get_every_batch_too(device, workers, length):
    with Loader(images(length), None, workers=workers, device=device) as loader:
        assert numbers([*loader, *loader]) == [*range(length)] * 2
    assert device.calls.count("hand_over") == 2 * length


async def test_unordered_batches_each_arrive_once(device):
    async with Loader(images(50), None, workers=2, ordered=False, device=device) as loader:
        assert sorted(numbers(await collect(loader))) == [*range(50)]


def test_without_workers_a_sync_loop_makes_batches_in_its_own_thread_and_one_ahead(device):
    makers = []
    dataset = Made(5, lambda index: makers.append(threading.current_thread()) or index)
    with Loader(dataset, workers=0, device=device) as loader:
        for number, _ in enumerate(loader):
            made = min(number + 2, 5)
            eventually(lambda made=made: device.calls.count("wait") == made)
            assert makers == [threading.current_thread()] * made


def test_a_sync_loop_can_follow_an_abandoned_async_one_and_the_other_way_round(device):
    with Loader(images(9), None, workers=0, device=device) as loader:

        async def first():
            return await anext(aiter(loader))

        assert numbers([asyncio.run(first()), *loader]) == [0, *range(9)]
        assert numbers([next(iter(loader)), *asyncio.run(collect(loader))]) == [0, *range(9)]


def test_copies_made_ahead_do_not_move_the_position(device, workers):
    with Loader(images(9), None, workers=workers, device=device) as loader:
        next(iter(loader))
        eventually(lambda: device.calls.count("wait") > 1)
        loader.load_state_dict(loader.state_dict())
        assert numbers(list(loader)) == [*range(1, 9)]


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True)
class Record:
    values: Any
    name: Any


def test_containers_keep_their_types_and_other_values_pass_through():
    array = np.arange(3)
    others = ["text", b"bytes", None, 7, np.array(["a"]), np.array([{}]), np.zeros(1, "M8[s]")]
    batch = OrderedDict(pair=Pair(array, [array, (array,)]), record=Record(array, "x"), all=others)
    # These device arrays look like containers, and must not be taken for them.
    device = Wrapping(lambda source: {"on the device": source.tolist()})
    with Loader([batch], None, workers=0, device=device) as loader:
        [found] = loader
    moved = {"on the device": [0, 1, 2]}
    assert type(found) is OrderedDict and type(found["pair"]) is Pair
    assert found["pair"] == (moved, [moved, (moved,)]) and found["record"] == Record(moved, "x")
    assert repr(found["all"]) == repr(others)
    assert batch["pair"].left is array


def test_awkward_arrays_reach_the_stream_contiguous_writable_and_native(device, workers):
    grid = np.arange(12.0).reshape(3, 4)
    batch = [grid.T, grid[::-2], grid.astype(">i4"), np.broadcast_to(grid, (2, 3, 4)), grid[:0]]
    batch += [np.array(True), np.frombuffer(b"abcd", np.uint8)]
    with Loader([batch], None, workers=workers, device=device) as loader:
        [found] = loader
    assert device.calls.count("copy") == len(batch)
    for copied, original in zip(found, batch, strict=True):
        assert copied.shape == original.shape and (copied == original).all()


def test_tensors_go_to_a_device_that_only_knows_arrays(device):
    import torch

    batch = [torch.arange(6).reshape(2, 3).T, torch.ones(2, requires_grad=True)]
    batch += [torch.tensor([1.5], dtype=torch.bfloat16)]
    with Loader([batch], None, workers=0, device=device) as loader:
        [found] = loader
    assert [array.dtype.name for array in found] == ["int64", "float32", "bfloat16"]
    assert [array.tolist() for array in found] == [tensor.tolist() for tensor in batch]


def test_a_device_that_aliases_its_source_keeps_the_slab():
    with Loader(images(60), None, workers=1, device=Wrapping(lambda source: source)) as loader:
        assert numbers(list(loader)) == [*range(60)]


async def test_copies_in_flight_are_bounded_and_a_stuck_device_stops_the_workers(device, workers):
    device.hold()
    async with Loader(images(), None, workers=workers, device=device) as loader:
        try:
            first = asyncio.ensure_future(anext(aiter(loader)))
            window = AHEAD + 2 * max(1, workers)
            await soon(
                lambda: device.in_flight == AHEAD and loader._engine.copier.pending >= window
            )
            assert not first.done()
            assert device.in_flight == AHEAD
            assert loader._engine.copier.pending <= AHEAD + loader._engine.driver.capacity
        finally:
            device.resume()
        await first


async def test_copies_go_on_under_a_consumer_that_blocks_the_loop_but_only_so_far(device, workers):
    async with Loader(images(30), None, workers=workers, device=device) as loader:
        taken = 0
        async for _ in loader:
            taken += 1
            ahead = min(taken + AHEAD, 30)
            eventually(lambda ahead=ahead: device.calls.count("wait") >= ahead)
            assert device.calls.count("copy") == ahead


def test_taking_a_batch_starts_the_next_copy_without_the_engines_loop(device):
    blocked, go_on = threading.Event(), threading.Event()
    with Loader(images(), None, workers=1, device=device) as loader:
        batches = iter(loader)
        next(batches)
        engine = loader._engine
        eventually(lambda: len(engine.driver.outbox.ready) == AHEAD and engine.copier.pending)
        engine.loop.call_soon_threadsafe(lambda: (blocked.set(), go_on.wait()))
        try:
            blocked.wait()
            next(batches)
            eventually(lambda: device.calls.count("wait") == 2 + AHEAD)
        finally:
            go_on.set()


async def abandon_passes_under_copies(device):
    """The device itself finds out if a source changes."""
    device.hold(after=1)
    dataset = Made(20, lambda index: np.random.random((200, 100)))
    async with Loader(dataset, None, workers=1, prefetch=8, device=device) as loader:
        try:
            await anext(aiter(loader))
            scheduler = loader._engine.driver._scheduler
            await soon(lambda: device.in_flight == AHEAD)
            for _ in range(3):  # Each pass's jobs write to the slabs that are free.
                jobs = scheduler._next_id
                first = asyncio.ensure_future(anext(batches := aiter(loader)))
                await asyncio.sleep(0)
                await soon(lambda jobs=jobs: scheduler._next_id > jobs and not scheduler._steps)
                assert device.in_flight == AHEAD
                first.cancel()
                await asyncio.wait([first])
        finally:
            device.resume()
        assert len(await outcomes(batches)) == 20


async def test_the_slabs_of_an_abandoned_pass_are_not_reused_under_its_copies(device):
    await abandon_passes_under_copies(device)
    assert device.calls.count("copy") == 1 + AHEAD + 20


def test_that_check_fails_if_the_pool_reuses_leased_slabs(monkeypatch):
    def lease_and_free(self, slab, limit):
        self.release(slab)
        return slab.segment.view()

    monkeypatch.setattr(threading, "excepthook", lambda report: None)
    monkeypatch.setattr(pool.SlabPool, "lease", lease_and_free)
    with pytest.raises(AssertionError, match="a source changed"), SimulatedDevice() as device:
        asyncio.run(abandon_passes_under_copies(device))


@pytest.mark.parametrize("call", ["copy", "record", "wait", "hand_over"])
@pytest.mark.parametrize("loop", ["async for", "for"])
def test_a_failure_raises_in_its_batchs_place_and_the_rest_go_on(device, workers, call, loop):
    device.fail(call, MemoryError("out of device memory"), after=2)
    with Loader(images(8), None, workers=workers, device=device) as loader:
        found = sync_outcomes(loader) if loop == "for" else asyncio.run(outcomes(loader))
        assert loader.epoch == 1
    assert numbers(found) == [0, 1, MemoryError, 3, 4, 5, 6, 7]
    assert "the batch" in found[2].__notes__[0]


def test_a_batch_that_fails_halfway_raises_only_once_its_first_copy_has_ended(device):
    device.hold()
    device.fail("copy", MemoryError(), after=1)

    async def main():
        first = asyncio.ensure_future(anext(aiter(loader)))
        await soon(lambda: device.calls.count("record") == AHEAD)
        assert not first.done()
        device.resume()
        with pytest.raises(MemoryError):
            await first

    with Loader(Made(100, picture), 2, workers=1, device=device) as loader:
        try:
            asyncio.run(main())
        finally:
            device.resume()


def test_a_last_batch_that_got_no_event_is_still_waited_for(device):
    device.fail("record", OSError(), after=1)
    with Loader(images(2), None, workers=1, device=device) as loader:
        assert numbers(sync_outcomes(loader)) == [0, OSError]
        assert device.in_flight == 1


def test_keeping_an_error_does_not_keep_the_device_memory_of_its_batch():
    allocated = []

    def allocate(source):
        if allocated:
            raise MemoryError
        allocated.append(weakref.ref(array := source.copy()))
        return array

    with Loader([picture(0)], workers=0, device=Wrapping(allocate)) as loader:
        [error] = sync_outcomes(loader)
        assert type(error) is MemoryError and allocated[0]() is None


@pytest.mark.parametrize("call", ["copy", "wait"])
@pytest.mark.parametrize("error", [StopIteration, SystemExit, asyncio.CancelledError])
async def test_no_exception_from_a_device_can_end_an_epoch_quietly(device, call, error):
    device.fail(call, error())
    async with Loader(images(3), None, workers=0, device=device) as loader:
        assert numbers(await outcomes(loader)) == [WorkerError, 1, 2]


def test_a_ctrl_c_during_hand_over_loses_nothing(device):
    device.fail("hand_over", KeyboardInterrupt())
    with Loader(images(3), None, workers=0, device=device) as loader:
        batches = iter(loader)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert numbers(list(batches)) == [0, 1, 2]


async def test_a_samples_error_keeps_its_place_among_the_copies(workers):
    dataset = Made(6, lambda index: np.full((200, 100), index + 0 // (index - 3)))
    with SimulatedDevice(copy_time=0.005) as device:
        async with Loader(dataset, None, workers=workers, device=device) as loader:
            assert numbers(await outcomes(loader)) == [0, 1, 2, ZeroDivisionError, 4, 5]


@pytest.mark.parametrize("call", ["bind", "open_stream"])
@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_device_that_will_not_open_is_one_error_before_any_worker_starts(
    device, workers, call, error, monkeypatch
):
    starts = []
    monkeypatch.setattr(ProcessPool, "start", starts.append)
    device.fail(call, error("no driver"))
    with (
        Loader(images(), workers=workers, device=device) as loader,
        pytest.raises(LoaderError, match=r"could not open the device .*no driver"),
    ):
        next(iter(loader))
    assert not starts and "close" not in device.calls


def test_each_slab_is_pinned_once(device):
    with Loader(images(200), None, workers=2, device=device) as loader:
        list(loader)
        assert 0 < device.calls.count("pin") <= loader.stats().slabs
    assert device.calls.count("unpin") == device.calls.count("pin")


def test_a_failure_to_pin_is_one_warning_and_unpinned_copies(device):
    device.fail("pin", OSError("no room"), after=1)
    with (
        pytest.warns(UserWarning, match="Could not pin.*no room") as caught,
        Loader(images(30), None, workers=2, device=device) as loader,
    ):
        assert numbers(list(loader)) == [*range(30)]
    assert len(caught) == 1
    assert (device.calls.count("pin"), device.calls.count("unpin")) == (2, 1)


def test_a_retired_slab_is_unpinned_and_then_unmapped_while_the_loader_runs():
    unpinned, before = [], set(resources.mappings())

    class Checking(Wrapping):
        def unpin(self, buffer):
            start = f"{buffer.ctypes.data:x}-"
            unpinned.append(any(where.startswith(start) for where in resources.mappings()))

    growing = Made(60, lambda index: np.zeros(20_000 << index // 10, np.uint8))
    with Loader(growing, None, workers=1, prefetch=2, device=Checking()) as loader:
        for _ in loader:
            pass
        eventually(lambda: unpinned)
        slabs = loader._engine.executor._slabs.pool
        eventually(lambda: len(resources.mappings().keys() - before) == len(slabs), timeout=10)
    assert all(unpinned)


def test_slabs_are_retired_safely_among_copies_in_flight():
    growing = Made(60, lambda index: np.full((20_000 << index // 10, 1), index, np.uint8))
    with (
        SimulatedDevice(copy_time=0.002) as device,
        Loader(growing, None, workers=2, prefetch=2, device=device) as loader,
    ):
        assert numbers(list(loader)) == [*range(60)]
        eventually(lambda: "unpin" in device.calls)


def test_an_idle_loader_keeps_no_delivered_batch():
    with Loader(images(3), None, workers=0, device=Wrapping()) as loader:
        batches = [weakref.ref(batch) for batch in loader]
        gc.collect()
        eventually(lambda: not any(batch() is not None for batch in batches))


class Binding(SimulatedDevice):
    def __init__(self):
        super().__init__()
        self.bound = []

    def bind(self):
        self.bound.append(threading.current_thread())
        super().bind()


async def test_two_loaders_on_two_devices_bind_their_own_threads_once(workers):
    with Binding() as free, Binding() as stuck:
        async with (
            Loader(images(9), None, workers=workers, device=free) as one,
            Loader(images(5), None, workers=workers, device=stuck) as other,
        ):
            stuck.hold()
            try:
                later = asyncio.create_task(collect(other))
                await soon(lambda: stuck.in_flight)
                assert numbers(await collect(one) + await collect(one)) == [*range(9)] * 2
                await one.aclose()
            finally:
                stuck.resume()
            assert numbers(await later) == [*range(5)]
    assert (free.calls.count("copy"), stuck.calls.count("copy")) == (18, 5)
    threads = free.bound + stuck.bound
    assert len(threads) == len(set(threads)) == 4 and threading.current_thread() not in threads


def test_two_loaders_may_share_a_device(device):
    with (
        Loader(images(9), None, workers=0, device=device) as one,
        Loader(images(9), None, workers=0, device=device) as other,
    ):
        assert [numbers(pair) for pair in zip(one, other, strict=True)] == [
            [n, n] for n in range(9)
        ]
    assert device.calls.count("open_stream") == 2


def test_arrays_are_handed_over_in_the_consumers_thread():
    class Naming(Wrapping):
        def hand_over(self, device_array):
            return threading.current_thread()

    with Loader(images(2), None, workers=1, device=Naming()) as loader:
        assert list(loader) == [threading.current_thread()] * 2


def test_a_loader_that_is_never_used_never_touches_its_device(device):
    with Loader(images(), device=device) as loader:
        iter(loader)
    assert device.calls == []


def test_workers_import_no_framework_for_the_loaders_device(tmp_path):
    source = """
        from aloader.testing import SimulatedDevice

        def imported(_):
            return [np.zeros(3), sorted({"torch", "jax", "pyopencl"} & set(sys.modules))]

        def check(device):
            with aloader.Loader(Made(1, imported), None, workers=1, device=device) as loader:
                print(next(iter(loader))[1])

        check(SimulatedDevice())
        print(imported(0)[1])

        import jax
        from tests.devices.holding import opencl_context

        for device in "cpu", jax.devices("cpu")[0], opencl_context():
            check(device)
    """
    assert run_script(tmp_path, source, env={"JAX_PLATFORMS": "cpu"})[0] == "[]\n" * 5
