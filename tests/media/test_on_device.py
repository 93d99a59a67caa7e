"""Images that a loader's device finishes: the real decoder and kernel, run on the CPU."""

import dataclasses
import tarfile

import numpy as np
import pytest
import torch
from PIL.Image import fromarray

import aloader
from aloader import DataError, Image, ImageFolder, Loader, Mask
from aloader.media.device import unfinished
from aloader.media.device.stage import ImageStage
from tests.media.photos import decibels, encoded, photo, write_folder, write_odd_files
from tests.support import outcomes

NORMALISED = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
TRAINING = {"crop": "random", "flip": True}
ON_DEVICE = Image(24, **TRAINING, on="device")


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return ImageFolder(write_odd_files(write_folder(tmp_path_factory.mktemp("photos"), 5)))


@pytest.fixture
def sent(monkeypatch):
    """Each batch's images as they reach the stage."""
    seen, call = [], ImageStage.__call__

    def spy(stage, batch, keep):
        seen.append(batch.get("image"))
        return call(stage, batch, keep)

    monkeypatch.setattr(ImageStage, "__call__", spy)
    return seen


def loaded(dataset, field="image", batch_size=8, **options):
    with Loader(dataset, batch_size, **{"workers": 0, "device": "cpu", **options}) as loader:
        return torch.cat([batch[field] for batch in loader])


def on_host(spec):
    return dataclasses.replace(spec, on="host")


def assert_alike(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert (found.int() - wanted.int()).abs().max() <= 1
    assert min(map(decibels, found.numpy(), wanted.numpy())) > 50


@pytest.mark.parametrize(
    "options",
    [
        {"size": (24, 32), **TRAINING},
        {"size": 28, "resize": 33, "flip": True, "layout": "CHW"},
        {"size": (140, 130), "crop": None},
    ],
)
def test_crops_and_flips_are_the_hosts_for_every_kind_of_file(images, sent, options):
    spec = Image(**options, on="device")
    assert_alike(loaded(images.with_decode(spec)), loaded(images.with_decode(on_host(spec))))
    are_files = np.concatenate([batch.host.table[:, 1] > 0 for batch in sent])
    assert are_files.tolist() == ["worker" not in path for path in images.column("path")]


def test_a_worker_makes_the_same_draws_and_the_library_prints_nothing(images, sent, capfd):
    spec = Image(24, **TRAINING, **NORMALISED, on="device")
    found = loaded(images.with_decode(spec), workers=1, shuffle=True, batch_size=20)
    wanted = loaded(images.with_decode(on_host(spec)), shuffle=True, batch_size=20)
    assert found.dtype == torch.float32
    assert (found - wanted).abs().max() < 1.01 / 255 / 0.224
    assert len(sent[0].pixels) == 4
    assert capfd.readouterr() == ("", "")


def test_files_are_read_from_the_slab_before_it_is_reused(tmp_path, monkeypatch):
    rng, from_slab, decode = np.random.default_rng(0), [], ImageStage._images

    def spy(stage, files, *others):
        from_slab.append(not files.flags.owndata)
        return decode(stage, files, *others)

    monkeypatch.setattr(ImageStage, "_images", spy)
    for number in range(12):
        noise = fromarray(rng.integers(0, 256, (160, 160, 3), np.uint8))
        noise.save(tmp_path / f"{number}.jpg", quality=100, subsampling=0)
    found = loaded(ImageFolder(tmp_path, decode=Image(160, on="device")), batch_size=1, workers=1)
    assert torch.equal(found, loaded(ImageFolder(tmp_path, 160)))
    assert from_slab == [True] * 12


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_kernel_gives_each_dtype(images, dtype):
    found = loaded(images[:2].with_decode(Image(24, dtype=dtype, on="device")))
    assert found.dtype == getattr(torch, dtype)
    assert (found - loaded(images[:2].with_decode(Image(24, dtype="float32")))).abs().max() < 0.01


def test_an_image_too_large_for_the_device_is_left_to_the_worker(images, sent, monkeypatch):
    monkeypatch.setattr(unfinished, "MOST_PIXELS", 10)
    found = loaded(images[:3].with_decode(ON_DEVICE))
    assert len(sent[0].pixels) == 3
    assert torch.equal(found, loaded(images[:3].with_decode(on_host(ON_DEVICE))))


@pytest.mark.parametrize("step", ["parsing", "decoding"])
def test_a_file_that_the_library_turns_down_is_still_decoded(images, monkeypatch, caplog, step):
    from nvidia import nvimgcodec

    def refuse(source):
        raise RuntimeError("Failed to create code stream")

    if step == "parsing":
        monkeypatch.setattr(nvimgcodec, "CodeStream", refuse)
    else:
        monkeypatch.setattr(nvimgcodec.Decoder, "decode", lambda _, all, **__: [None] * len(all))
    some = images[3:11]
    assert_alike(loaded(some.with_decode(ON_DEVICE)), loaded(some.with_decode(on_host(ON_DEVICE))))
    assert caplog.text.count("nvImageCodec failed on") == 1


def damaged_files():
    good = encoded(photo(0))
    table, scan = good.index(b"\xff\xc4"), good.index(b"\xff\xda")
    return {
        "cut": good[: scan + 60],
        "marker": good[: scan + 40] + b"\xff\xc4" * 5 + good[scan + 50 :],
        "table": good[: table + 5] + b"\xff" * 8 + good[table + 13 :],
        "text": b"<html>",
    }


@pytest.mark.parametrize("damage", damaged_files())
async def test_a_damaged_file_is_a_bad_sample_as_on_the_host(tmp_path, damage):
    (write_folder(tmp_path, 4) / "a/001.jpg").write_bytes(damaged_files()[damage])
    spec = Image(24, on="device")
    images = ImageFolder(tmp_path, decode=spec)
    async with Loader(images, 2, workers=0, device="cpu") as loader:
        error, batch = await outcomes(loader)
    assert isinstance(error, DataError) and "001.jpg" in str(error)
    assert len(batch["image"]) == 2
    for on_error, count in (("skip", 3), ("replace", 4)):
        found = loaded(images, on_error=on_error)
        wanted = loaded(images.with_decode(on_host(spec)), on_error=on_error)
        assert len(found) == count
        assert_alike(found, wanted)


def test_a_mask_follows_an_image_that_is_decoded_on_the_device(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for number in range(3):
            (tmp_path / f"{number}.jpg").write_bytes(encoded(photo(number)))
            (tmp_path / f"{number}.png").write_bytes(encoded(photo(number).convert("P"), "PNG"))
            for suffix in ("jpg", "png"):
                tar.add(tmp_path / f"{number}.{suffix}", f"{number}.{suffix}")
    ours, hosts = (
        aloader.TarShards(tmp_path / "a.tar", decode={"jpg": spec, "png": Mask()})
        for spec in (ON_DEVICE, on_host(ON_DEVICE))
    )
    assert_alike(loaded(ours, "jpg"), loaded(hosts, "jpg"))
    assert torch.equal(loaded(ours, "png"), loaded(hosts, "png"))


VIEWS = {
    "split": lambda a, b: a.split([0.7, 0.3])[0],
    "joined": lambda a, b: a[:3] + b[:3],
    "mixed": lambda a, b: aloader.mix([a, b], [1, 1], length=6),
    "torch's": lambda a, b: torch.utils.data.Subset(a, [4, 0, 2]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("option", [{"on": "device"}, {"dtype": "bfloat16"}])
def test_views_leave_the_work_to_the_device_whatever_their_parts_crops(images, view, option):
    def made(**option):
        parts = (images[:6].with_decode(Image(16, **crop, **option)) for crop in (TRAINING, {}))
        return loaded(VIEWS[view](*parts), shuffle=True)

    if "on" in option:
        assert_alike(made(**option), made())
    else:
        assert torch.equal(made(**option), made(dtype="float32").bfloat16())


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "options", [{**NORMALISED}, {**NORMALISED, "layout": "HWC"}, {"mode": "L", "std": 0.3}]
)
def test_normalising_on_the_device_gives_exactly_the_hosts_values(
    images, sent, monkeypatch, dtype, options
):
    dataset = images.with_decode(Image(24, **TRAINING, **options, dtype=dtype))
    wanted = loaded(dataset)
    assert sent == []  # The CPU has nothing to gain.
    monkeypatch.setattr(Image, "device_option", "a test's")
    found = loaded(dataset)
    assert {batch.pixels.dtype for batch in sent} == {torch.uint8}
    assert found.dtype == wanted.dtype and torch.equal(found, wanted)


def test_images_with_no_size_are_finished_before_device_transform(images, workers):
    same = images.select([0, 0, 0])
    found = loaded(
        same.with_decode(Image(dtype=torch.bfloat16)),
        workers=workers,
        device_transform=lambda batch: {"image": batch["image"] * 2},
    )
    assert torch.equal(found, 2 * loaded(same.with_decode(Image(dtype="float32"))).bfloat16())


def test_stored_pixels_are_normalised_on_the_device(images, tmp_path):
    stored = images[:3].with_decode(Image(32, crop=None)).prepare(key="32", folder=tmp_path)
    found, wanted = (
        loaded(stored.with_decode(Image(16, **TRAINING, dtype=dtype)))
        for dtype in ("bfloat16", "float32")
    )
    assert torch.equal(found, wanted.bfloat16())


class Subclass(ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)["image"]


@pytest.mark.parametrize("option", [{"on": "device"}, {"dtype": "bfloat16"}])
def test_host_code_that_would_need_the_pixels_is_refused(images, tmp_path, option):
    spec = Image(16, **option)
    dataset = images.with_decode(spec)
    for given, options, why in [
        (dataset, {"device": None}, "no torch device"),
        (dataset, {"transform": dict}, "has a transform"),
        (dataset, {"collate": list}, "has a collate"),
        (dataset, {"batch_size": None}, "batch_size=None"),
        (dataset.map(dict)[:3], {}, "a map or a subclass"),
        (Subclass(write_folder(tmp_path, 1), decode=spec), {}, "a map or a subclass"),
        (dataset + images.with_decode(Image(16)), {}, "different forms"),
    ]:
        with pytest.raises(ValueError, match=f"{why}.*device_transform"):
            Loader(given, **{"device": "cpu", **options})
    with pytest.raises(TypeError, match="with_decode"):
        dataset[0]


def test_a_v2_transform_on_the_device_needs_the_channels_first(images):
    from torchvision.transforms import v2

    flip = {"device_transform": v2.RandomHorizontalFlip(1)}
    with pytest.raises(ValueError, match='layout="CHW"'):
        loaded(images.with_decode(Image(16)), **flip)
    planar = images.with_decode(Image(16, layout="CHW"))
    assert torch.equal(loaded(planar, **flip), loaded(planar).flip(3))


def test_it_needs_an_nvidia_gpu_and_one_size(images, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        Loader(images.with_decode(ON_DEVICE), device="cpu")
    for options in ({}, {"size": 8, "crop": None}, {"size": 8, "mode": "L"}):
        with pytest.raises(ValueError, match="RGB images of one size"):
            Image(**options, on="device")


@pytest.mark.parametrize(("dtype", "planar"), [("bf16", True), ("u8", False)])
def test_the_kernel_compiles_for_an_h100(monkeypatch, tmp_path, dtype, planar):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from aloader.media.device.kernel import resample

    constants = {"HEIGHT": 224, "WIDTH": 224, "PLANAR": planar, "BLOCK": 512}
    types = {"table": "*i64", "factors": "*fp32", "out": f"*{dtype}"}
    types |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(triton.jit(resample), types, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
