import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from aloader import DataError, ImageFolder

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file names")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")


def write(root, *names, shape=(4, 6)):
    """Write PNGs, whatever their names, each filled with its place in `names`."""
    for number, name in enumerate(names):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full(shape, number, np.uint8)).save(path, "PNG")


def contents(images):
    """Each sample's number, as `write` gave it, and class."""
    return [(sample["image"][0, 0, 0], images.classes[sample["label"]]) for sample in images]


def test_a_sample_is_a_writable_rgb_array_and_an_int(tmp_path):
    write(tmp_path, "dog/a.png", "cat/b.png")
    images = ImageFolder(tmp_path)
    assert images.classes == ["cat", "dog"]
    assert repr(images) == f"<ImageFolder '{tmp_path}': 2 images, 2 classes>"
    sample = images[0]
    assert list(sample) == ["image", "label"]
    assert type(sample["label"]) is int
    assert sample["label"] == 0
    np.testing.assert_array_equal(sample["image"], np.ones((4, 6, 3), np.uint8), strict=True)
    sample["image"][:] = 9
    assert images[0]["image"].max() == 1


def test_files_are_found_recursively_in_code_point_order(tmp_path):
    names = ["Z/a.png", "a/10.png", "a/2.png", "a/B.png", "a/z.png", "a/b/c/d.png", "a/b-c/a.png"]
    write(tmp_path, *names)
    assert contents(ImageFolder(tmp_path)) == [(n, name[0]) for n, name in enumerate(names)]


@pytest.mark.parametrize("accented", ["\u00e9", "e\u0301"])
def test_order_does_not_depend_on_how_accents_are_stored(tmp_path, accented):
    write(tmp_path, "z/a.png", f"{accented}/a.png")
    assert contents(ImageFolder(tmp_path)) == [(0, "z"), (1, accented)]


@linux_only
def test_order_does_not_depend_on_the_locale(tmp_path):
    write(tmp_path, "a/z.png", "a/e\u0301.png", "a/\u732b.png", os.fsdecode(b"a/\x80.png"))
    script = "import aloader; print(*(s['image'].max() for s in aloader.ImageFolder('.')))"
    for utf8 in "01":
        env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": utf8, "PYTHONCOERCECLOCALE": "0"}
        output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
        assert output == b"0 1 2 3\n"


@linux_only
def test_names_that_are_not_utf8_load_and_print(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write(tmp_path, f"{name}/{name}.png")
    images = ImageFolder(tmp_path)
    assert contents(images) == [(0, name)]
    (tmp_path / name / f"{name}.png").write_bytes(b"")
    with pytest.raises(DataError) as caught:
        images[0]
    assert rb"caf\udce9.png" in str(caught.value).encode()


def test_indices_work_as_in_a_list(tmp_path):
    write(tmp_path, "a/0.png", "b/1.png", "c/2.png")
    images = ImageFolder(tmp_path)
    assert [images[index]["label"] for index in (-1, -3, np.uint8(1))] == [2, 0, 1]
    for index in (3, -4):
        with pytest.raises(IndexError, match=f"index {index} is out of range for 3 samples"):
            images[index]
    for index in (1.0, "1"):
        with pytest.raises(TypeError):
            images[index]


def test_hidden_and_companion_files_are_ignored_quietly(tmp_path):
    hidden = ["cat/._a.jpg", "cat/.DS_Store", "cat/.cache/a.png", ".git/a.png", "._b.png"]
    junk = ["__MACOSX/cat/._a.jpg", "cat/@eaDir/a.jpg", "cat/Thumbs.db", "cat/a.xml", "README"]
    write(tmp_path, "cat/a.jpg", *hidden, *junk)
    images = ImageFolder(tmp_path)
    assert images.classes == ["cat"]
    assert contents(images) == [(0, "cat")]


def test_a_root_may_itself_be_hidden(tmp_path):
    write(tmp_path, ".cache/cat/a.png")
    assert contents(ImageFolder(tmp_path / ".cache")) == [(0, "cat")]


def test_extensions_match_in_any_case_and_only_on_files(tmp_path):
    write(tmp_path, "a/0.JPG", "a/1.Jpeg", "a/2.v1.PNG", "a/3.png/4.tif")
    assert contents(ImageFolder(tmp_path)) == [(number, "a") for number in range(4)]


def test_files_that_might_be_images_are_refused_until_an_option_decides(tmp_path):
    write(tmp_path, "a/0.png", "a/1.HEIC", "a/2", "a/3.jpg_large", "a/4.svg", "a/5.svg")
    with pytest.raises(DataError, match=r"1\.HEIC.*and 2 more.*include=.*skip=.*'\*\.svg'"):
        ImageFolder(tmp_path)
    images = ImageFolder(tmp_path, include=["2", "*.jpg_large"], skip=["*.svg", "*.HEIC"])
    assert contents(images) == [(0, "a"), (2, "a"), (3, "a")]


def test_a_folder_of_only_images_is_one_class(tmp_path):
    write(tmp_path, "holiday/a.png", "holiday/b.png", "holiday/notes/a.txt")
    images = ImageFolder(tmp_path / "holiday")
    assert images.classes == ["holiday"]
    assert contents(images) == [(0, "holiday"), (1, "holiday")]


def test_images_beside_the_classes_are_refused_until_an_option_decides(tmp_path):
    write(tmp_path, "cat/a.png", "preview.png")
    with pytest.raises(DataError, match=r"in no class folder: 'preview\.png'.*labels=False"):
        ImageFolder(tmp_path)
    assert contents(ImageFolder(tmp_path, skip="/*.png")) == [(0, "cat")]
    unlabelled = ImageFolder(tmp_path, labels=False)
    assert (unlabelled.classes, [[*sample] for sample in unlabelled]) == (None, [["image"]] * 2)


def test_an_empty_class_keeps_its_label_with_a_warning(tmp_path):
    write(tmp_path, "ant/a.png", "cat/a.png")
    (tmp_path / "bee").mkdir()
    with pytest.warns(UserWarning, match="have no images: 'bee'"):
        images = ImageFolder(tmp_path)
    assert images.classes == ["ant", "bee", "cat"]
    assert [sample["label"] for sample in images] == [0, 2]


def test_a_root_without_images_says_what_it_has(tmp_path):
    with pytest.raises(DataError, match=f"{tmp_path.name}' has no images"):
        ImageFolder(tmp_path)
    write(tmp_path, "cat/a.heic")
    with pytest.raises(DataError, match=r"has no images.*Found instead: 'cat.a\.heic'"):
        ImageFolder(tmp_path)


def test_a_root_that_is_no_folder_is_refused(tmp_path):
    write(tmp_path, "a.png")
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent")
    with pytest.raises(FileNotFoundError):
        ImageFolder("")
    with pytest.raises(NotADirectoryError, match=r"a\.png"):
        ImageFolder(tmp_path / "a.png")
    with pytest.raises(TypeError, match="root"):
        ImageFolder(None)


def test_a_relative_root_survives_a_change_of_directory(tmp_path, monkeypatch):
    write(tmp_path, "data/cat/a.png")
    monkeypatch.chdir(tmp_path)
    images = ImageFolder("data")
    monkeypatch.chdir(tmp_path.parent)
    assert contents(images) == [(0, "cat")]


def test_a_root_may_start_at_home(tmp_path, monkeypatch):
    write(tmp_path, "data/cat/a.png")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert contents(ImageFolder("~/data")) == [(0, "cat")]


@posix_only
def test_linked_classes_and_files_are_followed(tmp_path):
    write(tmp_path, "store/felis/a.png", "root/dog/a.png", "store/blob")
    (tmp_path / "root/cat").symlink_to("../store/felis")
    (tmp_path / "root/dog/b.png").symlink_to(tmp_path / "store/blob")
    assert contents(ImageFolder(tmp_path / "root")) == [(0, "cat"), (1, "dog"), (2, "dog")]


@posix_only
@pytest.mark.parametrize(
    ("link", "target"), [("cat/x", "."), ("cat/x", ".."), ("cat/x", "../.."), ("x", ".")]
)
def test_a_link_loop_adds_no_images_or_classes(tmp_path, link, target):
    write(tmp_path, "train/cat/a.png", "train/dog/a.png", "test/cat/a.png")
    (tmp_path / "train" / link).symlink_to(target)
    with pytest.warns(UserWarning, match=f"loop back.*'{link}'"):
        images = ImageFolder(tmp_path / "train")
    assert images.classes == ["cat", "dog"]
    assert contents(images) == [(0, "cat"), (1, "dog")]


@posix_only
def test_folders_that_link_to_each_other_are_walked_once(tmp_path):
    write(tmp_path, "root/cat/a.png", "other/a.png")
    (tmp_path / "root/cat/more").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "root/cat")
    with pytest.warns(UserWarning, match="loop back.*'cat/more/back'"):
        assert contents(ImageFolder(tmp_path / "root")) == [(0, "cat"), (1, "cat")]


@posix_only
@pytest.mark.parametrize("target", ["unmounted", "cat"])
def test_a_broken_link_to_a_class_is_an_error(tmp_path, target):
    write(tmp_path, "dog/a.png")
    (tmp_path / "cat").symlink_to(target)
    with pytest.raises(DataError, match=f"cat' is a broken link to '{target}'"):
        ImageFolder(tmp_path)


@posix_only
def test_a_broken_link_to_an_image_fails_only_its_own_sample(tmp_path):
    write(tmp_path, "cat/b.png")
    (tmp_path / "cat/a.png").symlink_to("gone")
    images = ImageFolder(tmp_path)
    with pytest.raises(DataError, match=r"can't read '.*cat/a\.png': No such file"):
        images[0]
    assert images[1]["image"].shape == (4, 6, 3)


@posix_only
def test_a_named_pipe_is_never_opened(tmp_path):
    write(tmp_path, "cat/a.png")
    os.mkfifo(tmp_path / "cat/b.png")
    with pytest.warns(UserWarning, match=r"cat/b\.png"):
        assert len(ImageFolder(tmp_path)) == 1


def test_a_damaged_image_is_named(tmp_path):
    write(tmp_path, "cat/a.png")
    path = tmp_path / "cat" / "a.png"
    path.write_bytes(path.read_bytes()[:45])
    with pytest.raises(DataError) as caught:
        ImageFolder(tmp_path)[0]
    assert str(caught.value) == f"can't decode '{path}': the file is truncated"


@pytest.mark.parametrize(
    ("size", "shape"), [(5, (5, 5)), (np.int64(5), (5, 5)), ((3, 7), (3, 7)), ([7, 3], (7, 3))]
)
def test_size_gives_every_image_one_shape(tmp_path, size, shape):
    for number, stored in enumerate([(1, 1), (40, 9), (9, 40), (1, 3000)]):
        write(tmp_path, f"a/{number}.png", shape=stored)
    assert [sample["image"].shape for sample in ImageFolder(tmp_path, size)] == [(*shape, 3)] * 4


@pytest.mark.parametrize(
    ("size", "error"),
    [(size, ValueError) for size in (0, -1, (4, 0), (4,), (4, 4, 3))]
    + [(size, TypeError) for size in (2.0, "44", True, (4, None))],
)
def test_a_bad_size_is_refused_by_name(tmp_path, size, error):
    with pytest.raises(error, match="size must be"):
        ImageFolder(tmp_path, size)


def test_the_file_list_is_all_in_arrays_that_workers_can_share(tmp_path):
    write(tmp_path, *(f"{number % 2}/{number:03}.png" for number in range(200)))
    images = ImageFolder(tmp_path)
    buffers = []
    rest = pickle.dumps(images, protocol=5, buffer_callback=buffers.append)
    assert len(rest) < 1000 + 3 * len(str(tmp_path))
    assert contents(pickle.loads(rest, buffers=buffers)) == contents(images)
