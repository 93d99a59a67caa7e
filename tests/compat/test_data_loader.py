"""``DataLoader`` beside torch's own, on the same datasets and options."""

import asyncio
import collections
import copy
import inspect
import itertools
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings, strategies as st
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from aloader import DataLoader, LoaderError
from aloader.batch.layout import Arena
from aloader.batch.staging import BatchBuilder
from aloader.compat.collation import for_workers
from aloader.compat.passes import IndexedPass
from tests import resources
from tests.compat.support import ORDERS, Stream, augmented, draws, exact, seed_all
from tests.scripts import run_script
from tests.support import Awaited, Made, assert_whole, collect, eventually, picture

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"
)
Pair = collections.namedtuple("Pair", "left right")


def history(kind, dataset, options, loops=(None, None, 1, None)):
    """Every batch, and all the random numbers that the program gets around them."""
    seed_all(5)
    loader, found = kind(dataset, **options()), []
    for limit in loops:
        for batch in itertools.islice(loader, limit):
            found.append((exact(batch), draws()))
        found.append(draws())
    if loader.generator is not None:
        found.append(loader.generator.get_state().tolist())
    return len(loader), found


def test_the_signature_is_torchs_and_device():
    def described(kind):
        return [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]

    *shared, added = described(DataLoader)
    assert shared == described(data.DataLoader)
    assert added == ("device", inspect.Parameter.KEYWORD_ONLY, None)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 2, "batch_sampler": [[0]]},
    ],
    ids=str,
)
def test_bad_arguments_get_torchs_errors(options):
    with pytest.raises(ValueError) as theirs:
        data.DataLoader(range(4), **options)
    with pytest.raises(ValueError) as ours:
        DataLoader(range(4), **options)
    assert str(ours.value) == str(theirs.value)


def test_a_datapipe_and_a_bad_device_are_refused():
    with pytest.raises(TypeError, match="DataPipe"):
        DataLoader(data.datapipes.iter.IterableWrapper([1]))
    with pytest.raises((TypeError, ValueError), match="device"):
        DataLoader(range(4), device=object())


@given(
    st.sampled_from(sorted(ORDERS)),
    st.integers(1, 12),
    st.none() | st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)
def test_batches_and_everyones_random_numbers_are_torchs(order, length, size, drop_last, wrapped):
    def options():
        chosen = ORDERS[order](length)
        if wrapped and size and "sampler" in chosen:
            return {"batch_sampler": data.BatchSampler(chosen.pop("sampler"), size, drop_last)}
        return chosen | {"batch_size": size, "drop_last": bool(size) and drop_last}

    # A documented difference: the sampler is run to its end with the last batch, not after it.
    assume(not (order == "lazy" and drop_last))
    loops = None, None, int(len(data.DataLoader(range(length), **options())) > 1), None
    dataset = Made(length, augmented)
    ours, theirs = (
        history(kind, dataset, options, loops) for kind in (DataLoader, data.DataLoader)
    )
    assert ours == theirs


@given(st.integers(0, 9), st.none() | st.integers(1, 4), st.booleans())
def test_an_iterable_dataset_gives_torchs_batches(length, size, drop_last):
    def options():
        return {"batch_size": size, "drop_last": bool(size) and drop_last}

    dataset = Stream(length, lambda index: (np.full(2, index), "text"))
    assert history(DataLoader, dataset, options) == history(data.DataLoader, dataset, options)


def test_with_workers_the_batches_and_random_numbers_are_torchs(tmp_path):
    """In a process of its own, since torch's workers leave threads and descriptors behind."""
    source = """
        import warnings
        from tests.compat.test_data_loader import *
        warnings.filterwarnings("ignore", "This DataLoader will|This process")

        class Each:
            '''One sampler that is each order in turn, so that one set of workers serves all.'''
            def __iter__(self): return iter(self.now)
            def __len__(self): return len(self.now)

        def at_start(number):
            info = data.get_worker_info()
            info.dataset.start = [number, info.id, info.num_workers, info.seed, *draws()]

        class Reports(Made):
            def __getitem__(self, index):
                return index, torch.tensor(self.start), torch.zeros(1)

        def run(kind, persistent):
            seed_all(1)
            each, found = Each(), []
            loader = kind(Reports(23), 2, sampler=each, num_workers=2, worker_init_fn=at_start,
                          persistent_workers=persistent)
            for name, make in ORDERS.items():
                chosen = data.DataLoader(range(23), **make(23))
                each.now, loader.generator = chosen.sampler, chosen.generator
                for limit in None, 2, None:
                    found += [(exact(b), draws()) for b in itertools.islice(loader, limit)]
            return found

        torch.set_default_dtype(torch.float64)
        for persistent in False, True:
            assert run(DataLoader, persistent) == run(data.DataLoader, persistent), persistent
        options = lambda: {"batch_size": 3, "num_workers": 2}
        stream = Stream(20)
        assert history(DataLoader, stream, options) == history(data.DataLoader, stream, options)
    """
    run_script(tmp_path, source)


DTYPES = ["bool", "uint8", "int64", "float32"]
SHAPES = [(), (0,), (3,), (70, 300)]


@st.composite
def columns(draw, count, depth=2):
    """One field's values in ``count`` samples. Now and then they don't fit together."""
    kinds = ["array", "tensor", "bfloat16", "strided", "scalar", "python", "odd"]
    kind = draw(st.sampled_from(kinds + depth * [dict, tuple, list, Pair, collections.OrderedDict]))
    if not isinstance(kind, str):
        rows = list(zip(*(draw(columns(count, depth - 1)) for _ in "ab"), strict=True))
        if issubclass(kind, dict):
            return [kind(zip("ab", row, strict=True)) for row in rows]
        return [Pair(*row) if kind is Pair else kind(row) for row in rows]
    if kind in ("python", "odd"):
        odd = [None, np.array(["a"]), np.zeros(9000, ">f4"), np.zeros(3000, "M8[s]")]
        return count * [draw(st.sampled_from(odd if kind == "odd" else [True, 1, 0.5, "a", b"b"]))]
    shapes, dtypes = (count * [draw(st.sampled_from(these))] for these in (SHAPES, DTYPES))
    if draw(st.integers(0, 9)) == 9:
        shapes[-1] = draw(st.sampled_from(SHAPES))
    if draw(st.integers(0, 4)) == 4:
        dtypes[-1] = "bool"  # torch's workers cast to the first dtype, so none may be wider.
    arrays = [
        np.arange(at, at + np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
        for at, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
    ]
    convert = {
        "array": np.asarray,
        "tensor": torch.from_numpy,
        "bfloat16": lambda array: torch.from_numpy(array).bfloat16(),
        "strided": lambda array: torch.from_numpy(array.T),
        "scalar": lambda array: array.dtype.type(array.size % 100),
    }
    return list(map(convert[kind], arrays))


@settings(max_examples=150)
@given(st.integers(1, 3).flatmap(columns), st.booleans())
def test_the_workers_collation_equals_default_collate(samples, has_slab):
    def outcome(function):
        try:
            return exact(function())
        except Exception as error:
            return type(error), str(error)

    arena = Arena(np.empty(1 << 22, np.uint8) if has_slab else None)
    builder = BatchBuilder(len(samples), for_workers(data.default_collate), arena)
    for place, sample in enumerate(samples):
        builder.add(place, sample)
    ours = outcome(lambda: builder.collate(builder.samples, None))
    assert ours == outcome(lambda: data.default_collate(samples))


def test_large_samples_are_written_straight_into_the_slab():
    arena = Arena(np.empty(1 << 22, np.uint8))
    builder = BatchBuilder(2, for_workers(data.default_collate), arena)
    for place in range(2):
        builder.add(place, (np.ones(9000), torch.ones(9000), [torch.ones(9000)]))
    array, tensor, [nested] = builder.collate(builder.samples, None)
    assert all(arena.offset_of(field.numpy()) is not None for field in (array, tensor, nested))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_each_epoch_has_new_workers_with_everything_as_it_then_is(monkeypatch, context):
    class Boxed:
        def __init__(self, value):
            self.value = value

    class Changing:
        def __init__(self):
            self.table, self.reads = np.zeros(1000), 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.reads += 1
            return {"value": self.table[index], "reads": self.reads, "pid": os.getpid()}

    dataset, pids = Changing(), set()
    with DataLoader(dataset, 2, num_workers=2, multiprocessing_context=context) as loader:
        for epoch, limit in enumerate([1, 1, 1, None, 3, 1, None]):
            dataset.table[:] = epoch
            batches = list(itertools.islice(loader, limit))
            assert {float(v) for batch in batches for v in batch["value"]} == {epoch}
            assert batches[0]["reads"].tolist() == [1, 2]
            new = {int(batch["pid"][0]) for batch in batches}
            assert pids.isdisjoint(new)
            pids |= new

        loader.collate_fn = lambda samples: Boxed(data.default_collate(samples)["value"])
        batch = next(iter(loader))
        assert type(batch) is Boxed
        assert not batch.value.is_shared()

        def by_kind(values, *, collate_fn_map):
            return f"{len(values)} of {type(values[0]).__name__}"

        loader.collate_fn = data.default_collate
        for kind, expected in (int, {"reads": "2 of int"}), (dict, "2 of dict"):
            monkeypatch.setitem(default_collate_fn_map, kind, by_kind)
            batch = next(iter(loader))
            assert expected == (batch if kind is dict else {"reads": batch["reads"]})
        assert all(map(resources.is_gone, pids))

        if context == "spawn":
            dataset.lock = (index for index in ())
            with pytest.raises(LoaderError, match="in worker_init_fn, or pass num_workers=0"):
                next(iter(loader))
            del dataset.lock
        assert next(iter(loader)) == "2 of dict"


def test_persistent_workers_keep_their_copy_and_augment_anew():
    dataset = Made(4, augmented)
    with DataLoader(dataset, 4, num_workers=1, persistent_workers=True) as loader:
        [first] = loader
        dataset.make = None
        [second] = loader
    assert first[:, 0].equal(second[:, 0])
    assert (first[:, 1:] != second[:, 1:]).all()


def test_augmentation_follows_the_seed_and_differs_by_epoch_and_worker():
    def epochs(seed):
        torch.manual_seed(seed)
        return torch.cat([*loader, *loader])[:, 1:]

    with DataLoader(Made(8, augmented), 2, num_workers=2) as loader:
        first, again, other = epochs(1), epochs(1), epochs(2)
        assert first.equal(again)
        assert torch.cat([first, other]).unique().numel() == 2 * first.numel()
        loader.generator = torch.Generator().manual_seed(1)
        assert epochs(3).equal(first)


@pytest.mark.parametrize("dataset", [Made(6), Stream(6)], ids=["indexed", "iterable"])
@pytest.mark.parametrize("workers", [0, 1])
def test_several_iterators_run_at_once(dataset, workers):
    def uses(loader):
        torch.manual_seed(0)
        peeked = next(iter(loader))
        nested = [(outer, inner) for outer in loader for inner in loader]
        return exact([peeked, nested, list(zip(loader, loader, strict=True))])

    with DataLoader(dataset, 2, num_workers=workers) as loader:
        assert uses(loader) == uses(data.DataLoader(dataset, 2))
        eventually(lambda: not resources.children())
    if type(dataset) is Made and not workers:
        assert uses(DataLoader(dataset, 2, True)) == uses(data.DataLoader(dataset, 2, True))


def test_without_workers_nothing_is_copied_read_ahead_or_initialised():
    samples, read = [np.zeros(3), torch.ones(2, requires_grad=True)], []

    def sample(index):
        read.append(data.get_worker_info())
        return samples[index]

    loader = DataLoader(Made(2, sample), collate_fn=list, worker_init_fn=read.append)
    batches = iter(loader)
    assert len(batches) == 2
    assert next(batches)[0] is samples[0]
    assert read == [None]
    assert next(batches)[0] is samples[1]


def test_keys_getitems_and_empty_batches_go_through_as_in_torch():
    class Columns(Made):
        def __getitems__(self, indices):
            return [{"index": index} for index in indices]

    table = torch.arange(12).view(6, 2)
    cases = [
        (Columns(5), {"batch_size": 2}),
        (table, {"batch_size": None, "sampler": data.BatchSampler(range(6), 4, False)}),
        ({"a": 1, ("b", 2): 2}, {"batch_size": 2, "sampler": ["a", ("b", 2)]}),
        (table, {"batch_sampler": [[1], [], torch.tensor([2, 3])], "collate_fn": list}),
        ([], {}),
    ]
    for dataset, options in cases:
        theirs = exact(list(data.DataLoader(dataset, **options)))
        assert exact(list(DataLoader(dataset, **options))) == theirs


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_and_its_place(workers):
    with DataLoader(Made(3, lambda index: 2 // (index - 1)), num_workers=workers) as loader:
        batches = iter(loader)
        assert next(batches) == -2
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert list(batches) == [2]
        assert loader.epoch == 1


def test_a_subclass_written_for_torch_works():
    class Repeat:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Endless(DataLoader[int]):
        def __init__(self, *args, **kwargs):
            self.device, self.epoch = "mine", "mine too"
            super().__init__(*args, **kwargs)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.iterator, len(self.batch_sampler.sampler))

    loader = Endless(range(3), 2, pin_memory=True)
    assert [batch.tolist() for batch in [*loader, *loader]] == 2 * [[0, 1], [2]]
    assert (loader.device, loader.epoch) == ("mine", "mine too")
    assert isinstance(loader, data.DataLoader)


def test_get_iterator_can_be_wrapped_and_a_dataset_swapped_as_in_torch():
    def uses(kind):
        class Shifted(kind):
            def _get_iterator(self):
                return (batch + 100 for batch in super()._get_iterator())

        found = []
        for dataset, changes in (
            (range(4), {"dataset": range(10, 14)}),
            (Stream(5), {"dataset": Stream(7)}),
            (Stream(5), {"drop_last": True}),
        ):
            loader = Shifted(dataset, 2)
            found += loader
            vars(loader).update(changes)
            found += loader
        return exact(found)

    assert uses(DataLoader) == uses(data.DataLoader)


def test_two_threads_that_begin_at_once_get_a_pass_each(monkeypatch):
    def attach(*args):
        both.wait(30)
        return original(*args)

    with DataLoader(range(4), 2) as loader, ThreadPoolExecutor(2) as threads:
        expected, both, original = list(loader), threading.Barrier(2), IndexedPass.attach
        monkeypatch.setattr(IndexedPass, "attach", attach)
        assert exact(list(threads.map(list, [loader, loader]))) == exact([expected, expected])


def test_workers_have_the_rank_variables_and_folder_of_each_pass(tmp_path):
    source = """
        import os, torch
        from torch import distributed
        from torch.testing._internal.distributed.fake_pg import FakeStore
        from aloader import DataLoader

        def surroundings(_=None):
            ranks = distributed.is_initialized() and (
                distributed.get_rank(distributed.group.WORLD), distributed.get_world_size()
            )
            return ranks, os.environ.get("STAGE"), os.getcwd()

        def check():
            assert [*map(list, loaders)] == 2 * [[surroundings()]]

        loaders = [
            DataLoader([0], num_workers=1, collate_fn=surroundings, multiprocessing_context=context)
            for context in ("fork", "spawn")
        ]
        check()
        distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
        os.environ["STAGE"] = "second"
        os.chdir("..")
        check()
        distributed.destroy_process_group()
        del os.environ["STAGE"]
        check()
    """
    run_script(tmp_path, source)


def test_a_copy_of_a_running_loader_has_not_started():
    with DataLoader(range(4), 2) as loader:
        next(iter(loader))
        for other in copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
            with other:
                assert [batch.tolist() for batch in other] == [[0, 1], [2, 3]]
        assert (loader.epoch, len(list(loader))) == (0, 2)
    with pytest.raises(LoaderError, match="closed"):
        iter(loader)


def test_ranks_get_no_split_and_no_warning(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for dataset in range(4), Stream(4):
        loader = DataLoader(dataset, 2)
        next(iter(loader))
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_out_of_order_every_batch_comes_once(gate):
    def sample(index):
        if index == 0:
            gate.wait()
        return index

    with DataLoader(Made(9, sample), num_workers=2, in_order=False) as loader:
        batches = iter(loader)
        first = int(next(batches))
        gate.open()
        assert first != 0
        with pytest.raises(LoaderError, match="in_order=False"):
            loader.state_dict()
        assert sorted([first, *map(int, batches)]) == list(range(9))
        assert loader.state_dict()["epoch"] == 1


@pytest.mark.parametrize("kind", [Made, Awaited])
@pytest.mark.parametrize("workers", [0, 1])
async def test_async_for_gives_the_same_batches_whatever_is_cancelled(kind, workers):
    torch.manual_seed(0)
    theirs = data.DataLoader(Made(9, picture), 2, True)
    expected = exact([*theirs, *theirs])
    torch.manual_seed(0)
    async with DataLoader(kind(9, picture), 2, True, num_workers=workers, device="cpu") as loader:
        batches, found = aiter(loader), []
        for _ in range(len(loader)):
            task = asyncio.ensure_future(anext(batches))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            found.append(await anext(batches) if task.cancelled() else task.result())
        found += await collect(loader)
    assert exact(found) == expected
    assert_whole(found[0])


def test_for_with_a_device_and_no_workers_gives_the_same_batches():
    with DataLoader(Made(9, picture), 2, device="cpu") as loader:
        next(iter(loader))
        assert exact(list(loader)) == exact(list(data.DataLoader(Made(9, picture), 2)))


def test_only_data_loader_needs_torch(tmp_path):
    source = """
        sys.modules["torch"] = None
        from aloader import *
        try:
            from aloader import DataLoader
        except ImportError as error:
            print(error)
    """
    assert "pip install torch" in run_script(tmp_path, source)[0]


def test_stats_are_those_of_the_latest_workers():
    with DataLoader(range(10), batch_size=2) as loader:
        assert loader.stats().batches == 0
        list(loader), list(loader)
        assert (loader.stats().batches, loader.stats().samples) == (10, 20)


def test_stats_advise_in_torchs_terms_and_count_the_samplers_time():
    def slowly(value):
        time.sleep(0.01)
        return value

    for dataset, sampler, advice in (
        (Made(20, slowly), None, "raise num_workers from 0, even past"),
        (Stream(20, slowly), None, "must split itself"),
        (range(20), map(slowly, range(20)), "the sampler runs in this process"),
    ):
        with DataLoader(dataset, 2, sampler=sampler) as loader:
            list(loader)
            assert loader.stats().bottleneck == "read" and advice in loader.stats().advice
