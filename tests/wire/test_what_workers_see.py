"""Workers see the dataset, the user's modules and shared memory as the program has them."""

import asyncio
import functools
import importlib
import mmap
import multiprocessing
import os
import re
import sys
import textwrap
import threading
import types

import numpy as np
import pytest

import aloader
from aloader.batch.collation import collate
from aloader.datasets.sources import SourceKind
from aloader.wire import own_modules
from aloader.wire.recipe import Recipe
from aloader.wire.snapshot import snapshot
from tests.scripts import run_script
from tests.support import Made

CONFIG = """
    import threading, types
    cfg = types.SimpleNamespace(size=224)
    guarded = types.SimpleNamespace(lock=threading.Lock(), size=1)
    SCALE, DYNAMIC, LATE, LOCK, BACKEND = 1, 1, 1, threading.Lock(), None
    REGISTRY, unread = {}, None
    connection, is_open = None, False

    def sized(settings=cfg):
        return settings.size

    def patched():
        return "as imported"

    def connect():
        global connection, is_open
        if not is_open:
            connection, is_open = threading.Lock(), True
        return connection
"""
DATA = """
    import own_config
    from own_config import cfg

    class Base:
        depth = 1

    class Data(Base):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            from own_config import LATE
            with own_config.LOCK, own_config.connect():
                return {
                    "size": cfg.size, "scale": own_config.SCALE, "depth": self.depth, "late": LATE,
                    "default": own_config.sized(), "guarded": own_config.guarded.size,
                    "dynamic": getattr(own_config, "DYNA" + "MIC"), "patched": own_config.patched(),
                    "made": [make() for make in own_config.REGISTRY.values()],
                    "backend": own_config.BACKEND,
                }
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, source in ("own_config", CONFIG), ("own_data", DATA):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_config"), importlib.import_module("own_data")
    del sys.modules["own_config"], sys.modules["own_data"]


def flat(loader):
    return [value for batch in loader for value in batch.tolist()]


def snapshot_of(dataset, transform=None):
    return snapshot(Recipe(SourceKind.INDEXED, dataset, transform, collate, None, True, 1))


def test_workers_have_the_settings_of_the_users_modules_in_each_pass(project):
    config, data = project
    config.cfg.size, config.SCALE, config.DYNAMIC, config.LATE = 384, 2, 3, 4
    config.guarded.size, data.Base.depth, config.unread = 5, 6, threading.Lock()
    config.REGISTRY["mine"], config.patched = lambda: 7, lambda: "patched"
    dataset = data.Data()
    with aloader.Loader(dataset, None, workers=1) as loader:
        assert list(loader) == [dataset[0]]  # Which also opens the connection here.
        config.cfg.size, data.Base.depth = 512, 8
        assert list(loader) == [dataset[0]]
        assert dataset[0]["default"] == 512


def test_a_setting_that_cannot_travel_is_refused_by_name(project):
    config, data = project
    config.BACKEND = threading.Lock()
    with (
        aloader.Loader(data.Data(), None, workers=1) as loader,
        pytest.raises(aloader.LoaderError, match=r"has set own_config\.BACKEND, which can't"),
    ):
        list(loader)


HELD_BESIDE_A_LOCK = """
    import enum, numpy, pathlib, threading, types
    Side = enum.Enum("Side", "LEFT RIGHT")
    TABLE = {"lock": threading.Lock(), "a": 1, (1, 2): 2, Side.LEFT: 3, Side.RIGHT: 4, float: 5}
    TABLE |= dict.fromkeys(ODD := [pathlib.Path("a"), numpy.int64(3), frozenset("a")], 1)
    STEPS = [threading.Lock(), 1, 2, 3]
    FIXED = threading.Lock(), 1
    SPACE = types.SimpleNamespace(lock=threading.Lock(), a=1, b=2)
    OPENED = {"file": open(__file__), "size": 1, "kept": 2}

    class Slotted:
        __slots__ = "lock", "size", "gone"
    SLOTTED = Slotted()
    SLOTTED.lock, SLOTTED.size, SLOTTED.gone = threading.Lock(), 1, 1

    def look(_):
        slots = SLOTTED.size, hasattr(SLOTTED, "gone")
        tables = [[*table.items()][1:] for table in (TABLE, OPENED)]
        return repr([tables, slots, STEPS[1:], FIXED[1:], sorted(vars(SPACE))])
"""


def test_what_was_removed_or_changed_beside_a_lock_is_so_in_workers(project, tmp_path):
    (tmp_path / "own_held.py").write_text(textwrap.dedent(HELD_BESIDE_A_LOCK))
    importlib.invalidate_caches()
    held = importlib.import_module("own_held")
    try:
        del held.TABLE["a"], held.TABLE[held.Side.LEFT], held.STEPS[2:], held.SPACE.a
        held.TABLE.update({(1, 2): 6, held.Side.RIGHT: 7, float: 8})
        held.TABLE.update(dict.fromkeys(held.ODD, 2))
        held.OPENED["size"] = held.SLOTTED.size = 9
        del held.SLOTTED.gone
        with aloader.Loader([0], None, transform=held.look, workers=1) as loader:
            assert list(loader) == [held.look(0)]
            held.FIXED = held.FIXED[:1]
            with pytest.raises(aloader.LoaderError, match=r"has set own_held\.FIXED, which can't"):
                list(loader)
    finally:
        del sys.modules["own_held"]
        held.OPENED["file"].close()


DELETED = """
    import threading
    SIZE, STEPS = 1, [threading.Lock()]

    class Base:
        size = "base"

    class Sub(Base):
        size = "sub"

    def look(_):
        return Sub.size, globals().get("SIZE"), STEPS[1:]
"""


def test_a_deleted_global_or_class_attribute_is_gone_in_workers_too(project, tmp_path):
    (tmp_path / "own_deleted.py").write_text(textwrap.dedent(DELETED))
    importlib.invalidate_caches()
    module = importlib.import_module("own_deleted")
    try:
        with aloader.Loader([0], None, transform=module.look, workers=1) as loader:
            assert list(loader) == [("sub", 1, [])]
            del module.Sub.size, module.SIZE
            assert list(loader) == [("base", None, [])]
            module.STEPS += [2, 3]
            assert list(loader) == [("base", None, [2, 3])]
    finally:
        del sys.modules["own_deleted"]


def test_odd_entries_among_the_modules_are_left_alone(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            raise AssertionError(f"it was loaded for {name}")

    class Pretends:
        __slots__, __class__ = (), types.ModuleType

    with monkeypatch.context() as patch:
        for number, entry in enumerate([Lazy("lazy"), Pretends(), None]):
            patch.setitem(sys.modules, f"odd_{number}", entry)
        imported = own_modules.Imported()
    assert not imported.any_reloaded()
    assert not own_modules.is_own(Pretends())


class Gate:
    """Pickling it waits until the loop has had a turn."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __reduce__(self):
        self.reached.set()
        assert threading.current_thread() is not threading.main_thread() and self.opened.wait(60)
        return int, ()


async def test_a_large_dataset_is_checked_for_changes_while_the_loop_goes_on():
    gate = Gate()
    dataset = [*((n, str(n)) for n in range(50_000)), gate]
    async with aloader.Loader(dataset, None, sampler=[7], workers=1) as loader:
        first = asyncio.ensure_future(anext(aiter(loader)))
        while not gate.reached.is_set():
            await asyncio.sleep(0.001)
        gate.opened.set()
        assert await first == (7, "7")
        dataset[7] = "changed"
        cancelled = asyncio.ensure_future(anext(aiter(loader)))
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert "aloader-snapshot" not in [thread.name for thread in threading.enumerate()]
        assert [batch async for batch in loader] == ["changed"]


async def test_tasks_share_one_check_and_another_may_grow_the_dataset_meanwhile():
    def checks():
        return [thread for thread in threading.enumerate() if thread.name == "aloader-snapshot"]

    gate = Gate()
    gate.opened.set()
    dataset = [*((n, str(n)) for n in range(50_000))]
    options = {"collate": lambda samples, gate=gate: samples[-1], "workers": 1}
    async with aloader.Loader(dataset, 30_000, **options) as loader:
        assert len([batch async for batch in loader]) == 2
        gate.opened.clear()
        gate.reached.clear()
        batches = aiter(loader)
        both = asyncio.gather(anext(batches), anext(batches))
        while not gate.reached.is_set():
            await asyncio.sleep(0.001)
        running = len(checks())
        dataset.append((50_000, "new"))
        gate.opened.set()
        assert max(await both) == (50_000, "new") and running == 1


TRICKY = """
    import contextlib, functools, threading, types
    cfg, DEPTH, HANDLES = types.SimpleNamespace(size=1), 1, {"size": 1}

    class Client:
        backend = None

        def __init__(self):
            self.connection, self.size = None, 1

        def connect(self):
            if self.connection is None:
                self.connection = threading.Lock()

        @classmethod
        def use(cls, backend):
            cls.backend = backend

    client = Client()

    def handle(name):
        if name not in HANDLES:
            HANDLES[name] = threading.Lock()

    @contextlib.contextmanager
    def deeper():
        yield DEPTH

    @functools.singledispatch
    def describe(value):
        return 1

    class Data:
        def __init__(self):
            self.cfg = cfg

        def __len__(self):
            return 1

        def __getitem__(self, index):
            self.cfg = self.cfg or None
            client.connect(), handle("first")
            with deeper() as depth:
                return [cfg.size, client.size, HANDLES["size"], depth, describe(0)]
"""


def test_settings_travel_beside_what_is_opened_on_first_use_and_through_decorators(project):
    config = rewritten(project[0], TRICKY)
    dataset = config.Data()
    config.cfg.size = config.client.size = config.HANDLES["size"] = config.DEPTH = 2
    config.describe.register(int, lambda _: 2)
    assert dataset[0] == [2] * 5
    with aloader.Loader(dataset, None, workers=1) as loader:
        assert list(loader) == [[2] * 5]
        config.Client.use(threading.Lock())
        with pytest.raises(aloader.LoaderError, match=r"has set own_config\.Client\.backend"):
            list(loader)


def rewritten(module, source):
    with open(module.__file__, "w") as file:
        file.write(textwrap.dedent(source))
    return importlib.reload(module)


FROM_IMPORTS = """
    import os
    from os import environ
    from random import choice, random
    from numpy.random import rand

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return os.getpid(), environ is os.environ, random(), choice(range(10**9)), rand()
"""


def test_functions_imported_from_random_draw_from_the_workers_own_seeded_generators(project):
    dataset, runs = rewritten(project[0], FROM_IMPORTS).Data(), []
    for _ in range(2):
        with aloader.Loader(dataset, None, workers=1) as loader:
            runs.append([batch[1:] for batch in loader])
            first = next(iter(loader))[0]
            dataset[0]  # Draws here are no change to the dataset.
            assert next(iter(loader))[0] == first
    assert runs[0] == runs[1]
    assert runs[0][0][0] is True


class Opens:
    def __init__(self):
        self.lock, self.locks, self.value = None, {}, 1

    def __len__(self):
        return 1

    @functools.cached_property
    def cached(self):
        return threading.Lock()

    def __getitem__(self, index):
        if self.lock is None:
            self.lock = threading.Lock()
        if not hasattr(self, "late"):
            self.late = types.SimpleNamespace(lock=threading.Lock(), owner=self)
        with self.cached, self.locks.setdefault(index, threading.Lock()):
            return os.getpid(), self.value, HANDLES.setdefault(index, threading.Lock()).locked()


HANDLES = {}


def test_a_sample_read_in_the_program_between_passes_may_open_what_it_needs():
    dataset = Opens()
    Opens()[0]
    with aloader.Loader(dataset, None, workers=1) as loader:
        first = list(loader)
        dataset[0]
        assert list(loader) == first
        dataset.value = threading.Lock()  # No sample sets this, so it is a change.
        with pytest.raises(aloader.LoaderError, match=r"dataset\.lock .* can't be pickled"):
            list(loader)


def test_a_scripts_global_may_be_opened_between_passes(tmp_path):
    source = """
        import threading
        lock = None
        def read(index):
            global lock
            lock = lock or threading.Lock()
            return os.getpid()
        with aloader.Loader(range(1), None, transform=read, workers=1) as loader:
            first = list(loader)
            read(0)
            assert list(loader) == first
    """
    run_script(tmp_path, source)


CONTAINERS = """
    import threading
    STEPS, NAMED, OPENED, GUARDED = [], {}, [], [threading.Lock(), 1]

    def read(index):
        if not OPENED:
            OPENED.append(threading.Lock())
        found, listed = {}, []
        for name, step in NAMED.items():
            found[name] = step
        for step in STEPS:
            listed.append(step)
        return len(found) + len(listed) + GUARDED[1]
"""


@pytest.mark.parametrize("name", ["STEPS[0]", "NAMED['mine']"])
def test_an_item_that_cannot_travel_is_refused_unless_the_code_itself_adds_it(project, name):
    config = rewritten(project[0], CONTAINERS)
    config.GUARDED[1] = 2
    with aloader.Loader(range(1), None, transform=config.read, workers=1) as loader:
        assert [config.read(0)] == list(loader) == [2]
        if name == "STEPS[0]":
            config.STEPS.append(threading.Lock())
        else:
            config.NAMED["mine"] = threading.Lock()
        with pytest.raises(aloader.LoaderError, match=re.escape(f"has set own_config.{name},")):
            list(loader)


def test_a_change_is_seen_in_a_small_array_and_in_what_is_set_on_first_use():
    dataset, digests = Opens(), set()
    dataset.small = np.zeros(2)
    for change in (
        int,
        lambda: dataset.small.fill(1),
        lambda: dataset.locks.update(a=1),
        lambda: setattr(dataset, "lock", 0),
    ):
        change()
        digests.add(snapshot_of(dataset).digest)
    assert len(digests) == 4


def test_a_function_that_the_script_has_wrapped_is_wrapped_in_workers(project, tmp_path):
    source = """
        import functools, own_config, own_data
        plain = own_config.patched
        own_config.patched = functools.wraps(plain)(lambda: plain().upper())
        print(*[sample["patched"] for sample in aloader.Loader(own_data.Data(), None, workers=1)])
    """
    assert run_script(tmp_path, source)[0] == "AS IMPORTED\n"


class Growing:
    def __init__(self):
        self.values = np.arange(1000)[:4]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index], os.getpid()


def test_each_pass_sees_the_dataset_as_it_is_when_the_pass_begins(workers):
    dataset = Growing()

    def one_pass():
        values, pids = zip(*loader, strict=True)
        return np.concatenate(values).tolist(), set(np.concatenate(pids).tolist())

    with aloader.Loader(dataset, 4, workers=min(workers, 1)) as loader:
        assert one_pass() == one_pass()  # The same workers, where nothing has changed.
        dataset.values[2] = 100
        assert one_pass()[0] == [0, 1, 100, 3]
        dataset.values = np.arange(1000)
        assert len(loader) == 250
        assert loader.state_dict()["length"] == 1000
        next(iter(loader))
        dataset.values = np.arange(6)
        assert one_pass()[0] == [0, 1, 2, 3, 4, 5]


def test_a_state_from_within_an_epoch_is_refused_once_the_length_has_changed():
    dataset = Made(8)
    with aloader.Loader(dataset, 2, workers=0) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        dataset.length = 10
        with pytest.raises(aloader.StateError, match="length has changed"):
            next(iter(loader))


@pytest.mark.parametrize("sampler", [[0, 1, 2, 3], dict.fromkeys(range(4))], ids=["list", "own"])
def test_a_state_with_a_sampler_fits_the_dataset_as_it_has_grown(sampler):
    dataset = Made(4)
    with aloader.Loader(dataset, 2, sampler=sampler, workers=0) as loader:
        flat(loader)
        dataset.length = 6
        between = loader.state_dict()
        next(iter(loader))
        within = loader.state_dict()
    for state, rest in (between, [0, 1, 2, 3]), (within, [2, 3]):
        with aloader.Loader(Made(6), 2, sampler=sampler, workers=0) as loader:
            loader.load_state_dict(state)
            assert flat(loader) == rest
    with pytest.raises(aloader.StateError, match="length=6, but here length=4"):
        aloader.Loader(Made(4), 2, sampler=sampler, workers=0).load_state_dict(within)


def test_aloaders_own_datasets_are_not_read_for_changes_but_what_they_hold_is(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(10))
    own, mine, added = aloader.open_dataset(tmp_path / "rows.npy"), Made(3), [1]
    dataset = aloader.mix([own[2:].map(lambda row: row + added[0]) + mine], [1])
    first = snapshot_of(dataset)
    own.cannot_be_pickled = threading.Lock()
    assert snapshot_of(dataset).same_as(first)
    added[0] = 2
    assert not (second := snapshot_of(dataset)).same_as(first)
    mine.make = float
    assert not snapshot_of(dataset).same_as(second)
    assert not first.shares_memory


class Doubles:
    """It writes twice its first number to its second."""

    def __init__(self, *memories):
        self.memories = memories

    def __len__(self):
        return 1

    def __getitem__(self, index):
        for memory in self.memories:
            memory = getattr(memory, "buf", memory)
            memory[1] = 2 * memory[0]
        return os.getpid()


def check_stays_shared(*memories):
    assert all(snapshot_of(Doubles(memory)).shares_memory for memory in memories)
    views, pids = [getattr(memory, "buf", memory) for memory in memories], set()
    with aloader.Loader(Doubles(*memories), workers=1) as loader:
        for number in 3, 4:
            for view in views:
                view[0] = number
            pids.update(flat(loader))
            assert [int(view[1]) for view in views] == [2 * number] * len(views)
    assert len(pids) == 1


def test_named_shared_memory_stays_shared_and_is_not_deleted(tmp_path):
    source = """
        from multiprocessing import shared_memory
        from tests.wire.test_what_workers_see import check_stays_shared
        first, second = (shared_memory.SharedMemory(create=True, size=64) for _ in range(2))
        check_stays_shared(first, np.ndarray(2, np.int64, second.buf, 8))
        gc.collect()
        for memory in first, second:
            memory.unlink()
    """
    run_script(tmp_path, source)


@pytest.mark.linux
def test_multiprocessings_raw_arrays_stay_shared():
    raw = multiprocessing.RawArray
    check_stays_shared(raw("q", 2), np.frombuffer(raw("d", 2)))


@pytest.mark.torch
def test_tensors_in_shared_memory_stay_shared():
    import torch

    small, large = torch.zeros(2).share_memory_(), torch.zeros(2000).share_memory_()
    parameter = torch.nn.Parameter(torch.zeros(2), requires_grad=False).share_memory_()
    check_stays_shared(small, large[5:], large.numpy()[100:], parameter)


@pytest.mark.linux
def test_shared_memory_that_no_worker_can_open_is_refused():
    dataset = Doubles(np.frombuffer(mmap.mmap(-1, 4096)))
    with pytest.raises(aloader.LoaderError, match=r"memories\[0\] .* only a fork can inherit"):
        list(aloader.Loader(dataset, workers=1))


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_an_open_file_is_refused(mode):
    with open(__file__, mode) as file, pytest.raises(aloader.LoaderError, match=r"dataset\.make"):
        list(aloader.Loader(Made(1, file), workers=1))
