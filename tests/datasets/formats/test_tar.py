import gzip
import io
import itertools
import json
import pickle
import re
import subprocess
import tarfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from PIL import Image

import aloader
from aloader import DataError
from aloader.datasets.formats import limits
from aloader.datasets.formats.images.dataset import ImageFolder
from aloader.datasets.formats.tar import fields as tar_fields
from aloader.datasets.formats.tar.dataset import TarShards
from tests.datasets.formats.tars import everything, samples_for, tar_bytes, write_shard, write_tar
from tests.storage.support import zstd

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}
PACKERS = {".tar.gz": gzip.compress, ".TGZ": gzip.compress, ".tar.zst": zstd.compress}


@pytest.fixture
def read(tmp_path):
    """The samples of an archive, given as bytes or as members."""
    numbers = itertools.count()

    def samples(content, suffix=".tar", decode=False, **options):
        path = tmp_path / f"shard{next(numbers)}{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else tar_bytes(content))
        return everything(TarShards(path, decode=decode, **options))

    return samples


def encoded(save):
    out = io.BytesIO()
    save(out)
    return out.getvalue()


def with_header(data, start, field, value):
    """``data`` with part of one header replaced, and its checksum right."""
    header = bytearray(data[start : start + 512])
    header[field : field + len(value)] = value
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:start] + header + data[start + 512 :]


def link(kind, target):
    return {"type": kind, "linkname": target}


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # webdataset leaves its files open.
def test_samples_equal_those_that_webdataset_reads_from_its_own_shards(tmp_path):
    import webdataset

    random, path = np.random.default_rng(0), str(tmp_path / "a.tar")
    with webdataset.TarWriter(path) as writer:
        for n in range(12):
            image = random.integers(0, 256, (9, 7, 3), np.uint8)
            sample = {"jpg": image, "seg.png": image, "npy": random.random((n, 2)), "cls": n - 3}
            sample |= {"txt": f"é\r\n{n}", "json": {"n": [n, None]}, "bin": b"\0" * n}
            writer.write({"__key__": f"v1.0/ü{n % 9}", **sample})

    for decode in (False, True):
        theirs = webdataset.WebDataset(path, shardshuffle=False)
        theirs = list(theirs.decode("rgb8") if decode else theirs)
        for sample in theirs:
            del sample["__url__"], sample["__local_path__"]
        ours = everything(TarShards(path, decode=decode))
        assert len(ours) == 12
        np.testing.assert_equal(ours, theirs)


words = st.text("abXY09_- é漢😀=\n", min_size=1, max_size=45).filter(lambda w: w[:2] != "__")
folders = st.lists(words | st.sampled_from(["v1.0", "."]), max_size=3)
keys = st.builds(lambda above, name: "/".join([*above, name]), folders, words)
sizes = st.sampled_from([0, 1, 511, 512, 513]) | st.integers(0, 9000)
fields = st.dictionaries(st.sampled_from(["a", "2.b", "seg.c", "é", ""]), sizes, min_size=1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(keys, fields, min_size=1), st.sampled_from([*FORMATS.values()]), st.randoms()
)
def test_members_in_any_order_give_what_tarfile_reads(read, samples, format, random):
    content = np.random.default_rng(0).bytes(10_000)
    members = [
        (f"{key}.{name}", {"data": content[len(key) :][:size], "mtime": random.choice([1, 1.5])})
        for key, sample in samples.items()
        for name, size in sample.items()
    ]
    if random.random() < 0.5:
        random.shuffle(members)
    try:
        data = tar_bytes(members, format)
    except ValueError:  # Too long for ustar.
        data = tar_bytes(members)
    expected = {}
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        for member in archive:
            key, name = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]*)", member.name, re.S).groups()
            expected.setdefault(key, {"__key__": key})[name] = archive.extractfile(member).read()
    with mock.patch.object(tar_fields, "check_complete"):
        assert read(data) == list(expected.values())


@pytest.mark.parametrize("format", FORMATS)
def test_the_key_ends_at_the_first_dot_of_the_base_name(read, format):
    long = "d" * 120 + "/" + "é" * 40
    names = ["v1.0/a.jpg", "b.2.jpg", "./c.seg.png", f"{long}.JPG"]
    assert read(tar_bytes([(name, b"x") for name in names], FORMATS[format])) == [
        {"__key__": "v1.0/a", "jpg": b"x"},
        {"__key__": "b", "2.jpg": b"x"},
        {"__key__": "./c", "seg.png": b"x"},
        {"__key__": long, "jpg": b"x"},
    ]


@pytest.mark.parametrize("format", ["v7", "oldgnu", "gnu", "ustar", "posix"])
def test_a_folder_packed_by_the_tar_command(tmp_path, format):
    (folder := tmp_path / "d").mkdir()
    for n in range(8):
        (folder / f"{n}.txt").write_text(f"text {n}")
    for n in range(8):
        (folder / f"{n}.cls").hardlink_to(folder / "0.cls") if n else (folder / "0.cls").write_text(
            "7"
        )
    subprocess.run(["tar", f"--format={format}", "-cf", "a.tar", "d"], cwd=tmp_path, check=True)
    samples = sorted(everything(TarShards(tmp_path / "a.tar")), key=lambda s: s["__key__"])
    assert samples == [{"__key__": f"d/{n}", "txt": f"text {n}", "cls": 7} for n in range(8)]


def test_hidden_members_folders_and_metadata_are_ignored(read):
    ignored = [
        "._a.jpg",
        ".DS_Store",
        "x/.git/b.jpg",
        "__MACOSX/a.jpg",
        "__meta__/i.json",
        "README",
    ]
    members = [("a.jpg", b"1"), *((name, bytes(30_000)) for name in ignored), ("a.cls", b"2")]
    members += [("v1.0", {"type": tarfile.DIRTYPE}), ("a.pipe", {"type": tarfile.FIFOTYPE})]
    assert read(members) == [{"__key__": "a", "jpg": b"1", "cls": b"2"}]
    with pytest.raises(DataError, match=r"no member is part of a sample.*'README'"):
        read([(name, b"") for name in ignored])


def test_a_name_that_is_not_utf8_is_kept_as_tarfile_keeps_it(read):
    assert read([("caf\udce9.a", b"")]) == [{"__key__": "caf\udce9", "a": b""}]


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_links_give_their_targets_bytes(read, format):
    long = "d/" + "n" * 150
    members = [
        ("d/0.a", link(tarfile.SYMTYPE, "../e/2.a")),
        (f"{long}.a", b"one"),
        ("e/2.a", link(tarfile.LNKTYPE, f"{long}.a")),
        ("e/2.b", b"two"),
        ("latest", link(tarfile.SYMTYPE, "e")),
    ]
    assert read(tar_bytes(members, FORMATS[format])) == [
        {"__key__": "d/0", "a": b"one"},
        {"__key__": long, "a": b"one"},
        {"__key__": "e/2", "a": b"one", "b": b"two"},
    ]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
@pytest.mark.parametrize("target", ["outside", "1.a", "gone.a"])
def test_a_link_that_leaves_the_archive_or_loops_is_refused(read, tmp_path, kind, target):
    (tmp_path / "outside").write_text("private")
    with pytest.raises(DataError, match=r"offset 1024: the member '1\.a' links to"):
        read([("0.a", b"x"), ("1.a", link(kind, target))])


@pytest.mark.parametrize(
    "names", ["1.a 1.A", "1.a 1.b 2.a 1.a", "1.a 2.a 1.a 3.a 1.b", "1.__key__"]
)
def test_a_member_that_fits_no_one_sample_is_refused_by_name(read, names):
    with pytest.raises(DataError, match=f"the member '{names.split()[-1]}' is there twice"):
        read([(name, b"") for name in names.split()])


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_is_refused(tmp_path, format):
    with open(tmp_path / "1.bin", "wb") as file:
        file.truncate(1 << 20)
    subprocess.run(
        ["tar", f"--format={format}", "-Scf", "a.tar", "1.bin"], cwd=tmp_path, check=True
    )
    with pytest.raises(DataError, match=r"the member '1\.bin' is sparse"):
        TarShards(tmp_path / "a.tar")


def test_rare_forms_of_sizes_and_checksums(read):
    data, expected = tar_bytes([("é.a", b"abc")]), [{"__key__": "é", "a": b"abc"}]
    assert read(with_header(data, 0, 124, b"\x80" + (3).to_bytes(11))) == expected
    assert read(with_header(data, 0, 124, b"          3 ")) == expected
    signed = int(data[148:154], 8) - 2 * 256
    assert read(data[:148] + b"%06o" % signed + data[154:]) == expected
    pax = tar_bytes([("é.a", {"data": b"abc", "pax_headers": {"size": "3"}})], tarfile.PAX_FORMAT)
    assert read(with_header(pax, 1024, 124, b"0" * 11)) == expected
    assert read(tarfile.TarInfo.create_pax_global_header({"comment": "x"}) + data) == expected
    for size in (b"-0000001000", b"\xff" * 12, b"\x80" + b"\xff" * 11, b"00000000009"):
        with pytest.raises(DataError, match="offset 0"):
            read(with_header(data, 0, 124, size))


SMALL = [("0.a", b"x" * 600), ("0.b", b""), ("é" * 60 + ".a", b"y" * 512), ("2.a", b"z")]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_an_archive_cut_anywhere_is_an_error_with_the_offset(read, format, suffix):
    data = tar_bytes(SMALL, FORMATS[format])
    end = len(data.rstrip(b"\0")) + 511
    for cut in {max(start + step, 0) for start in range(0, end + 1, 512) for step in (-1, 0, 200)}:
        with pytest.raises(DataError, match=r"shard\d+\.tar.*', offset \d+") as caught:
            read(PACKERS.get(suffix, bytes)(data[:cut]), suffix)
        assert cut - 1536 <= int(re.search(r"offset (\d+)", str(caught.value))[1]) <= cut
    assert read(data[: end + 512]) == read(data)


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_a_damaged_header_is_an_error_with_its_offset(read, format):
    data, random = tar_bytes(SMALL, FORMATS[format]), np.random.default_rng(1)
    starts = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    assert len(starts) == 5
    for start in starts:
        blocks = [bytes(512), random.bytes(512)]
        for place in (0, 99, 124, 134, 150, 156, 257, 345, 511, *random.integers(157, 512, 5)):
            blocks.append(bytearray(data[start : start + 512]))
            blocks[-1][place] ^= 1 << random.integers(3)
        for block in blocks:
            with pytest.raises(DataError, match=rf"shard\d+\.tar', offset {start}:"):
                read(data[:start] + block + data[start + 512 :])


@pytest.mark.parametrize(
    "record", [b"99 path=a", b"00 path=a", b"-1 path=a", b"13 size=x", b"13 pathxa"]
)
def test_a_damaged_pax_record_is_an_error(read, record):
    data = tar_bytes([("é.a", b"")], tarfile.PAX_FORMAT)
    with pytest.raises(DataError, match="offset 0: an extended header is damaged"):
        read(data[:512] + record + data[512 + len(record) :])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "It is empty"),
        (b"<html>Not found" * 99, "not a tar archive.*<html>"),
        (gzip.compress(tar_bytes(SMALL)), r"compressed with gzip"),
        (tar_bytes(SMALL) * 2, "more at offset 10240.*joined with cat"),
        (tar_bytes(SMALL)[:2048] + bytes(2 << 20), "unfinished download"),
        (tar_bytes([("n" * (2 << 20) + ".a", b"")]), "over the limit of 1,048,576"),
        (tar_bytes([]), "there are no samples in"),
    ],
    ids=range(7),
)
def test_what_is_wrong_with_a_file_is_named(read, data, cause):
    with pytest.raises(DataError, match=cause):
        read(data)


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_shards(read, suffix):
    members = [(f"{n % 3}.{n}", bytes([n]) * 700) for n in range(6)]
    packed = PACKERS[suffix](tar_bytes(members))
    assert read(packed, suffix) == read(members)
    for cut in (len(packed) // 2, len(packed) - 1):
        with pytest.raises(DataError, match=r"shard\d+"):
            read(packed[:cut], suffix)


def test_decoding(read):
    array = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    members = {
        "1.npy": encoded(lambda out: np.save(out, array)),
        "1.mask.PNG": encoded(lambda out: Image.new("L", (3, 2), 9).save(out, "PNG")),
        "1.json": json.dumps({"a": "é"}).encode("utf-16"),
        "1.cls": b"\xef\xbb\xbf -7\r\n",
        "1.pkl": pickle.dumps(1),
    }
    for encoding in ("utf-8", "utf-8-sig"):
        members[f"1.{encoding}.txt"] = "café €\r\n".encode(encoding)
    [sample] = read(members.items(), decode=True)
    assert sample["npy"].flags.writeable
    assert sample.pop("npy").tolist() == array.tolist()
    assert sample.pop("mask.png").tolist() == [[[9] * 3] * 3] * 2
    assert [sample.pop(name) for name in [*sample] if name.endswith("txt")] == ["café €\r\n"] * 2
    assert sample == {"__key__": "1", "json": {"a": "é"}, "cls": -7, "pkl": pickle.dumps(1)}


def test_size_gives_the_pixels_that_image_folder_gives(read, tmp_path):
    Image.radial_gradient("L").resize((90, 50)).save(path := tmp_path / "1.jpg")
    [sample] = read([("1.jpg", path.read_bytes())], decode=True, size=(8, 12))
    assert np.array_equal(sample["jpg"], ImageFolder(tmp_path, (8, 12))[0]["image"])
    with pytest.raises(ValueError, match=r"size.*decode=False"):
        TarShards(tmp_path, size=8, decode=False)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("1.jpg", b"nothing", "damaged"),
        ("1.cls", b"cat", "cat"),
        ("1.txt", "привет".encode("cp1251"), "utf-8"),
        ("1.txt", "a\nPlzeň".encode("cp1250"), "line 2: .*encoding="),
        ("1.txt.gz", gzip.compress(b"text")[:-1], "truncated"),
        ("1.npz", b"PK", "damaged"),
        ("1.npz", encoded(lambda out: np.savez(out, a=np.array([{}]))), "never unpickles"),
        ("1.json", b"[" * 5000, "nested"),
        ("1.npy", encoded(lambda out: np.save(out, np.array([{}]))), "never unpickles"),
        ("1.npy", encoded(lambda out: np.save(out, np.ones(9)))[:-1], "truncated"),
        ("1.npy", pickle.dumps(np.ones(9)), "not in NumPy's"),
    ],
    ids=range(11),
)
def test_a_member_that_cannot_be_decoded_spoils_only_its_sample(tmp_path, name, data, cause):
    dataset = TarShards(write_tar(tmp_path / "a.tar", [("0.cls", b"3"), (name, data)]))
    with pytest.raises(DataError, match=rf"a\.tar', offset 1024: can't decode '{name}'.*{cause}"):
        dataset[1]
    assert dataset[0]["cls"] == 3


def test_the_limits_on_a_sample_and_on_pixels(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 500)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read([("1.a", bytes(250)), ("1.b", bytes(250))])
    with pytest.raises(DataError, match="the sample '1' has 501 bytes, over the limit of 500"):
        read([("1.a", bytes(250)), ("1.b", bytes(251))])
    image = encoded(lambda out: Image.new("L", (30, 30)).save(out, "PNG"))
    with pytest.raises(DataError, match="more than 100 pixels"):
        read([("1.png", image)], decode=True)


def test_a_sample_takes_one_read(tmp_path, monkeypatch):
    dataset, reads = TarShards(write_shard(tmp_path / "a.tar", range(5000))), []
    real = dataset._read
    monkeypatch.setattr(dataset, "_read", lambda *place: reads.append(place) or real(*place))
    assert everything(dataset) == samples_for(range(5000))
    assert len(reads) == 5000


def test_a_loader_reads_every_sample_once(tmp_path, workers):
    write_shard(tmp_path / "0.tar", range(150))
    write_tar(tmp_path / "1.tar", [])
    (tmp_path / "2.tgz").write_bytes(
        gzip.compress(write_shard(tmp_path / ".x", range(150, 200)).read_bytes())
    )
    with aloader.Loader(TarShards(tmp_path), 16, shuffle=True, workers=workers) as loader:
        pairs = [pair for b in loader for pair in zip(b["__key__"], b["cls"].tolist(), strict=True)]
    assert pairs != sorted(pairs) == [(f"{n:04}", n) for n in range(200)]
