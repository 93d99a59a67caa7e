"""Hugging Face's images and class labels, in Parquet and Arrow."""

import io
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import aloader
from aloader import DataError, Parquet
from tests.datasets.formats.tables import saved

IMAGE = {"_type": "Image"}
STRUCT = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def pixels(number):
    return np.random.default_rng(number).integers(0, 256, (8 + number, 12, 3), np.uint8)


def png(array):
    Image.fromarray(array).save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def files(*contents):
    return pa.array([c if c is None else {"bytes": c, "path": "a.png"} for c in contents], STRUCT)


def labels(*names):
    return {"_type": "ClassLabel", "names": names}


@pytest.fixture
def write(tmp_path):
    def written(columns, **features):
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        path = saved(tmp_path, b"", ".parquet")
        pq.write_table(pa.table(columns, metadata=metadata), path)
        return path

    return written


@pytest.fixture(scope="module")
def from_hugging_face(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hugging-face")
    for number in range(6):
        (folder / f"{number}.png").write_bytes(png(pixels(number)))
    script = """if True:
        import datasets as d
        kinds = {"image": d.Image(), "label": d.ClassLabel(names=["cat", "dog"])}
        kinds |= {"tags": d.Sequence(d.ClassLabel(names=["O", "B"]))}
        kinds |= {"ids": d.Sequence(d.Value("uint16"))}
        rows = {"image": [f"{n}.png" for n in range(6)], "label": [0, 1] * 3, "tags": [[0]] * 6}
        rows["ids"] = [[n, n] for n in range(6)]
        d.Dataset.from_dict(rows, d.Features(kinds)).save_to_disk("saved", num_shards=2)
        loaded = d.load_from_disk("saved")
        loaded.to_parquet("a.parquet")
        loaded.shuffle(0)  # It leaves a file of indices in the folder.
    """
    offline = {"HF_HOME": str(folder / ".hf"), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    subprocess.run([sys.executable, "-c", script], env=offline, cwd=folder, check=True)
    assert len([*folder.glob("saved/*.arrow")]) == 3
    return folder


@pytest.fixture(params=["saved", "a.parquet"])
def source(request, from_hugging_face):
    return from_hugging_face / request.param


def batches(dataset, **options):
    with aloader.Loader(dataset, 6, **{"workers": 0} | options) as loader:
        return list(loader)


def test_images_and_classes_as_hugging_face_saves_them(source):
    dataset = aloader.open_dataset(source)
    expected = [{"image": pixels(n), "label": n % 2, "tags": [0], "ids": [n, n]} for n in range(6)]
    np.testing.assert_equal(list(dataset), expected)
    assert dataset.classes == dataset[:2].classes == ["cat", "dog"]
    assert dataset.class_names == {"label": ["cat", "dog"], "tags": ["O", "B"]}
    assert aloader.open_dataset(source, columns=["tags"]).classes == ["O", "B"]
    assert not hasattr(aloader.open_dataset(source, columns=["ids"]), "classes")
    np.testing.assert_equal(dataset.column("image")[1], pixels(1))
    assert dataset.lengths("image").tolist() == [8 + n for n in range(6)]
    stored = aloader.open_dataset(source, decode=False)
    assert stored[1]["image"] == {"bytes": png(pixels(1)), "path": "1.png"}
    assert (
        len({each.version() for each in (dataset, stored, stored.with_decode(aloader.Image(4)))})
        == 3
    )


def test_size_gives_the_pixels_that_image_folder_gives(source, tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.png").write_bytes(png(pixels(number)))
    [expected] = batches(aloader.ImageFolder(tmp_path, (4, 6)))
    [batch] = batches(aloader.open_dataset(source, size=(4, 6)), workers=1)
    np.testing.assert_array_equal(batch["image"], expected["image"], strict=True)
    assert (batch["ids"].dtype, batch["label"].tolist()) == (np.uint16, [0, 1] * 3)


def test_a_batch_makes_the_draws_of_single_samples(source):
    class Singly(type(aloader.open_dataset(source))):
        def __getitem__(self, index):
            return super().__getitem__(index)

    spec = aloader.Image(4, crop="random", flip=True, mean=(0.5,) * 3, std=(0.2,) * 3)
    whole = aloader.open_dataset(source).with_decode(spec)
    expected = batches(Singly(source, decode=spec), seed=3)
    np.testing.assert_equal(batches(whole, seed=3), expected)

    def checked(sample):
        assert isinstance(sample["image"], np.ndarray) and isinstance(sample["ids"], list)
        return sample

    np.testing.assert_equal(batches(whole, seed=3, transform=checked), expected)
    np.testing.assert_equal(batches(whole[:2] + whole[2:], seed=3), expected)


def test_masks_and_plain_bytes_are_decoded_by_name(write):
    ids = np.arange(96, dtype=np.uint8).reshape(8, 12) % 3
    path = write({"photo": [png(pixels(0))], "annotation": files(png(ids))}, annotation=IMAGE)
    with pytest.raises(DataError, match="may hold class ids"):
        Parquet(path, size=4)[0]
    decode = {"photo": aloader.Image(), "annotation": aloader.Mask()}
    np.testing.assert_equal(
        Parquet(path, decode=decode)[0], {"photo": pixels(0), "annotation": ids}
    )
    with pytest.raises(ValueError, match=r"decode has 'foto'.*Did you mean 'photo'"):
        Parquet(path, decode={"foto": aloader.Image()})


def test_asking_for_images_where_there_are_none_is_refused(write):
    path = write({"sound": files(b"RIFF")}, sound={"_type": "Audio"})
    assert Parquet(path)[0] == {"sound": {"bytes": b"RIFF", "path": "a.png"}}
    with pytest.raises(ValueError, match="no column is marked as holding images"):
        Parquet(path, size=4)
    with pytest.raises(TypeError, match="no column is marked as holding images"):
        Parquet(path).with_decode(aloader.Image(4))


@pytest.mark.filterwarnings("ignore:.*[Ss]kip")
@pytest.mark.parametrize(
    ("value", "cause"), [({"bytes": b"x"}, "can't decode"), ({"path": "a.png"}, "only the path")]
)
def test_a_bad_image_spoils_only_its_sample(write, value, cause):
    column = pa.array([{"bytes": png(pixels(0))}, value], STRUCT)
    dataset = Parquet(write({"image": column, "n": [0, 1]}, image=IMAGE), size=4)
    with pytest.raises(DataError, match=rf"parquet', row 1: .*{cause}"):
        batches(dataset)
    assert [batch["n"].tolist() for batch in batches(dataset, on_error="skip")] == [[0]]


def test_a_null_image_stays_none(write):
    [batch] = batches(Parquet(write({"image": files(None, png(pixels(0)))}, image=IMAGE), size=4))
    assert batch["image"][0] is None and batch["image"][1].shape == (4, 4, 3)


def test_files_with_other_classes_are_refused(write):
    paths = [write({"y": [0], "n": [1]}, y=labels(*names)) for names in ("ab", "ba")]
    with pytest.raises(DataError, match=r"'y' is one of 2 classes \(a, b\) in .*\(b, a\) in"):
        Parquet(paths)
    assert len(Parquet(paths, columns=["n"])) == 2
    assert Parquet([write({"y": [0], "n": [1]}), paths[1]]).classes == ["b", "a"]


def test_of_several_columns_of_labels_none_is_preferred_but_by_its_name(write):
    dataset = Parquet(write({"fine": [0], "coarse": [0]}, fine=labels("a"), coarse=labels("b")))
    assert not hasattr(dataset, "classes")
    assert dataset.class_names == {"fine": ["a"], "coarse": ["b"]}
