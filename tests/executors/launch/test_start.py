"""Workers start from any kind of program, and a failed start is one clear error."""

import asyncio
import collections
import concurrent.futures
import contextlib
import gc
import os
import threading
import weakref

import pytest

from aloader import Loader, LoaderError, WorkerError
from tests import other_loop, resources
from tests.scripts import ROOT, WITH_A_CONSOLE, run_script
from tests.support import Awaited, Made, collect, lists, soon


@pytest.mark.both_loops
def test_a_script_with_no_main_guard_runs_once_and_gets_its_own_classes(tmp_path, loop_module):
    source = """
        import collections, dataclasses, enum
        print("started")
        Pair = collections.namedtuple("Pair", "left right")
        Colour = enum.Enum("Colour", "RED BLUE")
        scale = 1

        @dataclasses.dataclass
        class Sample:
            pair: Pair
            colour: Colour
            def scaled(self):
                return (self.pair.left * scale).tolist()

        class Data:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return Sample(Pair(index, str(index)), Colour.BLUE)

        async def main():
            global scale
            async for batch in aloader.Loader(Data(), 2, transform=lambda s: s, workers=2):
                scale = 10  # A method that came back from a worker wouldn't see this.
                assert type(batch) is Sample and type(batch.pair) is Pair
                assert batch.colour[0] is Colour.BLUE
                print(batch.scaled())

        run(main())
    """
    assert run_script(tmp_path, source, loop_module)[0] == "started\n[0, 10]\n[20, 30]\n"


def test_workers_get_the_parents_path_folder_arguments_and_one_native_thread(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helper.py").write_text(
        "def read(_):\n    with open('note') as file: return file.read()"
    )
    (tmp_path / "lib/note").write_text("found")
    source = """
        sys.path.append(os.path.abspath("lib"))
        import helper
        os.chdir("lib")
        sys.argv.append("--flag")
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ["MKL_NUM_THREADS"] = "3"

        def more(text):
            return text, sys.argv[1], os.environ["OMP_NUM_THREADS"], os.environ["MKL_NUM_THREADS"]

        print(*next(iter(aloader.Loader(Made(1, helper.read), None, transform=more, workers=1))))
        assert "OMP_NUM_THREADS" not in os.environ
    """
    assert run_script(tmp_path, source)[0] == "found --flag 1 3\n"


async def test_a_dataset_that_cannot_be_pickled_is_named_before_any_worker_starts():
    dataset = Made(4)
    dataset.clients = {"main": Made(0, threading.Lock())}
    lock = threading.Lock()
    for loader, name in [
        (Loader(dataset, workers=2), r"dataset.clients\['main'\].make \(a lock\)"),
        (Loader(range(4), transform=lambda _: lock, workers=2), "transform -> lock"),
    ]:
        async with loader:
            with pytest.raises(LoaderError, match=name):
                await collect(loader)
            assert not resources.children() and loader.epoch == 0


async def test_a_dataset_that_cannot_be_unpickled_is_one_error_and_no_restart(gate):
    class Unwilling(Made):
        def __setstate__(self, state):
            gate.note(1)
            raise OSError("no licence server")

    async with Loader(Unwilling(4), workers=2) as loader:
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"Unwilling.*no licence server"):
                await collect(loader)
    assert len(gate.notes()) <= 2


def test_output_from_workers_is_visible_and_harmless(tmp_path, loop_module):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(1, b'at start-up\\n')")
    (tmp_path / "noisy.py").write_text(
        "import os, subprocess, sys\n"
        "print('at import')\n"
        "def make(index):\n"
        "    print('printed')\n"
        "    os.write(1, b'written\\n')\n"
        "    os.system('echo from a child')\n"
        "    reader = [sys.executable, '-Ic', 'import sys; sys.stdin.read()']\n"
        "    subprocess.run(reader, close_fds=False, check=True)\n"
        "    sys.stderr.write('e' * 1_000_000)\n"
        "    return index\n"
    )
    source = """
        import noisy

        async def main():
            print(await lists(aloader.Loader(Made(4, noisy.make), 2, workers=1)))

        run(main())
    """
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    out, err = run_script(tmp_path, source, loop_module, quiet=False, env=path, **WITH_A_CONSOLE)
    assert "[[0, 1], [2, 3]]" in out and err == "e" * 4_000_000
    texts = ["at start-up", "at import", "printed", "written", "from a child"]
    assert [out.count(text) for text in texts] == [2, 2, 4, 4, 4]


def test_a_parent_without_standard_streams_can_load(tmp_path):
    source = """
        for descriptor in 0, 1, 2:
            os.close(descriptor)
        dataset = Made(4, lambda i: os.system("echo a && echo b >&2") * 0 + i)
        assert [b.tolist() for b in aloader.Loader(dataset, 2, workers=2)] == [[0, 1], [2, 3]]
    """
    run_script(tmp_path, source)


@pytest.mark.both_loops
async def test_cancelling_at_any_moment_of_start_up_reaps_every_child():
    async def load():
        async with Loader(range(100), workers=2) as loader:
            async for _ in loader:
                await asyncio.Event().wait()

    before = resources.held()
    for ticks, seconds in [*((t, 0) for t in range(12)), *((0, 0.001 * 2**n) for n in range(9))]:
        task = asyncio.create_task(load())
        for _ in range(ticks):
            await asyncio.sleep(0)
        if seconds:
            await asyncio.sleep(seconds)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and resources.held() <= before


@pytest.mark.parametrize("kind", [Made, Awaited])
def test_one_loader_and_one_iterator_serve_successive_loops(workers, kind):
    async def take(batches):
        return (await anext(batches)).item()

    with Loader(kind(40), workers=workers, concurrency=3) as loader:
        for run in asyncio.run, other_loop.run:
            assert run(lists(loader)) == [[index] for index in range(40)]
        batches = aiter(loader)
        assert [run(take(batches)) for run in [asyncio.run, other_loop.run] * 20] == list(range(40))


@pytest.mark.parametrize("run", [asyncio.run, other_loop.run], ids=["asyncio", other_loop.NAME])
def test_loaders_on_several_threads_outlive_the_threads_that_started_them(run):
    loaders = [Loader(range(start, start + 4), 2, workers=2) for start in (0, 10, 20)]
    expected = [[[s, s + 1], [s + 2, s + 3]] for s in (0, 10, 20)]
    for _ in range(2):
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            assert list(threads.map(lambda loader: run(lists(loader)), loaders)) == expected
    for loader in loaders:
        loader.close()


@pytest.mark.torch
def test_uvloops_policy_and_torchs_loader_do_not_disturb_it(tmp_path):
    source = """
        import torch, uvloop, warnings
        warnings.simplefilter("ignore")
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

        async def main():
            async with aloader.Loader(range(4), 2, workers=2) as loader:
                print(await lists(loader))
                print(len(list(torch.utils.data.DataLoader(range(4), num_workers=1))))
                print(await lists(loader))

        run(main())
    """
    assert run_script(tmp_path, source)[0] == "[[0, 1], [2, 3]]\n4\n[[0, 1], [2, 3]]\n"


async def test_a_function_may_lead_back_to_the_loader_which_can_still_be_dropped():
    class Trainer:
        def __init__(self):
            self.loader = Loader(range(4), 2, collate=self.collate, workers=1)

        def collate(self, samples):
            return samples, len(self.loader)

    before = resources.held()
    assert await collect(Trainer().loader) == [([0, 1], 2), ([2, 3], 2)]
    gc.collect()
    await soon(lambda: resources.held() <= before)


def test_a_failed_start_does_not_keep_the_callers_frames():
    def train(model):
        with Loader(range(4), worker_init=lambda _: 1 / 0, workers=1) as loader:
            list(loader)

    model = Made(0)
    reference = weakref.ref(model)
    with contextlib.suppress(ZeroDivisionError):
        train(model)
    del model
    gc.collect()
    assert reference() is None


async def test_indices_may_be_of_the_users_own_classes_and_need_no_length():
    Key = collections.namedtuple("Key", "row")

    class Table:
        def __getitem__(self, key):
            return key.row if type(key) is Key else key

    async with Loader(Table(), 2, sampler=[0, Key(1), Key(2)], workers=1) as loader:
        assert await lists(loader) == [[0, 1], [2]]
