"""Training data is what torchvision's recipes give, and its transforms apply to NumPy images."""

import io
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.stats import ks_2samp
from sklearn.datasets import load_sample_image
from torchvision import transforms, tv_tensors
from torchvision.transforms import functional, v2

import aloader
from aloader.media.decoding import Decoding
from aloader.media.framing import choose_frame
from aloader.media.pictures import open_picture
from aloader.media.transforms import adapt
from tests.media.test_images import decode, encode, noise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photo(height, width):
    """Tiled, so that a large one has detail in every pixel."""
    tiled = np.tile(load_sample_image("china.jpg"), (height // 427 + 1, width // 640 + 1, 1))
    return encode(Image.fromarray(tiled[:height, :width]), "JPEG", quality=90)


def decibels(pixels, expected):
    assert pixels.shape == np.shape(expected)
    return 10 * np.log10(255**2 / max(np.mean((pixels - np.asarray(expected, float)) ** 2), 1e-9))


@pytest.mark.parametrize("shape", [(375, 500), (501, 333), (90, 120), (1541, 2003), (3080, 3101)])
def test_evaluation_crops_agree_to_45_decibels(shape):
    image = Image.open(io.BytesIO(file := photo(*shape)))
    resized = transforms.Resize(256)(image)
    assert decibels(decode(file, 256, crop=None), resized) > 45
    assert decibels(decode(file, 224, resize=256), transforms.CenterCrop(224)(resized)) > 45
    assert decibels(decode(file, (99, 70), crop=None), transforms.Resize((99, 70))(image)) > 45


def test_a_random_crop_is_cut_out_and_then_scaled():
    spec, file = aloader.Image(64, crop="random"), photo(200, 300)
    for draws in np.random.default_rng(0).random((10, 23)).tolist():
        top, left, bottom, right, *_ = frame = choose_frame(spec, (200, 300), draws)
        box = top, left, bottom - top, right - left
        expected = functional.resized_crop(Image.open(io.BytesIO(file)), *box, [64, 64])
        assert decibels(open_picture(file, "").pixels(frame, "RGB")[..., :3], expected) > 45


@pytest.mark.parametrize(
    ("shape", "scale", "ratio"),
    [
        ((375, 500), (0.08, 1), (3 / 4, 4 / 3)),
        ((60, 500), (0.08, 1), (3 / 4, 4 / 3)),
        ((30, 9), (0.5, 0.9), (0.2, 3)),
    ],
)
def test_random_boxes_have_the_distribution_of_random_resized_crop(shape, scale, ratio):
    spec, like = aloader.Image(8, crop="random", scale=scale, ratio=ratio), torch.empty(shape)
    draws = np.random.default_rng(0).random((2000, 23)).tolist()
    ours = np.array([choose_frame(spec, shape, each)[:4] for each in draws])
    ours[:, 2:] -= ours[:, :2]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        theirs = [transforms.RandomResizedCrop.get_params(like, scale, ratio) for _ in draws]
    measures = [(*b.T, b[:, 2] * b[:, 3], b[:, 2] / b[:, 3]) for b in (ours, np.array(theirs))]
    assert min(ks_2samp(*pair).pvalue for pair in zip(*measures, strict=True)) > 0.001


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_normalising_is_to_tensor_and_normalize(mode):
    file = encode(noise(20, 30).convert(mode))
    expected = functional.normalize(functional.to_tensor(decode(file, 8)), MEAN, STD).numpy()
    options = {"mean": torch.tensor(MEAN), "std": STD}
    assert_allclose(decode(file, 8, **options), expected, atol=1e-6, strict=True)
    half = decode(file, 8, **options, dtype=torch.float16, layout="HWC")
    assert_allclose(half, expected.transpose(1, 2, 0).astype("f2"), atol=2e-3, strict=True)


def test_outputs_for_torchvisions_own_transforms():
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6)
    sample = {"a": encode(noise(4, 6)), "b": encode(Image.fromarray(ids))}
    made = Decoding({"a": aloader.Image(output="torch"), "b": aloader.Mask()}).sample(sample)
    assert [*map(type, made.values())] == [tv_tensors.Image, tv_tensors.Mask]
    assert_array_equal(made["a"].permute(1, 2, 0).numpy(), noise(4, 6))
    made = Decoding({"a": aloader.Image(output="pil"), "b": aloader.Mask()}).sample(sample)
    assert_array_equal(made["a"], noise(4, 6))
    assert_array_equal(v2.Resize((8, 12))(made)["b"], ids.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_v2_transform_applies_under_a_loader(tmp_path, output):
    for name in "ab":
        noise(20, 30).save(tmp_path / f"{name}.png")
    images = aloader.ImageFolder(tmp_path, decode=aloader.Image(output=output))
    steps = v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32, scale=True)])
    with aloader.Loader(images, 2, transform=steps, workers=int(output == "numpy")) as loader:
        [batch] = loader
    expected = functional.to_tensor(noise(20, 30).crop((11, 6, 19, 14)))
    torch.testing.assert_close(batch["image"], torch.stack([expected] * 2))
    assert batch["label"].tolist() == [0, 0]


@pytest.mark.parametrize("rows", [(), (2,)])
def test_masks_keep_their_values_and_other_arrays_are_left_alone(rows):
    depth = np.broadcast_to(np.array([[500, 929] * 4] * 8, np.uint16), (*rows, 8, 8))
    sample = {"image": np.zeros((*rows, 8, 8, 3), "u1"), "depth": depth}
    sample |= {"boxes": np.ones((4, 4)), "label": np.int64(3)}
    made = adapt(v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize(13)]))(sample)
    assert (made["image"].shape, made["depth"].shape) == ((*rows, 3, 13, 13), (*rows, 13, 13))
    assert (made["depth"].unique().tolist(), made["depth"].flatten()[0]) == ([500, 929], 929)
    assert made["boxes"] is sample["boxes"]


@pytest.mark.parametrize(
    ("shape", "expected"), [((9, 9), (1, 5, 5)), ((9, 9, 1), (1, 5, 5)), ((3, 9, 9), (3, 5, 5))]
)
def test_grey_and_channels_first_arrays_are_images_too(shape, expected):
    image, label = adapt(v2.CenterCrop(5))((np.zeros(shape, np.float32), 7))
    assert (type(image), image.shape, label) == (torch.Tensor, expected, 7)


def test_beside_a_tensor_a_plane_is_a_mask_or_no_image_at_all():
    image, others = tv_tensors.Image(torch.zeros(3, 8, 8)), (np.eye(8), np.ones((2, 17)))
    _, mask, table = adapt(v2.Compose([v2.RandomHorizontalFlip(1)]))((image, *others))
    assert_array_equal(mask.numpy(), np.eye(8)[:, ::-1])
    assert table is others[1]


@pytest.mark.parametrize("place", [0, 1])
def test_to_tensor_still_scales_wherever_it_stands(place):
    steps = [v2.CenterCrop(2)]
    with warnings.catch_warnings(action="ignore"):  # It is deprecated.
        steps.insert(place, v2.ToTensor())
    made = adapt(v2.Compose(steps))(np.full((6, 6, 3), 255, np.uint8))
    torch.testing.assert_close(made, torch.ones(3, 2, 2))
