"""The CUDA back end on a real device."""

import asyncio
import gc
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aloader import DataLoader, Image, ImageFolder, Loader
from aloader.devices._cuda import CudaStream
from aloader.devices.choice import choose_device
from aloader.testing import check_device
from tests.faults import REPLACEMENTS, be_killed, first_times, send_by_value
from tests.media.photos import decibels, write_folder, write_odd_files
from tests.scripts import run_script
from tests.support import Made, assert_whole, collect, outcomes, picture, soon

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
SLOW = 200_000_000  # Clock cycles: about a tenth of a second.
send_by_value(__name__)


@pytest.fixture(scope="module", autouse=True)
def _the_driver_has_opened_what_it_keeps():
    for index in range(torch.cuda.device_count()):
        with Loader(Made(4, picture), 4, workers=1, device=f"cuda:{index}") as loader:
            for batch in loader:
                batch["image"].sum().item()


def indices(batches):
    for batch in batches:
        assert all(tensor.is_cuda for tensor in batch.values())
        assert_whole({name: tensor.cpu() for name, tensor in batch.items()})
    return [index for batch in batches for index in batch["index"].tolist()]


def test_it_passes_the_conformance_check():
    check_device(choose_device("cuda:0"))


async def test_kept_batches_are_right_and_outlive_the_loader(workers):
    async with Loader(Made(402, picture), 4, workers=workers, device="cuda") as loader:
        batches = await collect(loader)
    gc.collect()
    assert indices(batches) == [*range(402)]


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_kernel_still_reads_a_batch_that_was_dropped(own_stream):
    sums = []
    with (
        torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
        Loader(Made(80, picture), 4, workers=1, device="cuda") as loader,
    ):
        for batch in loader:
            torch.cuda._sleep(SLOW)
            sums.append(batch["image"].sum(dim=(1, 2)))
            del batch  # Without record_stream, its block would now take a later batch.
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == [index * 200 * 100 for index in range(80)]


def test_a_buffer_is_pinned_in_place_and_a_failed_pin_leaves_no_error():
    stream = choose_device("cuda:0").open_stream()
    buffer = np.ones(1 << 22, np.uint8)
    try:
        stream.pin(buffer)
        assert torch.from_numpy(buffer).is_pinned()
        with pytest.raises(RuntimeError, match="cudaHostRegister failed"):
            stream.pin(buffer)
        arrived = stream.copy(buffer)
        stream.record().wait()
        assert stream.hand_over(arrived).sum().item() == len(buffer)
        assert torch.ones(1, device="cuda:0").item() == 1
        stream.unpin(buffer)
        assert not torch.from_numpy(buffer).is_pinned()
    finally:
        stream.close()


async def test_out_of_memory_fails_only_its_batch():
    too_many = torch.cuda.get_device_properties(0).total_memory * 2
    huge = torch.zeros(1, dtype=torch.uint8).expand(too_many)
    dataset = [torch.ones(2), huge, torch.ones(2)]
    async with Loader(dataset, None, workers=0, device="cuda:0") as loader:
        before, error, after = await outcomes(loader)
    assert isinstance(error, torch.OutOfMemoryError)
    assert before.tolist() == after.tolist() == [1, 1]


async def test_bfloat16_empty_sparse_and_device_tensors_arrive():
    given = (
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.zeros(0, 3),
        torch.tensor(2),
        torch.eye(2).to_sparse(),
        torch.ones(2, device="cuda"),
    )
    async with Loader([given], None, workers=0, device="cuda") as loader:
        [batch] = await collect(loader)
    for new, old in zip(batch, given, strict=True):
        assert (new.is_cuda, new.dtype) == (True, old.dtype)
        assert torch.equal(new.cpu().to_dense(), old.cpu().to_dense())


async def test_two_loaders_leave_the_callers_device_and_stream_alone():
    before = torch.cuda.current_device(), torch.cuda.current_stream()
    last = torch.cuda.device_count() - 1
    async with (
        Loader(Made(40, picture), 4, workers=1, device="cuda:0") as one,
        Loader(Made(40, picture), 4, workers=1, device=f"cuda:{last}") as two,
    ):
        both = await asyncio.gather(collect(one), collect(two))
    assert [indices(batches) for batches in both] == [[*range(40)]] * 2
    assert [batches[0]["image"].device.index for batches in both] == [0, last]
    assert (torch.cuda.current_device(), torch.cuda.current_stream()) == before


def test_only_the_loaders_device_gets_a_context_and_a_script_may_just_end(tmp_path):
    run_script(
        tmp_path,
        """
        import torch

        last = torch.cuda.device_count() - 1
        loader = aloader.Loader(Made(400, picture), 4, workers=2, device=f"cuda:{last}")
        assert not torch.cuda.is_initialized()
        batch = next(iter(loader))
        assert [i for i in range(last + 1) if torch._C._cuda_hasPrimaryContext(i)] == [last]
        """,
    )


def test_a_slow_device_transform_has_ended_when_its_batch_arrives():
    def transform(batch):
        torch.cuda._sleep(SLOW)
        return batch["index"] + 1

    options = {"device": "cuda", "device_transform": transform}
    with Loader(Made(16, picture), 4, workers=1, **options) as loader:
        assert [index for batch in loader for index in batch.tolist()] == [*range(1, 17)]


def test_channels_last_is_kept():
    given = torch.rand(8, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    with Loader([given], None, workers=1, device="cuda") as loader:
        [batch] = loader
    assert batch.stride() == given.stride() and torch.equal(batch.cpu(), given)


@pytest.mark.parametrize("on", ["host", "device"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_images_that_the_device_finishes_are_the_hosts(tmp_path, on, dtype):
    options = {"crop": "random", "flip": True, "mean": 0.5, "std": 1}
    images = ImageFolder(write_odd_files(write_folder(tmp_path, 40)), decode=Image(48, **options))
    on_device = images.with_decode(Image(48, **options, on=on, dtype=dtype))
    with Loader(images, 8, workers=0) as loader:
        wanted = torch.from_numpy(np.concatenate([batch["image"] for batch in loader]))
    with Loader(on_device, 8, workers=2, device="cuda") as loader:
        found = torch.cat([batch["image"] for batch in loader]).cpu()
    if on == "host":
        assert torch.equal(found, wanted.to(found.dtype))
    else:  # The GPU interpolates a JPEG's colours in its own way.
        assert min(map(decibels, 255 * found.float().numpy(), 255 * wanted.numpy())) > 28


def test_a_graph_can_be_captured_while_batches_are_copied():
    def copy_some_batches():
        with Loader(Made(40, picture), 4, workers=1, device="cuda") as other:
            assert len(list(other)) == 10

    with Loader(Made(400, picture), 4, workers=1, device="cuda") as loader:
        batches = iter(loader)
        static = next(batches)["image"].clone()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = static * 2
            # A second loader is sure to pin, copy and wait during the capture.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(copy_some_batches).result()
        for batch in batches:
            static.copy_(batch["image"])
            graph.replay()
            assert torch.equal(doubled, batch["image"] * 2)


async def test_cancellation_waits_for_copies_that_are_in_flight(monkeypatch):
    held, copies, unpinned = torch.cuda.Event(), [], []
    copy, unpin = CudaStream.copy, CudaStream.unpin

    def copy_late(stream, array):
        if len(copies) == 20:
            with torch.cuda.stream(stream._side):
                torch.cuda._sleep(30 * SLOW)
                held.record()
        copies.append(None)
        return copy(stream, array)

    def note_unpin(stream, buffer):
        unpinned.append(held.query())  # First, since the driver may wait for the device itself.
        unpin(stream, buffer)

    async def consume():
        async with Loader(Made(400, picture), 4, workers=1, device="cuda") as loader:
            await collect(loader)

    monkeypatch.setattr(CudaStream, "copy", copy_late)
    monkeypatch.setattr(CudaStream, "unpin", note_unpin)
    task = asyncio.create_task(consume())
    await soon(lambda: len(copies) > 20)
    assert not held.query()
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.01)
    assert task.cancelled()
    assert unpinned and all(unpinned)


@pytest.mark.filterwarnings(REPLACEMENTS)
def test_workers_die_while_their_slabs_are_pinned(gate):
    def make(index):
        if index % 100 == 50:
            first_times(gate, be_killed, index // 100 + 1)
        return picture(index)

    with Loader(Made(400, make), 4, workers=2, device="cuda") as loader:
        assert indices(list(loader)) == [*range(400)]
        assert loader.stats().restarts == 4
        assert loader._engine.copier._pinned


def test_a_data_loader_delivers_to_the_device():
    with DataLoader(Made(40, picture), 4, num_workers=1, device="cuda") as loader:
        assert indices(list(loader)) == [*range(40)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_pinned_batch_may_be_dropped_before_its_copy_has_begun(num_workers):
    copies = []
    with DataLoader(Made(80, picture), 4, num_workers=num_workers, pin_memory=True) as loader:
        for batch in loader:
            assert all(tensor.is_pinned() for tensor in batch.values())
            torch.cuda._sleep(SLOW)
            copies.append({name: batch[name].to("cuda", non_blocking=True) for name in batch})
    assert indices(copies) == [*range(80)]


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX for the GPU")
def test_jax_passes_the_conformance_check_and_gets_whole_batches(tmp_path):
    run_script(
        tmp_path,
        """
        import jax
        from aloader.devices.choice import choose_device
        from aloader.testing import check_device

        gpu = jax.devices("gpu")[0]
        check_device(choose_device(gpu))
        with aloader.Loader(Made(400, picture), 4, workers=2, device=gpu) as loader:
            batches = list(loader)
        for batch in batches:
            assert batch["image"].devices() == {gpu}
            assert_whole(batch)
        assert [i for batch in batches for i in batch["index"].tolist()] == [*range(400)]
        """,
        quiet=False,
        env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
