"""What each system does in a way of its own. The rest of the core suite runs on all of them."""

import asyncio
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

from aloader import ImageFolder, Loader, LoaderError, WorkerDied, load_state, save_state
from aloader.executors.processes import ProcessPool
from aloader.memory import segments
from aloader.wire.recipe import SHORTEST_LAP
from aloader.worker import stopwatch
from tests import faults, resources
from tests.memory.test_pool import new_segment
from tests.scripts import WITH_A_CONSOLE, run_script, started
from tests.support import Awaited, Gate, Made, assert_whole, collect, eventually, picture, soon


async def test_a_folder_of_images_is_loaded_by_workers_and_resumed_from_a_file(tmp_path):
    for number in range(6):
        folder = tmp_path / "bilder" / ["käfer", "猫"][number // 3]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (200, 200), (number, 10, 26)).save(folder / f"{number}.png")
    images = ImageFolder(tmp_path / "bilder")
    async with Loader(images, 2, workers=1) as loader:
        first = await anext(aiter(loader))
        await save_state(loader.state_dict(), tmp_path / "state.json")
    async with Loader(images, 2, workers=1) as loader:
        loader.load_state_dict(await load_state(tmp_path / "state.json"))
        batches = [first, *await collect(loader)]
    pixels = np.concatenate([batch["image"][:, 0, 0] for batch in batches])
    assert pixels.tolist() == [[number, 10, 26] for number in range(6)]
    assert np.ravel([batch["label"] for batch in batches]).tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("kind", [Made, Awaited])
def test_every_byte_crosses_the_pipes_unchanged(kind):
    keys = [bytes(range(256)), b"\r\n", b"\n\x1a\r"]
    with Loader(kind(0, bytes), None, sampler=keys, workers=1) as loader:
        assert list(loader) == keys


def test_segments_and_descriptors_do_not_pile_up_and_the_leak_check_sees_both():
    before = resources.held()
    with Loader(Made(1000, picture), workers=1, prefetch=2) as loader:
        for number, batch in enumerate(loader):
            if number % 100 == 99:
                kinds = [item.split()[0] for item in resources.held() - before]
                assert 1 <= kinds.count("mapping") <= 12 and 3 <= kinds.count("descriptor") <= 24
            assert_whole(batch)
    del batch
    assert resources.held() <= before


async def test_staggered_workers_serve_as_they_come_and_closing_waits_for_none(monkeypatch):
    monkeypatch.setattr(ProcessPool, "_stagger", 1000)
    async with Loader(range(8), workers=3) as loader:
        assert len(await collect(loader)) == 8
        assert len(resources.workers()) == 1
    monkeypatch.setattr(ProcessPool, "_stagger", 0.01)
    async with Loader(range(8), workers=3) as loader:
        await collect(loader)
        await soon(lambda: len(resources.workers()) == 3)


@pytest.mark.parametrize("kind", [stopwatch.Stopwatch, stopwatch.ConcurrentStopwatch])
@pytest.mark.parametrize("share", [0.1, 1.0])
def test_jobs_shorter_than_a_tick_of_windowss_cpu_clock_still_show_their_computing(
    kind, share, monkeypatch
):
    now, laps = 0.0, []
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now)
    if sys.platform != "win32":
        monkeypatch.setattr(stopwatch, "_GROWTH", 1.0)
    watch = kind(SHORTEST_LAP)
    watch._cpu = lambda: int(now * share * 64) / 64
    for _ in range(2000):
        watch.start()
        now += 0.003
        watch.mark(stopwatch.READ)
        laps.append(stopwatch.Lap(*watch.lap()))
    assert sum(lap.computing for lap in laps) == pytest.approx(now * share, rel=0.05)


@pytest.mark.posix
@pytest.mark.parametrize("memfd", [pytest.param(True, marks=pytest.mark.linux), False])
def test_a_segments_mode_admits_its_owner_alone_under_any_umask(memfd):
    umask = os.umask(0)
    try:
        slab, pickled = new_segment(memfd=memfd), segments.open_anonymous(1)
    finally:
        os.umask(umask)
    path = slab.name.partition("#")[0] if memfd else f"/dev/shm{slab.name}"
    modes = [os.stat(each).st_mode & 0o777 for each in (path, pickled)]
    slab.withdraw()
    segments.close(pickled)
    assert modes == [0o600, 0o600]


@pytest.mark.posix
def test_the_name_of_a_jobs_slab_fits_macos_for_a_trillion_jobs():
    slab = segments.Segments(None).create(1, f"{segments.new_label()}{10**12:x}")
    name = slab.name
    slab.withdraw()
    assert len(name) <= 31


@pytest.mark.windows
def test_a_mappings_access_list_admits_its_owner_alone():
    from aloader._util import win32

    advapi32, slab = ctypes.WinDLL("advapi32"), new_segment()
    read_control, access_list = 0x20000, 4
    named = win32.OpenFileMapping(read_control, False, slab.name)
    for handle in named, segments.open_anonymous(1):
        record, text = ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
        assert advapi32.GetKernelObjectSecurity(
            ctypes.c_void_p(handle), access_list, record, 4096, ctypes.byref(ctypes.c_ulong())
        )
        segments.close(handle)
        assert advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW(
            record, 1, access_list, ctypes.byref(text), None
        )
        (entry,) = text.value.split("(")[1:]
        assert entry.startswith("A;") and entry.endswith(f";{win32.user()})")
    slab.withdraw()


@pytest.mark.windows
def test_a_mapping_outlives_its_maker_once_a_reader_has_it_and_is_never_made_anew():
    made = new_segment()
    made.view()[:] = 7
    name, size = made.name, made.size
    read = segments.attach(name, size)
    made.withdraw()
    del made
    again = segments.attach(name, size)
    assert (again.view() == 7).all()
    read.withdraw()
    again.withdraw()
    del read, again
    with pytest.raises(LoaderError) as caught:
        segments.attach(name, size)
    assert type(caught.value.__cause__) is FileNotFoundError


@pytest.mark.windows
@pytest.mark.parametrize("dataset", ["Made", "Awaited"])
def test_the_selector_policy_works_in_the_caller_and_in_workers(tmp_path, dataset):
    source = f"""
        asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())

        class Data({dataset}):
            def __setstate__(self, state):  # As a library does when it is imported.
                asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())
                vars(self).update(state)

        async def main():
            assert isinstance(asyncio.get_running_loop(), asyncio.SelectorEventLoop)
            async with aloader.Loader(Data(4), 2, workers=1, concurrency=2) as loader:
                print(await lists(loader))

        run(main())
    """
    assert run_script(tmp_path, source)[0] == "[[0, 1], [2, 3]]\n"


@pytest.mark.windows
def test_the_callers_loop_keeps_the_wake_up_that_ctrl_c_needs(tmp_path):
    source = """
        def wake_up():
            signal.set_wakeup_fd(socket := signal.set_wakeup_fd(-1))
            return socket

        async def main():
            before = wake_up()
            async with aloader.Loader(range(4), workers=0) as loader:
                await collect(loader)
            assert wake_up() == before != -1

        run(main())
    """
    run_script(tmp_path, source)


@pytest.mark.windows
@pytest.mark.parametrize(
    ("code", "words"),
    [(0xC0000005, r"STATUS_ACCESS_VIOLATION \(0xC0000005\)"), (0xE06D7363, "status 0xE06D7363")],
)
async def test_a_crash_wakes_the_consumer_with_its_name(code, words):
    def crash(_):
        import _winapi

        _winapi.TerminateProcess(_winapi.GetCurrentProcess(), code)

    async with Loader(range(4), worker_init=crash, workers=1) as loader:
        with pytest.raises(WorkerDied, match=words):
            await collect(loader)


@pytest.mark.windows
def test_a_worker_is_the_interpreter_itself_in_the_parents_venv():
    dataset = Made(1, lambda _: [os.getpid(), sys.prefix, sys.executable])
    with Loader(dataset, None, workers=1) as loader:
        assert list(loader) == [[resources.children()[0].pid, sys.prefix, sys.executable]]


@pytest.mark.windows
@pytest.mark.parametrize("ending", ["parent killed", "loader closed"])
@pytest.mark.parametrize("launcher", [False, True])
def test_a_worker_that_holds_the_gil_ends_even_behind_a_launcher(tmp_path, launcher, ending):
    gate = Gate(tmp_path / "gate")
    source = f"""
        gate = Gate("gate")
        if {launcher}:  # As with a kind of launcher that the package knows nothing of.
            sys._base_executable = sys.executable

        def make(index):
            if index:
                gate.note(os.getpid())
                hold_the_gil()
            return index

        with aloader.Loader(Made(2, make), workers=1) as loader:
            next(iter(loader))
            print(os.getpid(), flush=True)
            gate.wait()
        print(flush=True)
        time.sleep(100)
    """
    with started(tmp_path, source) as process:
        parent = psutil.Process(int(process.stdout.readline()))
        eventually(gate.notes)
        (worker,) = gate.notes()
        in_a_venv = sys.prefix != sys.base_prefix
        assert (psutil.Process(worker).ppid() != parent.pid) == (launcher and in_a_venv)
        if ending == "parent killed":
            parent.kill()
        else:
            gate.open()
            assert process.stdout.readline() == "\n"
        eventually(lambda: resources.is_gone(worker), timeout=10)


@pytest.mark.windows
@pytest.mark.filterwarnings(faults.REPLACEMENTS)
async def test_a_samples_child_outlives_its_worker_and_keeps_no_pipe_open(monkeypatch):
    def make(_):
        command = [sys._base_executable, "-Ic", "import time; time.sleep(100)"]
        make.child = subprocess.Popen(command, close_fds=False)
        return make.child.pid

    # So that only the pipe's closing can tell of the worker's end.
    monkeypatch.setattr("aloader.executors.launch.process._LINGER", 1000)
    async with Loader(Made(1, make), None, workers=1) as loader:
        (child,) = await collect(loader)
        try:
            (worker,) = psutil.Process().children()
            worker.kill()
            await soon(lambda: psutil.Process().children() not in ([], [worker]), timeout=30)
            assert not resources.is_gone(child)
        finally:
            os.kill(child, signal.SIGTERM)


@pytest.mark.windows
def test_two_threads_can_wake_a_loop_at_once():
    """asyncio counts on this, and drops a byte that is refused. Wine needs ``mend_wine`` for it."""
    reading, writing = socket.socketpair()
    with reading, writing, ThreadPoolExecutor(2) as threads:
        writing.setblocking(False)
        sent = threads.map(lambda _: sum(writing.send(b"\0") for _ in range(1000)), range(2))
        assert list(sent) == [1000, 1000]


def on_its_own_console(tmp_path, source):
    """The script's output. ``press()`` there is a Ctrl-C that its workers get too."""
    prelude = """
        import ctypes, threading
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # It may have inherited deafness.

        def press():
            assert ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
    """
    return run_script(tmp_path, prelude + source, **WITH_A_CONSOLE)[0]


@pytest.mark.windows
def test_ctrl_c_and_ctrl_break_are_left_to_a_parent_that_handles_them(tmp_path):
    source = """
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))

        def make(_):
            signal.raise_signal(signal.SIGBREAK)  # Wine's console can't send this one.
            return os.getpid()

        with aloader.Loader(Made(100, make), None, workers=1) as loader:
            workers = set()
            for step, worker in enumerate(loader):
                workers.add(worker)
                if step == 10:
                    press()
                    eventually(lambda: seen)
            print(len(workers.union(loader)))
    """
    assert on_its_own_console(tmp_path, source) == "1\n"


@pytest.mark.windows
@pytest.mark.parametrize("consume", ["list(loader)", "run(collect(loader))"])
def test_ctrl_c_interrupts_a_wait_for_a_stuck_worker(tmp_path, consume):
    source = f"""
        gate = Gate("gate")
        threading.Thread(target=lambda: (eventually(gate.notes), press())).start()
        stuck = Made(1, lambda _: (gate.note(1), hold_the_gil()))
        try:
            with aloader.Loader(stuck, workers=1) as loader:
                {consume}
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert on_its_own_console(tmp_path, source) == "interrupted\n"


@pytest.mark.windows
async def test_a_save_waits_for_a_reader_that_has_the_file_open(tmp_path, monkeypatch):
    path, refused, replace = tmp_path / "state.json", threading.Event(), os.replace

    def noting(*paths):
        try:
            replace(*paths)
        except PermissionError:
            refused.set()
            raise

    await save_state({"step": 1}, path)
    monkeypatch.setattr(os, "replace", noting)
    with open(path):
        saving = asyncio.create_task(save_state({"step": 2}, path))
        await soon(refused.is_set)
    await saving
    assert await load_state(path) == {"step": 2}
