"""What the CUDA and ``torch.accelerator`` back ends call, on which thread, in what order."""

import asyncio
import inspect
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from aloader import Image, ImageFolder, Loader
from aloader.devices.choice import choose_device
from aloader.testing import check_device
from tests.devices.fake_accelerator import Code, FakeAccelerator, FakeEvent, OnDevice
from tests.media.photos import write_folder
from tests.support import Made, assert_whole, collect, outcomes, picture, soon


def installed(kind, monkeypatch):
    fake = FakeAccelerator(kind)
    fake.install(monkeypatch)
    yield fake
    fake.gate.set()
    assert fake.faults == []
    assert fake.pinned == {}
    assert not any(copy for stream in fake.side_streams for copy in stream.copies)


@pytest.fixture
def cuda(monkeypatch):
    yield from installed("cuda", monkeypatch)


@pytest.fixture
def xpu(monkeypatch):
    yield from installed("xpu", monkeypatch)


@pytest.fixture(params=["cuda", "xpu"])
def fake(request):
    return request.getfixturevalue(request.param)


def indices(batches):
    for batch in batches:
        assert_whole({name: tensor.cpu() for name, tensor in batch.items()})
    return [index for batch in batches for index in batch["index"].tolist()]


def test_it_passes_the_conformance_check(fake):
    check_device(choose_device(f"{fake.kind}:1"))


async def test_batches_are_copied_on_one_side_stream_for_all_epochs(fake, workers):
    async with Loader(Made(40, picture), 4, workers=workers, device=f"{fake.kind}:1") as loader:
        batches = await collect(loader) + await collect(loader)
    assert indices(batches) == [*range(40)] * 2
    [side] = fake.side_streams
    assert all(tensor.allocated_on is side for batch in batches for tensor in batch.values())
    assert len(side.copies) == 2 * len(batches)


def test_one_batch_takes_these_calls_on_these_threads(cuda):
    with Loader(Made(4, picture), 4, workers=1, device="cuda:2") as loader:
        list(loader)
    me = threading.current_thread().name
    calls = [(c.name, c.thread.name) for c in cuda.calls if c.name != "current_stream"]
    assert calls == [
        ("set_device", "aloader-event"),
        ("set_device", "aloader-copy"),
        ("Stream", "aloader-copy"),
        ("register", "aloader-copy"),
        *[(name, "aloader-copy") for name in ("set_stream", "copy", "set_stream")] * 2,
        ("record", "aloader-copy"),
        ("synchronize", "aloader-event"),
        ("record_stream", me),
        ("record_stream", me),
        ("unregister", "aloader-copy"),
    ]
    assert {call.index for call in cuda.calls} == {2}


async def test_slabs_are_pinned_in_place_once_and_reused(cuda):
    async with Loader(Made(400, picture), 4, workers=1, prefetch=2, device="cuda:1") as loader:
        assert all([batch["image"].was_pinned async for batch in loader])
    assert len(cuda.names("register")) == len(cuda.names("unregister")) < 20


def test_small_fields_and_batches_from_this_process_are_copied_from_pinned_memory(cuda, workers):
    with Loader(Made(8, picture), 4, workers=workers, device="cuda:1") as loader:
        batches = list(loader)
    assert all(tensor.was_pinned for batch in batches for tensor in batch.values())
    assert len(cuda.staged) == (2 if workers else 4)  # What lies in a slab isn't staged.
    assert indices(batches) == [*range(8)]


def test_with_no_memory_to_pin_batches_are_copied_all_the_same(cuda):
    cuda.pin_code = Code.NO_MEMORY
    with Loader(Made(8, picture), 4, workers=0, device="cuda:1") as loader:
        assert indices(list(loader)) == [*range(8)]


def test_channels_last_is_kept(cuda):
    given = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    batch = only_batch(given, "cuda:1")
    assert batch.was_pinned and batch.stride() == given.stride()
    assert torch.equal(batch.cpu(), given)


def test_no_call_breaks_a_capture_and_the_stream_is_not_from_the_pool_that_captures(cuda):
    cuda.capturing = True
    with Loader(Made(16, picture), 4, workers=1, device="cuda:1") as loader:
        assert indices(list(loader)) == [*range(16)]
    assert cuda.side_streams[0].priority < 0
    assert cuda._thread.capture_mode == 0


def test_device_transform_runs_on_the_side_stream_between_the_copies_and_the_event(fake):
    def transform(batch):
        fake.note("transform")
        made = [torch.ones(2, device=f"{fake.kind}:1") for _ in range(2)]
        return batch["index"], made[0], SimpleNamespace(within=[made[1]]), torch.ones(2)

    options = {"device": f"{fake.kind}:1", "device_transform": transform}
    with Loader(Made(4, picture), 4, workers=0, **options) as loader:
        [(index, made, holder, on_host)] = loader
    assert fake.names("copy", "transform", "record") == ["copy", "copy", "transform", "record"]
    for tensor in (index, made, holder.within[0]):
        assert tensor.allocated_on is fake.side_streams[0]
        assert tensor.used_on == [fake.defaults[1]]
    assert on_host.is_cpu


class Slotted:
    __slots__ = ("tensor", "unset")


@pytest.mark.parametrize("resident", [False, True])
def test_device_transform_waits_only_for_tensors_that_were_made_on_the_device(fake, resident):
    device = f"{fake.kind}:0"

    def make(_):
        return fake._allocate(torch.ones(4), fake.defaults[0]) if resident else torch.ones(4)

    def transform(_):
        made = Slotted()
        made.tensor = torch.ones(2, device=device)
        return made

    options = {"collate": make, "device": device, "device_transform": transform}
    with Loader(range(2), 2, workers=0, **options) as loader:
        [made] = loader
    assert fake.side_streams[0].waited_for == [fake.defaults[0]] * resident
    assert made.tensor.used_on == [fake.defaults[0]]


@pytest.mark.parametrize(
    ("options", "crossing"), [({}, torch.uint8), ({"transform": dict}, torch.float32)]
)
def test_images_cross_as_bytes_unless_the_user_sees_them(cuda, tmp_path, options, crossing):
    images = ImageFolder(write_folder(tmp_path, 4), decode=Image(16, mean=0.5, std=0.2))
    with Loader(images, 4, workers=0, device="cuda:1", **options) as loader:
        [batch] = loader
    assert [tensor.dtype for tensor in cuda.staged.values() if tensor.ndim == 4] == [crossing]
    assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (4, 3, 16, 16))


def test_the_allocator_is_told_which_stream_is_current_at_each_hand_over(fake):
    fake.set_device(1)
    with Loader(Made(8, picture), 4, workers=0, device=fake.kind) as loader:
        batches = iter(loader)
        first = next(batches)
        fake.set_stream(mine := fake.new_stream())
        second = next(batches)
        assert fake.current_stream() is mine
    assert [tensor.used_on for tensor in first.values()] == [[fake.defaults[1]]] * 2
    assert [tensor.used_on for tensor in second.values()] == [[mine]] * 2


async def test_two_loaders_keep_to_their_devices_and_leave_the_callers_alone(fake):
    async with (
        Loader(Made(40, picture), 4, workers=1, device=f"{fake.kind}:1") as one,
        Loader(Made(40, picture), 4, workers=1, device=torch.device(fake.kind, 2)) as two,
    ):
        both = await asyncio.gather(collect(one), collect(two))
    for index, batches in enumerate(both, 1):
        assert indices(batches) == [*range(40)]
        assert {batch["image"].device.index for batch in batches} == {index}
    assert fake.contexts == {1, 2}
    mine = {call.name for call in fake.calls if call.thread is threading.current_thread()}
    assert mine == {"current_stream", "record_stream"}
    assert len(fake.names("set_device")) == 4
    assert fake.current_device() == 0


@pytest.mark.parametrize("suffix", ["", ":1"])
def test_making_a_loader_initialises_nothing(fake, suffix):
    Loader(Made(4), device=fake.kind + suffix).close()
    assert fake.calls == []


def device_of_first_batch(loader):
    with loader:
        return next(iter(loader)).device.index


def test_a_bare_name_is_the_device_that_was_current_at_construction(fake):
    fake.set_device(2)
    loader = Loader(Made(4), workers=0, device=fake.kind)
    fake.set_device(1)
    assert device_of_first_batch(loader) == 2


def test_a_bare_name_follows_a_device_first_selected_after_construction(fake):
    loader = Loader(Made(4), workers=0, device=fake.kind)
    fake.set_device(2)
    assert device_of_first_batch(loader) == 2
    assert fake.contexts == {2}


def test_with_none_selected_it_is_device_0_and_a_helper_thread_initialises_it(fake):
    assert device_of_first_batch(Loader(Made(4), workers=0, device=fake.kind)) == 0
    assert fake.calls[0].thread is not threading.current_thread()


@pytest.mark.parametrize("index", [3, 127, 128, 255, 256, 257])
def test_an_index_past_the_last_device_is_refused(fake, index):
    with pytest.raises(ValueError, match=f"device='{fake.kind}:{index}'.* only .*{fake.kind}:2$"):
        Loader(Made(4), device=f"{fake.kind}:{index}")
    assert fake.calls == []


async def test_a_failed_pin_warns_once_and_its_error_reaches_no_batch(cuda):
    cuda.pin_code = Code.NO_MEMORY
    with pytest.warns(UserWarning, match=r"cudaHostRegister failed: out of memory \(2\)") as seen:
        async with Loader(Made(40, picture), 4, workers=2, device="cuda:1") as loader:
            batches = await collect(loader)
    assert len(seen) == 1
    assert indices(batches) == [*range(40)]
    assert cuda.names("register", "kernel", "unregister") == ["register", "kernel"]
    assert cuda.contexts == {1}


def test_a_failed_unpin_is_reported_and_leaves_no_error_behind(cuda):
    device = choose_device("cuda:1")
    device.bind()
    stream, buffer = device.open_stream(), np.zeros(4096, np.uint8)
    stream.pin(buffer)
    cuda.unpin_code = Code.NO_MEMORY
    with pytest.raises(RuntimeError, match="cudaHostUnregister failed"):
        stream.unpin(buffer)
    stream.copy(buffer)
    stream.record().wait()
    stream.close()


async def test_out_of_memory_halfway_through_a_batch_is_raised_in_its_place(fake, workers):
    fake.out_of_memory = lambda tensor: tensor.ndim == 1 and tensor[0] == 4
    async with Loader(Made(16, picture), 4, workers=workers, device=f"{fake.kind}:1") as loader:
        first, error, *rest = await outcomes(loader)
    assert isinstance(error, torch.OutOfMemoryError)
    assert indices([first, *rest]) == [*range(4), *range(8, 16)]
    assert len(fake.names("synchronize")) == 4  # The image's copy had already been enqueued.


async def test_closing_waits_for_copies_before_it_unpins(cuda):
    loader = Loader(Made(400, picture), 4, workers=1, device="cuda:1")
    cuda.gate.clear()
    try:
        first = asyncio.ensure_future(anext(aiter(loader)))
        await soon(lambda: len(cuda.names("record")) >= 2)
        first.cancel()
        closing = asyncio.create_task(loader.aclose())
        await asyncio.wait([first, closing], timeout=0.1)
        assert not closing.done()
        assert cuda.names("unregister") == []
    finally:
        cuda.gate.set()
    await closing
    events, slabs = len(cuda.names("record")), len(cuda.names("register"))
    expected = ["synchronize"] * events + ["unregister"] * slabs
    assert cuda.names("synchronize", "unregister") == expected


def only_batch(batch, device):
    with Loader([batch], None, workers=0, device=device) as loader:
        [delivered] = loader
    return delivered


def test_tensors_go_as_they_are_and_those_on_the_device_stay(cuda):
    cuda.set_device(2)
    elsewhere = torch.ones(3, device="cuda:2")
    cuda.set_device(1)
    here = torch.ones(3, device="cuda:1")
    half = torch.arange(3, dtype=torch.bfloat16)
    batch = only_batch({"here": here, "elsewhere": elsewhere, "half": half}, "cuda:1")
    assert batch["here"] is here
    assert {tensor.device.index for tensor in batch.values()} == {1}
    assert batch["elsewhere"].tolist() == [1, 1, 1]
    assert batch["half"].dtype == torch.bfloat16
    assert batch["half"].tolist() == [0, 1, 2]
    assert len(cuda.names("copy")) == 2


def test_a_sparse_tensor_is_allocated_on_the_default_stream(fake):
    with torch.sparse.check_sparse_tensor_invariants():
        sparse, dense = only_batch((torch.eye(2).to_sparse(), np.ones(2)), f"{fake.kind}:1")
    assert sparse.allocated_on is fake.defaults[1]
    assert dense.allocated_on is fake.side_streams[0]


def test_an_accelerator_without_record_stream_gets_blocking_copies(xpu):
    xpu.has_record_stream = False
    batch = only_batch(np.arange(3), "xpu:1")
    assert batch.tolist() == [0, 1, 2]
    assert batch.allocated_on is xpu.defaults[1]


def test_mps_copies_block_and_use_no_stream_or_event(monkeypatch):
    copies = []

    def to(tensor, *args, **options):
        copies.append((args, options))
        return tensor.clone()

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "to", to)
    assert only_batch(np.arange(3), "mps").tolist() == [0, 1, 2]
    assert copies == [((torch.device("mps"),), {})]


def assert_accepts_the_calls_of(real, stand_in):
    """The shortest and the longest call that the stand-in takes both fit the real signature."""
    parameters = inspect.signature(stand_in).parameters.values()
    for chosen in (parameters, [p for p in parameters if p.default is p.empty]):
        inspect.signature(real).bind(
            *(None for p in chosen if p.kind is not p.KEYWORD_ONLY),
            **{p.name: None for p in chosen if p.kind is p.KEYWORD_ONLY},
        )


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_the_stand_in_takes_no_call_that_torch_would_refuse(kind):
    for owner, name, stand_in in FakeAccelerator(kind).replacements():
        if owner is not torch:  # Those are written in C, and the next test calls them.
            assert_accepts_the_calls_of(getattr(owner, name), stand_in)
    for name in ("record", "query", "synchronize"):
        assert_accepts_the_calls_of(getattr(torch.cuda.Event, name), getattr(FakeEvent, name))


def test_torchs_native_signatures_take_the_same_arguments():
    cpu = torch.device("cpu")
    stream, event = torch.Stream(cpu), torch.Event(cpu)
    assert event.query()
    torch.ones(1, device=cpu).to(cpu, non_blocking=True)
    # These get past the parsing of their arguments, to find that the CPU has no such thing.
    with pytest.raises(RuntimeError, match="events"):
        event.record(stream)
    with pytest.raises(NotImplementedError, match="record_stream"):
        torch.ones(1).record_stream(stream)


def test_torchs_own_pinning_calls_fit_the_stand_in(cuda):
    from torch.cuda._pin_memory_utils import pin_memory, unpin_memory

    cuda.set_device(1)
    pin_memory(4096, 100)
    assert cuda.pinned == {4096: 100}
    unpin_memory(4096)


def test_the_stand_in_shows_a_copy_that_was_not_waited_for(cuda):
    cuda.set_device(1)
    tensor = torch.arange(3).to(torch.device("cuda:1"), non_blocking=True)
    assert isinstance(tensor, OnDevice)
    assert tensor.tolist() == [0, 0, 0]
    event = torch.cuda.Event(blocking=True)
    event.record()
    event.synchronize()
    assert tensor.tolist() == [0, 1, 2]
