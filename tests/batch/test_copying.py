"""A sample's values are taken when it is produced, so its maker may refill what it gave."""

import array
import asyncio
import collections
import dataclasses
import io
import threading
import types

import numpy as np
import pytest
from PIL import Image, ImageSequence

import aloader
from aloader import Batcher, Loader, Shards
from aloader.batch.copying import snapshot
from tests import faults
from tests.optional import torch
from tests.support import Made, collect

faults.send_by_value(__name__)
COUNT = 24
FORMS = {
    "flat": lambda: {"small": np.zeros(3, int), "n": 0},
    "large": lambda: {"small": np.zeros(3, int), "n": 0, "large": np.zeros(9000, int), "l": [0]},
    "lists": lambda: {"small": np.zeros(3, int), "n": 0, "l": [0]},
}


class Refiller:
    """Gives each thread the same dict every time."""

    def __init__(self, make=FORMS["large"]):
        self.make, self.samples = make, {}

    def __len__(self):
        return COUNT

    def __call__(self, index):
        sample = self.samples.setdefault(threading.get_ident(), self.make())
        for key, value in sample.items():
            if key == "n":
                sample[key] = index
            else:
                value[:] = [index] if type(value) is list else index
        return sample

    __getitem__ = __call__


class AsyncRefiller(Refiller):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return self(index)


class BatchRefiller(Made):
    rows = None

    async def __getitems__(self, indices):
        self.rows = np.zeros((4, 1), int) if self.rows is None else self.rows
        self.rows[:, 0] = indices
        return self.rows


async def later(sample):
    await asyncio.sleep(0)
    return sample


def refilled(_=None):
    yield from map(Refiller(), range(COUNT))


async def refilled_async(_=None):
    for sample in refilled():
        yield sample


def numbers(batches):
    """Each sample's number, on which all its fields must agree."""
    found = []
    for batch in batches:
        numbers = np.asarray(batch["n"]).reshape(-1, 1)
        for field in batch.values():
            assert (np.asarray(field).reshape(len(numbers), -1) == numbers).all()
        found += numbers.ravel().tolist()
    return found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("collate", [None, aloader.pad_collate()])
@pytest.mark.parametrize("size", [2, 4])
def test_a_dataset_may_refill_one_sample(form, collate, size):
    with Loader(Refiller(FORMS[form]), size, workers=0, collate=collate) as loader:
        assert numbers(list(loader)) == list(range(COUNT))


CASES = {
    "indexed": lambda: (Refiller(), {}),
    "unbatched": lambda: (Refiller(), {"batch_size": None}),
    "threads": lambda: (Refiller(), {"concurrency": 3}),
    "async": lambda: (AsyncRefiller(FORMS["flat"]), {}),
    "async transform": lambda: (Refiller(), {"transform": later}),
    "transform": lambda: (range(COUNT), {"transform": Refiller()}),
    "transform on threads": lambda: (range(COUNT), {"transform": Refiller(), "concurrency": 3}),
    "shards": lambda: (Shards([0], refilled), {}),
    "async shards": lambda: (Shards([0], refilled_async), {}),
    "window": lambda: (Shards([0], refilled, shuffle_buffer=9), {"shuffle": True}),
    "live": lambda: (refilled(), {}),
    "async live": lambda: (refilled_async(), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_source_may_refill(case, workers):
    source, options = CASES[case]()
    with Loader(source, **{"batch_size": 4, "workers": min(workers, 1)} | options) as loader:
        found = numbers(list(loader))
    assert (sorted(found) if case == "window" else found) == list(range(COUNT))


async def test_overlapping_calls_of_getitems_may_refill():
    async with Loader(BatchRefiller(COUNT), 4, workers=0) as loader:
        assert np.concatenate(await collect(loader)).ravel().tolist() == list(range(COUNT))


async def test_a_request_may_be_refilled_while_it_waits(workers):
    async with Batcher(lambda batch: batch, batch_size=COUNT, max_wait=60, workers=workers) as each:
        requests = []
        for item in refilled():
            requests.append(asyncio.create_task(each.submit(item)))
            await asyncio.sleep(0)
        assert numbers(await asyncio.gather(*requests)) == list(range(COUNT))


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["Loader", "DataLoader"])
def test_tensors_and_torchs_datasets_may_refill(kind):
    refiller = Refiller(lambda: {"n": 0, "x": torch.zeros(3)})
    halves = Refiller(lambda: {"n": 0, "x": torch.zeros(3, dtype=torch.bfloat16)})

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(refiller, range(COUNT))

    for dataset in refiller, halves, Stream():
        options = {"workers": 0} if kind == "Loader" else {}
        with getattr(aloader, kind)(dataset, 4, **options) as loader:
            batches = [batch | {"x": batch["x"].float()} for batch in loader]
        assert numbers(batches) == list(range(COUNT))


def test_a_copy_has_its_originals_type_and_none_of_its_memory():
    class Attributes(dict):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.__dict__ = self

    class Wrapper(collections.abc.Mapping):
        def __init__(self, **items):
            self.inner = items

        def __getitem__(self, key):
            return self.inner[key]

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    row, data = np.zeros(1, "u1"), bytearray(1)
    holders = [
        (collections.OrderedDict(x=row), lambda held: held["x"]),
        (collections.UserDict(x=row), lambda held: held["x"]),
        (types.MappingProxyType({"x": row}), lambda held: held["x"]),
        (Wrapper(x=row), lambda held: held["x"]),
        (Attributes(x=row), lambda held: held.x),
        (types.SimpleNamespace(x=row), lambda held: held.x),
        (dataclasses.make_dataclass("Record", ["x"], frozen=True)(row), lambda held: held.x),
        (collections.namedtuple("Named", "x")(row), lambda held: held.x),
        (collections.deque([row]), lambda held: held[0]),
        (row.view([("x", "u1", (1,))])[0], lambda held: held["x"]),
        (np.ma.array(row), lambda held: held),
        (data, lambda held: held),
        (memoryview(data), lambda held: held),
        (items := array.array("b", [0]), lambda held: held),
    ]
    copies = [snapshot(holder) for holder, _ in holders]
    row[0] = data[0] = items[0] = 1
    for (holder, get), copy in zip(holders, copies, strict=True):
        assert (type(copy), get(holder)[0], get(copy)[0]) == (type(holder), 1, 0)


def test_an_images_frames_are_copied_but_a_file_isnt_decoded_for_it():
    frames = [Image.new("L", (2, 2), 50 * n) for n in range(3)]
    frames[0].save(film := io.BytesIO(), "TIFF", save_all=True, append_images=frames[1:])
    copies = list(map(snapshot, ImageSequence.Iterator(Image.open(film))))
    assert [copy.getpixel((0, 0)) for copy in copies] == [0, 50, 100]
    frames[0].save(still := io.BytesIO(), "PNG")
    assert snapshot(image := Image.open(still)) is image


def test_what_cant_be_copied_is_shared():
    cycle, other = [], object()
    cycle.append(cycle)
    assert snapshot(cycle) is cycle and snapshot({"x": other})["x"] is other


def test_read_only_memory_is_shared_but_not_a_read_only_view(tmp_path):
    np.save(tmp_path / "a.npy", owner := np.zeros(4))
    view = owner[:2]
    view.flags.writeable = False
    assert not np.shares_memory(snapshot(view), owner)
    owner.flags.writeable = False
    for constant in view, np.frombuffer(b"ab", "u1"), np.load(tmp_path / "a.npy", "r")[1:]:
        assert snapshot(constant) is constant
        with Loader([constant], None, workers=0) as loader:
            assert next(iter(loader)).flags.writeable
