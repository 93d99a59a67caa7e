"""However a loader ends, it waits for every copy, then unpins, then releases its stream."""

import asyncio
import contextlib
import gc
import os
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from aloader import Loader, LoaderError
from aloader.devices import copier
from aloader.testing import SimulatedDevice
from tests import resources
from tests.devices.holding import IN_ORDER, Held, opencl_context, remove_the_drain
from tests.scripts import run_script, started
from tests.support import Made, assert_whole, eventually, picture, soon

pytestmark = pytest.mark.both_loops


@pytest.fixture(scope="module", params=["simulated", "opencl"])
def kind(request):
    if request.param == "opencl":
        opencl_context()  # Before the check for leaks takes stock.
    return request.param


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


def endless(device, workers=1):
    return Loader(Made(10**6, picture), 2, workers=workers, device=device)


async def by_break(device, patience):
    async with endless(device) as loader:
        async for _ in loader:
            device.resume_once_closing(loader, patience=patience)
            break


async def by_an_exception(device, patience):
    with pytest.raises(ZeroDivisionError):
        async with endless(device) as loader:
            async for _ in loader:
                device.resume_once_closing(loader, patience=patience)
                raise ZeroDivisionError


async def _train(loader):
    async with loader:
        async for _ in loader:
            pass


async def by_cancellation(device, patience):
    task = asyncio.create_task(_train(loader := endless(device)))
    await soon(device.is_full)
    device.resume_once_closing(loader, patience=patience)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_cancelling_aclose_too(device, patience):
    task = asyncio.create_task(_train(loader := endless(device)))
    await soon(device.is_full)
    cancelled = threading.Event()
    device.resume_once_closing(loader, patience=patience, when=cancelled.is_set)
    task.cancel()
    await soon(lambda: loader._closed)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    cancelled.set()
    with pytest.raises(asyncio.CancelledError):
        await task


async def by_dropping_the_loader(device, patience):
    loader = endless(device)
    await anext(aiter(loader))
    device.resume_once_closing(loader, patience=patience)
    engine = loader._engine
    del loader
    await soon(lambda: engine._closed.ended)


async def by_break_in_sync_code(device, patience):
    with endless(device) as loader:
        for _ in loader:
            device.resume_once_closing(loader, patience=patience)
            break


WAYS = [
    by_break,
    by_an_exception,
    by_cancellation,
    by_cancelling_aclose_too,
    by_dropping_the_loader,
    by_break_in_sync_code,
]


@pytest.mark.parametrize("end", WAYS)
async def test_ending_waits_for_copies_then_unpins_then_releases(kind, end):
    with Held(kind) as device:
        await end(device, 0.05)
        assert device.order() == IN_ORDER


@pytest.mark.parametrize("end", WAYS)
def test_without_the_drain_each_ending_is_caught(end, monkeypatch):
    remove_the_drain(monkeypatch.setattr)
    monkeypatch.setattr(copier, "keep_for_ever", lambda value: None)
    reports = []
    monkeypatch.setattr(threading, "excepthook", lambda report: reports.append(report.exc_value))
    with warnings.catch_warnings(action="ignore"), Held("simulated") as device:
        asyncio.run(end(device, 60))
        assert device.order() != IN_ORDER
    assert "the stream was released with a copy in flight" in map(str, reports)
    reports.clear()


SCRIPT = """
    from tests.devices.holding import Held, remove_the_drain

    if {broken}:
        remove_the_drain()
    device = Held({kind!r}, report_at_exit=True)
    loader = aloader.Loader(Made(10**6, picture), 2, workers=1, device=device)

    def stop_here():
        device.resume_once_closing(loader, patience=60 if {broken} else 0.05)
        print("held", flush=True)
        return not {interrupted}

    async def bare():
        async for batch in loader:
            if stop_here():
                break

    async def managed():
        async with loader:
            await bare()

    if {loop!r} == "for":
        for batch in loader:
            if stop_here():
                break
    else:
        run(managed() if {loop!r} == "async with" else bare())
"""


def end_script(folder, kind, loop, loop_module, *, interrupted, broken=False):
    source = SCRIPT.format(kind=kind, loop=loop, interrupted=interrupted, broken=broken)
    with started(folder, source, loop_module) as process:
        assert process.stdout.readline() == "held\n", process.stderr.read()
        if interrupted:
            os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
        return process.returncode, process.stdout.read().strip(), process.stderr.read()


LOOPS = [("async for", "asyncio"), ("async for", "uvloop"), ("for", "asyncio")]
MANAGED_LOOPS = [("async with", "asyncio"), ("async with", "uvloop")]


@pytest.mark.parametrize("loop", LOOPS + MANAGED_LOOPS, ids="-".join)
def test_ctrl_c_waits_for_copies_then_unpins_then_releases(tmp_path, kind, loop):
    code, order, err = end_script(tmp_path, kind, *loop, interrupted=True)
    assert (code, order) == (-signal.SIGINT, IN_ORDER), err
    assert err.splitlines().count("KeyboardInterrupt") == 1 and err.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("loop", LOOPS, ids="-".join)
def test_a_script_that_just_ends_does_so_before_the_frameworks_exit_hook(tmp_path, kind, loop):
    assert end_script(tmp_path, kind, *loop, interrupted=False) == (0, IN_ORDER, "")


@pytest.mark.parametrize("interrupted", [False, True])
def test_without_the_drain_each_script_is_caught(tmp_path, interrupted):
    ending = end_script(tmp_path, "simulated", *LOOPS[0], interrupted=interrupted, broken=True)
    assert ending[1] != IN_ORDER
    assert "the stream was released with a copy in flight" in ending[2]


async def a_random_moment(rng, longest):
    if rng.random() < 0.3:
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
    else:
        await asyncio.sleep(rng.uniform(0, longest))


async def test_a_thousand_cancellations_lose_repeat_and_tear_nothing():
    rng, cancellations, seen = random.Random(0), 0, 0
    with SimulatedDevice(copy_time=0.001) as device:
        async with endless(device, workers=2) as loader:
            batches = aiter(loader)
            while cancellations < 1000 or seen < 100:
                task = asyncio.ensure_future(anext(batches))
                await a_random_moment(rng, 0.002)
                task.cancel()
                try:
                    batch = await task
                except asyncio.CancelledError:
                    cancellations += 1
                else:
                    assert_whole(batch)
                    assert batch["index"].tolist() == [2 * seen, 2 * seen + 1]
                    seen += 1


async def test_cancellations_at_any_moment_of_a_loaders_life_use_nothing_after_release():
    rng = random.Random(1)
    with SimulatedDevice(copy_time=0.0005) as device:
        for number in range(200):
            workers = int(number % 40 == 0)
            calls = len(device.calls)
            task = asyncio.create_task(_train(endless(device, workers)))
            if workers:
                await soon(lambda calls=calls: "pin" in device.calls[calls:])
            while not task.done():
                await a_random_moment(rng, 0.008)
                task.cancel()
            assert task.cancelled() and device.in_flight == 0
            assert device.calls.count("open_stream") == device.calls.count("close")


@pytest.mark.timeout(600)
def test_a_hundred_scripts_that_end_mid_epoch_exit_silently(tmp_path):
    def run_one(seed):
        rng = random.Random(seed)
        source = f"""
            from aloader.testing import SimulatedDevice
            from tests.devices.holding import opencl_context
            import atexit

            if {seed % 10 == 0}:
                device = opencl_context()
            else:
                device = SimulatedDevice(copy_time={rng.uniform(0, 0.004)})
                atexit.register(device.__exit__, None, None, None)
            workers = {int(seed % 4 == 0)}
            loader = aloader.Loader(Made(10**6, picture), 4, workers=workers, device=device)

            async def main():
                batches = aiter(loader)
                return batches, [await anext(batches) for _ in range({rng.randrange(1, 6)})]

            kept = {rng.choice(["run(main())", "list(zip(range(3), loader))"])}
        """
        (folder := tmp_path / str(seed)).mkdir()
        run_script(folder, source, rng.choice(["asyncio", "uvloop"]))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_one, range(100)))


async def test_closing_leaves_the_loop_free_and_copies_no_more():
    with SimulatedDevice() as device:
        device.hold(after=2)
        loader = endless(device)
        batches = aiter(loader)
        await anext(batches)
        await soon(lambda: device.in_flight == 2 * copier.AHEAD)
        await soon(lambda: loader._engine.copier.pending > copier.AHEAD)
        waiting, closing = (
            asyncio.ensure_future(anext(batches)),
            asyncio.create_task(loader.aclose()),
        )
        with pytest.raises(LoaderError, match="closed"):
            await waiting
        await soon(lambda: loader._engine.copier._released)
        assert not closing.done()
        device.resume()
        await closing
    assert device.calls.count("record") == 1 + copier.AHEAD


async def test_a_stream_that_opens_after_closing_began_is_released():
    opening, go_on = threading.Event(), threading.Event()

    class Slow(SimulatedDevice):
        def open_stream(self):
            opening.set()
            go_on.wait()
            return super().open_stream()

    with Slow() as device:
        task = asyncio.create_task(_train(loader := endless(device)))
        try:
            await soon(opening.is_set)
            task.cancel()
            await soon(lambda: loader._engine.copier._released)
        finally:
            go_on.set()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    assert device.calls == ["bind", "bind", "open_stream", "close"]


def test_batches_stay_valid_after_closing(kind):
    device = opencl_context() if kind == "opencl" else SimulatedDevice()
    with Loader(Made(8, picture), 2, workers=1, device=device) as loader:
        batches = list(loader)
    for batch in batches:
        assert_whole({key: a.get() if kind == "opencl" else a for key, a in batch.items()})


# What is leaked on purpose is leaked in a script.


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "left to exit"])
def test_at_the_deadline_it_warns_leaks_and_the_process_still_exits(tmp_path, kind, closed):
    source = f"""
        import warnings
        from aloader.devices import copier
        from tests import resources
        from tests.devices.holding import Held

        warnings.simplefilter("always")
        copier.DEADLINE = 0.1
        device = Held({kind!r})
        loader = aloader.Loader(Made(10**6, picture), 2, workers=1, device=device)
        next(iter(loader))
        eventually(device.is_full)
        if {closed}:
            run(loader.aclose())
            assert not resources.children()
            assert "unpin" not in device.log and "close" not in device.log
            del loader, device
            gc.collect()
            assert len(resources.mappings()) >= copier.AHEAD
    """
    _, err = run_script(tmp_path, source, quiet=False)
    assert err.count("Warning") == 1 and "Traceback" not in err
    assert "A copy to the device had not ended 0.1 s after closing began" in err


def test_a_copy_that_ends_after_the_deadline_still_has_its_source(tmp_path, kind):
    source = f"""
        import threading, warnings
        from aloader.devices import copier
        from tests.devices.holding import Held

        warnings.filterwarnings("ignore", "A copy to the device had not ended")
        copier.DEADLINE = 0.1
        with Held({kind!r}) as device:
            with aloader.Loader(Made(10**6, picture), 2, workers=1, device=device) as loader:
                next(iter(loader))
                eventually(device.is_full)
            del loader
            gc.collect()
        eventually(lambda: threading.active_count() == 1)
        print(device.log.count("wait"), "close" in device.log)
    """
    assert run_script(tmp_path, source)[0] == f"{1 + copier.AHEAD} False\n"


def test_a_device_that_never_opens_cannot_hang_closing(tmp_path):
    source = """
        import threading, warnings
        from aloader.devices import copier
        from aloader.testing import SimulatedDevice

        class Stuck(SimulatedDevice):
            def open_stream(self):
                threading.Event().wait()

        async def main():
            async with aloader.Loader(Made(4), device=Stuck()) as loader:
                first = asyncio.ensure_future(anext(aiter(loader)))
                await asyncio.sleep(0)
                first.cancel()

        warnings.simplefilter("always")
        copier.DEADLINE = 0.1
        run(main())
    """
    _, err = run_script(tmp_path, source, quiet=False)
    assert "A call to the device had not ended" in err and "Traceback" not in err


def test_copies_that_no_event_covers_are_bounded_and_never_freed(tmp_path):
    source = """
        import warnings
        from aloader.testing import SimulatedDevice
        from tests import resources

        warnings.simplefilter("always")
        device = SimulatedDevice()
        device.fail("record", OSError("lost"), times=None)
        with aloader.Loader(Made(40, picture), 2, workers=1, device=device) as loader:
            assert [str(error) for error in run(outcomes(loader))] == ["lost"] * 20
        del loader
        gc.collect()
        assert device.in_flight == 2 and resources.mappings()
        assert not {"unpin", "close"} & set(device.calls)
    """
    _, err = run_script(tmp_path, source, quiet=False)
    assert "could not tell whether its last copies had ended" in err and "Traceback" not in err


def test_a_slab_that_could_not_be_unpinned_stays_mapped(tmp_path):
    source = """
        import warnings
        from aloader.testing import SimulatedDevice
        from tests import resources

        warnings.simplefilter("always")
        with SimulatedDevice() as device:
            device.fail("unpin", OSError("busy"))
            with aloader.Loader(Made(20, picture), 2, workers=1, device=device) as loader:
                list(loader)
        del loader
        gc.collect()
        print(len(resources.mappings()))
    """
    out, err = run_script(tmp_path, source, quiet=False)
    assert out == "1\n" and "The device failed to unpin: OSError('busy')" in err


def test_a_stream_that_fails_to_close_is_a_warning():
    with SimulatedDevice() as device:
        device.fail("close", OSError("busy"))
        next(iter(loader := endless(device)))
        with pytest.warns(UserWarning, match="failed to release its stream.*busy"):
            loader.close()
        loader.close()
    assert device.calls.count("close") == 1


@pytest.mark.parametrize("call", ["copy", "record", "wait", "hand_over"])
def test_a_loader_that_is_dropped_after_a_device_error_closes_without_the_collector(call, no_gc):
    device = SimulatedDevice()
    device.fail(call, OSError("broken"))
    loader = endless(device, workers=0)
    with contextlib.suppress(OSError):
        next(iter(loader))
    del loader
    eventually(lambda: "close" in device.calls, timeout=10)


def test_the_workers_are_stopped_even_if_closing_the_copier_raises(monkeypatch):
    async def aclose(self, real=copier.Copier.aclose):
        await real(self)
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(copier.Copier, "aclose", aclose)
    loader = endless(SimulatedDevice(), workers=2)
    next(iter(loader))
    eventually(lambda: len(resources.workers()) == 2)
    with pytest.warns(UserWarning, match="Closing the loader failed in part: .* planted"):
        loader.close()
    assert resources.children() == []
