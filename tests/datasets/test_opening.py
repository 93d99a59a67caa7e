import gzip
import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from aloader import DataError
from aloader.datasets.opening import open_dataset
from tests.datasets.formats.tars import tar_bytes

WRITERS = {
    "tar": lambda out: out.write(tar_bytes([("1.cls", b"1")])),
    "jsonl": lambda out: out.write(b'{"a": 1}\n'),
    "json": lambda out: out.write(b'[{"a": 1}]'),
    "csv": lambda out: out.write(b"a,b\n1,2\n"),
    "tsv": lambda out: out.write(b"a\tb\n1\t2\n"),
    "parquet": lambda out: pq.write_table(pa.table({"a": [1]}), out),
    "npy": lambda out: np.save(out, [1]),
    "npz": lambda out: np.savez(out, a=[1]),
    "png": lambda out: Image.new("RGB", (4, 4)).save(out, "PNG"),
}


def make(folder, names):
    """Files with one sample each."""
    for name in names.split():
        out, kind = io.BytesIO(), name.lower().removesuffix(".gz").rpartition(".")[2]
        WRITERS.get(kind, lambda out: out.write(b"{}"))(out)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        packed = name.lower().endswith(".gz")
        (folder / name).write_bytes(gzip.compress(out.getvalue()) if packed else out.getvalue())
    return folder


def kind_and_length(dataset):
    return type(dataset).__name__, len(dataset)


@pytest.mark.parametrize(
    ("names", "kind", "length"),
    [
        ("a.tar x/b.TAR.GZ", "TarShards", 2),
        ("a.JSONL b.jsonl.gz", "JsonLines", 2),
        ("a.csv b.tsv", "Csv", 2),
        ("a.parquet _SUCCESS _metadata a.parquet.crc", "Parquet", 1),
        ("a.npy", "Arrays", 1),
        ("a.NPZ", "Arrays", 1),
        ("cat/1.png dog/1.PNG", "ImageFolder", 2),
        ("cat/1.png dog/1.png README.md metadata.csv train_labels.jsonl", "ImageFolder", 2),
        ("a.jsonl b.json dataset_info.json assets/overview.png", "JsonLines", 2),
        ("a.jsonl config.json Thumbs.db desktop.ini b.jsonl:Zone.Identifier", "JsonLines", 1),
        ("a.txt b.txt README.txt", "TextLines", 2),
        ("good/1.txt bad/1.txt README.txt stats.csv", "TextFolder", 2),
        (
            "a.tar README LICENSE.txt dataset_info.json metadata.parquet a.idx .x.csv",
            "TarShards",
            1,
        ),
        ("0.tar 0.parquet 0_stats.json 1.tar.gz 1.parquet", "TarShards", 2),
        ("metadata.csv README", "Csv", 1),
        ("a.jsonl index.jsonl", "JsonLines", 2),
    ],
)
def test_the_class_is_chosen_by_the_files(tmp_path, names, kind, length):
    assert kind_and_length(open_dataset(make(tmp_path, names))) == (kind, length)


def test_every_kind_of_source(tmp_path, web):
    make(tmp_path, "0.tar 1.tar README.md")
    open_dataset(tmp_path)._save_index()
    names = [tmp_path / "0.tar", str(tmp_path / "1.tar")]
    for source in (
        tmp_path,
        names,
        tmp_path / "*",
        tmp_path / "{0..1}.tar",
        web.url + "/{0..1}.tar",
    ):
        assert kind_and_length(open_dataset(source)) == ("TarShards", 2)


def test_folders_of_a_bucket(tmp_path, bucket):
    bucket.upload(make(tmp_path, "i/cat/1.png i/dog/1.png t/0.tar t/README.md"))
    images = open_dataset(f"{bucket.url}/i/", size=2, storage_options=bucket.options)
    assert (images.classes, images[1]["image"].shape) == (["cat", "dog"], (2, 2, 3))
    shards = open_dataset(f"{bucket.url}/t/", storage_options=bucket.options)
    assert kind_and_length(shards) == ("TarShards", 1)


@pytest.mark.parametrize("name", ["0.tar", "0.png"])
def test_the_source_is_listed_once(tmp_path, monkeypatch, name):
    calls, real = [], os.scandir
    monkeypatch.setattr(
        os, "scandir", lambda p: calls.extend([1] * (p == str(tmp_path))) or real(p)
    )
    open_dataset(make(tmp_path, name))
    assert calls == [1]


def test_tokens_are_chosen_by_bin_or_by_length(tmp_path):
    make(tmp_path, "a.bin b.npy")
    assert kind_and_length(open_dataset(tmp_path / "a.bin", length=1, dtype="u1")) == ("Tokens", 2)
    assert kind_and_length(open_dataset(tmp_path / "b.npy", length=1)) == ("Tokens", 1)
    with pytest.raises(TypeError, match="the format 'tokens' needs the option length="):
        open_dataset(tmp_path / "a.bin")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("a.tar b.csv c.csv", r"several types: csv \(2, such as '.*b\.csv'\); tar \(1,.*format="),
        ("a.tar b.tar.lz4", r"several types: \.lz4 \(1,.*skip=\['/b.tar.lz4'\]"),
        ("cat/1.png train.csv", r"tables in which no column names its files: 'train.csv'"),
        ("cat/1.png a.tar", r"several types: images .*; tar"),
        ("a.csv corpus.txt", r"several types: csv .*; text"),
        ("a.tfrecord", r"no files of a known type, only \.tfrecord.*format="),
        ("notes.md", r"\.md"),
    ],
)
def test_a_mixed_or_unknown_set_says_what_was_found(tmp_path, names, cause):
    with pytest.raises(DataError, match=cause):
        open_dataset(make(tmp_path, names))


def test_a_file_named_in_a_list_is_never_passed_over(tmp_path):
    make(tmp_path, "a.tar metadata.csv 1.png")
    with pytest.raises(DataError, match="several types"):
        open_dataset([tmp_path / "a.tar", tmp_path / "metadata.csv"])
    with pytest.raises(DataError, match="images are read by folder"):
        open_dataset(tmp_path / "1.png")


def test_format_overrides_the_extension(tmp_path):
    make(tmp_path, "a.tar b.csv c.json")
    assert kind_and_length(open_dataset(tmp_path, format="csv")) == ("Csv", 1)
    assert kind_and_length(open_dataset(tmp_path / "c.json", format="jsonl")) == ("JsonLines", 1)
    with pytest.raises(ValueError, match=r"format must be one of tar, .*not 'zip'"):
        open_dataset(tmp_path, format="zip")


def test_options_reach_the_class_and_others_are_refused(tmp_path):
    make(tmp_path, "a.tar")
    assert open_dataset(tmp_path, decode=False)[0]["cls"] == b"1"
    with pytest.raises(TypeError, match=r"'tar' \(TarShards\) has no option 'header'.*decode"):
        open_dataset(tmp_path, header=1)


@pytest.mark.parametrize(
    ("suffix", "data", "options"),
    [(".jsonl", b"{}", {}), (".csv", b"a\nb", {}), (".bin", b"a", {"length": 1, "dtype": "u1"})],
)
def test_a_file_with_no_bytes_is_refused_unless_allowed(tmp_path, suffix, data, options):
    (tmp_path / f"0{suffix}").write_bytes(data)
    (tmp_path / f"1{suffix}").touch()
    with pytest.raises(DataError, match=rf"no bytes.*'1\{suffix}'.*allow_empty=True"):
        open_dataset(tmp_path, **options)
    assert len(open_dataset(tmp_path, allow_empty=True, **options)) == 1
