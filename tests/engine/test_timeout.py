"""``timeout`` replaces a stuck worker, and counts only the time that a batch is worked on."""

import asyncio
import ctypes
import re
import sys
import time

import pytest

from aloader import Loader, Shards, WorkerTimeout
from aloader.engine import driver
from aloader.executors.launch import start_watch
from tests import faults
from tests.faults import first_times
from tests.resuming import plain
from tests.support import Awaited, Made, outcomes, soon

faults.send_by_value(__name__)
ignore_replacements = pytest.mark.filterwarnings(faults.REPLACEMENTS)

# A sample is stuck after half of this, which must outlast a stall on a busy machine.
TIMEOUT = 4.0


@pytest.fixture(autouse=True)
def _a_stuck_worker_has_time_to_write_its_stack(monkeypatch):
    monkeypatch.setattr(driver, "_GRACE", 30)


async def wait_for_ever():
    await asyncio.Event().wait()


@pytest.mark.parametrize("fault", [faults.hold_the_gil, faults.be_stopped], ids=["gil", "stopped"])
def test_a_worker_that_is_stuck_once_costs_nothing(fault, gate):
    dataset = Made(6, lambda index: (index == 3 and first_times(gate, fault)) or index)
    with (
        pytest.warns(UserWarning, match="timeout") as warned,
        Loader(dataset, 2, workers=1, timeout=TIMEOUT) as loader,
    ):
        assert plain(list(loader)) == [[0, 1], [2, 3], [4, 5]]
    assert len(warned) == 1


@ignore_replacements
@pytest.mark.parametrize(
    ("kind", "fault", "concurrency"),
    [
        (Made, faults.hang, 1),
        (Made, faults.hold_the_gil, 1),
        (Made, faults.hang, 4),
        (Awaited, wait_for_ever, 64),
    ],
)
def test_a_stuck_sample_is_tried_twice_then_named_with_its_stack(kind, fault, concurrency, gate):
    dataset = kind(9, lambda index: (gate.note(index) and fault()) if index == 4 else index)
    with Loader(dataset, 3, workers=2, concurrency=concurrency, timeout=TIMEOUT) as loader:
        first, error, last = asyncio.run(outcomes(loader))
    assert (first.tolist(), last.tolist(), gate.notes()) == ([0, 1, 2], [6, 7, 8], [4, 4])
    assert type(error) is WorkerTimeout and error.sample_index == 4
    assert "sample 4 is stuck" in str(error) and f"in {fault.__name__}" in str(error)


@ignore_replacements
def test_a_sample_that_blocks_the_loop_is_told_from_those_that_it_holds_up():
    async def make(index):
        await asyncio.sleep(0.01 * (index != 1))
        return faults.hold_the_gil() if index == 1 else index

    with Loader(Awaited(4, make), 4, workers=1, timeout=TIMEOUT, on_error="skip") as loader:
        assert plain(list(loader)) == [[0, 2, 3]]
        assert loader.stats().skipped == (1,) and "hold_the_gil" in loader.stats().errors[0]


@ignore_replacements
def test_a_reader_that_runs_out_of_time_may_be_only_slow():
    shards = Shards([0], lambda _: iter(faults.hang, 0), shuffle_buffer=9)
    with (
        Loader(shards, 2, shuffle=True, workers=1, timeout=TIMEOUT) as loader,
        pytest.raises(WorkerTimeout, match=r"lane 0 took longer.*raise timeout.*shuffle_buffer"),
    ):
        list(loader)


@ignore_replacements
def test_a_slow_batch_blames_no_sample():
    def slowly(index):
        return time.sleep(TIMEOUT / 40) or index

    with (  # Far too long a batch, since a stall of this process doesn't count against it.
        Loader(Made(500, slowly), 500, workers=1, timeout=TIMEOUT) as loader,
        pytest.raises(WorkerTimeout, match="raise timeout"),
    ):
        list(loader)
    with Loader(Made(50, slowly), 50, workers=1, timeout=TIMEOUT, on_error="skip") as loader:
        assert plain(list(loader)) == [list(range(50))]


def test_time_in_the_queue_and_in_starting_doesnt_count():
    dataset = Made(20, lambda index: time.sleep(TIMEOUT / 16) or index)
    options = {"prefetch": 20, "timeout": TIMEOUT}
    options["worker_init"] = lambda _: time.sleep(1.2 * TIMEOUT)
    with Loader(dataset, workers=1, **options) as loader:
        assert len(list(loader)) == 20 and loader.stats().restarts == 0


@pytest.fixture
def impatient(monkeypatch):
    """A start has little time, which runs from when its stack shows this file's ``worker_init``."""

    def count(watch, count=start_watch.StartWatch._count):
        if "test_timeout.py" not in watch.stack:
            watch.waited = 0.0
        count(watch)

    monkeypatch.setattr(start_watch.StartWatch, "_count", count)
    monkeypatch.setattr(start_watch, "_LATEST", 0.7)  # So no stack is half written at a tick.
    monkeypatch.setattr(start_watch, "_LEAST_TO_START", 3.0)


def test_a_worker_that_hangs_while_starting_is_named_with_its_stack(impatient, caplog):
    def stuck(_):
        faults.hold_the_gil()

    with (
        Loader(range(4), workers=1, timeout=1, worker_init=stuck) as loader,
        pytest.raises(WorkerTimeout, match=r"(?s)worker 0 .* to start.*hold_the_gil.*in stuck"),
    ):
        list(loader)
    assert re.search(r"(?s)worker 0 \(process \d+\) is still starting", caplog.text)


async def test_without_a_timeout_a_slow_start_is_reported_and_goes_on(impatient, caplog, gate):
    async with Loader(range(2), None, workers=1, worker_init=lambda _: gate.wait()) as loader:
        batches = asyncio.create_task(outcomes(loader))
        await soon(lambda: "most recent call first" in caplog.text)
        gate.open()
        assert await batches == [0, 1] and loader.stats().restarts == 0


async def test_a_consumer_that_holds_the_gil_doesnt_count(gate):
    dataset = Made(3, lambda index: (index and gate.wait()) or index)
    async with Loader(dataset, workers=1, timeout=TIMEOUT) as loader:
        async for batch in loader:
            if batch[0] == 0:
                if sys.platform == "win32":
                    ctypes.PyDLL("kernel32").Sleep(int(1000 * (TIMEOUT + 1)))
                else:
                    ctypes.PyDLL(None).sleep(int(TIMEOUT + 1))
                gate.open()
        assert loader.stats().restarts == 0


def test_reading_up_to_a_resumed_position_doesnt_count(gate):
    def read(shard):
        for index in shard:
            time.sleep(TIMEOUT / 30 * gate.is_open())
            yield index

    with Loader(Shards([range(40)], read), 2, workers=1, timeout=TIMEOUT) as loader:
        states = [loader.state_dict() for _ in loader]
        gate.open()
        loader.load_state_dict(states[-3])
        assert plain(list(loader)) == [[36, 37], [38, 39]]


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": -1}, {"timeout": 1, "workers": 0}])
def test_a_timeout_that_cant_be_kept_is_refused(options):
    with pytest.raises(ValueError, match="timeout"):
        Loader(range(4), **options)
