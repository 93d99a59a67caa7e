"""A compressed file gives all of its content or an error."""

import bz2
import gzip
import io
import lzma
import random
import re
import tracemalloc

import pytest
from hypothesis import given, settings, strategies as st

import aloader
from aloader import DataError
from aloader.storage import Storage
from aloader.storage.compression import decompress
from aloader.storage.remote import CHUNK
from tests.datasets.formats.tars import everything, samples_for, write_shard
from tests.storage.support import drafts, entries, file_at, whole, zstd

CHECKSUM = zstd.CompressionParameter.checksum_flag
PACKERS = {"gzip": gzip.compress, "zstd": lambda data: zstd.compress(data, options={CHECKSUM: 1})}
PACKERS |= {"bzip2": lambda data: bz2.compress(data, 1), "xz": lambda d: lzma.compress(d, preset=0)}
KINDS = pytest.mark.parametrize("kind", PACKERS)
TEXT = b"".join(b"line %d\n" % number for number in range(150))


def unpacked(data, kind, limit=1 << 30):
    return b"".join(decompress(io.BytesIO(data), kind, "a", limit))


# Random bytes, runs and text make each of zstd's kinds of block, and pass the sizes of buffers.
_sizes = st.sampled_from([0, 1, 100, 1 << 17, (1 << 18) - 23, 1 << 18, (1 << 21) + 1])
_contents = st.builds(
    lambda make, size: make(size),
    st.sampled_from([lambda n: random.Random(n).randbytes(n), bytes, lambda n: TEXT * (n // 999)]),
    _sizes,
)


@KINDS
@settings(max_examples=15)
@given(st.lists(_contents, min_size=1, max_size=3))
def test_members_are_joined(kind, contents):
    assert unpacked(b"".join(map(PACKERS[kind], contents)), kind) == b"".join(contents)


@given(_contents, st.booleans(), st.booleans(), st.binary(max_size=9))
def test_streamed_and_skippable_zstd_frames(content, checksum, long, skipped):
    window = {zstd.CompressionParameter.window_log: 28 if long else 10}
    packer = zstd.ZstdCompressor(options={CHECKSUM: checksum, **window})
    frame = packer.compress(content) + packer.flush()
    skippable = b"\x5e\x2a\x4d\x18" + len(skipped).to_bytes(4, "little") + skipped
    assert unpacked(skippable + frame + skippable, "zstd") == content


def test_a_zstd_window_may_be_as_large_as_long_31_makes_it():
    header, last_raw_block = b"\x28\xb5\x2f\xfd\0" + bytes([31 - 10 << 3]), b"\x11\0\0hi"
    assert unpacked(header + last_raw_block, "zstd") == b"hi"


@KINDS
def test_a_cut_inside_any_member_is_an_error(kind):
    member = PACKERS[kind](TEXT)
    for length in set(range(2 * len(member))) - {len(member)}:
        with pytest.raises(DataError, match=f"'a', offset {length}: .* the file is truncated"):
            unpacked((member * 2)[:length], kind)


@KINDS
def test_a_changed_byte_is_an_error_or_changes_nothing(kind):
    data, refused = PACKERS[kind](TEXT) * 2, 0
    for offset in range(len(data)):
        for flip in 0x01, 0x08, 0xFF:
            changed = data[:offset] + bytes([data[offset] ^ flip]) + data[offset + 1 :]
            try:
                assert unpacked(changed, kind) == TEXT * 2
            except DataError as error:
                assert re.match(rf"'a', offset \d+: the {kind} data", str(error))
                refused += 1
    assert refused > 2.7 * len(data)


@KINDS
def test_other_data_before_or_after_is_shown(kind):
    member = PACKERS[kind](TEXT)
    for start in b"", member:
        with pytest.raises(DataError, match=f"offset {len(start)}: .* has b'<html>Sign in'"):
            unpacked(start + b"<html>Sign in", kind)


def test_zeros_may_pad_gzip_but_not_be_a_hole():
    member = gzip.compress(TEXT)
    assert unpacked(member + bytes(1 << 19), "gzip") == TEXT
    with pytest.raises(DataError, match=f"offset {len(member)}"):
        unpacked(member + bytes(1 << 19) + member, "gzip")


@KINDS
def test_a_bomb_takes_little_memory(kind):
    bomb = io.BytesIO(PACKERS[kind](bytes(32 << 20)))
    tracemalloc.start()
    try:
        assert sum(map(len, decompress(bomb, kind, "a", 32 << 20))) == 32 << 20
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("kind", "name"), [("gzip", "a.gz"), ("zstd", "a.zst")])
def test_the_limit_on_the_decompressed_size(tmp_path, monkeypatch, cache_dir, kind, name):
    (tmp_path / name).write_bytes(PACKERS[kind](bytes(500)) * 2)
    monkeypatch.setenv("ALOADER_MAX_DECOMPRESSED", "999")
    for read in whole, lambda file: file.read(0, 1):
        with pytest.raises(DataError, match=f"{name}' is over 999 bytes.*ALOADER_MAX_DECOMPRESSED"):
            read(file_at(tmp_path / name))
    assert entries(cache_dir) == drafts(cache_dir) == []
    monkeypatch.setenv("ALOADER_MAX_DECOMPRESSED", "1000")
    assert file_at(tmp_path / name).read(0, 1000) == bytes(1000)
    monkeypatch.setenv("ALOADER_MAX_DECOMPRESSED", "1GB")
    with pytest.raises(ValueError, match="ALOADER_MAX_DECOMPRESSED must be a number of bytes"):
        Storage()


def test_a_stream_that_failed_never_seems_to_have_ended(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(TEXT)[:-1])
    with file_at(tmp_path / "a.gz").open() as stream:
        for _ in range(2):
            with pytest.raises(DataError, match="truncated"):
                stream.read()


ENDINGS = {
    "gzip": "tar.gz TAR.GZIP tgz",
    "zstd": "tar.zst tar.zstd tzst",
    "bzip2": "tar.bz2 tbz2",
    "xz": "tar.xz txz",
}


@pytest.mark.parametrize("ending", " ".join(ENDINGS.values()).split())
@pytest.mark.parametrize("remote", [False, True])
def test_compressed_shards_give_the_same_samples(tmp_path, web, ending, remote):
    data = write_shard(tmp_path / "plain", range(5)).read_bytes()
    pack = next(PACKERS[kind] for kind in ENDINGS if ending in ENDINGS[kind].split())
    (tmp_path / f"a.{ending}").write_bytes(pack(data[:700]) + pack(data[700:]))
    dataset = aloader.open_dataset(f"{web.url if remote else tmp_path}/a.{ending}")
    assert everything(dataset) == samples_for(range(5))
    assert len(web.gets) == 2 * remote  # One looks for a saved index.


@pytest.mark.parametrize("lacks", [set(), {"Range"}])
def test_only_the_content_of_a_remote_file_stays_in_the_cache(tmp_path, web, cache_dir, lacks):
    data, web.lacks = random.Random(0).randbytes(CHUNK + 10), lacks
    (tmp_path / "a.zst").write_bytes(PACKERS["zstd"](data))
    file = file_at(f"{web.url}/a.zst")
    assert file.read(CHUNK, 10) == data[CHUNK:]
    assert [entry.stat().st_size for entry in entries(cache_dir)] == [len(data)]
    with pytest.raises(DataError, match=f"has {len(data):,} bytes, so not 11 at offset"):
        file.read(CHUNK, 11)


@pytest.mark.parametrize(("blocks", "downloads"), [(6, 3), (9, 2)])
def test_a_remote_file_takes_room_twice_while_it_is_unpacked(tmp_path, web, blocks, downloads):
    (tmp_path / "a").write_bytes(bytes(8000))
    (tmp_path / "b.gz").write_bytes(gzip.compress(bytes(8000), 0))
    for name in "a", "b.gz", "a":  # At rest they take six blocks, with their checksums.
        file_at(f"{web.url}/{name}", cache_size=blocks * 4096).read(0, 1)
    assert len(web.gets) == downloads


def test_content_is_read_even_if_it_is_over_the_caches_limit(tmp_path, cache_dir):
    for name in "abc":
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(TEXT))
        assert file_at(tmp_path / f"{name}.gz", cache_size=0).read(0, len(TEXT)) == TEXT
    assert len(entries(cache_dir)) == 1
