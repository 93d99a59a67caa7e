"""On threads, quick samples are made a job at a time, and those that wait still overlap."""

import asyncio
import threading

import numpy as np
import pytest

import aloader
from aloader import Loader
from aloader.worker import concurrent_runner, whole_jobs
from aloader.worker.whole_jobs import Pace
from tests.resuming import plain, with_draw
from tests.support import Made, outcomes


@pytest.fixture
def all_is_quick(monkeypatch):
    monkeypatch.setattr(whole_jobs, "_SLACK", 60)


def test_one_thread_makes_all_of_a_quick_job(all_is_quick):
    dataset = Made(640, lambda _: threading.Event().wait(1e-6) or threading.get_ident())
    with Loader(dataset, 16, workers=0, concurrency=8) as loader:
        assert [len(set(batch)) for batch in loader] == [1] * 40


def test_the_other_threads_take_over_from_one_that_waits():
    together = threading.Barrier(4, timeout=60)
    dataset = Made(400, lambda index: (index >= 396 and together.wait(), index)[1])
    with Loader(dataset, 8, workers=0, concurrency=4) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(400))


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_batches_draws_and_bad_samples_are_those_of_one_thread(all_is_quick, on_error):
    own = threading.local()

    def make(index):
        buffer = vars(own).setdefault("buffer", np.zeros(2))
        buffer[:] = 1 / (index % 13), aloader.rng().random()
        return buffer

    def run(concurrency):
        options = {"concurrency": concurrency, "transform": with_draw, "on_error": on_error}
        with Loader(Made(100, make), 7, workers=0, **options) as loader:
            found = asyncio.run(outcomes(loader))
        return [getattr(each, "sample_index", None) or str(plain(each)) for each in found]

    assert run(4) == run(1)


def test_a_coroutine_from_a_plain_function_is_still_awaited():
    with Loader(Made(40, lambda i: asyncio.sleep(0, i)), 4, workers=0, concurrency=3) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(40))


def test_quick_files_are_read_a_batch_at_a_time(all_is_quick, tmp_path, monkeypatch):
    (path := tmp_path / "rows.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(200)))
    monkeypatch.setenv("ALOADER_CACHE", str(tmp_path / "cache"))
    singly = []
    monkeypatch.setattr(
        concurrent_runner, "WholeJob", lambda *a: singly.append(a) or whole_jobs.WholeJob(*a)
    )
    with Loader(aloader.open_dataset(path), 10, workers=0, concurrency=2) as loader:
        assert np.concatenate([batch["n"] for batch in loader]).tolist() == list(range(200))
    assert 1 <= len(singly) <= 3


def test_slow_jobs_are_tried_whole_ever_more_rarely():
    pace, tried = Pace(), []
    for number in range(1000):
        if pace.takes_next():
            tried.append(number)
            pace.note(quick=False)
    assert len(tried) < 12 and not pace.is_steady
    for _ in range(400):
        if pace.takes_next():
            pace.note(quick=True)
    assert pace.takes_next() and pace.is_steady
