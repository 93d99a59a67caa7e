"""However a program or a loader ends, it ends promptly and leaves nothing."""

import asyncio
import atexit
import gc
import os
import signal
import subprocess
import threading

import psutil
import pytest

from aloader import Loader
from aloader.executors import in_process, pool
from aloader.memory import segments
from tests import resources
from tests.scripts import run_script, started
from tests.support import Awaited, Gate, Made, collect, eventually, picture, soon

pytestmark = pytest.mark.both_loops


def stuck_from(first, gate):
    def make(index):
        if index >= first:
            gate.note(os.getpid())
            threading.Event().wait()
        return index

    return make


@pytest.mark.parametrize("dataset", ["Made", "Awaited"])
def test_a_half_used_loader_in_a_global_exits_silently(tmp_path, loop_module, workers, dataset):
    source = f"""
        loader = aloader.Loader({dataset}(10**9, picture), 4, workers={workers})
        batches = aiter(loader)

        async def main():
            return await anext(batches)

        batch = run(main())
    """
    run_script(tmp_path, source, loop_module)


@pytest.mark.parametrize("moment", ["starting", "loading"])
@pytest.mark.parametrize("loop", ["async with", "async for", "for"])
@pytest.mark.posix
def test_ctrl_c_is_one_keyboard_interrupt(tmp_path, loop_module, loop, moment):
    source = f"""
        loader = aloader.Loader(Made(10**9, picture), 4, workers=2)

        async def bare():
            async for batch in loader:
                if batch["index"][0] == 0:
                    print(flush=True)

        async def managed():
            async with loader:
                await bare()

        if {loop!r} == "for":
            for batch in loader:
                if batch["index"][0] == 0:
                    print(flush=True)
        run(managed() if {loop!r} == "async with" else bare())
    """
    with started(tmp_path, source, loop_module) as process:
        eventually(psutil.Process(process.pid).children)
        if moment == "loading":
            process.stdout.readline()
        workers = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert err.splitlines().count("KeyboardInterrupt") == 1 and err.endswith("KeyboardInterrupt\n")
    assert all(resources.is_gone(worker.pid) for worker in workers)


@pytest.mark.posix
def test_a_parent_that_handles_a_signal_can_go_on_loading(tmp_path, loop_module):
    source = """
        async def main():
            import warnings
            warnings.simplefilter("error")  # Such as that a worker was replaced.
            names = "INT", "TERM", "HUP", "QUIT", "USR1", "USR2"
            numbers = [getattr(signal, f"SIG{name}") for name in names]
            for number in numbers:
                signal.signal(number, lambda *_: None)
            seen = 0
            async for batch in aloader.Loader(Made(200, picture), 2, workers=2):
                assert_whole(batch)
                seen += 1
                os.killpg(0, numbers[seen % len(numbers)])
            print(seen)

        run(main())
    """
    assert run_script(tmp_path, source, loop_module)[0] == "100\n"


@pytest.mark.posix
def test_a_worker_survives_signals_that_reach_it_all_at_once():
    with Loader(Made(1, lambda _: os.getpid()), None, workers=1) as loader:
        [pid] = loader
        (worker := psutil.Process(pid)).suspend()
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        for name in "INT", "TERM", "HUP", "QUIT", "USR1", "USR2":
            worker.send_signal(getattr(signal, f"SIG{name}"))
        worker.resume()
        assert list(loader) == [pid]


@pytest.mark.posix
def test_worker_init_may_handle_a_signal_itself():
    heard = []

    def listen(_):
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))

    dataset = Made(2, lambda _: signal.raise_signal(signal.SIGUSR1) or len(heard))
    with Loader(dataset, None, workers=1, worker_init=listen) as loader:
        assert list(loader) == [1, 2]


@pytest.mark.posix
def test_a_samples_own_children_can_still_be_terminated():
    def make(_):
        program = subprocess.Popen(["sleep", "100"])
        program.terminate()
        if (fork := os.fork()) == 0:
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        return [program.wait(), os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])]

    with Loader(Made(1, make), None, workers=1) as loader:
        assert list(loader) == [[-signal.SIGTERM, -signal.SIGTERM]]


@pytest.mark.posix
def test_sigkill_of_the_parent_ends_workers_whatever_they_are_doing(tmp_path, loop_module):
    gate = Gate(tmp_path / "gate")
    source = """
        import warnings
        gate = Gate("gate")

        def make(index):
            if index == 1:
                gate.note(index)
                hold_the_gil()
            if index == 2:
                gate.note(index)
                gate.wait()
                raise ValueError("x" * 10_000_000)  # More than the stopped parent's pipe holds.
            return picture(index)

        async def main():
            batches = aiter(aloader.Loader(Made(3, make), workers=3, prefetch=1))
            await anext(batches)
            await soon(lambda: len(gate.notes()) == 2)
            warnings.simplefilter("ignore")
            if (child := os.fork()) == 0:  # This one must not keep the workers alive.
                os.closerange(0, 3)
                time.sleep(100)
                os._exit(0)
            print(child, flush=True)
            await asyncio.Event().wait()

        run(main())
    """
    with started(tmp_path, source, loop_module) as process:
        forked = int(process.stdout.readline())
        try:
            eventually(lambda: sum(p.pid != forked for p in resources.workers(process.pid)) == 3)
            workers = [p for p in psutil.Process(process.pid).children(True) if p.pid != forked]
            process.send_signal(signal.SIGSTOP)
            gate.open()
            eventually(lambda: any("pipe_write" in wait_channel(worker) for worker in workers))
            process.kill()
            process.wait()
            eventually(lambda: all(resources.is_gone(worker.pid) for worker in workers), timeout=20)
        finally:
            os.kill(forked, signal.SIGKILL)


def wait_channel(process):
    with open(f"/proc/{process.pid}/wchan") as file:
        return file.read()


@pytest.mark.posix
def test_a_forked_child_neither_disturbs_the_loader_nor_sees_its_batch_change(tmp_path):
    source = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        gate = Gate("gate")
        with aloader.Loader(Made(200, picture), 2, workers=2) as loader:
            batches = iter(loader)
            batch = next(batches)
            if (child := os.fork()) == 0:
                gate.wait()
                assert_whole(batch)
                try:
                    next(batches)
                except aloader.LoaderError as error:
                    print(error)
                del batches
                gc.collect()
                sys.exit(0)
            del batch
            assert sum(1 for _ in batches) == 99
            gate.open()
            assert os.waitpid(child, 0)[1] == 0
            assert sum(1 for _ in loader) == 100
    """
    assert "before a fork" in run_script(tmp_path, source)[0]


@pytest.mark.parametrize("how", ["exec", "fork"])
@pytest.mark.posix
async def test_a_samples_long_lived_child_does_not_hold_up_closing(how):
    def make(_):
        if how == "exec":
            return os.posix_spawnp("sleep", ["sleep", "1000"], os.environ)
        if (child := os.fork()) == 0:
            threading.Event().wait()
        return child

    async with Loader(Made(1, make), None, workers=1) as loader:
        (child,) = await collect(loader)
    assert not resources.is_gone(child)
    os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("kind", [Made, Awaited])
async def test_closing_survives_repeated_cancellation_and_kills_a_stuck_worker(
    kind, gate, monkeypatch
):
    async def stop_once_cancelled_twice(*args, stop=pool.WorkerPool._stop_worker):
        await soon(lambda: cancellations > 1)
        await stop(*args)

    monkeypatch.setattr(pool.WorkerPool, "_stop_worker", stop_once_cancelled_twice)
    before, cancellations = resources.held(), 0
    loader = Loader(kind(9, stuck_from(1, gate)), workers=1, concurrency=1, prefetch=1)
    await anext(aiter(loader))
    await soon(gate.notes)
    closing = asyncio.create_task(loader.aclose())
    while not closing.done():
        await asyncio.sleep(0.01)
        cancellations += closing.cancel()
    assert closing.cancelled() and cancellations > 1
    assert resources.held() <= before


async def test_a_dropped_loader_closes_itself(gate):
    before = resources.held()
    batches = aiter(Loader(Made(9, stuck_from(1, gate)), workers=1))
    await anext(batches)
    await soon(gate.notes)
    gc.disable()
    try:
        del batches
        await soon(lambda: resources.held() <= before)
    finally:
        gc.enable()


async def test_closing_cancels_async_samples_and_runs_exit_hooks(workers, gate, monkeypatch):
    async def make(index):
        try:
            await asyncio.sleep(1000 if gate.note(index) else 0)
        finally:
            gate.note(-1)

    def initialise(_):
        if workers:
            atexit.register(gate.note, -2)

    monkeypatch.setattr(pool, "_BUSY_GRACE", 60)  # The worker ends by itself, however slowly.
    loader = Loader(Awaited(3, make), workers=min(workers, 1), worker_init=initialise)
    async with loader:
        await anext(aiter(loader))
        await soon(lambda: 2 in gate.notes())
    assert gate.notes().count(-1) == 3
    assert (-2 in gate.notes()) == bool(workers)


async def test_closing_without_workers_stops_between_samples(gate):
    def make(index):
        if index == 5:
            gate.note(index)
            gate.wait()
        return gate.note(index) if index > 5 else index

    loader = Loader(Made(100, make), 5, workers=0)
    await anext(aiter(loader))
    await soon(gate.notes)
    executor, closing = loader._engine.executor, asyncio.create_task(loader.aclose())
    await soon(lambda: executor._stop.wanted)
    gate.open()
    await closing
    assert gate.notes() == [5]


async def test_a_sample_stuck_in_this_process_is_left_behind_with_a_warning(gate, monkeypatch):
    monkeypatch.setattr(in_process, "PATIENCE", 0.05)
    loader = Loader(Made(2, lambda index: gate.note(index) and gate.wait()), workers=0)
    await anext(aiter(loader))
    await soon(lambda: 1 in gate.notes())
    with pytest.warns(UserWarning, match="left behind"):
        await loader.aclose()
    gate.open()


@pytest.mark.posix
async def test_a_name_made_by_a_worker_that_is_then_killed_is_removed(gate, monkeypatch):
    monkeypatch.setattr(segments, "probe_for", lambda _: None)
    make = stuck_from(1, gate)
    async with Loader(Made(2, lambda index: picture(make(index))), 2, workers=1) as loader:
        waiting = asyncio.ensure_future(anext(aiter(loader)))
        await soon(gate.notes)
        assert resources.names()
        waiting.cancel()
    assert not resources.names()


@pytest.mark.parametrize(
    "options", ["workers=1", "workers=1, device=SimulatedDevice()", "workers=1, trace='t.json'"]
)
@pytest.mark.posix
def test_a_caught_ctrl_c_loses_no_batch(tmp_path, options):
    source = f"""
        from aloader.testing import SimulatedDevice
        seen, interrupts = [], []

        def interrupt(_, frame):
            if frame.f_globals["__name__"].startswith("aloader"):
                interrupts.append(1)
                raise KeyboardInterrupt

        with aloader.Loader(range(5000), None, prefetch=16, {options}) as loader:
            batches = iter(loader)
            seen.append(next(batches))
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
            while len(seen) < 5000:
                try:
                    for batch in batches:
                        seen.append(batch)
                    break
                except KeyboardInterrupt:
                    pass
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert seen == list(range(5000)) and len(interrupts) > 100
    """
    run_script(tmp_path, source)
