"""Pictures that are decoded once, and cropped from the stored arrays."""

import numpy as np
import PIL.Image
import pytest

import aloader
from aloader import Image, Mask
from aloader.media import decoding
from tests.prepare.support import assert_same, stored

RANDOM = Image(16, crop="random", flip=True, mean=0.5, std=0.25)


def save(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = (24 + seed % 3 * 8, 40 - seed % 2 * 8, 3)
    PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype="u1")).save(
        path
    )


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        save(tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number}.png", number)
    return tmp_path / "photos"


@pytest.mark.parametrize("spec", [RANDOM, Image(20, crop=None)])
def test_crops_of_stored_pixels_are_those_of_the_files(photos, workers, spec):
    files = aloader.ImageFolder(photos)
    pixels = files.prepare(key="pixels", workers=workers)

    def epoch(dataset):
        options = {"shuffle": True, "workers": workers, "collate": aloader.pad_collate()}
        with aloader.Loader(dataset[1:].with_decode(spec), 4, **options) as loader:
            return list(loader)

    assert_same(epoch(pixels), epoch(files))
    cropped = pixels.with_decode(Image(8))
    assert cropped.classes == ["cat", "dog"]
    assert cropped.column("label").tolist() == [0] * 6 + [1] * 6
    assert cropped.column("image").shape == (12, 8, 8, 3)
    assert_same(cropped.with_decode(False)[3], files[3])


def test_pictures_are_not_copied_first_and_nothing_delivered_is_a_view_of_the_file(monkeypatch):
    given, open_picture = [], decoding.open_picture
    monkeypatch.setattr(
        decoding, "open_picture", lambda a, n: given.append(a) or open_picture(a, n)
    )
    dataset = stored([{"image": np.ones((9, 9, 3), "u1"), "box": np.ones(4)}])
    sample = dataset.with_decode(Image())[0]
    assert [array.flags.writeable for array in (*given, *sample.values())] == [False, True, True]


def test_other_options_or_a_replaced_file_are_prepared_anew(photos):
    def prepared(side):
        files = aloader.ImageFolder(photos, decode=Image(side, crop=None))
        return files.prepare(key="pixels", workers=0)

    assert [prepared(side)[0]["image"].shape for side in (12, 6)] == [(12, 20, 3), (6, 10, 3)]
    save(photos / "cat/0.png", 1)
    assert prepared(6)[0]["image"].shape == (6, 6, 3)


def test_a_random_decoder_is_refused(photos):
    files = aloader.ImageFolder(photos)
    cropped = files.prepare(key="pixels", workers=0).with_decode(RANDOM)
    for dataset in files.with_decode(RANDOM)[:5], files + cropped, cropped.map(dict):
        with pytest.raises(ValueError, match="one random crop or flip for all epochs"):
            dataset.prepare(key="random")


def test_a_mask_is_cropped_with_its_picture_or_refused():
    mask = np.arange(81, dtype="u1").reshape(9, 9)
    dataset = stored([{"image": np.dstack([mask] * 3), "mask": mask}])
    with pytest.raises(TypeError, match=r"'mask': aloader.Mask\(\)"):
        dataset.with_decode(RANDOM)
    with pytest.raises(TypeError, match="wouldn't be cropped"):
        dataset.with_decode({"image": RANDOM})
    for name, channels in ("seg", 3), ("other", 1):
        sample = {"image": np.dstack([mask] * 3), name: np.dstack([mask] * channels)}
        with pytest.raises(TypeError, match=f"{name!r} may hold class ids"):
            stored([sample], key=name).with_decode(RANDOM)
    sample = dataset.with_decode({"image": Image(5, resize=9), "mask": Mask()})[0]
    assert sample["mask"].tolist() == sample["image"][..., 0].tolist() == mask[2:7, 2:7].tolist()


def test_data_without_pictures_is_refused():
    with pytest.raises(TypeError, match="found no picture"):
        stored([{"image": np.ones((3, 9, 9), "f4")}]).with_decode(RANDOM)
