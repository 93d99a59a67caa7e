"""``device="cpu"``, which shares its handling of values with every torch device."""

import gc
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch

from aloader import Loader
from aloader.devices.choice import choose_device
from aloader.testing import SimulatedDevice, check_device
from tests import resources
from tests.support import Made, assert_whole, collect, outcomes, picture

Pair = namedtuple("Pair", "left right")


def only_batch(batch, workers=0):
    with Loader([batch], None, workers=workers, device="cpu") as loader:
        [delivered] = loader
    return delivered


def test_it_passes_the_conformance_check():
    check_device(choose_device("cpu"))


@pytest.mark.parametrize("device", ["cpu", "cpu:0", torch.device("cpu")], ids=repr)
async def test_kept_batches_are_tensors_that_outlive_the_loader(device, workers):
    async with Loader(Made(202, picture), 4, workers=workers, device=device) as loader:
        batches = await collect(loader)
    gc.collect()
    for batch in batches:
        assert (batch["image"].dtype, batch["index"].dtype) == (torch.int32, torch.int64)
        assert_whole(batch)
    assert torch.cat([batch["index"] for batch in batches]).tolist() == [*range(202)]


def test_a_tensor_is_a_view_of_its_slab():
    with Loader(Made(4, picture), 4, workers=1, device="cpu") as loader:
        [batch] = loader
        ranges = [[int(end, 16) for end in where.split("-")] for where in resources.mappings()]
    assert any(start <= batch["image"].data_ptr() < stop for start, stop in ranges)


def test_containers_keep_their_types_and_other_values_pass_through(workers):
    text = np.array(["a", "b"])
    batch = only_batch({"pair": Pair(np.ones(2), [np.zeros(1), "x"]), "text": text}, workers)
    assert type(batch["pair"]) is Pair
    assert type(batch["pair"].left) is type(batch["pair"].right[0]) is torch.Tensor
    assert batch["pair"].right[1] == "x"
    assert type(batch["text"]) is np.ndarray


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i4"),
        np.arange(6.0)[::-2],
        np.arange(6).reshape(2, 3).T,
        np.broadcast_to(np.float32(2), (2, 3)),
        np.array(2.5),
        np.zeros((0, 3), np.float16),
        np.array([True, False]),
        np.array([2**64 - 1], np.ulonglong),
        np.array([1j], np.complex64),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([1.5, -2], ml_dtypes.float8_e4m3fn),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_an_array_keeps_its_dtype_shape_and_values(array):
    tensor = only_batch(array)
    assert str(tensor.dtype) == f"torch.{array.dtype.name}"
    assert tensor.shape == array.shape
    assert tensor.tolist() == array.tolist()


def test_bfloat16_samples_arrive_as_bfloat16(workers):
    dataset = Made(4, lambda index: torch.full((3,), index, dtype=torch.bfloat16))
    with Loader(dataset, 4, workers=min(workers, 1), device="cpu") as loader:
        [batch] = loader
    assert batch.dtype == torch.bfloat16
    assert batch[:, 0].tolist() == [0, 1, 2, 3]


def test_tensors_that_numpy_could_not_hold_keep_their_kinds():
    given = (torch.eye(2).to_sparse(), torch.ones(2, requires_grad=True), torch.tensor([1j]).conj())
    for new, old in zip(only_batch(given), given, strict=True):
        assert (new.layout, new.requires_grad) == (old.layout, old.requires_grad)
        assert torch.equal(new.to_dense(), old.to_dense())


async def test_a_dtype_that_torch_lacks_fails_only_its_batch():
    dataset = [np.ones(1), np.ones(1, ml_dtypes.float8_e3m4), np.ones(1)]
    async with Loader(dataset, None, workers=0, device="cpu") as loader:
        before, error, after = await outcomes(loader)
    assert before.tolist() == after.tolist() == [1]
    assert isinstance(error, TypeError)
    assert "torch has no float8_e3m4" in str(error)


def test_a_packed_sequence_keeps_its_sizes_on_the_host_and_an_error_names_its_field():
    def pack(_):
        return {"x": torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])}

    device = SimulatedDevice()
    device.fail("copy", MemoryError(), after=1)
    with Loader(range(2), collate=pack, device=device, workers=0) as loader:
        batches = iter(loader)
        packed = next(batches)["x"]
        assert (type(packed.data), type(packed.batch_sizes)) == (np.ndarray, torch.Tensor)
        with pytest.raises(MemoryError) as caught:
            next(batches)
    assert "batch['x'].data" in caught.value.__notes__[0]


def test_channels_last_survives_the_slab():
    large = torch.rand(8, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    small = torch.rand(2, 3, 2, 2, 2).bfloat16().contiguous(memory_format=torch.channels_last_3d)
    for new, old in zip(only_batch((large, small), workers=1), (large, small), strict=True):
        assert new.stride() == old.stride() and torch.equal(new, old)
