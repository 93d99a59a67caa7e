"""``ImageFolder`` on a prefix in a bucket."""

import pickle
import threading
import warnings

import numpy as np
import pytest

import aloader
from aloader import DataError, ImageFolder
from aloader.storage import buckets
from tests.datasets.formats.test_image_folder import contents, write
from tests.storage.support import entries


@pytest.fixture
def opened(tmp_path, bucket):
    """A function that uploads ``tmp_path/pets``, and opens the copy."""

    def upload(prefix="pets/", **options):
        bucket.upload(tmp_path / "pets", prefix)
        return ImageFolder(f"{bucket.url}/{prefix}", storage_options=bucket.options, **options)

    return upload


def outcome(make):
    with warnings.catch_warnings(record=True, action="always") as warned:
        images = make()
    said = [str(warning.message).partition(": ")[2] for warning in warned]
    return images.classes, contents(images), said


@pytest.mark.parametrize(
    "names",
    [
        "Z/a.png a/10.png a/2.PNG a/z.png a/b/c/d.png a/b-c/a.png é/50%#.png a-b/[1].jpg",
        "1.png 2.png notes.txt",
        "cat/1.png cat/.3.png .git/4.png cat/.old/5.png dog/README.md",
    ],
)
def test_classes_samples_and_warnings_are_those_of_a_local_copy(tmp_path, bucket, opened, names):
    write(tmp_path / "pets", *names.split())
    for folder in tmp_path.rglob("*/"):  # As a console marks them.
        if folder.is_dir():
            bucket.put(f"{folder.relative_to(tmp_path).as_posix()}/", b"")
    bucket.put("pets-2/cow/1.png", b"")
    assert outcome(opened) == outcome(lambda: ImageFolder(tmp_path / "pets"))


def test_a_whole_bucket_with_more_keys_than_one_listing_holds(tmp_path, bucket, opened):
    write(tmp_path / "pets", "cat/z.png", "dog/z.png")
    for number in range(12):
        bucket.put(f"cat/{number}.txt", b"")
    images = opened("")
    assert contents(images) == [(0, "cat"), (1, "dog")]
    assert images[-1]["label"] == 1
    assert repr(images) == f"<ImageFolder '{bucket.url}': 2 images, 2 classes>"


def test_a_second_epoch_needs_no_server(tmp_path, bucket, opened, workers, cache_dir):
    names = [f"{kind}/{number}.png" for kind in ("cat", "dog") for number in range(6)]
    write(tmp_path / "pets", *names)
    with aloader.Loader(opened(size=2), 4, shuffle=True, workers=workers) as loader:
        for _ in range(2):
            images = np.concatenate([batch["image"] for batch in loader])
            assert (images.shape, sorted(images[:, 0, 0, 0])) == ((12, 2, 2, 3), [*range(12)])
            for name in names:
                bucket.client.delete_object(Bucket=bucket.name, Key=f"pets/{name}")
    assert len(entries(cache_dir)) == 12


def test_the_images_of_a_batch_are_fetched_at_once(tmp_path, opened, monkeypatch):
    write(tmp_path / "pets", *(f"cat/{number}.png" for number in range(8)))
    images, all_there, get = opened(), threading.Barrier(8), buckets._ACTIONS["get"]
    monkeypatch.setitem(buckets._ACTIONS, "get", lambda *a: [all_there.wait(60), get(*a)][1])
    with aloader.Loader(pickle.loads(pickle.dumps(images)), 8, workers=0) as loader:
        assert next(iter(loader))["image"][:, 0, 0, 0].tolist() == [*range(8)]


def test_a_bad_changed_or_missing_image_is_named_and_can_be_skipped(tmp_path, bucket, opened):
    write(tmp_path / "pets", *(f"cat/{number}.png" for number in range(5)))
    (tmp_path / "pets/cat/0.png").write_bytes(b"")
    (tmp_path / "pets/cat/1.png").write_bytes(b"<html>")
    images = opened()
    bucket.put("pets/cat/2.png", (tmp_path / "pets/cat/4.png").read_bytes())
    bucket.client.delete_object(Bucket=bucket.name, Key="pets/cat/3.png")
    for number, cause in enumerate(["", "", ".*has changed", ".*404"]):
        with pytest.raises(DataError, match=f"{bucket.url}/pets/cat/{number}.png{cause}"):
            images[number]
    with (
        aloader.Loader(images, 5, workers=0, on_error="skip") as loader,
        warnings.catch_warnings(action="ignore"),
    ):
        assert [batch["image"][:, 0, 0, 0].tolist() for batch in loader] == [[4]]


def test_a_place_with_no_images_is_explained(bucket, web):
    with pytest.raises(DataError, match=f"'{bucket.url}/pets' has no images"):
        ImageFolder(f"{bucket.url}/pets", storage_options=bucket.options)
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        ImageFolder(f"{bucket.url}x/pets", storage_options=bucket.options)
    with pytest.raises(DataError, match="a web server has no folders"):
        ImageFolder(f"{web.url}/pets")
