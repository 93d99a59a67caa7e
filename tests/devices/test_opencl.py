import gc

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest
from pyopencl.array import Array

from aloader import Loader
from aloader.devices.choice import choose_device
from aloader.testing import check_device
from tests.devices import pocl
from tests.support import Made, assert_whole, collect, outcomes, picture


@pytest.fixture(scope="module")
def context():
    """Made before the leak check looks, since PoCL keeps what it starts."""
    return pocl.context()


@pytest.fixture
def stream(context):
    stream = choose_device(context).open_stream()
    yield stream
    stream.close()


def only_batch(batch, context):
    with Loader([batch], None, workers=0, device=context) as loader:
        [delivered] = loader
    return delivered


def test_it_passes_the_conformance_check(context):
    check_device(choose_device(context))


async def test_kept_batches_are_arrays_that_outlive_the_loader(context, workers):
    async with Loader(Made(202, picture), 4, workers=workers, device=context) as loader:
        batches = await collect(loader)
    del loader
    gc.collect()
    for batch in batches:
        assert type(batch["image"]) is Array
        assert batch["image"].context == context
        assert_whole({name: array.get() for name, array in batch.items()})
    assert [index for batch in batches for index in batch["index"].get()] == [*range(202)]


def test_an_arrays_queue_takes_commands_after_the_loader_closes(context):
    array = only_batch(np.arange(4, dtype=np.float32), context)
    # No kernel, because PoCL's wheel can't compile for a CPU that is newer than its LLVM.
    array[:2].set(np.array([8, 9], np.float32))
    assert array.copy().get().tolist() == [8, 9, 2, 3]


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 3), np.float32),
        np.zeros((3, 0), np.int8),
        np.array(2.5),
        np.array([True, False]),
        np.arange(6, dtype=">i4"),
        np.arange(6).reshape(2, 3).T,
        np.array([1j], np.complex64),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_keeps_its_dtype_shape_and_values(context, array):
    back = only_batch(array, context).get()
    assert (back.dtype.name, back.shape) == (array.dtype.name, array.shape)
    assert back.tolist() == array.tolist()


def test_bfloat16_arrives_bit_for_bit(context):
    array = np.array([1.5, -2], ml_dtypes.bfloat16)
    arrived = only_batch(array, context)
    assert arrived.dtype == array.dtype
    assert arrived.view(np.uint16).get().tolist() == array.view(np.uint16).tolist()


def test_a_copy_returns_while_in_flight_and_its_event_waits_for_it(stream):
    source = np.zeros(1000, np.int32)
    with pocl.held(stream.queue):
        arrived = stream.copy(source)
        event, later = stream.record(), stream.record()
        assert not event.done()
        assert not later.done()
        source[:] = 7  # Which shows that nothing has read it yet.
    event.wait()
    later.wait()
    assert event.done()
    assert (arrived.get() == 7).all()


def test_using_a_delivered_array_does_not_wait_for_later_copies(stream):
    first = stream.copy(np.arange(3))
    stream.record().wait()
    first = stream.hand_over(first)
    with pocl.held(stream.queue):
        assert first.queue != stream.queue  # Or the next line would hang.
        assert first.get().tolist() == [0, 1, 2]


async def test_an_array_too_large_for_the_device_fails_only_its_batch(context, tmp_path):
    size = context.devices[0].max_mem_alloc_size + 1
    hole = np.memmap(tmp_path / "hole", np.uint8, "w+", shape=size)  # It takes no memory or disk.
    dataset = Made(3, lambda index: (np.ones(2), index))

    def collate(samples):
        [(small, index)] = samples
        return small, hole if index == 1 else small

    async with Loader(dataset, 1, collate=collate, workers=0, device=context) as loader:
        before, error, after = await outcomes(loader)
    assert isinstance(error, cl.Error)
    assert before[1].get().tolist() == after[1].get().tolist() == [1, 1]


def test_device_transform_gets_arrays_that_have_arrived(context):
    options = {"device": context, "device_transform": lambda batch: batch.copy()}
    with Loader(range(6), 2, workers=0, **options) as loader:
        assert [batch.get().tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]
