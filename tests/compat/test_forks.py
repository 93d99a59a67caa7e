"""``DataLoader``'s workers are forks of the caller wherever torch's would be."""

import contextlib
import faulthandler
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import os
import signal
import sqlite3
import tempfile
import threading
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from PIL import ImageFile

from aloader import DataLoader, Loader, WorkerDied, WorkerTimeout
from aloader.engine import driver
from tests import faults, resources
from tests.compat.support import Stream
from tests.scripts import started
from tests.support import Awaited, Made, assert_whole, collect, eventually, picture

pytestmark = [
    pytest.mark.linux,
    pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:This process .* is multi-"),
]
ignore_replacements = pytest.mark.filterwarnings(faults.REPLACEMENTS)


def forking(dataset, *args, num_workers=1, **options):
    return DataLoader(
        dataset, *args, num_workers=num_workers, multiprocessing_context="fork", **options
    )


def test_handles_locks_and_other_packages_settings_are_inherited(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("name", "zipped")
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    database, lock = sqlite3.connect(":memory:"), threading.Lock()

    def make(_):
        with lock:
            [(number,)] = database.execute("select 7")
            return [archive.read("name"), number, ImageFile.LOAD_TRUNCATED_IMAGES]

    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert list(forking(Made(1, make), None)) == [[b"zipped", 7, True]]
    database.close()


def test_multiprocessings_values_and_queues_work_and_each_worker_has_its_own_name():
    context = multiprocessing.get_context("fork")
    count, queue = context.Value("i"), context.Queue()
    shared = torch.zeros(8).share_memory_()

    def make(index):
        if index == 0:  # Or one worker might make the whole pass while the other starts.
            eventually(lambda: count.value % 8)
        with count.get_lock():
            count.value += 1
        queue.put(index)
        shared[index] = index
        return multiprocessing.current_process().name

    loader = forking(Made(8, make), None, num_workers=2)
    assert len({*loader, *loader}) == 4
    assert count.value == 16 and shared.tolist() == list(range(8))
    assert sorted(queue.get(timeout=30) for _ in range(16)) == sorted([*range(8)] * 2)
    queue.close()
    queue._writer.close()
    queue._reader.close()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_passs_workers_end_with_it_and_with_them_what_its_dataset_opened(context):
    dataset = Made(4, lambda _: os.getpid())
    with DataLoader(dataset, None, num_workers=2, multiprocessing_context=context) as loader:
        for limit in None, 1:
            pids = set(itertools.islice(loader, limit))
            eventually(lambda: not resources.workers())
            assert all(map(resources.is_gone, pids))
        list(loader)
        assert context == "spawn" or not resources.children()


def test_slabs_serve_one_pass_after_another_and_a_dropped_loader_lets_go_of_them():
    before = resources.held()
    loader = forking(Made(40, picture), 2)

    class Leads:
        to = loader

    def slabs():
        with open("/proc/self/maps") as maps:
            return {line.split()[4] for line in maps if "memfd:aloader" in line}

    assert sum(1 for _ in loader) == 20
    first = slabs()
    next(iter(loader))
    assert first & slabs()
    for _ in range(2):
        iter(loader)
        for batch in loader:
            assert_whole(batch)
    assert len(slabs()) <= 16
    del loader, batch, Leads
    gc.collect()
    eventually(lambda: resources.held() <= before)


class Failing:
    def __iter__(self):
        yield from range(9)
        raise ZeroDivisionError


@pytest.mark.parametrize(
    "options",
    [{"worker_init_fn": lambda _: 1 / 0}, {"collate_fn": lambda _: 1 / 0}, {"sampler": Failing()}],
    ids=["start", "batch", "sampler"],
)
def test_a_loader_whose_pass_has_failed_can_be_dropped(options):
    def fail():
        loader = forking(range(9), **options)
        with contextlib.suppress(ZeroDivisionError):
            list(loader)
            pytest.fail("nothing was raised")
        return weakref.ref(loader)

    before, loader = resources.held(), fail()
    eventually(lambda: (gc.collect(), loader() is None)[1])
    eventually(lambda: resources.held() <= before)


def test_the_callers_exit_hooks_and_buffers_stay_its_own(tmp_path):
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder, open(tmp_path / "log", "w") as log:
        log.write("once")
        assert list(forking(range(2), None, num_workers=2)) == [0, 1]
        assert os.path.isdir(folder)
    assert (tmp_path / "log").read_text() == "once"


def test_a_thread_that_is_printing_at_the_fork_holds_up_no_worker(tmp_path, monkeypatch):
    inside, forked, fork = threading.Event(), threading.Event(), os.fork

    class Slow(io.FileIO):
        def write(self, data):
            if threading.current_thread() is printer:
                inside.set()
                forked.wait()
            return super().write(data)

    def fork_while_printing():
        monkeypatch.setattr(os, "fork", fork)
        printer.start()
        inside.wait()
        if pid := fork():
            forked.set()
        return pid

    printer = threading.Thread(target=lambda: print("thread", flush=True))
    with io.TextIOWrapper(io.BufferedWriter(Slow(tmp_path / "out", "a"))) as out:
        with contextlib.redirect_stdout(out):
            monkeypatch.setattr(os, "fork", fork_while_printing)
            loader = forking(range(2), None, worker_init_fn=lambda _: print("worker"))
            assert list(loader) == [0, 1]
            printer.join()
        assert loader.stats().restarts == 0
    assert sorted((tmp_path / "out").read_text().split()) == ["thread", "worker"]


@ignore_replacements
@pytest.mark.parametrize("kind", [Made, Stream])
@pytest.mark.parametrize("victim", ["worker", "template"])
def test_no_batch_is_lost_with_a_worker_or_the_template(kind, victim, gate):
    def both_have_started():
        return len({worker.pid for worker in resources.workers()} & {*gate.notes()}) == 2

    options = {"persistent_workers": True, "worker_init_fn": lambda _: gate.note(os.getpid())}
    with forking(kind(60, picture), None, num_workers=2, **options) as loader:
        for _ in range(2):
            found = []
            for batch in loader:
                found.append(batch["index"])
                assert (batch["image"] == batch["index"]).all()
                if len(found) == 10:
                    eventually(both_have_started)
                    (template,) = psutil.Process().children()
                    lost = template.children()[: None if victim == "template" else 1]
                    (template if victim == "template" else lost[0]).kill()
                    for each in lost:  # Or the pass may end first.
                        eventually(functools.partial(resources.is_gone, each.pid))
            assert found == list(range(60))
        assert loader.stats().restarts == (4 if victim == "template" else 2)


@ignore_replacements
async def test_a_template_is_replaced_while_the_consumer_waits(gate):
    def make(index):
        faults.first_times(gate, lambda: (os.kill(os.getppid(), signal.SIGKILL), faults.hang()))
        return index

    async with forking(Awaited(3, make), None) as loader:
        assert await collect(loader) == [0, 1, 2]


@ignore_replacements
def test_lost_and_stuck_samples_are_runtime_errors_also_under_the_callers_own_watchdog(monkeypatch):
    def make(index):
        return [int, faults.be_killed, faults.hang][index]()

    monkeypatch.setattr(driver, "_GRACE", 30)  # Time for the stuck worker to write its stack.
    faulthandler.dump_traceback_later(1000, file=2)
    try:
        batches = iter(forking(Made(3, make), None, timeout=4))
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert next(batches) == 0
    for kind, words in (WorkerDied, "sample 1 kills"), (WorkerTimeout, "(?s)sample 2 is.*in hang"):
        with pytest.raises(RuntimeError, match=words) as caught:
            next(batches)
        assert type(caught.value) is kind
    assert list(batches) == []


def test_a_fork_keeps_nothing_of_the_loaders_that_are_running():
    with (
        Loader(Made(200, picture), 2, workers=1) as fresh,
        forking(Made(200, picture), 2) as forked,
        forking(range(2), None, persistent_workers=True) as last,
    ):
        passes = iter(fresh), iter(forked)
        kept = [next(each) for each in passes]
        theirs = {each.split()[2] for each in resources.descriptors() if " pipe:" in each}
        others = resources.children()
        assert list(last) == [0, 1]
        assert [sum(1 for _ in each) for each in passes] == [99, 99]
        fresh.close()
        assert all(resources.is_gone(other.pid) for other in others)
        theirs -= {each.split()[2] for each in resources.descriptors()}
        for process in resources.children():
            folder = f"/proc/{process.pid}/fd"
            held = {os.readlink(f"{folder}/{name}") for name in os.listdir(folder)}
            assert theirs and held.isdisjoint(theirs)
    for batch in kept:
        assert_whole(batch)


def test_threads_fork_while_other_loaders_start_and_log(caplog):
    def make(index):
        logging.getLogger("data").warning("made")
        return index

    def passes(_):
        return [list(forking(Made(4, make), None, num_workers=2)) for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(passes, range(3))) == 3 * [3 * [[0, 1, 2, 3]]]
    assert caplog.messages == 36 * ["made"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["SIGKILL", "Ctrl-C"])
def test_nothing_outlives_the_program_and_its_script_runs_once(tmp_path, ending):
    source = """
        import atexit, warnings
        warnings.simplefilter("ignore")
        atexit.register(print, "hook")
        print("buffered", end=" ")
        stuck = Made(9, lambda index: index and hold_the_gil())
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        loaders = [aloader.Loader(stuck, workers=1)]
        loaders += [aloader.DataLoader(stuck, **options) for _ in range(2)]
        passes = []
        try:
            for loader in loaders:
                passes.append(iter(loader))
                next(passes[-1])
            print(flush=True)
            next(passes[-1])
        finally:
            print("unwound")
    """
    with started(tmp_path, source) as process:
        assert process.stdout.readline() == "buffered \n"
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) == 6
        (os.kill if ending == signal.SIGKILL else os.killpg)(process.pid, ending)
        out, err = process.communicate(timeout=60)
    eventually(lambda: all(resources.is_gone(each.pid) for each in family), timeout=20)
    if ending == signal.SIGINT:
        assert out == "unwound\nhook\n" and err.splitlines().count("KeyboardInterrupt") == 1


def test_errors_name_torchs_arguments():
    with pytest.raises(ValueError, match="prefetch_factor must"):
        list(forking(range(2), prefetch_factor=0))
