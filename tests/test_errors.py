"""Errors arrive in their batch's place, and the pass goes on."""

import asyncio
import dataclasses
import functools
import signal
import sys
import threading
import traceback

import numpy as np
import pytest

from aloader import CollateError, Loader, LoaderError, WorkerError
from tests.support import Awaited, Made, collect, outcomes, soon
from tests.test_loader import every_mode


def failing_at(bad, make_error):
    def make(index):
        if index == bad:
            raise make_error()
        return index

    return make


def text_of(error):
    return "".join(traceback.format_exception(error))


async def only_error(dataset, **options):
    """Of three batches of two, the second must fail and the others arrive."""
    async with Loader(dataset, 2, **options) as loader:
        first, error, last = await outcomes(loader)
        assert loader.epoch == 1
    assert (np.ravel(first).tolist(), np.ravel(last).tolist()) == ([0, 1], [4, 5])
    return error


@every_mode
async def test_an_error_keeps_its_type_and_tells_its_sample_and_traceback(kind, mode):
    error = await only_error(kind(6, failing_at(3, lambda: IndexError("no such row"))), **mode)
    assert type(error) is IndexError and str(error) == "no such row"
    assert error.sample_index == 3
    assert "sample 3" in text_of(error) and "raise make_error()" in text_of(error)


@every_mode
@pytest.mark.parametrize(
    "stop", [StopIteration, StopAsyncIteration, SystemExit, asyncio.CancelledError, GeneratorExit]
)
def test_an_exception_that_would_end_the_loop_is_an_error(kind, mode, stop):
    with Loader(kind(6, failing_at(3, stop)), 2, **mode) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises((WorkerError, RuntimeError)) as caught:
            next(batches)
        assert next(batches).tolist() == [4, 5]
    assert stop.__name__ in text_of(caught.value) and caught.value.sample_index == 3


@pytest.mark.both_loops
async def test_a_sample_that_cancels_its_own_task_is_an_error(workers):
    async def make(index):
        if index == 2:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        return index

    assert "CancelledError" in str(await only_error(Awaited(6, make), workers=workers))


async def test_an_exception_with_two_constructor_arguments_keeps_its_type():
    class HttpError(Exception):
        def __init__(self, status, url):
            super().__init__(f"{status} from {url}")
            self.status = status

    error = await only_error(Made(6, failing_at(2, lambda: HttpError(503, "/a"))), workers=1)
    assert (type(error), str(error), error.status) == (HttpError, "503 from /a", 503)


async def test_a_frozen_exception_keeps_its_type():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    error = await only_error(Made(6, failing_at(2, lambda: Frozen(7))), workers=1)
    assert (type(error), error.code) == (Frozen, 7)


async def test_an_exception_that_holds_a_lock_arrives_as_a_worker_error():
    def make_error():
        error = ValueError("the row is locked")
        error.lock = threading.Lock()
        return error

    error = await only_error(Made(6, failing_at(2, make_error)), workers=1)
    assert type(error) is WorkerError and "ValueError: the row is locked" in str(error)
    assert "raise make_error()" in text_of(error)


@pytest.mark.parametrize("kind", [Made, Awaited])
async def test_a_sample_that_cannot_be_pickled_is_an_error_at_its_batch(kind):
    dataset = kind(6, lambda index: threading.Lock() if index == 3 else index)
    error = await only_error(dataset, collate=list, workers=1)
    assert "lock" in str(error) and "samples 2, 3" in text_of(error)


async def test_a_sample_that_cannot_be_unpickled_is_an_error_at_its_batch():
    class OneWay:
        def __reduce__(self):
            return int, ("one way",)

    dataset = Made(6, lambda index: OneWay() if index == 3 else index)
    error = await only_error(dataset, collate=list, workers=1)
    assert type(error) is WorkerError and "one way" in str(error)


async def test_a_collate_error_names_the_datasets_own_indices(workers):
    dataset = Made(6, lambda index: [index] * (2 if index == 3 else 1))
    error = await only_error(dataset, workers=workers)
    assert type(error) is CollateError
    assert "sample 2 has shape (1,), but sample 3 has shape (2,)" in str(error)


@every_mode
async def test_of_several_bad_samples_the_first_is_reported(kind, mode):
    def make(index):
        return int("x") if index in (2, 3) else index

    assert (await only_error(kind(6, make), **mode)).sample_index == 2


@pytest.mark.parametrize("concurrency", [1, 4])
async def test_a_failed_getitems_is_retried_to_find_the_sample(workers, concurrency):
    class Many(Made):
        def __getitems__(self, indices):
            return [self.make(index) for index in indices]

    class Short(Made):
        def __getitems__(self, indices):
            return indices[:1] if 2 in indices else indices

    mode = {"workers": workers, "concurrency": concurrency}
    error = await only_error(Many(6, failing_at(3, KeyError)), **mode)
    assert (type(error), error.sample_index) == (KeyError, 3)
    assert "list of 2 samples" in str(await only_error(Short(6), **mode))


async def test_a_coroutine_from_sync_code_is_explained(workers):
    error = await only_error(Made(6, lambda i: asyncio.sleep(0) if i == 2 else i), workers=workers)
    assert "async def" in str(error)


@every_mode
async def test_an_error_in_worker_init_is_raised_and_moves_nothing(kind, mode):
    async with Loader(kind(6), worker_init=lambda _: 1 / 0, **mode) as loader:
        with pytest.raises(ZeroDivisionError) as caught:
            next(iter(loader))
        with pytest.raises(ZeroDivisionError):
            await collect(loader)
        assert loader.epoch == 0
    assert "worker_init" in text_of(caught.value)


def test_ctrl_c_in_a_sample_on_the_callers_thread_loses_nothing():
    presses = [KeyboardInterrupt()]

    def make(index):
        if index == 3 and presses:
            raise presses.pop()
        return index

    batches = iter(Loader(Made(6, make), 2, workers=0))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]


@pytest.mark.both_loops
async def test_closing_wakes_a_task_that_waits_for_a_batch(gate):
    async with Loader(Made(4, lambda index: gate.note(index) or gate.wait()), workers=1) as loader:
        waiting = asyncio.create_task(collect(loader))
        await soon(gate.notes)
    with pytest.raises(LoaderError, match="closed"):
        await waiting


def test_ctrl_c_in_an_async_sample_on_the_callers_loop_is_not_a_bad_batch():
    presses = [KeyboardInterrupt()]

    def make(index):
        if index == 3 and presses:
            raise presses.pop()
        return index

    seen = []

    async def read():
        async for batch in batches:
            seen.append(batch.tolist())

    with Loader(Awaited(6, make), 2, workers=0) as loader:
        batches = aiter(loader)
        with pytest.raises(KeyboardInterrupt):
            asyncio.run(read())
        asyncio.run(read())
    assert seen == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("kind", ["function", "partial", "object"])
def test_a_signal_handlers_exit_is_not_taken_for_a_bad_sample(kind):
    class Handler:
        def __call__(self, *_):
            sys.exit(7)

    def make(index):
        return signal.raise_signal(signal.SIGTERM) if index == 1 else sys.exit(3)

    handlers = {"function": Handler().__call__, "partial": functools.partial(Handler(), 0)}
    before = signal.signal(signal.SIGTERM, handlers.get(kind, Handler()))
    try:
        with Loader(Made(2, make), workers=0, on_error="skip") as loader:
            with pytest.raises(SystemExit, match="7"):
                list(loader)
            assert loader.stats().skipped == (0,)
    finally:
        signal.signal(signal.SIGTERM, before)
