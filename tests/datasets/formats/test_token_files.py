"""Megatron's pairs of files, llm.c's header, and windows that overlap."""

import gzip
import json
import pickle

import numpy as np
import pytest

import aloader
from aloader import DataError, Megatron, Tokens
from aloader.cli import main
from aloader.datasets.formats import base, limits
from aloader.datasets.formats.megatron import scan
from tests.datasets.formats.megatron import llm_c, write_megatron

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9], [10, 11]]


def documents(dataset):
    singly = [sample["input_ids"].tolist() for sample in dataset]
    collate = aloader.pad_collate(lengths=True)
    with aloader.Loader(dataset, 4, collate=collate, workers=0) as loader:
        rows = [row[:n].tolist() for batch in loader for row, n in zip(*batch["input_ids"])]  # noqa: B905
    assert rows == singly
    assert dataset.lengths("input_ids").tolist() == [*map(len, singly)]
    return singly


def windows(dataset):
    singly = [row.tolist() for row in dataset]
    with aloader.Loader(dataset, 3, workers=0) as loader:
        assert [row for batch in loader for row in batch.tolist()] == singly
    assert dataset.column(None).tolist() == singly
    return singly


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64"])
def test_documents_have_the_dtype_that_the_idx_states(tmp_path, dtype):
    dataset = Megatron(write_megatron(tmp_path / "a", DOCUMENTS, dtype))
    assert documents(dataset) == DOCUMENTS
    assert dataset[0]["input_ids"].dtype == dtype and dataset[0]["input_ids"].flags.writeable


@pytest.mark.parametrize("opening", [Megatron, aloader.open_dataset])
def test_a_pair_is_named_in_any_way(tmp_path, web, opening):
    write_megatron(tmp_path / "a.v1", DOCUMENTS)
    write_megatron(tmp_path / "b", [], "int32")
    write_megatron(tmp_path / "c", [[70_000]], "int32")
    prefixes = [tmp_path / name for name in ("a.v1", "b", "c")]
    for source in (
        tmp_path,
        prefixes,
        *(tmp_path / pattern for pattern in ("*.bin", "*.idx", "*.[bi][id][nx]")),
        web.url + "/{a.v1,b,c}.bin",
    ):
        dataset = pickle.loads(pickle.dumps(opening(source, allow_empty=True)))
        assert documents(dataset) == [*DOCUMENTS, [70_000]]
        assert dataset[0]["input_ids"].dtype == np.int32


def test_what_training_left_beside_a_pair_is_passed_over(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS, "int32")
    (cache := tmp_path / "a/cache/GPTDataset_indices").mkdir(parents=True)
    run = "0f" * 16 + "-GPTDataset-train"
    (cache / f"{run}-description.txt").write_text("{}")
    for path in cache / f"{run}-sample_index.npy", tmp_path / "a_train_indexmap_8ns_doc_idx.npy":
        np.save(path, np.arange(9, dtype="i4"))
    for source in tmp_path, tmp_path / "a", tmp_path / "a.idx", tmp_path / "a.bin":
        assert documents(aloader.open_dataset(source)) == DOCUMENTS
    for source in tmp_path, tmp_path / "a":
        assert windows(aloader.open_dataset(source, length=4)) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert len(Tokens(tmp_path, 4)) == 2


@pytest.mark.parametrize("skip", ["b.bin", "b.idx", "b.*"])
def test_skipping_half_of_a_pair_skips_both(tmp_path, skip):
    write_megatron(tmp_path / "a", [[1]])
    write_megatron(tmp_path / "b", [[2]])
    assert documents(aloader.open_dataset(tmp_path, skip=skip)) == [[1]]


@pytest.mark.parametrize("lost", ["b.bin", "b.idx"])
def test_half_of_a_pair_is_never_passed_over(tmp_path, lost):
    write_megatron(tmp_path / "a", [[1]])
    write_megatron(tmp_path / "b", [[2]])
    (tmp_path / lost).unlink()
    with pytest.raises(DataError, match=f"has no .*{lost}' beside it"):
        aloader.open_dataset(tmp_path)


def test_inspect_shows_the_pairs_of_one_split(tmp_path, capfd):
    write_megatron(tmp_path / "train", DOCUMENTS, "int32")
    write_megatron(tmp_path / "val", [[1]], "int32")
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    facts = json.loads(capfd.readouterr().out)
    found = [facts[name] for name in ("format", "files", "bytes", "samples", "split")]
    assert found == ["megatron", 2, 44 + 142, 5, ["train"]]
    assert {each["why"] for each in facts["left_out"]} == {"in another split"}
    assert main(["index", str(tmp_path / "val")]) and "need no index" in capfd.readouterr().err


@pytest.mark.parametrize("step", [1, 2, 100])
@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([0, 0, 3, 3, 5], [[], [1, 2, 3, 4], [], [5, 6, 7, 8, 9, 10, 11]]),
        ([0, 4], [[1, 2, 3, 4, 5, 6, 7, 8, 9], [10, 11]]),
        ([0], DOCUMENTS),
        ([], DOCUMENTS),
    ],
)
def test_sentences_are_joined_and_none_is_lost(tmp_path, monkeypatch, step, marks, expected):
    monkeypatch.setattr(scan, "_STEP", step)
    assert documents(Megatron(write_megatron(tmp_path / "a", DOCUMENTS, marks=marks))) == expected


def test_remote_and_compressed_pairs_are_shuffled_in_blocks(tmp_path, web, monkeypatch):
    monkeypatch.setattr(base, "BLOCK_BYTES", 8)
    assert Megatron(write_megatron(tmp_path / "a", DOCUMENTS)).blocks().window is None
    remote = Megatron(f"{web.url}/a.idx").blocks()
    assert remote.ends.tolist() == [4, 5] and remote.window
    (tmp_path / "a.bin.gz").write_bytes(gzip.compress((tmp_path / "a.bin").read_bytes()))
    compressed = Megatron(tmp_path / "a.bin.gz")
    assert documents(compressed) == DOCUMENTS
    assert compressed.blocks().ends.tolist() == [5] and compressed.blocks().window


def test_other_tokens_under_the_same_idx_are_other_data(tmp_path):
    before = Megatron(write_megatron(tmp_path / "a", [[1, 2]]))
    fingerprint, version = before.fingerprint(), before.version()
    np.array([3, 4], "u2").tofile(tmp_path / "a.bin")
    after = Megatron(tmp_path / "a")
    assert not after.fingerprint().matches(fingerprint) and after.version() != version
    with pytest.raises(DataError, match="changed"):
        before[0]


def put(offset, data):
    return lambda old: old[:offset] + data + old[offset + len(data) :]


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        (".idx", put(0, b"TNTIDX\0\0"), "isn't a Megatron index in the mmap format"),
        (".idx", lambda old: b"\0", "isn't a Megatron index"),
        (".idx", lambda old: old[:20], "ends inside its header"),
        (".idx", lambda old: old[:-1], "calls for 142 bytes, but it has 141"),
        (".idx", lambda old: old + bytes(5), "a mode"),
        (".idx", put(9, b"\2"), "unknown version 2"),
        (".idx", put(17, b"\7"), "none of Megatron's integer types"),
        (".idx", put(17, b"\4"), "sequence 1 don't follow"),
        (".idx", put(18, b"\xff" * 8), "calls for"),
        (".idx", put(34 + 4, b"\xff" * 4), "sequence 1 don't follow"),
        (".idx", put(34 + 60, b"\1"), "list of documents is damaged"),
        (".idx", put(34 + 68, b"\3"), "list of documents is damaged"),
        (".idx", put(34 + 100, b"\6"), "list of documents is damaged"),
        (".bin", lambda old: old[:-2], "describes 22 bytes of tokens, but .*a.bin' has 20"),
        (".idx", None, "has no .*a.idx' beside it. Read a flat file of tokens with length="),
        (".bin", None, "has no .*a.bin' beside it"),
    ],
)
def test_a_damaged_pair_is_refused_by_name(tmp_path, suffix, change, cause):
    path = write_megatron(tmp_path / "a", DOCUMENTS).with_suffix(suffix)
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DataError, match=cause):
        Megatron(tmp_path)


def test_a_document_over_the_limit_can_still_be_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 8)
    dataset = Megatron(write_megatron(tmp_path / "a", DOCUMENTS))
    with pytest.raises(DataError, match="has 10 bytes, over the limit of 8"):
        dataset[3]
    rows = aloader.pack(dataset[2:], 4)
    assert [row["input_ids"].tolist() for row in rows] == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_tokens_heed_megatrons_idx(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS, "int32")
    for options in {}, {"dtype": "int32"}:
        assert windows(Tokens(tmp_path, 4, **options)) == [[1, 2, 3, 4], [5, 6, 7, 8]]
    with pytest.raises(DataError, match="states int32, not uint16"):
        Tokens(tmp_path, 4, "uint16")
    write_megatron(tmp_path / "b", DOCUMENTS)
    with pytest.raises(DataError, match=r"states int32, but .*b.bin' holds uint16"):
        Tokens(tmp_path, 4)
    (tmp_path / "b.idx").write_text("Of something else")
    with pytest.raises(DataError, match=r"b.bin' has no \.idx"):
        Tokens(tmp_path, 4)
    assert len(Tokens(tmp_path / "b.bin", 4, "uint16")) == 2
    (tmp_path / "a.bin").write_bytes(bytes(40))
    with pytest.raises(DataError, match="describes 44 bytes"):
        Tokens(tmp_path / "a.bin", 4)


@pytest.mark.parametrize("kind", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llm_cs_header_is_not_read_as_tokens(tmp_path, kind):
    (tmp_path / "a.bin").write_bytes(data := llm_c([1, 2, 3, 4, 5], *kind))
    (tmp_path / "b.bin.gz").write_bytes(gzip.compress(data))
    for options in {}, {"dtype": kind[2]}:
        dataset = Tokens(tmp_path, 2, **options)
        assert windows(dataset) == [[1, 2], [3, 4]] * 2 and dataset[0].dtype == kind[2]
    with pytest.raises(DataError, match=r"not uint8\. Drop dtype="):
        Tokens(tmp_path, 2, "uint8")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (llm_c([1, 2, 3])[:-2], "calls for 6 bytes of uint16 tokens, but it has 4"),
        (llm_c([1, 2, 3])[:100], "but it has 0"),
        (llm_c([1, 2, 3], version=2), "unknown version 2 of llm.c's format"),
    ],
    ids=range(3),
)
def test_a_damaged_llm_c_file_is_refused(tmp_path, data, cause):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(DataError, match=cause):
        Tokens(tmp_path, 1, "uint16")


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("stride", [1, 3, 4, 6, 20])
def test_windows_start_every_stride_tokens(tmp_path, web, stride, remote):
    tokens = list(range(100, 113))
    (tmp_path / "0.bin").write_bytes(llm_c(tokens))
    np.array(tokens[:3], "u2").tofile(tmp_path / "1.bin")
    np.save(tmp_path / "2.npy", np.array(tokens, "u2"))
    source = web.url + "/{0.bin,1.bin,2.npy}" if remote else tmp_path
    dataset = Tokens(source, 4, "uint16", stride=stride)
    assert windows(dataset) == [tokens[at : at + 4] for at in range(0, 10, stride)] * 2
    assert dataset[0].flags.writeable


def test_a_stride_is_checked_and_known_to_a_state(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(8))
    with pytest.raises(ValueError, match="stride must be at least 1"):
        Tokens(path, 4, stride=0)
    plain, overlapping = Tokens(path, 4), Tokens(path, 4, stride=3)
    assert len(plain) == len(overlapping)
    assert not plain.fingerprint().matches(overlapping.fingerprint())
