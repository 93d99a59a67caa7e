"""The batcher: each caller gets its own row, or its own error."""

import asyncio
import collections
import os
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import aloader
from aloader import Batcher, LoaderError, Overloaded, WorkerDied, WorkerError, WorkerTimeout
from aloader.batch.rows import split_rows
from aloader.engine.driver import Driver
from aloader.testing import SimulatedDevice
from tests import resources
from tests.optional import torch, with_torch
from tests.support import hold_the_gil, picture, soon


class Handler:
    """Doubles its batches, and notes them. It can be held."""

    def __init__(self):
        self.batches, self.free = [], asyncio.Event()
        self.free.set()

    async def __call__(self, batch):
        self.batches.append(batch.tolist())
        await self.free.wait()
        return batch * 2

    async def hold(self, batcher):
        self.free.clear()
        request = asyncio.create_task(batcher.submit(0))
        await soon(lambda: self.batches)
        return request


@pytest.fixture
def handler():
    return Handler()


def answers(batcher, items):
    return asyncio.gather(*map(batcher.submit, items), return_exceptions=True)


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.both_loops
async def test_each_caller_gets_its_own_row(workers, concurrency):
    threads = set()

    def handler(batch):
        threads.add(threading.get_ident())
        assert len(batch["index"]) <= 16
        return {"image": batch["image"], "name": [f"n{index}" for index in batch["index"]]}

    options = {"transform": picture, "workers": workers, "concurrency": concurrency}
    async with Batcher(handler, batch_size=16, **options) as batcher:
        rows = await answers(batcher, range(300))
    assert not resources.mappings()
    assert all(row["name"] == f"n{n}" and (row["image"] == n).all() for n, row in enumerate(rows))
    assert len(threads) == 1 and threading.get_ident() not in threads


@pytest.mark.both_loops
async def test_a_lone_request_leaves_and_a_full_batch_does_not_wait(handler, workers):
    async with Batcher(handler, batch_size=4, max_wait=0.001, workers=workers) as batcher:
        assert await batcher.submit(21) == 42
    async with Batcher(handler, batch_size=4, max_wait=1000, workers=workers) as batcher:
        assert await answers(batcher, range(4)) == [0, 2, 4, 6]


async def test_batches_fill_up_while_the_handler_is_busy(handler, workers):
    async with Batcher(handler, batch_size=8, max_wait=0, workers=workers) as batcher:
        requests = [await handler.hold(batcher)]
        for item in range(1, 17):
            requests.append(asyncio.create_task(batcher.submit(item)))
            await asyncio.sleep(0.002)
        handler.free.set()
        assert await asyncio.gather(*requests) == list(range(0, 34, 2))
    assert sorted(map(len, handler.batches)) == [1, 8, 8]


async def test_a_bad_item_fails_alone_and_nothing_is_transformed_twice(handler, workers, gate):
    def transform(item):
        return 60 // gate.note(item)

    options = {"transform": transform, "workers": workers, "max_wait": 1000}
    async with Batcher(handler, batch_size=5, **options) as batcher:
        rows = await answers(batcher, [1, 0, 2, 0, 3])
    assert rows[::2] == [120, 60, 40] and all(type(row) is ZeroDivisionError for row in rows[1::2])
    assert handler.batches == [[60, 30, 20]] and len(gate.notes()) == 5


async def test_items_that_do_not_collate_together_run_as_separate_batches(handler, workers):
    items = [[1, 2], [3], [4, 5], 2**70, [6], np.ones(9000, int)]
    async with Batcher(handler, batch_size=6, max_wait=1000, workers=workers) as batcher:
        rows = await answers(batcher, items)
    assert "doesn't fit" in str(rows.pop(3))
    assert [row.tolist() for row in rows] == [[2, 4], [6], [8, 10], [12], [2] * 9000]
    assert handler.batches[:2] == [[[1, 2], [4, 5]], [[3], [6]]]


async def test_an_item_that_a_custom_collate_refuses_is_found(handler):
    options = {"collate": lambda items: np.array([6 // item for item in items]), "workers": 0}
    async with Batcher(handler, batch_size=4, max_wait=1000, **options) as batcher:
        rows = await answers(batcher, [1, 2, 0, 3])
    assert type(rows.pop(2)) is ZeroDivisionError and rows == [12, 6, 4]


async def test_items_and_samples_that_cannot_be_pickled_fail_alone():
    options = {"transform": lambda item: threading.Lock() if item == "lock" else item}
    async with Batcher(list, batch_size=4, max_wait=1000, workers=1, **options) as batcher:
        rows = await answers(batcher, ["a", "lock", threading.Lock(), "b"])
    assert rows[::3] == ["a", "b"] and all("pickle" in str(row) for row in rows[1:3])


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_an_item_that_kills_its_worker_fails_alone(handler, concurrency):
    options = {"transform": lambda item: os._exit(9) if item in (5, 22) else item}
    async with Batcher(
        handler, batch_size=4, concurrency=concurrency, workers=2, **options
    ) as batcher:
        rows = await answers(batcher, range(40))
        assert await batcher.submit(1) == 2
    assert [type(rows.pop(at)) for at in (22, 5)] == [WorkerDied] * 2
    assert rows == [2 * item for item in range(40) if item not in (5, 22)]


@pytest.mark.parametrize("style", ["sync", "threads", "blocking async"])
async def test_a_stuck_transform_times_out_alone(handler, style):
    def transform(item):
        return hold_the_gil() if item == 2 else item

    async def blocking(item):
        return transform(item)

    options = {
        "transform": blocking if style == "blocking async" else transform,
        "concurrency": 1 if style == "sync" else 4,
    }
    async with Batcher(handler, batch_size=4, timeout=2.5, workers=1, **options) as batcher:
        rows = await answers(batcher, range(6))
    assert type(rows.pop(2)) is WorkerTimeout and rows == [0, 2, 6, 8, 10]


@pytest.mark.both_loops
async def test_an_async_transform_times_out_without_costing_a_worker(handler, workers, monkeypatch):
    async def transform(item):
        if item:  # The quick one never waits, so its time can't run out.
            await asyncio.sleep(item)
        return item

    monkeypatch.setattr(Driver, "_grace", lambda *_: 30)  # Time for the worker to cancel it.
    options = {"transform": transform, "timeout": 0.2, "workers": workers}
    async with Batcher(handler, batch_size=2, **options) as batcher:
        before = resources.children()
        quick, slow = await answers(batcher, [0, 1000])
        assert resources.children() == before
    assert (quick, type(slow)) == (0, WorkerTimeout)


async def test_transforms_overlap_up_to_the_concurrency(handler, gate):
    async def transform(item):
        gate.note(item)
        await soon(gate.is_open)
        return item

    options = {"transform": transform, "concurrency": 6, "workers": 1}
    async with Batcher(handler, batch_size=4, **options) as batcher:
        rows = answers(batcher, range(12))
        await soon(lambda: len(gate.notes()) >= 6)
        await asyncio.sleep(0.05)
        assert len(gate.notes()) == 6
        gate.open()
        assert await rows == list(range(0, 24, 2))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        (lambda batch: 1 / 0, ZeroDivisionError),
        (lambda batch: batch[:1], LoaderError),
        (lambda batch: None, LoaderError),
        (lambda batch: sys.exit(), WorkerError),
        (lambda batch: next(iter(())), (WorkerError, RuntimeError)),
    ],
)
@pytest.mark.both_loops
async def test_a_handlers_error_fails_that_batch_alone(bad, expected, is_async):
    def handler(batch):
        return bad(batch) if 2 in batch else batch

    async def async_handler(batch):
        return handler(batch)

    chosen = async_handler if is_async else handler
    async with Batcher(chosen, batch_size=2, max_wait=1000, workers=0) as batcher:
        rows = await answers(batcher, range(6))
    assert rows[:2] + rows[4:] == [0, 1, 4, 5]
    assert all(isinstance(row, expected) for row in rows[2:4])


@pytest.mark.both_loops
async def test_a_cancelled_request_costs_nothing_and_overload_is_immediate(handler, gate):
    options = {"transform": gate.note, "max_pending": 3, "max_wait": 0, "workers": 1}
    async with Batcher(handler, batch_size=8, **options) as batcher:
        first = await handler.hold(batcher)
        second, third = (asyncio.create_task(batcher.submit(item)) for item in (1, 2))
        await asyncio.sleep(0)
        with pytest.raises(Overloaded):
            await batcher.submit(3)
        second.cancel()
        await asyncio.wait([second])
        fourth = asyncio.create_task(batcher.submit(4))
        await asyncio.sleep(0)
        first.cancel()
        handler.free.set()
        assert await asyncio.gather(third, fourth) == [4, 8]
    assert gate.notes() == [0, 2, 4]


@pytest.mark.both_loops
async def test_closing_answers_every_accepted_request(handler, workers):
    async with Batcher(handler, batch_size=8, max_wait=1000, workers=workers) as batcher:
        rows = answers(batcher, range(21))
        await asyncio.sleep(0)
    assert await rows == list(range(0, 42, 2))
    with pytest.raises(LoaderError, match="closed"):
        await batcher.submit(1)


@pytest.mark.both_loops
async def test_a_cancelled_close_fails_what_is_left_and_still_releases_everything(handler):
    before = resources.held()
    batcher = await Batcher(handler, batch_size=2, workers=1).__aenter__()
    first, rows = await handler.hold(batcher), answers(batcher, range(9))
    closing = asyncio.create_task(batcher.aclose())
    while not closing.done():
        await asyncio.sleep(0.001)
        closing.cancel()
    assert closing.cancelled() and resources.held() <= before
    assert all("closed" in str(row) for row in [first.exception(), *await rows])


async def test_batches_reach_the_handler_on_the_device():
    def handler(batch):
        start = batch["image"].ctypes.data
        spans = [[int(a, 16) for a in where.split("-")] for where in resources.mappings()]
        assert spans and not any(low <= start < high for low, high in spans)
        return batch["image"][:, 0, 0]

    options = {"transform": picture, "device": SimulatedDevice(), "workers": 1}
    async with Batcher(handler, batch_size=4, **options) as batcher:
        rows = await answers(batcher, [*range(20), "bad"])
    assert rows[:20] == list(range(20)) and type(rows[20]) is ValueError


async def test_a_transform_that_cannot_reach_the_workers_fails_on_entry(handler):
    lock = threading.Lock()
    batcher = Batcher(handler, batch_size=2, transform=lambda _: lock, workers=1)
    with pytest.raises(LoaderError, match="async with"):
        await batcher.submit(1)
    with pytest.raises(LoaderError, match="transform -> lock"):
        await batcher.__aenter__()


@pytest.mark.parametrize(
    "options",
    [
        {"handler": 3},
        {"batch_size": 0},
        {"max_wait": None},
        {"max_wait": float("nan")},
        {"max_pending": 0},
        {"timeout": 0},
        {"timeout": 1, "workers": 0},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Batcher(**{"handler": list, "batch_size": 2, **options})


@pytest.mark.parametrize("array", [np.array, with_torch(lambda values: torch.tensor(values))])
def test_what_a_result_means_never_depends_on_its_length(array):
    Pair = collections.namedtuple("Pair", "score label")
    a, b = np.array([1, 2]), np.array([3, 4])
    assert split_rows((a, b), 2) == [(1, 3), (2, 4)]
    assert [row.tolist() for row in split_rows([a, b], 2)] == [[1, 2], [3, 4]]
    assert split_rows(("x", "y"), 2) == ["x", "y"]
    assert split_rows({"p": Pair(array([1, 2]), ["x", "y"]), "q": None}, 2) == [
        {"p": Pair(1, "x"), "q": None},
        {"p": Pair(2, "y"), "q": None},
    ]
    for result, message in [
        ("xy", "is a str"),
        ({"a": a, "b": 1}, r"result\['b'\] must have one row"),
        ((a, b[:1]), r"result\[1\] has 1 rows for 2"),
    ]:
        with pytest.raises(LoaderError, match=message):
            split_rows(result, 2)


async def test_no_item_changes_the_type_of_anothers_batch(handler):
    items = [2**53 + 1, 0.5, None, 3, [1, 2], [1.5, 2]]
    async with Batcher(handler, batch_size=6, max_wait=1000, workers=0) as batcher:
        rows = await answers(batcher, items)
    assert type(rows.pop(2)) is AttributeError
    assert handler.batches == [[2**53 + 1, 3], [0.5], [[1, 2]], [[1.5, 2]]]


async def test_slow_async_items_leave_their_workers_other_slots_free(handler, gate):
    async def transform(item):
        if gate.note(item):
            await soon(gate.is_open)
        return item

    options = {"transform": transform, "max_wait": 0, "workers": 1}
    async with Batcher(handler, batch_size=64, **options) as batcher:
        slow = []
        for item in range(1, 9):
            slow.append(asyncio.create_task(batcher.submit(item)))
            await soon(lambda: len(gate.notes()) == len(slow))
        assert await batcher.submit(0) == 0
        gate.open()


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_the_timeout_is_for_each_item_and_not_its_batch(handler, concurrency):
    options = {"transform": lambda item: time.sleep(0.1) or item, "timeout": 3, "workers": 1}
    size = 48 * concurrency
    async with Batcher(
        handler, batch_size=size, max_wait=1000, concurrency=concurrency, **options
    ) as batcher:
        await answers(batcher, range(size))
    assert handler.batches == [list(range(size))]


async def test_a_failed_copy_is_tried_again_for_each_request(handler):
    device = SimulatedDevice()
    device.fail("copy", MemoryError("too large"), times=2)
    async with Batcher(handler, batch_size=3, max_wait=1000, device=device, workers=0) as batcher:
        first, *rest = await answers(batcher, range(3))
    assert (type(first), rest) == (MemoryError, [2, 4])


SCALARS = st.none() | st.integers(0, 99) | st.floats(0.25, 0.75) | st.text("ab", max_size=2)
FORMS = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from("xy"), inner, min_size=1)
        | st.tuples(inner, inner)
    ),
    max_leaves=8,
)


def marked(form, caller):
    """``form`` with leaves that only this caller has."""
    if isinstance(form, dict):
        return {key: marked(part, caller) for key, part in form.items()}
    if isinstance(form, (list, tuple)):
        return type(form)(marked(part, caller) for part in form)
    if isinstance(form, str):
        return f"{caller}{form}"
    return None if form is None else form + 100 * caller


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(as_lists, value))
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


@pytest.mark.parametrize("collate", [None, lambda items: aloader.collate(items)])
def test_whatever_the_items_hold_an_echo_gives_each_caller_its_own(collate):
    batcher = Batcher(lambda batch: batch, batch_size=3, max_wait=0, workers=0, collate=collate)

    async def ask(items):
        return await answers(batcher, items)

    @settings(max_examples=150)
    @given(st.lists(FORMS, min_size=1, max_size=2), st.integers(1, 3))
    def check(forms, copies):
        items = [marked(form, caller) for caller, form in enumerate(forms * copies)]
        assert as_lists(runner.run(ask(items))) == as_lists(items)

    with asyncio.Runner() as runner:
        runner.run(batcher.__aenter__())
        try:
            check()
        finally:
            runner.run(batcher.aclose())


async def test_conversations_of_any_length_share_a_batch(workers):
    chats = [[{"content": f"{caller}.{n}"} for n in range(2 + caller % 2)] for caller in range(4)]
    views = [[np.full(2, caller), np.full(2, -caller)] for caller in range(4)]

    def handler(batch):
        assert len(batch["chat"]) == 4
        return batch

    items = [{"chat": chat, "views": pair} for chat, pair in zip(chats, views, strict=True)]
    async with Batcher(handler, batch_size=4, max_wait=60, workers=workers) as batcher:
        assert as_lists(await answers(batcher, items)) == as_lists(items)


class Lengths(Handler):
    """For texts: it notes their lengths."""

    async def __call__(self, batch):
        await super().__call__(np.array([len(text) if text else 0 for text in batch]))
        return batch


async def test_like_is_batched_with_like_within_the_budget(workers):
    handler, texts = Lengths(), ["x" * (400 + n if n % 10 == 0 else 1 + n % 30) for n in range(100)]
    options = {"length": len, "max_tokens": 1500, "max_wait": 1000, "workers": workers}
    async with Batcher(handler, batch_size=16, **options) as batcher:
        rows = answers(batcher, texts)
        await soon(lambda: len(handler.batches) == 8)  # Those that are full don't wait.
    assert await rows == texts
    assert sorted(len(batch) for batch in handler.batches if min(batch) >= 400) == [1, 3, 3, 3]
    assert sorted(len(batch) for batch in handler.batches if max(batch) <= 30) == [10] + [16] * 5
    stats = batcher.stats()
    assert (stats.batches, stats.mean_batch_size) == (10, 10)
    assert stats.tokens == sum(map(len, texts))
    assert stats.padded_tokens == sum(len(batch) * max(batch) for batch in handler.batches)
    assert f"{stats.tokens / stats.padded_tokens:.0%} real tokens" in str(stats)


async def test_a_rare_length_is_not_starved_by_full_batches():
    handler = Lengths()
    options = {"length": lambda text: len(text or ""), "max_wait": 0, "workers": 0}
    async with Batcher(handler, batch_size=2, **options) as batcher:
        held = await handler.hold(batcher)
        rows = answers(batcher, ["x"] * 40 + ["x" * 500] + ["x"] * 40)
        await soon(lambda: batcher.stats().pending == 82)
        handler.free.set()
        await asyncio.gather(held, rows)
    assert handler.batches.index([500]) == 21  # After those that came before it, and no others.


async def test_an_item_with_a_bad_length_fails_alone():
    lengths = {"fine": 3, "long": 11, "half": 1.5, "negative": -1}
    options = {"length": lengths.__getitem__, "max_tokens": 10, "workers": 0}
    async with Batcher(list, batch_size=4, **options) as batcher:
        fine, long, half, negative, unknown = await answers(batcher, [*lengths, "unknown"])
    assert fine == "fine" and type(unknown) is KeyError
    assert "11 tokens, which is more than max_tokens=10" in str(long)
    assert all("length(item) must be" in str(error) for error in (half, negative))
    assert batcher.stats().failed == 4


@pytest.mark.parametrize("options", [{"max_tokens": 8}, {"length": 8}, {"length": asyncio.sleep}])
def test_length_must_be_a_sync_function(options):
    with pytest.raises((TypeError, ValueError), match="length"):
        Batcher(list, batch_size=4, **options)


async def test_stats_count_every_request_once(handler, workers):
    def transform(item):
        time.sleep(0.02)
        return 60 // (item + 1)

    options = {"transform": transform, "max_pending": 3, "workers": workers}
    batcher = Batcher(handler, batch_size=4, **options)
    assert (batcher.stats().answered, batcher.stats().seconds) == (0, 0)
    async with batcher:
        held = await handler.hold(batcher)
        bad, dropped, refused = (asyncio.create_task(batcher.submit(n)) for n in (-1, 1, 2))
        await asyncio.sleep(0.05)
        assert batcher.stats().pending == 3
        dropped.cancel()
        handler.free.set()
        await asyncio.gather(held, bad, dropped, refused, return_exceptions=True)
    stats = batcher.stats()
    counts = stats.answered, stats.failed, stats.overloaded, stats.cancelled, stats.pending
    assert counts == (1, 1, 1, 1, 0) and stats == batcher.stats()
    assert stats.seconds > stats.latency_p50 > stats.handler_seconds > 0.03
    assert stats.transform_seconds > 0.01 and "1 answered" in str(stats)
