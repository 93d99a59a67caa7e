"""A zip archive gives what its unpacked folder would, or an error."""

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aloader import DataError, Loader, open_dataset
from aloader.datasets.formats.csv.scan import CsvScanner
from tests.datasets.folders.trees import labelled, origins, tree, zipped
from tests.datasets.formats.tars import tar_bytes
from tests.resuming import assert_resumes, plain
from tests.storage.support import entries

METHODS = pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


def written(write):
    write(out := io.BytesIO())
    return out.getvalue()


FORMATS = {
    "csv": b"a,b\n1,x\n2,y\n",
    "jsonl.gz": gzip.compress(b'{"a": 1}\n{"a": 2}\n'),
    "json": b'[{"a": 1}, {"a": 2}]',
    "txt": b"one\ntwo\n",
    "tar": tar_bytes([("1.cls", b"1"), ("2.cls", b"2")]),
    "parquet": written(lambda out: pq.write_table(pa.table({"a": [1, 2]}), out)),
    "npy": written(lambda out: np.save(out, [[1], [2]])),
    "npz": written(lambda out: np.savez_compressed(out, a=[1, 2])),
}


@METHODS
@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_is_read_in_place(tmp_path, web, suffix, method):
    (loose := tmp_path / f"a.{suffix}").write_bytes(FORMATS[suffix])
    members = {f"data/{n}.{suffix}": FORMATS[suffix] for n in "01"}
    zipped(tmp_path / "a.zip", members | {"README.md": b"", f"__MACOSX/._0.{suffix}": b""}, method)
    for source in (tmp_path / "a.zip", f"{web.url}/a.zip"):
        dataset = pickle.loads(pickle.dumps(open_dataset(source)))
        assert plain([*dataset]) == plain([*open_dataset(loose)] * 2)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_images_are_read_with_no_copy(tmp_path, cache_dir, method):
    members = {"pets/dog/1.png": b"dog", "pets\\cat\\1.png": b"cat", "pets/cat/2.png": b""}
    images = open_dataset(zipped(tmp_path / "a.zip", members, method), decode=False)
    assert (images.classes, [s["image"] for s in images]) == (["cat", "dog"], [b"cat", b"", b"dog"])
    assert images.column("path")[2] == str(tmp_path / "a.zip/pets/dog/1.png")
    assert entries(cache_dir) == []


def test_workers_read_an_archive_and_a_state_resumes(tmp_path, bucket):
    names = " ".join(f"{kind}/{n}.txt" for kind in "ab" for n in range(3))
    bucket.upload(zipped(tmp_path / "a.zip", names).parent)
    with Loader(open_dataset(bucket.url, storage_options=bucket.options), 6, workers=1) as loader:
        assert [batch["text"] for batch in loader] == [names.split()]
    for source in (tmp_path / "a.zip", zipped(tmp_path / "b.zip", "0.csv 1.csv 2.csv")):
        dataset = open_dataset(source)
        assert_resumes(lambda: Loader(dataset, 2, shuffle=True, workers=0), epochs=2)  # noqa: B023


def test_a_path_or_glob_may_go_into_an_archive(tmp_path, web):
    zipped(tmp_path / "a.zip", "x/train/0.csv x/train/1.csv x/test/0.csv")
    for top in (f"{tmp_path}/a.zip", f"{web.url}/a.zip"):
        assert (
            origins(f"{top}/x/train")
            == origins(top, split="train")
            == "x/train/0.csv x/train/1.csv"
        )
        assert origins(f"{top}/x/test/0.csv") == "x/test/0.csv"
        assert origins(f"{top}/**/0.csv") == "x/test/0.csv x/train/0.csv"
        with pytest.raises(FileNotFoundError, match="Not in the archive"):
            open_dataset(f"{top}/y")


@pytest.mark.parametrize(
    "archives",
    [
        {"cat.zip": "1.png", "dog.zip": "images/2.png"},
        {"part1.zip": "cat/1.png dog/2.png", "part2.zip": "dog/3.png"},
        {"train.zip": "cat/1.png dog/2.png", "test.zip": "dog/3.png"},
    ],
)
def test_the_classes_of_a_folder_of_archives(tmp_path, archives):
    for name, members in archives.items():
        zipped(tmp_path / name, members)
    classes, labels = labelled(tmp_path, split="all")
    assert classes == ["cat", "dog"]
    assert labels == {name: int("1" not in name) for name in " ".join(archives.values()).split()}


@pytest.mark.parametrize("unpacked_in", ["", "pets"])
def test_an_archive_beside_its_own_files_is_not_read_twice(tmp_path, unpacked_in):
    tree(tmp_path / unpacked_in, "cat/1.png dog/1.png")
    zipped(tmp_path / "pets.zip", "cat/1.png dog/1.png")
    assert labelled(tmp_path) == (["cat", "dog"], {"cat/1.png": 0, "dog/1.png": 1})
    assert len(open_dataset(tmp_path)) == 2
    zipped(tmp_path / "pets.zip", "cat/1.png dog/1.png dog/2.png")
    with pytest.raises(DataError, match=r"may be a copy .*skip=\['/pets\.zip'\]"):
        open_dataset(tmp_path)


def test_names_that_macos_wrote_without_the_mark_of_utf8(tmp_path):
    data = zipped(tmp_path / "a.zip", {"cafXX/1.png": b"1"}).read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(b"cafXX", "café".encode()))
    assert open_dataset(tmp_path / "a.zip").classes == ["café"]


@METHODS
@pytest.mark.parametrize("name", ["0.csv", "a/0.png"])
def test_a_changed_byte_or_a_cut_is_an_error_or_changes_nothing(tmp_path, name, method):
    options = {"decode": False} if name.endswith("png") else {}
    data = zipped(path := tmp_path / "a.zip", {name: b"x\n" + b"12345\n" * 5}, method).read_bytes()
    right, refused = [*open_dataset(path, **options)], 0
    changed = [data[:n] + bytes([data[n] ^ 0x11]) + data[n + 1 :] for n in range(len(data))]
    for number, variant in enumerate([*changed, data[:-1], data[:40], b""]):
        (path := tmp_path / f"{number}.zip").write_bytes(variant)
    for number in range(len(data) + 3):
        try:
            assert [*open_dataset(tmp_path / f"{number}.zip", **options)] == right
        except DataError as error:
            refused += f"{number}.zip" in str(error)
    assert refused > len(data) / 3


def test_what_cannot_be_read_in_place_is_refused_on_opening(tmp_path, monkeypatch):
    for name in ("0.csv", "0.png"):
        with pytest.raises(DataError, match=f"{name}' is compressed with LZMA.*Unpack"):
            open_dataset(zipped(tmp_path / "a.zip", name, zipfile.ZIP_LZMA))
    data = bytearray(zipped(tmp_path / "a.zip", "0.csv").read_bytes())
    data[data.index(b"PK\1\2") + 8] |= 1
    (tmp_path / "b.zip").write_bytes(data)
    with pytest.raises(DataError, match="is encrypted"):
        open_dataset(tmp_path / "b.zip")
    with pytest.raises(DataError, match="an archive inside another"):
        open_dataset(zipped(tmp_path / "c.zip", {"b.zip": data}))
    monkeypatch.setenv("ALOADER_MAX_DECOMPRESSED", "5")
    with pytest.raises(DataError, match="over 5 bytes when decompressed"):
        open_dataset(tmp_path / "a.zip")


def test_an_archive_that_changes_is_an_error(tmp_path):
    images = open_dataset(zipped(tmp_path / "a.zip", "a/1.png"), decode=False)
    version = images.version()
    zipped(tmp_path / "a.zip", {"a/1.png": b"other"})
    with pytest.raises(DataError, match="has changed since it was opened"):
        images[0]
    assert open_dataset(tmp_path / "a.zip", decode=False).version() != version


@METHODS
def test_the_index_is_saved_beside_the_archive(tmp_path, monkeypatch, method):
    archive = zipped(tmp_path / "data/a.zip", "x/0.csv y/0.csv", method)
    written = open_dataset(archive)._save_index()
    assert [*map(os.path.dirname, {*written})] == [str(archive.parent)] * 2
    moved = archive.parent.rename(tmp_path / "moved")
    monkeypatch.setattr(CsvScanner, "scan", None)
    assert origins(moved) == "x/0.csv y/0.csv"
