"""Workers are forked from a template where that is safe, and are fresh interpreters elsewhere."""

import importlib
import os
import signal
import sys
import textwrap

import psutil
import pytest

from aloader import Loader, WorkerDied, WorkerError
from tests import faults, resources
from tests.scripts import started
from tests.support import Made, assert_whole, eventually, picture

pytestmark = [pytest.mark.linux, pytest.mark.filterwarnings(faults.REPLACEMENTS)]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Makes a module whose ``make`` is a sample. ``in_worker`` runs when a worker imports it."""

    def write(in_worker, folder=tmp_path):
        folder.mkdir(exist_ok=True)
        source = f"import os\ndef make(index): return index\nif os.getpid() != {os.getpid()}:\n"
        source += textwrap.indent(textwrap.dedent(in_worker), "    ")
        (folder / "imported.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("imported")

    yield write
    del sys.modules["imported"]


def parents_of_workers(module, gate):
    def note(_):
        gate.note(os.getppid())

    with Loader(Made(4, module.make), None, workers=2, worker_init=note) as loader:
        assert list(loader) == [0, 1, 2, 3]
        eventually(lambda: len(gate.notes()) == 2)
    return set(gate.notes())


def test_modules_are_imported_once_for_all_workers_and_their_replacements(module, tmp_path):
    made = module(f"with open({str(tmp_path / 'log')!r}, 'a') as log: log.write('x')")
    with Loader(Made(99, made.make), None, workers=3) as loader:
        batches = iter(loader)
        assert next(batches) == 0
        resources.workers()[0].kill()
        assert list(batches) == list(range(1, 99))
        eventually(lambda: loader.stats().restarts and len(resources.workers()) == 3)
    assert (tmp_path / "log").read_text() == "x"


@pytest.mark.parametrize(
    "in_worker",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "file = os.open(__file__, os.O_RDONLY)",
        "import atexit; atexit.register(int)",
    ],
    ids=["thread", "file", "exit hook"],
)
def test_workers_are_fresh_interpreters_if_an_import_leaves_something_running(
    module, gate, in_worker
):
    assert parents_of_workers(module(in_worker), gate) == {os.getpid()}


def test_a_pool_of_threads_that_stops_for_a_fork_is_no_obstacle(module, gate, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    assert os.getpid() not in parents_of_workers(module("import numpy"), gate)


def test_a_packages_generators_differ_by_worker_unless_it_seeds_them(module, gate, tmp_path):
    package = module(
        """
        import random, numpy as np
        kinds = random.Random, np.random.default_rng, np.random.RandomState
        generators = [random, np.random, *(kind(seed) for seed in (None, 1) for kind in kinds)]
        """,
        tmp_path / "site-packages",
    )

    def draw(number):
        (tmp_path / f"{number}").write_text(" ".join(str(g.random()) for g in package.generators))
        gate.note(number)

    with Loader(range(2), workers=2, worker_init=draw) as loader:
        list(loader)
        eventually(lambda: len(gate.notes()) == 2)
        assert len(psutil.Process().children()) == 1
    first, second = ((tmp_path / name).read_text().split() for name in "01")
    assert [a == b for a, b in zip(first, second, strict=True)] == 5 * [False] + 3 * [True]


@pytest.mark.parametrize(
    ("in_worker", "kind", "words"),
    [
        ("raise OSError('no licence')", WorkerError, "no licence"),
        ("os._exit(3)", WorkerDied, "status 3 while it was starting"),
    ],
)
def test_an_import_that_fails_is_one_error(module, in_worker, kind, words):
    with (
        Loader(Made(4, module(in_worker).make), workers=3) as loader,
        pytest.raises(kind, match=words),
    ):
        list(loader)


def test_no_batch_is_lost_with_the_template():
    with Loader(Made(120, picture), workers=2) as loader:
        found, lost = [], []
        for batch in loader:
            assert_whole(batch)
            found += batch["index"].tolist()
            if len(found) in (1, 60):
                lost.extend(resources.children())
                psutil.Process().children()[0].kill()
                eventually(lambda: all(resources.is_gone(each.pid) for each in lost))
        assert found == list(range(120))
        eventually(lambda: len(resources.workers()) == 2 and len(resources.children()) == 3)


def test_a_stopped_template_holds_up_neither_a_replacement_nor_closing(gate):
    def make(index):
        faults.first_times(gate, lambda: (os.kill(os.getppid(), signal.SIGSTOP), os._exit(1)))
        return index

    with Loader(Made(3, make), None, workers=1) as loader:
        assert list(loader) == [0, 1, 2]
        psutil.Process().children()[0].suspend()
    assert not resources.children()


def test_workers_end_with_the_program_even_if_their_template_went_unnoticed(tmp_path):
    source = """
        batches = iter(aloader.Loader(Made(9, lambda i: i and hold_the_gil()), workers=2))
        next(batches)
        print(flush=True)
        time.sleep(100)
    """
    with started(tmp_path, source) as process:
        process.stdout.readline()
        eventually(lambda: len(resources.workers(process.pid)) == 2)
        workers = resources.workers(process.pid)
        process.send_signal(signal.SIGSTOP)
        workers[0].parent().kill()
        process.kill()
    eventually(lambda: all(resources.is_gone(worker.pid) for worker in workers), timeout=20)
