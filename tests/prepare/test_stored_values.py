"""What goes into a prepared dataset comes out of it, by every way of reading."""

import collections
import datetime
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import aloader
from aloader.datasets.columns import Columns
from aloader.datasets.protocol import Out
from aloader.prepare import plan
from tests.prepare.support import assert_same, document, numbers, stored

INTEGERS = st.integers(0, 300) | st.integers(-(2**33), 2**33) | st.integers()
DTYPES = st.sampled_from(["?", "u1", "i2", ">i4", "i8", "u8", "f2", "f4", "c8", "U3", "M8[s]"])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
LEAVES = [
    INTEGERS,
    st.floats(),
    st.booleans(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.none() | st.text(),
    st.lists(INTEGERS),
    st.lists(st.integers(0, 70_000), min_size=3, max_size=3),
    st.lists(st.floats() | st.booleans() | st.integers(0, 3)),
    st.integers(0, 2**40).map(np.int64),
    st.lists(st.floats(width=32).map(np.float32)),
    arrays.arrays(DTYPES, SHAPES),
    arrays.arrays("i8", st.integers(0, 4), elements=st.integers(-300, 70_000)),
    arrays.arrays("f4", st.tuples(st.integers(0, 2), st.just(2))),
    arrays.arrays("i4", (2, 3)),
    arrays.arrays("f8", ()),
]
TREES = st.recursive(
    st.one_of(LEAVES),
    lambda x: (
        st.lists(x, max_size=3)
        | st.tuples(x, x)
        | st.dictionaries(st.text(max_size=1) | st.integers(0, 2), x, max_size=3)
    ),
    max_leaves=4,
)
FIELDS = st.sampled_from([*LEAVES, TREES])
ROWS = st.one_of(FIELDS, st.dictionaries(st.sampled_from("abc"), FIELDS).map(st.fixed_dictionaries))


def batch_of(dataset, indices):
    return dataset.read_batch(np.array(indices, np.int64), Out(range(len(indices))))


@settings(max_examples=200)
@given(ROWS.flatmap(lambda row: st.lists(row, min_size=1, max_size=9)), st.integers(1, 4))
def test_any_samples_come_back_as_they_were(samples, blocks):
    expected = [sample for sample in samples if sample is not None] + [samples[0]]
    if samples[0] is None:
        return
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_FEWEST_BLOCKS", blocks)
        dataset = stored([*samples, samples[0]], folder=folder)
        assert_same(list(dataset), expected)
        if (batch := batch_of(dataset, range(len(dataset))[::-1])) is not None:
            assert_same(list(batch), expected[::-1])
        if isinstance(batch, Columns):
            for name in batch.columns:
                values, column = [sample[name] for sample in expected], dataset.column(name)
                for found, value in zip(column, values, strict=True):
                    if column.dtype != object:
                        np.testing.assert_array_equal(found, value)
                    elif not isinstance(value, (np.ndarray, np.generic)):
                        assert_same(found, value)
                try:
                    lengths = [*map(len, values)]
                except TypeError:
                    assert dataset.read_lengths(name) is None
                else:
                    assert dataset.read_lengths(name).tolist() == lengths
        del dataset, batch  # Windows keeps a mapped file.


@pytest.mark.torch
def test_tensors_keep_their_dtypes_and_lose_their_gradients():
    import torch

    def make(n):
        return {
            "ids": torch.arange(n % 5),
            "half": torch.full((2, 3), n, dtype=torch.bfloat16),
            "label": torch.tensor(n),
            "nested": (torch.ones(n % 2 + 1, n % 3).T, n),
            "learnt": torch.ones(2, requires_grad=True) * n,
        }

    dataset = numbers(600, make).prepare(key="tensors", workers=0)
    assert_same(list(batch_of(dataset, [599, 3, 4])), [make(599), make(3), make(4)])
    assert_same(dataset[7], make(7))
    assert not dataset[7]["learnt"].requires_grad
    assert dataset.column("label").tolist() == [*range(600)]


def test_any_mapping_becomes_a_dict_and_structured_arrays_stay():
    record = np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", (2,))])
    assert_same(list(stored([collections.UserDict(r=record)])), [{"r": record}])


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (datetime.date.min, r"sample\['x'\], which is a date"),
        ([1, {"y": {2}}], r"sample\['x'\]\[1\]\['y'\], which is a set"),
        (np.array([None]), "an array of dtype object"),
        (np.ma.array([1], mask=[True]), "a MaskedArray"),
    ],
)
def test_what_cant_be_stored_is_named_with_its_sample(value, named):
    with pytest.raises(TypeError, match=named) as raised:
        stored([{"x": value if n == 701 else n} for n in range(1000)])
    assert raised.value.sample_index == 701


def test_a_function_may_fill_the_same_array_and_list_again():
    array, items = np.zeros(2), [0] * 20

    def fill(n):
        array[:] = items[0] = n
        return {"array": array, "items": items}

    dataset = numbers(1000).prepare(fill, key="reused", workers=0)
    assert dataset.column("array")[:, 0].tolist() == [*range(1000)]
    assert dataset.column("items")[:, 0].tolist() == [*range(1000)]


@pytest.mark.parametrize("options", [{}, {"fn": dict}, {"fn": dict, "batched": True}])
def test_a_tables_types_survive(tmp_path, options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    lists = [[n] * (n % 3) for n in range(600)]
    table = {
        "id": pa.array([2**63 + n for n in range(600)], pa.uint64()),
        "score": pa.array(np.arange(600) / 7, pa.float32()),
        "ids": pa.array(lists, pa.list_(pa.int32())),
        "weights": pa.array(lists, pa.list_(pa.float64())),
        "boxes": pa.array([[[n, 1]] for n in range(600)], pa.list_(pa.list_(pa.int16()))),
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet")
    plain = aloader.open_dataset(tmp_path / "a.parquet")
    prepared = plain.prepare(key="types", workers=0, **options)
    assert list(prepared) == list(plain)
    for transform in None, dict:
        how = {"collate": aloader.pad_collate(), "workers": 0, "transform": transform}
        assert_same(*(list(aloader.Loader(each, 200, **how)) for each in (prepared, plain)))


def test_a_sample_is_the_readers_own():
    dataset = stored([{"x": np.zeros(3, np.uint8), "y": (np.zeros(1),)}])
    dataset[0]["x"][:] = dataset[0]["y"][0][:] = batch_of(dataset, [0])[0]["x"][:] = 1
    assert not dataset[0]["x"].any()


def test_token_ids_take_two_bytes_and_are_delivered_as_int64(cache):
    ids = np.random.default_rng(0).integers(50_257, size=(512, 2048))
    dataset = stored([{"ids": row} for row in ids.tolist()])
    assert sum(path.stat().st_size for path in cache.rglob("*.*")) < 2.1 * ids.size
    with aloader.Loader(dataset, 512, workers=1) as loader:
        assert_same(next(iter(loader)), {"ids": ids})


def test_batches_are_those_of_the_plain_samples():
    plain = numbers(3000, document)
    options = {"shuffle": True, "collate": aloader.pad_collate(lengths=True), "workers": 0}
    dataset = plain.prepare(key="documents", workers=0)
    assert type(batch_of(dataset, [2999, 0])) is Columns
    with (
        aloader.Loader(dataset, 64, **options) as ours,
        aloader.Loader(plain, 64, **options) as theirs,
    ):
        assert_same(list(ours), list(theirs))


def test_every_other_operation_works_on_it():
    samples = [*map(document, range(700))]
    dataset = stored(samples)
    assert_same(
        list(dataset[5:600:7] + dataset.select([3, 1])), [*samples[5:600:7], *samples[3:0:-2]]
    )
    assert_same(list(batch_of(dataset[:5] + dataset[9:], [6, 2])), [samples[10], samples[2]])
    first, second = dataset.split([0.5, 0.5])
    assert sorted([*first.column("number"), *second.column("number")]) == [*range(700)]
    assert first.lengths("ids").tolist() == (first.column("number") % 40).tolist()
    again = dataset.map(lambda s: len(s["ids"])).prepare(lambda n: n or None, key="b", workers=0)
    assert list(again) == [n % 40 for n in range(700) if n % 40]
    assert len(aloader.mix([dataset, dataset], [1, 1])[0]) == 2


def test_ranges_of_a_ragged_field_are_copied_end_to_end():
    samples = [{"ids": [n * 100 + k for k in range(n % 7)], "text": ""} for n in range(1000)]
    prepared = stored(samples)._beneath("pack")
    ranges = (999, 2, 5), (1, 0, 1), (7, 0, 0), (6, 1, 9), (6, 8, 9)
    parts, lengths = prepared.read_ranges("ids", ranges)
    assert [part.tolist() for part in parts] == [samples[n]["ids"][a:b] for n, a, b in ranges]
    assert lengths == [5, 1, 0, 6, 6]
    assert prepared.ranged_fields() == {"ids": np.int64, "text": None}


@pytest.mark.linux
def test_many_blocks_take_a_small_pickle_and_two_mappings(cache):
    dataset = numbers(5000, document).prepare(key="documents", workers=0)
    assert len(dataset.blocks().ends) > 250
    assert len(list(dataset)) == 5000
    assert len([m for m in psutil.Process().memory_maps(False) if str(cache) in m.path]) == 2
    assert len(pickle.dumps(dataset)) < 1500
    assert_same(pickle.loads(pickle.dumps(dataset))[77], document(77))


def golden(n):
    return {
        "ids": [n * 30_000 + k for k in range(n)],
        "label": n,
        "text": "é" * n,
        "raw": bytes([n]),
        "pixels": np.full((n, 2, 3), n, np.uint8),
        "score": np.float32(n / 3),
        "other": None if n == 1 else (n, {"day": np.datetime64(n, "D")}, np.ones((1, n))),
    }


def test_data_of_version_1_is_found_accepted_and_read(tmp_path, monkeypatch):
    kept = Path(__file__).parent / "version-1"
    shutil.copytree(kept, tmp_path / "old")
    monkeypatch.setattr(plan, "_FEWEST_BLOCKS", 2)
    for folder in "old", "new":
        dataset = numbers(4).prepare(golden, key="golden", folder=tmp_path / folder, workers=0)
        assert_same(list(dataset), [*map(golden, range(4))])
        files = {
            p.relative_to(tmp_path / folder): p.read_bytes()
            for p in (tmp_path / folder).glob("*/*")
        }
        assert files == {path.relative_to(kept): path.read_bytes() for path in kept.glob("*/*")}
    assert json.loads(next(kept.glob("*/prepared.json")).read_text())[1]["version"] == 1


def test_data_of_a_later_version_is_refused_and_kept(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("aloader.prepare.folder.FORMAT_VERSION", 2)
        stored([1])
    with pytest.raises(aloader.DataError, match="newer aloader"):
        stored([1])
