"""Tables by column: dtypes, nulls, and whole columns."""

import copy
import gc
import gzip
import json
import math
import pickle
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import aloader
from aloader.datasets.formats.columnar import row_groups
from aloader.datasets.formats.parquet import decoding, scan
from aloader.datasets.formats.text import rows as text_rows
from aloader.datasets.protocol import Out
from aloader.errors import CollateError, DataError
from tests.datasets.formats.tables import exactly, saved

NAN = math.nan
FORMATS = ["parquet", "jsonl"]
COLLATES = [aloader.collate, aloader.pad_collate(1), aloader.pad_collate(lengths=True)]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)


def table(folder, format, columns, **options):
    path = saved(folder, b"", f".{format}")
    if format == "parquet":
        pq.write_table(pa.table(columns), path, **{"row_group_size": 2} | options)
        return path
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if format == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        lines = [columns, *(row.values() for row in rows)]
        path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def shown(value):
    """Tells types, dtypes and shapes apart, and equates NaNs."""
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype.str, value.shape, repr(value.tolist())
    if isinstance(value, (dict, list, tuple)):
        return type(value), [*map(shown, value.items() if isinstance(value, dict) else value)]
    return type(value), repr(value)


def outcome(collate, samples):
    try:
        return shown(collate(samples))
    except CollateError:
        return "refused"


def assert_batch_equals_its_rows(dataset, data):
    indices = data.draw(st.lists(st.integers(0, len(dataset) - 1), min_size=1, max_size=6))
    singly = [dataset[index] for index in indices]
    together = dataset.read_batch(np.array(indices), Out(range(len(indices))))
    assert shown(list(together)) == shown(singly)
    for collate in COLLATES:
        assert outcome(collate, together) == outcome(collate, singly)


def batches(dataset, size=2, **options):
    with aloader.Loader(dataset, size, **{"workers": 0} | options) as loader:
        return list(loader)


def values_of(dtype):
    return hnp.from_dtype(np.dtype(dtype), **{} if dtype in "?f2f4f8" else {"max_value": 127})


@st.composite
def arrow_columns(draw):
    """The same column of two files, whose numbers may differ in dtype."""
    leaves = draw(
        st.sampled_from(["? ?", "u1 u1", "f4 f4", "f2 f2", "i1 u8", "i2 f4", "f8 u2", "s s"])
    )
    layers = draw(
        st.lists(st.sampled_from(["list", "large", "fixed", "even", "struct"]), max_size=2)
    )
    arrays = []
    for leaf in leaves.split():
        kind = pa.string() if leaf == "s" else pa.from_numpy_dtype(np.dtype(leaf))
        values = st.text(max_size=2) if leaf == "s" else values_of(leaf)
        values = values if leaf in "sf2" else values.map(np.generic.item)
        for layer in [*layers, None]:
            if "fixed" not in layers and not draw(st.integers(0, 4)):
                values |= st.none()
            if layer == "struct":
                kind, values = pa.struct({"a": kind}), st.fixed_dictionaries({"a": values})
            elif layer:
                kind = pa.list_(kind, 2) if layer == "fixed" else pa.list_(kind)
                kind = pa.large_list(kind.value_type) if layer == "large" else kind
                values = st.lists(values, min_size=2 * (layer in ("fixed", "even")), max_size=2)
        arrays.append(pa.array(draw(st.lists(values, min_size=1, max_size=5)), kind))
    return arrays


@settings(with_files, max_examples=250)
@given(arrays=arrow_columns(), run=st.integers(1, 100), data=st.data())
def test_a_parquet_batch_equals_its_rows(tmp_path, monkeypatch, arrays, run, data):
    monkeypatch.setattr(decoding, "_STEP_BYTES", run)
    monkeypatch.setattr(row_groups, "_RUN_BYTES", run)
    paths = [table(tmp_path, "parquet", {"x": array}, row_group_size=3) for array in arrays]
    dataset = aloader.Parquet(paths)
    assert_batch_equals_its_rows(dataset, data)
    stored = [value for array in arrays for value in array.to_pylist()]
    for values in ([row["x"] for row in dataset], dataset.read_column("x")):
        assert [*map(bare, values)] == [*map(bare, stored)]


def bare(value):
    """With every number a float, and every kind of null None."""
    if isinstance(value, (dict, list, np.ndarray)):
        return [*map(bare, value.values() if isinstance(value, dict) else value)]
    if value is None or isinstance(value, str):
        return value or None
    return None if math.isnan(value) else float(value)


JSON_KINDS = [st.none(), st.booleans(), st.integers(-9, 2**53), st.floats(), st.text(max_size=2)]
JSON_KINDS += [st.lists(st.integers(0, 9) | st.floats(), max_size=2)]


@with_files
@given(data=st.data(), chosen=st.booleans(), lacking=st.booleans())
def test_a_json_batch_equals_its_rows(tmp_path, data, chosen, lacking):
    kinds = st.lists(st.sampled_from(JSON_KINDS), min_size=1, max_size=2).map(st.one_of)
    fields = {name: data.draw(kinds) for name in ("a", data.draw(st.sampled_from('b"é')))}
    row = st.fixed_dictionaries({}, optional=fields) if lacking else st.fixed_dictionaries(fields)
    rows = [data.draw(st.fixed_dictionaries(fields)), *data.draw(st.lists(row, max_size=5))]
    start = data.draw(st.sampled_from(["", "\ufeff"]))
    path = saved(tmp_path, "".join(f"{start}{json.dumps(row)}\n" for row in rows), ".jsonl")
    assert_batch_equals_its_rows(
        aloader.JsonLines(path, columns=[*fields] if chosen else None), data
    )


@settings(with_files, max_examples=25)
@given(data=st.data())
def test_a_csv_batch_equals_its_rows(tmp_path, data):
    one = saved(tmp_path, '\ufeffn,x,ok,s\n1,1.5,true,"a,\nb"\n2,NA,FALSE,\n3,,true,é\n')
    other = saved(tmp_path, "s;ok;x;n\nc;true;2,5;4\nd;false;1.000,5;5\n".encode("utf-16"))
    assert_batch_equals_its_rows(aloader.Csv([one, other], encoding="utf-16"), data)


@with_files
@given(
    dtype=st.sampled_from(["?", "u2", "i8", "f4", ">f4", "c8", "U3", "M8[s]"]),
    shape=st.sampled_from([(), (0,), (2,), (2, 600)]),
    save=st.sampled_from([np.save, np.savez, np.savez_compressed]),
    mapped=st.booleans(),
    data=st.data(),
)
def test_a_batch_of_arrays_equals_its_rows(tmp_path, dtype, shape, save, mapped, data):
    whole = np.arange(5 * math.prod(shape)).reshape(5, *shape).astype(dtype)
    paths = [saved(tmp_path, b"", ".npy" if save is np.save else ".npz") for _ in range(2)]
    for path, part in zip(paths, np.split(whole, [2]), strict=True):
        save(path, part)
    dataset = aloader.Arrays(paths)
    dataset._maps_all = mapped
    assert_batch_equals_its_rows(dataset, data)
    if save is not np.save:
        assert shown(dataset.read_column("arr_0")) == shown(whole)


TYPED = {
    "embedding": (pa.list_(pa.float32(), 2), [[0.1, 1], [2, 3]], "float32"),
    "pixels": (pa.list_(pa.list_(pa.uint8())), [[[1, 255]], [[3, 4]]], "uint8"),
    "mask": (pa.list_(pa.bool_()), [[True], [False]], "bool"),
    "none": (pa.list_(pa.float64()), [[], []], "float64"),
    "hash": (pa.uint64(), [2**63 + 5, 1], "uint64"),
    "hashes": (pa.list_(pa.uint64()), [[2**63 + 5], [1]], "uint64"),
    "label": (pa.int8(), [-1, 1], "int8"),
}


@pytest.mark.parametrize("transform", [None, dict, copy.deepcopy])
@pytest.mark.parametrize("collate", COLLATES[:2])
def test_parquets_dtypes_survive(tmp_path, workers, transform, collate):
    columns = {name: pa.array(values * 2, kind) for name, (kind, values, _) in TYPED.items()}
    columns["box"] = pa.array([{"w": 0.5}] * 4, pa.struct({"w": pa.float32()}))
    dataset = aloader.Parquet(table(tmp_path, "parquet", columns))
    (batch,) = batches(dataset, 4, workers=workers, transform=transform, collate=collate)
    assert batch.pop("box")["w"].dtype == "float32"
    assert shown(batch) == shown({n: np.array(v * 2, dtype) for n, (_, v, dtype) in TYPED.items()})
    assert all(array.flags.writeable for array in batch.values())


def test_a_sample_behaves_as_pythons_own_values(tmp_path):
    ids, label = pa.array([[1, 2]], pa.list_(pa.uint8())), pa.array([200], pa.uint8())
    dataset = aloader.Parquet(table(tmp_path, "parquet", {"ids": ids, "label": label}))

    def transform(row):
        edited, appended = row["ids"].copy(), row["ids"][:]
        edited[0] = -100
        appended.append(3)
        joined = row["ids"] + [300]
        return joined, row["label"] * 2, edited, appended

    expected = [[[1, 2, 300]], [400], [[-100, 2]], np.uint8([[1, 2, 3]])]
    assert shown(batches(dataset, transform=transform)) == shown([(*map(np.array, expected),)])
    assert json.dumps(dataset[0]) == '{"ids": [1, 2], "label": 200}'
    assert shown(pickle.loads(pickle.dumps(dataset[0]))) == shown(dataset[0])


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("format", FORMATS)
def test_numbers_with_nulls_are_floats_in_every_batch(tmp_path, format, transform):
    columns = {"x": [1.5, 2, None, None], "n": [1, 2, 3, None], "whole": [2**60, 1, 2, 3]}
    first, last = batches(
        aloader.open_dataset(table(tmp_path, format, columns)), transform=transform
    )
    expected = {"x": [1.5, 2], "n": [1.0, 2], "whole": [2**60, 1]}
    assert shown(first) == shown({name: np.array(values) for name, values in expected.items()})
    assert shown([last["x"], last["n"]]) == shown([np.array([NAN, NAN]), np.array([3, NAN])])


def test_nulls_are_found_without_statistics_and_in_other_files(tmp_path):
    columns = {"n": [1, 2, 3, None], "whole": [1, 2, 3, 4]}
    dataset = aloader.Parquet(table(tmp_path, "parquet", columns, write_statistics=False))
    assert exactly([dataset[0]]) == ["{'n': 1.0, 'whole': 1}"]
    for format in FORMATS:
        paths = [table(tmp_path, format, {"n": values}) for values in ([1], [None])]
        assert exactly(aloader.open_dataset(paths)) == ["{'n': 1.0}", "{'n': nan}"]


def test_a_null_float_is_nan_at_any_depth_and_a_null_boolean_stays_none(tmp_path):
    columns = {"l": pa.array([[1, None]] * 2, pa.list_(pa.float32())), "ok": [True, None]}
    (batch,) = batches(aloader.Parquet(table(tmp_path, "parquet", columns)))
    assert shown(batch) == shown({"l": np.float32([[1, NAN]] * 2), "ok": [True, None]})


def test_a_null_partition_among_numbers_is_nan(tmp_path):
    pq.write_to_dataset(pa.table({"x": [0, 1], "day": [3, None]}), tmp_path, partition_cols=["day"])
    dataset = aloader.Parquet(tmp_path)
    for days in (batches(dataset)[0]["day"], dataset.read_column("day")):
        assert shown(days) == shown(np.array([3, NAN]))


def test_an_absent_key_is_a_null_only_among_chosen_columns(tmp_path):
    path = saved(tmp_path, '{"a": 1, "b": 2}\n{"a": 3}\n', ".jsonl")
    assert exactly(aloader.JsonLines(path)) == ["{'a': 1, 'b': 2}", "{'a': 3}"]
    assert exactly(aloader.JsonLines(path, columns=["b"])) == ["{'b': 2.0}", "{'b': nan}"]
    with pytest.raises(DataError, match=r"have no 'b'. To read those as nulls"):
        aloader.JsonLines(path).read_column("b")


@pytest.mark.parametrize("format", FORMATS)
def test_ids_that_a_float_would_round_are_refused_until_nulls_says_what_to_do(tmp_path, format):
    path = table(tmp_path, format, {"id": [2**53 + 1, None], "ok": [None, True], "s": ["a", "b"]})
    with pytest.raises(DataError, match=rf"{path.name}' has {2**53 + 1} in column 'id'.*nulls="):
        aloader.open_dataset(path)
    (batch,) = batches(aloader.open_dataset(path, nulls={"id": -1, "ok": False}))
    assert shown(batch["id"]) == shown(np.array([2**53 + 1, -1]))
    assert shown(batch["ok"]) == shown(np.array([False, True]))
    assert [row["id"] for row in aloader.open_dataset(path, nulls={"id": None})] == [
        2**53 + 1,
        None,
    ]
    assert aloader.open_dataset(path, columns=["s"])[0] == {"s": "a"}
    for nulls, error in [({"s": 0}, ValueError), ({"z": 0}, ValueError), (["id"], TypeError)]:
        with pytest.raises(error, match="nulls"):
            aloader.open_dataset(path, columns=["ok", "s"], nulls=nulls)


def test_without_statistics_such_an_id_is_refused_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "statistics", lambda *_: iter(()))
    dataset = aloader.Parquet(table(tmp_path, "parquet", {"id": [1, None, 2**53 + 1]}))
    with pytest.raises(DataError, match=r"row group 1, has .* column 'id'.*nulls="):
        dataset[2]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("other", "dtype"), [(1, "uint64"), (-1, None), (0.5, None)])
def test_files_share_a_dtype_that_holds_all_their_numbers(tmp_path, format, other, dtype):
    large = pa.array([2**63], pa.uint64()) if format == "parquet" else [2**63]
    paths = [table(tmp_path, format, {"n": values}) for values in (large, [other])]
    if dtype is None:
        with pytest.raises(DataError, match="can't hold this exactly"):
            aloader.open_dataset(paths)
    else:
        assert [batch["n"].dtype for batch in batches(aloader.open_dataset(paths), 1)] == [
            dtype
        ] * 2


def test_a_batch_keeps_no_mapping(tmp_path):
    columns = {"n": [1, 2], "ids": [[1], [2]], "pair": pa.array([[1]] * 2, pa.list_(pa.int8(), 1))}
    dataset = aloader.Parquet(table(tmp_path, "parquet", columns))
    batch = aloader.collate(dataset.read_batch(np.arange(2), Out(range(2))))
    views = [
        getattr(each.view, "values", each.view) for each in dataset._groups[0]._runs[0].values()
    ]
    roots = [weakref.ref(view.base) for view in views]
    del dataset, views
    gc.collect()
    assert not any(root() is not None for root in roots)
    assert all(array.flags.writeable for array in batch.values())


@pytest.mark.parametrize("format", [*FORMATS, "csv"])
def test_a_whole_column_and_its_lengths(tmp_path, monkeypatch, format):
    monkeypatch.setattr(text_rows, "_PIECE_ROWS", 2)
    none = "" if format == "csv" else None
    columns = {"n": [3, 1, 2, 5, 4], "kind": ["cat", "dog", none, "cat", "émeu"]}
    path = table(tmp_path, format, columns)
    again = saved(tmp_path, gzip.compress(path.read_bytes()), f".{format}.gz")
    dataset = aloader.open_dataset([path, again])
    assert shown(dataset.read_column("n")) == shown(np.array(columns["n"] * 2))
    kinds = dataset.read_column("kind")
    assert np.flatnonzero(kinds == "cat").tolist() == [0, 3, 5, 8]
    assert np.unique(kinds).tolist() == ["", "cat", "dog", "émeu"]
    assert shown(dataset.read_lengths("kind")) == shown(np.array([3, 3, 0, 3, 4] * 2))
    with pytest.raises(ValueError, match="column 'n' holds 3, which has no length"):
        dataset.read_lengths("n")
    for read in (dataset.read_column, dataset.read_lengths):
        with pytest.raises(
            ValueError, match=r"'knd', which isn't a column. The columns are 'n', 'k"
        ):
            read("knd")


@pytest.mark.parametrize("format", FORMATS)
def test_a_column_of_lists(tmp_path, format):
    lists = [[1, 2], [3, 4], [5], [], None]
    dataset = aloader.open_dataset(table(tmp_path, format, {"ids": lists}))
    assert dataset.read_lengths("ids").tolist() == [2, 2, 1, 0, 0]
    assert [ids if ids is None else list(ids) for ids in dataset.read_column("ids")] == lists


def test_a_parquet_column_is_read_without_the_others(tmp_path):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    path = table(tmp_path, "parquet", {"n": [1, 2], "s": ["aaa", "bbb"]}, **options)
    path.write_bytes(path.read_bytes().replace(b"bbb", b"bad"))
    assert aloader.Parquet(path).read_column("n").tolist() == [1, 2]
    with pytest.raises(DataError, match="can't be read"):
        aloader.Parquet(path).read_column("s")


def test_columns_and_lengths_of_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), name=["a", "bb"])
    np.savez(tmp_path / "b.npz", name=["cccc"], x=np.ones((1, 3)))
    dataset = aloader.Arrays(tmp_path)
    assert shown(dataset.read_column("name")) == shown(np.array(["a", "bb", "cccc"]))
    assert [dataset.read_lengths(name).tolist() for name in ("x", "name")] == [[3] * 3, [1, 2, 4]]
    with pytest.raises(ValueError, match="The columns are 'x', 'name'"):
        dataset.read_column("y")
    np.arange(9, dtype="u2").tofile(tmp_path / "t.bin")
    with pytest.raises(ValueError, match="each sample is a single array"):
        aloader.Tokens(tmp_path / "t.bin", 4, "u2").read_lengths("ids")


@pytest.mark.parametrize("transform", [None, np.negative])
@pytest.mark.parametrize("length", [4, 20_000])
def test_tokens_come_whole_through_a_loader(tmp_path, workers, transform, length):
    whole = np.arange(6 * length, dtype="i4").reshape(6, length)
    whole.tofile(tmp_path / "t.bin")
    dataset, order = aloader.Tokens(tmp_path / "t.bin", length, "i4"), [5, 0, 3, 3, 1, 2]
    got = batches(dataset, 3, sampler=order, workers=workers, transform=transform)
    np.testing.assert_array_equal(np.concatenate(got), (transform or np.positive)(whole[order]))
    assert all(batch.flags.writeable and batch.dtype == "i4" for batch in got)
