"""Live sources: any sync or async iterable, read once in the consumer's process."""

import asyncio
import dataclasses
import itertools
import logging
import queue
import random
import threading

import numpy as np
import pytest

import aloader
from aloader import Loader, LoaderError, StateError
from aloader.engine.feeds import live
from aloader.wire import messages
from tests import resources
from tests.scripts import run_script
from tests.support import assert_whole, collect, lists, outcomes, picture, soon

pytestmark = pytest.mark.both_loops


def generated(items):
    yield from items


async def awaited(items):
    try:
        for item in items:
            await asyncio.sleep(0)
            yield item
    finally:
        getattr(items, "close", int)()


async def drained(inbox):
    while (item := await inbox.get()) is not None:
        yield item


both_kinds = pytest.mark.parametrize("source", [generated, awaited])


@both_kinds
@pytest.mark.parametrize("concurrency", [1, 3])
async def test_items_are_transformed_and_batched_in_order(source, workers, concurrency):
    options = {"transform": picture, "workers": workers, "concurrency": concurrency}
    async with Loader(source(range(23)), 4, **options) as loader:
        batches = await collect(loader)
        assert loader.epoch == 1
    assert [len(batch["index"]) for batch in batches] == [4, 4, 4, 4, 4, 3]
    assert np.concatenate([batch["index"] for batch in batches]).tolist() == list(range(23))
    for batch in batches:
        assert_whole(batch)


@both_kinds
@pytest.mark.parametrize(
    ("length", "drop_last", "expected"),
    [(3, False, [[0, 1], [2]]), (3, True, [[0, 1]]), (2, False, [[0, 1]]), (0, False, [])],
)
def test_sync_for_and_the_last_batch(source, workers, length, drop_last, expected):
    with Loader(source(range(length)), 2, drop_last=drop_last, workers=workers) as loader:
        assert [batch.tolist() for batch in loader] == expected


def test_draws_do_not_depend_on_the_workers():
    def draws(source, workers):
        options = {"transform": lambda _: aloader.rng().random(), "workers": workers}
        return np.concatenate(list(Loader(source(range(9)), 2, **options))).tolist()

    assert draws(generated, 0) == draws(awaited, 0) == draws(generated, 2)
    assert len(set(draws(generated, 0))) == 9


@both_kinds
async def test_an_endless_source_is_held_back_and_closed(source, workers, monkeypatch):
    monkeypatch.setattr(live, "_PATIENCE", 60)  # Its thread ends by itself, however slowly.
    read, closed = [], []

    def endless():
        try:
            for number in itertools.count():
                read.append(number)
                yield number
        finally:
            closed.append(True)

    async with Loader(source(endless()), 4, workers=workers) as loader:
        await anext(aiter(loader))
        await soon(lambda: len(read) >= 4 * (1 + 2 * (workers or 1) + 2))
        await asyncio.sleep(0.1)
        assert len(read) <= 4 * (1 + 8 * (workers or 1) + 2)
    assert closed == [True]


def test_on_demand_a_source_is_read_and_closed_in_the_callers_thread():
    events = []

    def source():
        try:
            while True:
                events.append(threading.get_ident())
                yield 0
        finally:
            events.append(-threading.get_ident())

    generator = source()
    with Loader(generator, 2, workers=0) as loader:
        next(iter(loader))
    assert events == [threading.get_ident()] * 2 + [-threading.get_ident()]


async def test_a_blocking_source_is_read_off_the_loop_and_does_not_hold_up_closing(workers):
    inbox = queue.SimpleQueue()
    async with Loader(iter(inbox.get, None), 2, workers=workers) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        for item in 1, 2:
            await asyncio.sleep(0.01)
            inbox.put(item)
        assert (await first).tolist() == [1, 2]
    inbox.put(None)


async def test_a_source_that_never_waits_does_not_starve_the_loop():
    async def greedy():
        other = asyncio.create_task(asyncio.sleep(0.01))
        while not other.done():
            yield 0

    async with Loader(greedy(), 10**9, workers=0) as loader:
        assert len(await collect(loader)) == 1


async def test_max_wait_sends_a_short_batch(workers):
    inbox = asyncio.Queue()
    async with Loader(drained(inbox), 3, max_wait=0.01, workers=workers) as loader:
        batches = aiter(loader)
        for items, expected in [([1], [[1]]), ([2, 3, 4, 5], [[2, 3, 4], [5]])]:
            for item in items:
                inbox.put_nowait(item)
            got = [(await anext(batches)).tolist() for _ in expected[:1]]
            while sum(map(len, got)) < len(items):
                got.append((await anext(batches)).tolist())
            assert np.concatenate(got).tolist() == items and max(map(len, got)) <= 3


async def test_a_batch_waits_for_all_of_max_wait():
    inbox = asyncio.Queue()
    async with Loader(drained(inbox), 2, max_wait=100, workers=0) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        for item in 1, 2:
            await asyncio.sleep(0.05)
            inbox.put_nowait(item)
        assert (await first).tolist() == [1, 2]


async def test_cancelling_next_neither_cancels_the_source_nor_loses_an_item(workers):
    chance, seen = random.Random(1), []

    async def slow():
        for number in range(200):
            await asyncio.sleep(0.0005)
            yield number

    async with Loader(slow(), 3, max_wait=0.001, workers=workers) as loader:
        batches = aiter(loader)
        while len(seen) < 200:
            try:
                async with asyncio.timeout(chance.random() * 0.002):
                    seen += (await anext(batches)).tolist()
            except TimeoutError:
                pass
    assert seen == list(range(200))


@both_kinds
@pytest.mark.parametrize("error", [OSError, SystemExit])
async def test_the_sources_error_comes_after_the_items_before_it(source, workers, error):
    def failing():
        yield from range(5)
        raise error("unplugged")

    async with Loader(source(failing()), 2, workers=workers) as loader:
        *batches, last = await outcomes(loader)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert type(last) is (OSError if error is OSError else aloader.WorkerError)
    assert "unplugged" in str(last)


def test_on_demand_the_sources_error_comes_last_too():
    batches = iter(Loader((1 // (3 - n) for n in range(9)), 2, workers=0))
    assert [next(batches).tolist(), next(batches).tolist()] == [[0, 0], [1]]
    with pytest.raises(ZeroDivisionError):
        next(batches)


async def test_an_item_that_cannot_travel_fails_only_its_batch():
    class OneWay:
        def __reduce__(self):
            return int, ("one way",)

    items = iter([0, threading.Lock(), OneWay(), 3])
    async with Loader(items, None, workers=1) as loader:
        first, locked, one_way, last = await outcomes(loader)
    assert (first, last) == (0, 3) and "lock" in str(locked) and "one way" in str(one_way)


@both_kinds
async def test_after_break_an_iterator_goes_on_with_nothing_lost(source, workers):
    async with Loader(source(range(40)), 2, workers=workers) as loader:
        old = aiter(loader)
        assert (await anext(old)).tolist() == [0, 1]
        new = aiter(loader)
        assert (await anext(new)).tolist() == [2, 3]
        with pytest.raises(LoaderError, match="newer pass"):
            await anext(old)
        assert np.concatenate(await lists(new)).tolist() == list(range(4, 40))
        with pytest.raises(LoaderError, match="used up"):
            await collect(loader)


async def test_an_iterator_goes_on_from_sync_to_async_loops_and_back():
    async with Loader(iter(range(30)), 2, workers=0) as loader:
        seen = [next(iter(loader)), await anext(aiter(loader)), *loader]
    assert np.concatenate(seen).tolist() == list(range(30))


@both_kinds
async def test_a_source_that_can_be_iterated_again_starts_again(source, workers):
    method = "__iter__" if source is generated else "__aiter__"
    again = type("Again", (), {method: lambda self: source(range(20))})()
    async with Loader(again, 5, workers=workers) as loader:
        await anext(aiter(loader))
        for _ in range(2):
            assert np.concatenate(await lists(loader)).tolist() == list(range(20))


class Inbox:
    def __init__(self):
        self.queue = queue.SimpleQueue()
        for item in [*range(60), None]:
            self.queue.put(item)

    def __iter__(self):
        yield from iter(self.queue.get, None)


class Popping:
    def __init__(self):
        self.items = list(range(60))

    async def __aiter__(self):
        while self.items:
            yield self.items.pop(0)


class Slotted:
    __slots__ = ("__items",)

    def __init__(self):
        self.__items = iter(range(60))

    def __iter__(self):
        return (item for item in self.__items)


class Nested:
    def __init__(self):
        self.inboxes = {"a": list(range(60))}

    def __iter__(self):
        while self.inboxes["a"]:
            yield self.inboxes["a"].pop(0)


async def test_a_source_that_only_holds_other_things_starts_again():
    class Logged:
        def __init__(self):
            self.log, self.passes, self.read = logging.getLogger("test"), itertools.count(), 0

        def __iter__(self):
            self.log.debug("pass %d", next(self.passes))
            for item in range(12):
                self.read += 1
                yield item

    async with Loader(Logged(), 4, workers=0) as loader:
        assert [(await anext(aiter(loader))).tolist() for _ in range(4)] == [[0, 1, 2, 3]] * 4


@pytest.mark.parametrize("kind", [Inbox, Popping, Slotted, Nested])
async def test_break_loses_nothing_of_a_source_that_reading_uses_up(kind, workers):
    async with Loader(kind(), 4, workers=workers) as loader:
        found = [loader.set_epoch(n) or await anext(aiter(loader)) for n in range(15)]
    assert np.concatenate(found).tolist() == list(range(60))


def test_a_source_whose_loop_has_ended_raises_after_what_was_read():
    with Loader(awaited(itertools.count()), 2, workers=0) as loader:
        batches = aiter(loader)

        async def first():
            return await anext(batches)

        batch = asyncio.run(first())
        *rest, error = asyncio.run(outcomes(batches))
    seen = np.concatenate([batch, *rest]).tolist()
    assert seen == list(range(len(seen))) and "event loop ends" in str(error)


@pytest.mark.parametrize("as_bytes", [False, True])
async def test_large_items_travel_through_shared_memory(monkeypatch, as_bytes):
    sizes, frame = [], messages.frame
    monkeypatch.setattr(messages, "frame", lambda m: sizes.append(len(f := frame(m))) or f)
    items = (np.full(200_000, number, np.uint8) for number in range(200))
    options = {"transform": lambda item: int(np.frombuffer(item, np.uint8).mean()), "workers": 1}
    async with Loader(map(bytes, items) if as_bytes else items, 2, **options) as loader:
        assert np.concatenate(await lists(loader)).tolist() == list(range(200))
        assert len(resources.mappings()) <= 3
    assert sum(size > 10_000 for size in sizes) <= 3


async def test_a_transform_may_keep_its_items():
    kept = []

    def check(item):
        kept.append(item)
        return all((image["image"] == image["index"]).all() for image in kept)

    async with Loader(map(picture, range(30)), 2, transform=check, workers=1) as loader:
        assert np.all(await collect(loader))


async def test_an_items_class_comes_back_as_itself_also_from_a_replaced_worker():
    @dataclasses.dataclass
    class Event:
        number: int

    original = Event.__init__
    async with Loader(map(Event, range(50)), None, workers=1) as loader:
        batches = aiter(loader)
        await anext(batches)
        resources.workers()[0].kill()
        events = [event for event in await outcomes(batches) if type(event) is Event]
    assert len(events) >= 48 and Event.__init__ is original


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"sampler": [0]},
        {"batch_sampler": [[0]]},
        {"distributed": True},
        {"rank": 0, "world_size": 2},
        {"even": False},
        {"max_wait": -1},
        {"drop_last": True, "max_wait": 1},
    ],
    ids=str,
)
def test_what_a_live_source_cannot_honour_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Loader(iter([]), **options)


def test_it_has_no_length_or_position_and_others_have_no_max_wait():
    loader = Loader(iter([]))
    with pytest.raises(TypeError, match="live"):
        len(loader)
    with pytest.raises(StateError, match="no position"):
        loader.state_dict()
    with pytest.raises(StateError, match="no position"):
        loader.load_state_dict(Loader([]).state_dict())
    with pytest.raises(ValueError, match="max_wait"):
        Loader([1], max_wait=1)
    with pytest.raises(TypeError, match="Call it"):
        Loader(generated)


@pytest.mark.parametrize("source", ["blocked()", "waiting()"])
def test_a_program_that_ends_while_its_source_waits_exits_silently(tmp_path, loop_module, source):
    script = f"""
        def blocked():
            yield 1
            time.sleep(1000)

        async def waiting():
            yield 1
            await asyncio.sleep(1000)

        loader = aloader.Loader({source}, workers=1)

        async def main():
            print(await anext(aiter(loader)))

        run(main())
    """
    assert run_script(tmp_path, script, loop_module)[0] == "[1]\n"


@both_kinds
async def test_a_wrapper_around_one_iterator_goes_on_too(source):
    iterator = source(range(40))
    method = "__iter__" if source is generated else "__aiter__"
    async with Loader(type("Wrapper", (), {method: lambda _: iterator})(), 2, workers=0) as loader:
        seen = [await anext(aiter(loader)), *await collect(loader)]
    assert np.concatenate(seen).tolist() == list(range(40))


async def test_closing_closes_a_generator_that_no_pass_has_read():
    plain, other = generated(range(9)), awaited(range(9))
    next(plain), await anext(other)
    for source in plain, other:
        await Loader(source).aclose()
    assert list(plain) == await collect(other) == []


async def test_a_generators_clean_up_may_await():
    async def source():
        try:
            while True:
                yield 0
        finally:
            for _ in range(5):
                await asyncio.sleep(0)
            await asyncio.sleep(0.001)
            closed.append(True)

    closed = []
    for _ in range(50):
        async with Loader(source(), 2, workers=0) as loader:
            await anext(aiter(loader))
    assert len(closed) == 50


async def test_an_iterator_that_rewinds_itself_is_not_used_up():
    class Rewinding:
        def __iter__(self):
            self.items = iter(range(3))
            return self

        def __next__(self):
            return next(self.items)

    async with Loader(Rewinding(), 3, workers=0) as loader:
        assert await lists(loader) == await lists(loader) == [[0, 1, 2]]
    loader = Loader(iter(range(3)), 3, workers=0)
    assert sum(1 for _ in loader) == 1
    with pytest.raises(LoaderError, match="used up"):
        next(iter(loader))
