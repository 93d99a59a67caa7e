"""The rules of passes and epochs."""

import pytest

from aloader import Loader, LoaderError
from tests import resources
from tests.support import Made, assert_whole, collect, lists, picture


def epoch_order(epoch):
    loader = Loader(range(12), 3, shuffle=True, workers=0)
    loader.set_epoch(epoch)
    return [batch.tolist() for batch in loader]


@pytest.fixture
def loader(workers):
    with Loader(range(12), 3, shuffle=True, workers=workers) as loader:
        yield loader


async def test_iter_has_no_side_effects(loader):
    before = resources.held()
    first, _ = aiter(loader), iter(loader)
    assert resources.held() == before
    loader.set_epoch(4)
    assert await lists(first) == epoch_order(4)


async def test_the_last_batch_ends_the_epoch(loader):
    assert [loader.epoch async for _ in loader] == [0, 0, 0, 1]
    assert await lists(loader) == epoch_order(1)
    assert loader.epoch == 2


async def test_a_loop_that_takes_exactly_len_batches_does_not_skip_an_epoch(loader):
    for epoch in range(2):
        batches = aiter(loader)
        assert [(await anext(batches)).tolist() for _ in range(len(loader))] == epoch_order(epoch)


async def test_after_break_the_same_iterator_goes_on(loader):
    batches = aiter(loader)
    async for _ in batches:
        break
    assert loader.epoch == 0
    assert await lists(batches) == epoch_order(0)[1:]
    assert await lists(batches) == []


async def test_after_break_a_new_loop_starts_the_next_epoch(loader):
    await anext(batches := aiter(loader))
    async for _ in batches:
        break
    assert await lists(loader) == epoch_order(1)


async def test_set_epoch_chooses_the_next_pass_and_leaves_the_running_one(loader):
    batches = aiter(loader)
    await anext(batches)
    loader.sampler.set_epoch(7)
    assert await lists(batches) == epoch_order(0)[1:]
    assert await lists(loader) == epoch_order(7)
    loader.set_epoch(7)
    assert loader.epoch == 7
    assert await lists(loader) == epoch_order(7)
    with pytest.raises(ValueError, match="epoch"):
        loader.set_epoch(-1)


async def test_a_replaced_iterator_raises(loader):
    old, older = aiter(loader), iter(loader)
    next(older)
    await anext(old)
    with pytest.raises(LoaderError, match="newer pass"):
        next(older)
    await collect(loader)
    with pytest.raises(LoaderError, match="newer pass"):
        await anext(old)


async def test_a_closed_loader_refuses_to_go_on(loader):
    batches = aiter(loader)
    await anext(batches)
    await loader.aclose()
    await loader.aclose()
    for attempt in batches, aiter(loader):
        with pytest.raises(LoaderError, match="closed"):
            await anext(attempt)
    with pytest.raises(LoaderError, match="closed"):
        next(iter(loader))


async def test_an_abandoned_pass_never_leaks_into_the_next():
    async with Loader(Made(40, picture), 2, workers=2, prefetch=4) as loader:
        for length in [1, 3, 2, 7, 1, 1, 20]:
            batches = aiter(loader)
            for step in range(length):
                batch = await anext(batches)
                assert batch["index"].tolist() == [2 * step, 2 * step + 1]
                assert_whole(batch)
