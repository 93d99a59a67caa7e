"""Which members of a tar are samples and fields, and compressed members."""

import gzip
import io

import numpy as np
import pytest
from PIL import Image

import aloader
from aloader import DataError, TarShards
from aloader.datasets.formats import limits
from aloader.datasets.formats.tar import scan
from tests.datasets.formats.tars import write_tar
from tests.storage.support import zstd


def picture(value, format="PNG"):
    Image.new("RGB", (8, 8), (value,) * 3).save(out := io.BytesIO(), format)
    return out.getvalue()


def captioned(count):
    pairs = ((n, picture(n)) for n in range(count))
    return {f"d/{n}.{k}": v for n, png in pairs for k, v in (("png", png), ("txt", b"%d" % n))}


@pytest.fixture
def shard(tmp_path):
    return lambda members, name="a.tar": write_tar(tmp_path / name, members.items())


def batches(dataset, **options):
    with aloader.Loader(dataset, 8, workers=0, **options) as loader:
        return list(loader)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "d/Thumbs.db",
        "desktop.ini",
        "d/@eaDir/0.png",
        "d/1.png:Zone.Identifier",
        "d/README.md",
        "LICENSE.txt",
    ],
)
def test_litter_and_documents_are_no_samples(shard, name, together):
    members = [*captioned(3).items()]
    members.insert(1, (name, b"x"))
    members = dict(members if together else sorted(members, key=lambda pair: pair[0][-3:]))
    [batch] = batches(TarShards(shard(members)))
    assert (batch["__key__"], batch["txt"]) == (["d/0", "d/1", "d/2"], ["0", "1", "2"])


def test_a_sample_that_is_only_named_like_a_document_is_kept(shard):
    members = captioned(2) | {"d/license.png": picture(9), "d/license.txt": b"a licence"}
    assert len(TarShards(shard(members))) == 3
    texts = TarShards(shard({"a/README.md": b"x", "a/guide.md": b"y", "NOTICE.txt": b""}, "b.tar"))
    assert texts.column("__key__").tolist() == ["a/README", "a/guide"]


@pytest.mark.parametrize("extra", [None, "d/Thumbs.db", "d/README.md"])
def test_an_older_index_is_used_unless_it_lists_litter(shard, tmp_path, monkeypatch, extra):
    path, real = shard(captioned(3) | ({extra: b"x"} if extra else {})), scan.TarScanner.scan

    def older_scan(self, file):
        summary = yield from real(self, file)
        return summary._replace(facts={"in_order": True})

    with monkeypatch.context() as older:
        older.setattr(scan, "is_litter", lambda _: False)
        older.setattr(scan, "_DOCUMENTS", ())
        older.setattr(scan, "_ONCE_SAMPLES", ())
        older.setattr(scan.TarScanner, "scan", older_scan)
        assert len(TarShards(path)) == 3 + bool(extra)
        TarShards(path)._save_index()
    for cache in (None, tmp_path / ".other"):
        dataset = TarShards(path, cache_dir=cache)
        assert dataset.column("txt").tolist() == ["0", "1", "2"]
        assert ("tidy" in dataset._index.summaries[0].facts) == bool(extra)


@pytest.mark.parametrize("options", [{}, {"size": 4}, {"columns": ["png", "txt"], "size": 4}])
@pytest.mark.filterwarnings("ignore:.*[Ss]kip")
def test_a_sample_that_lacks_a_field_is_a_bad_sample(shard, options):
    members = captioned(4)
    del members["d/1.txt"]
    dataset = TarShards(shard(members), **options)
    with pytest.raises(DataError, match=r"offset 2048: the sample 'd/1' has no 'txt'.*'txt\?'"):
        batches(dataset)
    [batch] = batches(dataset, on_error="skip")
    assert batch["txt"] == ["0", "2", "3"]
    assert batch["png"][:, 0, 0, 0].tolist() == [0, 2, 3]


def test_an_optional_field_is_none_where_it_is_missing(shard):
    members = captioned(3)
    del members["d/1.txt"], members["d/2.png"]
    dataset = TarShards(path := shard(members), columns=["txt?", "png?"], size=4)
    [batch] = batches(dataset)
    assert [*batch] == ["__key__", "txt", "png"]
    assert batch["txt"] == dataset.column("txt").tolist() == ["0", None, "2"]
    assert [each if each is None else each.shape for each in batch["png"]] == [(4, 4, 3)] * 2 + [
        None
    ]
    assert TarShards(path, columns=["txt?"])[1] == {"__key__": "d/1", "txt": None}


@pytest.mark.parametrize("options", [{}, {"size": 4}, {"decode": {"jpg": aloader.Image(4)}}])
def test_alternatives_are_joined_under_the_first_name(shard, options):
    members = {"0.jpg": picture(0, "JPEG"), "0.cls": b"5", "0.json": b"damaged"}
    members |= {"1.cls": b"6", "1.PNG": picture(90), "2.png": b"", "2.jpg": picture(200, "JPEG")}
    dataset = TarShards(shard(members | {"2.cls": b"7"}), columns=["cls", "jpg;png"], **options)
    [batch] = batches(dataset)
    assert [*batch] == ["__key__", "cls", "jpg"]
    assert (batch["cls"].tolist(), batch["jpg"][:, 0, 0, 0].tolist()) == ([5, 6, 7], [0, 90, 200])
    assert dataset.with_decode(False).column("jpg")[1] == picture(90)


def test_an_alternative_is_decoded_and_named_by_its_own_extension(shard):
    path = shard({"0.txt": b"a", "1.json": b'"b"', "2.json": b"{"})
    dataset = TarShards(path, columns=["txt;json"])
    assert [dataset[n]["txt"] for n in range(2)] == ["a", "b"]
    with pytest.raises(DataError, match=r"can't decode '2\.json'"):
        dataset[2]
    assert dataset.version() != TarShards(path, columns=["txt"]).version()


def test_a_column_that_no_sample_has_is_refused_on_opening(shard):
    members = {f"{n}.cls": b"0" for n in range(3000)}
    path = shard(members | {"2999.rare": b"x"})
    with pytest.raises(ValueError, match=r"'cl', which isn't a column.*Did you mean 'cls'"):
        TarShards(path, columns=["cl"])
    assert TarShards(path, columns=["rare?"])[-1]["rare"] == b"x"
    for columns in ("cls", ["cls", "cls;txt"], ["__key__"]):
        with pytest.raises((TypeError, ValueError), match="columns"):
            TarShards(path, columns=columns)


def test_compressed_members_and_archives_of_arrays_are_decoded(shard):
    arrays = {"a": np.ones(2), "b": np.arange(6, dtype="u1").reshape(2, 3)}
    np.savez(plain := io.BytesIO(), **arrays)
    np.savez_compressed(packed := io.BytesIO(), **arrays)
    members = {"txt.gz": gzip.compress("é".encode()), "json.zst": zstd.compress(b"[1]")}
    members |= {"png.gz": gzip.compress(picture(9)), "nii.gz": gzip.compress(b"unknown")}
    members |= {"npz": plain.getvalue(), "packed.npz": packed.getvalue()}
    dataset = TarShards(shard({f"0.{name}": data for name, data in members.items()}), size=2)
    expected = members | {"txt.gz": "é", "json.zst": [1], "png.gz": np.full((2, 2, 3), 9)}
    expected |= {"__key__": "0", "npz": arrays, "packed.npz": arrays}
    np.testing.assert_equal(dataset[0], expected)
    assert dataset.with_decode(False)[0] == members | {"__key__": "0"}


def test_a_member_that_decompresses_past_the_limit_is_refused(shard, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1000)
    np.savez_compressed(packed := io.BytesIO(), a=np.zeros(999))
    dataset = TarShards(shard({"0.txt.gz": gzip.compress(b"a" * 1001), "1.npz": packed.getvalue()}))
    for index in range(2):
        with pytest.raises(DataError, match="over 1,000 bytes when decompressed"):
            dataset[index]


def test_text_members_take_an_encoding(shard):
    path = shard({"0.txt": "Plzeň".encode("cp1250"), "0.json": '"ň"'.encode()})
    assert TarShards(path, encoding="cp1250")[0] == {"__key__": "0", "txt": "Plzeň", "json": "ň"}


def test_splits_that_are_packed_in_one_tar_are_not_joined_unasked(shard):
    def packed(folders, name):
        return shard({f"pets/{each}/0.txt": b"x" for each in folders.split()}, name)

    whole = packed("train/cat train/dog val/cat", "a.tar")
    for open_it in TarShards, aloader.open_dataset:
        with pytest.raises(DataError, match="holds the splits pets/train/, pets/val/"):
            open_it(whole)
    joined = aloader.open_dataset(whole, split="all")
    assert len(joined.select(["/train/" in key for key in joined.column("__key__")])) == 2
    assert len(TarShards([packed("train/cat", "b.tar"), packed("val/cat", "c.tar")])) == 2
    assert len(TarShards(packed("bus car ship test_tube train", "d.tar"))) == 5
    loose = {"train_0.txt": b"x", "val_0.txt": b"y"}
    with pytest.raises(DataError, match="holds the splits train, val"):
        TarShards(shard(loose, "e.tar"))
    assert len(TarShards(shard(loose, "train-0.tar"))) == 2
