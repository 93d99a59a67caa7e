"""``device_transform`` has the guarantees of a copy."""

import asyncio
import threading

import pytest

from aloader import Loader
from aloader.testing import SimulatedDevice
from tests.support import Made, collect, outcomes, picture, soon


@pytest.fixture
def device():
    with SimulatedDevice() as device:
        yield device


async def test_it_runs_on_the_loaders_thread_and_its_result_is_the_batch(device, workers):
    def transform(batch):
        return batch["index"] * 2, threading.current_thread().name

    options = {"device": device, "device_transform": transform}
    async with Loader(Made(8, picture), 4, workers=workers, **options) as loader:
        batches = await collect(loader)
    assert [(doubled.tolist(), name) for doubled, name in batches] == [
        ([0, 2, 4, 6], "aloader-copy"),
        ([8, 10, 12, 14], "aloader-copy"),
    ]


@pytest.mark.parametrize("error", [KeyError("no"), SystemExit(1), StopIteration(), None])
async def test_its_error_comes_in_its_batchs_place(device, error):
    def transform(batch):
        if batch[0] == 2 and error is not None:
            raise error
        return None if batch[0] == 2 else batch

    async with Loader(range(6), 2, workers=0, device=device, device_transform=transform) as loader:
        first, failed, last = await outcomes(loader)
    assert (first.tolist(), last.tolist()) == ([0, 1], [4, 5])
    assert isinstance(failed, Exception)
    assert "on the device" in str([failed, getattr(failed, "__notes__", "")])


async def test_it_is_not_called_where_every_sample_was_skipped(device):
    dataset = Made(4, lambda index: 1 // (index > 1))
    options = {"device": device, "device_transform": lambda batch: batch + 1, "on_error": "skip"}
    async with Loader(dataset, 2, workers=0, **options) as loader:
        assert [batch.tolist() for batch in await collect(loader)] == [[2, 2]]


async def test_closing_waits_for_it_before_the_stream_is_released(device):
    entered, gate = threading.Event(), threading.Event()

    def transform(batch):
        entered.set()
        gate.wait(60)
        return batch

    loader = Loader(Made(8, picture), 4, workers=1, device=device, device_transform=transform)
    try:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await soon(entered.is_set)
        first.cancel()
        closing = asyncio.create_task(loader.aclose())
        await asyncio.wait([first, closing], timeout=0.1)
        assert not closing.done() and not {"unpin", "close"} & set(device.calls)
    finally:
        gate.set()
    await closing
    assert device.calls[-2:] == ["unpin", "close"]


def test_it_needs_a_device_and_a_sync_function(device):
    with pytest.raises(ValueError, match="device_transform needs a device"):
        Loader(range(4), device_transform=abs)
    for function in (asyncio.sleep, lambda batch: (yield batch), 3):
        with pytest.raises(TypeError, match="device_transform"):
            Loader(range(4), device=device, device_transform=function)
