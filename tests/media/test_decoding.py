"""``decode=`` on datasets: fields that share a crop, draws, batches and refusals."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image as Pillow

import aloader
from aloader import DataError, Image, ImageFolder, Loader, Mask, TarShards
from aloader.datasets.columns import Columns
from aloader.datasets.protocol import Out
from aloader.media.decoding import Decoding
from tests.datasets.formats.tars import write_tar
from tests.media.test_images import encode, exif, noise, palette

AUGMENTED = Image(12, crop="random", flip=True, mean=0.5, std=0.25)
CLASSES = np.array([[0] * 6 + [7] * 6] * 12, np.uint8)
DEPTHS = (500 + 3 * np.arange(144).reshape(12, 12)).astype(np.uint16)


@pytest.fixture
def folder(tmp_path):
    (root := tmp_path / "photos" / "cat").mkdir(parents=True)
    for number in range(12):
        noise(30 + number, 40).save(root / f"{number:02}.{'png' if number % 3 else 'jpg'}")
    return root.parent


@pytest.fixture
def shard(tmp_path):
    def write(*samples, **options):
        members = [
            (f"{number}.{field}", encode(Pillow.fromarray(v)) if hasattr(v, "shape") else v)
            for number, sample in enumerate(samples)
            for field, v in sample.items()
        ]
        return aloader.open_dataset(write_tar(tmp_path / "a.tar", members), **options)

    return write


def epoch(source, field="image", **options):
    with Loader(source, 4, **{"workers": 0, "seed": 1, **options}) as loader:
        return np.concatenate([batch[field] for batch in loader])


def test_batches_singles_workers_and_formats_all_give_the_same_crops(folder, shard):
    images = aloader.open_dataset(folder, decode=AUGMENTED)
    expected = epoch(images)
    assert (expected.shape, expected.dtype) == ((12, 3, 12, 12), np.float32)
    assert_array_equal(epoch(images, workers=2), expected)
    assert_array_equal(epoch(images, concurrency=2), expected)  # Threads read samples singly.
    assert not np.array_equal(epoch(images, seed=2), expected)
    shards = shard(*({"jpg": s["image"]} for s in images.with_decode(False)), decode=AUGMENTED)
    assert_array_equal(epoch(shards, "jpg"), expected)
    assert_array_equal(epoch(shards, "jpg", concurrency=2), expected)


def test_a_resumed_run_has_the_same_crops(folder):
    images = ImageFolder(folder, decode=AUGMENTED)
    with Loader(images, 4, shuffle=True, workers=0) as loader:
        next(batches := iter(loader))
        state, rest = loader.state_dict(), [batch["image"] for batch in batches]
    with Loader(images, 4, shuffle=True, workers=0) as loader:
        loader.load_state_dict(state)
        assert_array_equal([batch["image"] for batch in loader], rest)


def test_the_draws_are_a_stored_format(tmp_path):
    places = np.dstack([*np.indices((200, 250), np.uint8)] * 2)[..., :3]
    for name in "abcd":
        Pillow.fromarray(places).save(tmp_path / f"{name}.png")
    crops = epoch(ImageFolder(tmp_path, decode=Image(250, crop="random", flip=True)))
    corners = [[*crop[0, 0, :2], *crop[-1, -1, :2]] for crop in crops]
    assert np.array(corners).tolist() == [
        [2, 96, 91, 194],
        [40, 92, 162, 210],
        [74, 47, 187, 141],
        [53, 32, 199, 214],
    ]


def test_a_bad_image_changes_no_other_crop_of_its_batch(folder, caplog):
    expected = epoch(images := ImageFolder(folder, decode=AUGMENTED))
    (folder / "cat/02.png").write_bytes(b"")
    assert_array_equal(epoch(images, on_error="skip"), np.delete(expected, 2, 0))
    assert "02.png" in caplog.text


def test_a_batch_is_written_into_the_memory_that_it_is_given(folder):
    given = np.zeros((2, 5, 5, 3), np.uint8)
    images = ImageFolder(folder, 5)
    batch = images.read_batch(np.array([3, 1]), Out(range(2), lambda shape, dtype: given))
    assert type(batch) is Columns and batch.columns["image"] is given
    assert_array_equal(given, [images[3]["image"], images[1]["image"]])


def test_samples_that_differ_are_never_forced_into_columns():
    grey, colour = np.zeros((4, 4, 1), np.uint8), np.zeros((4, 4, 3), np.uint8)
    decoding = Decoding(Image(2, mode="raw"))
    made = decoding.batch([{"a": grey}, {"a": colour}], 2, Out(range(2)))
    assert [sample["a"].shape for sample in made] == [(2, 2, 1), (2, 2, 3)]
    made = decoding.batch([{"a": grey}, {"a": grey, "b": 1}], 2, Out(range(2)))
    assert [list(sample) for sample in made] == [["a"], ["a", "b"]]


def test_stored_pixels_give_the_crops_of_their_file(folder):
    class Stored(aloader.datasets.dataset.Dataset):
        samples = tuple(ImageFolder(folder))

        def __len__(self):
            return len(self.samples)

        def read_sample(self, index):
            self.samples[index]["image"].flags.writeable = False
            return Decoding(AUGMENTED).sample(self.samples[index])

    assert_array_equal(epoch(Stored()), epoch(ImageFolder(folder, decode=AUGMENTED)))
    with pytest.raises(DataError, match=r"float32 of shape \(3, 12, 12\).*without mean"):
        Decoding({"image": AUGMENTED}).sample(Stored()[0])


@pytest.mark.parametrize("image", [Image(16, crop="random", flip=True), Image(16, resize=20)])
def test_images_and_masks_share_one_crop_and_flip(shard, image):
    ramps = np.dstack([*np.indices((60, 80), np.uint8) * 3] * 2)[..., :3]
    turned = encode(Pillow.fromarray(np.rot90(ramps)), exif=exif(6))
    sample = {"x.png": ramps[::2, ::2, 1], "png": ramps, "b.png": turned, "y.png": ramps[..., 0]}
    decode = {"x.png": Mask(), "png": image, "b.png": image, "y.png": Mask(8)}
    with Loader(shard(*[sample] * 16, decode=decode), 16, workers=0) as loader:
        [batch] = loader
    first = batch["png"].astype(int)
    assert np.abs(first - batch["b.png"]).max() <= 1
    assert np.abs(first[..., 1] - batch["x.png"]).max() <= 8
    assert np.abs(first[..., 0].reshape(16, 8, 2, 8, 2).mean((2, 4)) - batch["y.png"]).max() <= 4
    assert len({crop[0, 0, 1] > crop[0, -1, 1] for crop in first}) == 1 + image.flip


def test_a_mask_of_other_proportions_is_refused(shard):
    sample = {"png": encode(noise(12, 20)), "seg.png": CLASSES}
    with pytest.raises(DataError, match=r"'0\.seg\.png' is 12x12.*'0\.png', which is 20x12"):
        shard(sample, decode={"png": Image(4), "seg.png": Mask()})[0]


@pytest.mark.parametrize(
    ("field", "values", "options"),
    [
        ("b.png", CLASSES, {"size": 5}),
        ("b.png", CLASSES, {"decode": Image(5)}),
        ("b.png", encode(palette([0, 7])), {}),
        ("b.png", DEPTHS, {}),
        ("seg_mask.png", np.dstack([CLASSES] * 3), {"size": 5}),
    ],
    ids=["size", "one decoder", "palette", "deep", "colours"],
)
def test_what_may_be_values_is_refused_until_decode_says(shard, field, values, options):
    shards = shard({"jpg": encode(noise(12, 12), "JPEG"), field: values}, **options)
    with pytest.raises(DataError, match=f"a.tar.*'0.{field}' may hold.*'{field}': aloader.Mask"):
        shards[0]
    assert shards.with_decode({field: Image(5)})[0][field].shape == (5, 5, 3)


def test_a_lone_image_is_a_picture_unless_it_is_deep_or_named_otherwise(shard):
    assert shard({"png": CLASSES}, size=5)[0]["png"].shape == (5, 5, 3)
    assert shard({"png": DEPTHS}, decode=Image(5))[0]["png"].shape == (5, 5, 3)
    for sample in {"png": DEPTHS}, {"labels.png": CLASSES}:
        with pytest.raises(DataError, match="may hold class ids or depths"):
            shard(sample, size=5)[0]


def test_masks_keep_their_values_and_unnamed_images_stay_bytes(shard):
    sample = {"png": b"?", "seg.png": CLASSES, "depth.png": DEPTHS, "cls": b"3"}
    shards = shard(sample, decode={"seg.png": Mask(5), "depth.png": Mask()})
    assert (shards[0]["png"], shards[0]["cls"]) == (b"?", 3)
    assert_array_equal(shards[0]["seg.png"], [[0, 0, 7, 7, 7]] * 5)
    assert_array_equal(shards[0]["depth.png"], DEPTHS, strict=True)
    with pytest.raises(DataError, match=r"names 'jpg', but the sample has only .*'seg\.png'"):
        shards.with_decode({"jpg": Image()})[0]


def test_with_decode_leaves_the_original_alone(folder):
    images = ImageFolder(folder, 5)
    files = pickle.loads(pickle.dumps(images.with_decode(False)))
    assert (type(files), files.decoding) == (ImageFolder, None)
    assert files[0] == {"image": (folder / "cat/00.jpg").read_bytes(), "label": 0}
    assert images[0]["image"].shape == (5, 5, 3)


def test_columns_are_read_without_decoding_the_rest(folder, shard):
    (folder / "cat/00.jpg").write_bytes(b"")
    images = ImageFolder(folder)
    assert_array_equal(images.read_column("label"), np.zeros(12, np.int64), strict=True)
    assert images.read_column("path").tolist() == [*map(str, sorted(folder.glob("*/*")))]
    np.save(array := io.BytesIO(), np.arange(2))
    sample = {"jpg": b"", "cls": b"3", "txt": b"a", "json": b"[1]", "npy": array.getvalue()}
    shards = shard(sample, sample | {"cls": b"4", "json": b"[2]"})
    names = "__key__", "cls", "txt", "json", "npy"
    columns = [["0", "1"], [3, 4], ["a", "a"], [[1], [2]], [[0, 1], [0, 1]]]
    assert [shards.read_column(name).tolist() for name in names] == columns
    assert (shards.read_column("cls").dtype, shards.read_column("jpg")) == (np.int64, None)
    with pytest.raises(DataError, match="the sample '0' has no 'label', only 'jpg', 'cls'"):
        shards.read_column("label")


def test_keys_are_stable_and_tell_options_apart():
    assert Decoding(Image(256, crop=None)).key == (
        '[1, ["Image", {"crop": null, "layout": "HWC", "size": 256}]]'
    )
    assert Decoding.of(True, 8).key == Decoding(Image([8, 8], dtype=np.uint8)).key
    specs = Image(8), Image(8, resize=9), Image(8, mode="L"), Mask(8), {"a": Image(8)}, AUGMENTED
    assert len({Decoding(spec).key for spec in specs}) == len(specs)
    assert [Decoding(spec).is_random for spec in specs] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Image(crop="random"), "needs a size"),
        (lambda: Image(8, crop="centre"), "crop must be one of 'center'"),
        (lambda: Image(8, resize=4), "no larger"),
        (lambda: Image(8, scale=(0.5, 1)), 'need crop="random"'),
        (lambda: Image(8, crop="random", ratio=(2, 1)), "least, greatest"),
        (lambda: Image(mean=(123.7, 116.3, 103.5)), "divide .* by 255"),
        (lambda: Image(mean=(0.5,) * 3, mode="L"), "3 values, for 1"),
        (lambda: Image(std=0), "positive"),
        (lambda: Image(mean="imagenet"), "finite numbers"),
        (lambda: Image(mean=0.5, dtype="uint8"), "give floats"),
        (lambda: Image(dtype="int16"), "dtype must be one of"),
        (lambda: Image(mean=0.5, mode="raw"), "stored values"),
        (lambda: Image(mean=0.5, output="pil"), "holds bytes"),
        (lambda: Image(output="torch", layout="HWC"), "is CHW"),
        (lambda: Mask(0), "positive int"),
        (lambda: TarShards("a.tar", decode=Image), "decode must be"),
        (lambda: TarShards("a.tar", decode={"a": AUGMENTED, "b": Image(8)}), "share one"),
        (lambda: ImageFolder("a", 8, decode=Image()), r"as in decode=aloader\.Image\(8\)"),
        (lambda: ImageFolder("a", decode={"jpg": Image()}), "only picture is 'image'"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()
