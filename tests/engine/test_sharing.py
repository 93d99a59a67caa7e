"""Threads and tasks that share one iterator get each batch once."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import aloader
from tests.optional import with_torch
from tests.support import Made, lists


@pytest.fixture(params=["Loader", with_torch("DataLoader")])
def loader(request, workers):
    name = "workers" if request.param == "Loader" else "num_workers"
    dataset = Made(120, lambda index: time.sleep(0.0002) or index)
    with getattr(aloader, request.param)(dataset, 4, **{name: workers}) as loader:
        yield loader


def test_threads(loader):
    batches = iter(loader)
    with ThreadPoolExecutor(3) as pool:
        shares = pool.map(lambda _: [batch.tolist() for batch in batches], range(3))
        assert sorted(n for share in shares for batch in share for n in batch) == list(range(120))
    assert loader.epoch == 1


async def test_tasks(loader):
    batches = aiter(loader)
    shares = await asyncio.gather(*(lists(batches) for _ in range(8)))
    assert sorted(n for share in shares for batch in share for n in batch) == list(range(120))
    assert loader.epoch == 1
