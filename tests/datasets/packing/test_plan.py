"""Which documents a row holds is a stored format, and a large plan is kept in a file."""

import errno
import os
import zlib

import numpy as np
import pytest

import aloader
from aloader import DataError, Megatron, pack
from aloader.datasets.packing import arguments, plan
from aloader.order.permutation import hash_all
from tests.datasets.formats.megatron import write_megatron


def planned(lengths, length, whole):
    words = plan.plan_words(np.asarray(lengths), length, whole, lambda documents: documents)
    return np.concatenate([*words])


def test_the_rows_of_version_1():
    assert plan.PLAN_VERSION == 1
    documents = [[n] * size for n, size in enumerate([2, 5, 0, 3, 7, 1, 4, 4, 2], 1)]

    def rows(**options):
        return ["".join(map(str, row["input_ids"])) for row in pack(documents, 8, **options)]

    assert rows() == ["11222224", "44555555", "56777788", "88990000"]
    assert rows(whole=True) == ["11990000", "22222444", "55555556", "77778888"]
    assert pack(documents, 8).fingerprint().shape == 2337331674


@pytest.mark.parametrize("step", [777, 1 << 16])
@pytest.mark.parametrize(("whole", "checksum"), [(False, 501253597), (True, 1946197660)])
def test_a_plan_of_many_blocks_is_that_of_version_1(monkeypatch, step, whole, checksum):
    monkeypatch.setattr(plan, "_STEP", step)
    lengths = (hash_all(np.arange(9000, dtype=np.uint64), 1) % np.uint64(101)).astype(np.int64)
    assert zlib.crc32(planned(lengths, 100, whole).astype("<i8").tobytes()) == checksum


@pytest.mark.parametrize(("median", "length"), [(400, 2048), (20, 4096), (900, 2048)])
def test_best_fit_leaves_little_room(median, length):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.8, 50_000).astype(int) + 1
    made = plan.PackPlan(planned(lengths[lengths <= length], length, True))
    assert made.tokens / (made.count * length) > 0.99


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Documents that are many enough for their plan to be saved."""
    monkeypatch.setattr(arguments, "_WORTH_SAVING", 4)
    write_megatron(tmp_path / "a", [[1, 2, 3], [4], [5, 6], [7, 8, 9], [10]])
    return lambda: Megatron(tmp_path / "a", cache_dir=tmp_path / "cache")


def tokens(rows):
    return [token for row in rows for token in row["input_ids"].tolist() if token]


def plans(folder):
    return sorted((folder / "cache/prepared/plans").iterdir())


def test_a_saved_plan_is_reused_without_reading_lengths(large, tmp_path, monkeypatch):
    assert tokens(pack(large()[1:], 4)) == list(range(4, 11))
    monkeypatch.setattr(Megatron, "read_lengths", None)
    with aloader.Loader(pack(large()[1:], 4), 2, workers=1) as loader:
        assert [batch["input_ids"].tolist() for batch in loader] == [[[4, 5, 6, 7], [8, 9, 10, 0]]]
    assert len(plans(tmp_path)) == 1


def test_the_plan_of_a_few_documents_among_many_is_saved_too(large, monkeypatch):
    pack(large()[3:], 4)
    monkeypatch.setattr(Megatron, "read_lengths", None)
    assert tokens(pack(large()[3:], 4)) == [7, 8, 9, 10]


def test_other_documents_or_arguments_get_another_plan(large, tmp_path):
    assert tokens(pack(large(), 4)) == tokens(pack(large(), 3)) == list(range(1, 11))
    assert tokens(pack(large(), 5, whole=True)) == [1, 2, 3, 5, 6, 4, 7, 8, 9, 10]
    assert tokens(pack(large()[:4], 4)) == list(range(1, 10))
    write_megatron(tmp_path / "a", [[1], [2, 3, 4], [5], [6], [7, 8, 9, 10]])
    assert pack(large(), 4)[0]["segment_ids"].tolist() == [1, 2, 2, 2]
    assert len(plans(tmp_path)) == 5


def test_the_plan_of_a_mapped_dataset_is_never_saved(large):
    kept = []
    for count in 1, 2:
        kept.append(0)
        documents = large().map(lambda sample: sample["input_ids"][: len(kept)])
        assert len(tokens(pack(documents, 4))) == 3 * count + 2


@pytest.mark.parametrize("size", [0, 7, 64])
def test_a_plan_that_is_cut_short_is_made_again(large, tmp_path, size):
    pack(large(), 4)
    os.truncate(path := plans(tmp_path)[0], size)
    assert tokens(pack(large(), 4)) == list(range(1, 11)) and path.stat().st_size > 64


def test_a_damaged_plan_never_gives_other_rows(large, tmp_path):
    expected = tokens(pack(large(), 4))
    whole = np.fromfile(path := plans(tmp_path)[0], "<i8")
    for at in range(len(whole)):
        for change in -whole[at], 1, -1:
            path.unlink(missing_ok=True)
            (whole + change * (np.arange(len(whole)) == at)).tofile(path)
            try:
                assert tokens(pack(large(), 4)) == expected
            except DataError as error:
                assert "is damaged" in str(error)
                assert tokens(pack(large(), 4)) == expected


def test_a_plan_that_cannot_be_written_stays_in_memory(large, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    documents = large()
    monkeypatch.setattr(os, "fsync", full)
    assert tokens(pack(documents, 4)) == list(range(1, 11)) and plans(tmp_path) == []
