import datetime
import decimal
import gzip
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import aloader
from aloader.datasets.formats.columnar import dataset as columnar, reading, row_groups
from aloader.datasets.formats.columnar.arrow_values import getter
from aloader.datasets.formats.parquet import decoding, scan
from aloader.datasets.formats.parquet.dataset import Parquet
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.storage import File
from aloader.storage.remote import CHUNK
from tests.datasets.formats.tables import exactly, saved

_LEAVES = [
    (pa.null(), st.none()),
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint16(), st.integers(0, 2**16 - 1)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.string(), st.text(max_size=4)),
    (pa.large_string(), st.text(max_size=4)),
    (pa.binary(), st.binary(max_size=4)),
    (pa.large_binary(), st.binary(max_size=4)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.dictionary(pa.int32(), pa.string()), st.sampled_from("abc")),
]


def _containers(inner):
    def around(pair):
        kind, values = pair[0], pair[1] | st.none()
        return st.sampled_from(
            [
                (pa.list_(kind), st.lists(values, max_size=3)),
                (pa.large_list(kind), st.lists(pair[1], max_size=3)),
                (pa.struct({"a": kind}), st.fixed_dictionaries({"a": values})),
                (pa.map_(pa.int8(), kind), st.lists(st.tuples(st.just(1), values), max_size=1)),
            ]
        )

    return inner.flatmap(around)


@st.composite
def arrays(draw):
    kind, values = draw(st.recursive(st.sampled_from(_LEAVES), _containers, max_leaves=3))
    values = values | st.none() if draw(st.booleans()) else values
    return pa.array(draw(st.lists(values, min_size=1, max_size=12)), kind)


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def assert_equals_pyarrow(source, **options):
    assert exactly(Parquet(source, **options)) == exactly(pq.read_table(source).to_pylist())


@pytest.fixture(scope="module", autouse=True)
def _pyarrow_has_started_what_it_keeps(tmp_path_factory):
    pq.read_table(write(tmp_path_factory.mktemp("first") / "a.parquet", {"a": [1]}))


@pytest.fixture
def numbered(tmp_path):
    """400 rows in 40 row groups."""
    columns = {"id": range(400), "text": [f"row {n}" for n in range(400)]}
    return write(tmp_path / "a.parquet", columns, row_group_size=10)


@settings(max_examples=300)
@given(arrays(), st.integers(0, 2))
def test_values_from_buffers_are_those_of_pyarrow(array, skip):
    array = array[skip:]
    assert exactly(map(getter(array), range(len(array)))) == exactly(array.to_pylist())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(array=arrays(), rows=st.integers(1, 12), step=st.integers(1, 4), run=st.integers(1, 200))
def test_rows_are_those_of_pyarrow_wherever_runs_end(tmp_path, monkeypatch, array, rows, step, run):
    monkeypatch.setattr(decoding, "_STEP_ROWS", step)
    monkeypatch.setattr(row_groups, "_RUN_BYTES", run)
    path = write(saved(tmp_path, b"", ".parquet"), {"x": array}, row_group_size=rows)
    as_stored = Parquet(path, nulls={"x": None})
    assert exactly(as_stored) == exactly(pa.table({"x": array}).to_pylist())


def test_rarer_types_and_awkward_names_are_read(tmp_path):
    columns = {
        "a.b": [1, 2],
        "a": [{"b": "x", "c": 1}, None],
        "": pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "money": [decimal.Decimal("1.50"), None],
        "zoned": pa.array([0, 1], pa.timestamp("ms", "Europe/Paris")),
        "time": [datetime.time(1, 2), None],
        "half": np.array([0.5, 1], np.float16),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2))),
    }
    path = write(tmp_path / "a.parquet", columns)
    expected = pq.ParquetFile(path).read().to_pylist()
    assert exactly(Parquet(path)) == exactly(expected)
    for name in columns:
        assert list(Parquet(path, columns=[name])) == [{name: row[name]} for row in expected]


def test_a_file_from_pandas_is_read(tmp_path):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["a", None, "b"]),
            "when": pd.to_datetime(["2024-01-01 00:00:00.000000001", None, None]),
            "n": pd.array([1, None, 3], "Int64"),
        },
        index=["x", "y", "z"],
    )
    frame.to_parquet(tmp_path / "a.parquet")
    assert_equals_pyarrow(tmp_path / "a.parquet", nulls={"n": None})
    assert exactly(row["n"] for row in Parquet(tmp_path)) == ["1.0", "nan", "3.0"]


def test_a_file_from_hugging_face_datasets_is_read(tmp_path):
    script = """if True:
        import sys, datasets as d
        kinds = {"label": d.ClassLabel(names=["a", "b"]), "grid": d.Array2D((1, 2), "int32"),
                 "chat": [{"role": d.Value("string")}]}
        rows = {"label": [1, 0], "grid": [[[1, 2]], [[3, 4]]], "chat": [[{"role": "me"}], []]}
        d.Dataset.from_dict(rows, d.Features(kinds)).to_parquet(sys.argv[1])
    """
    offline = {"HF_HOME": str(tmp_path / ".hf"), "HF_HUB_OFFLINE": "1", "USE_TORCH": "0"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.parquet"], env=offline, check=True)
    assert Parquet(tmp_path)[0] == {"label": 1, "grid": [[1, 2]], "chat": [{"role": "me"}]}
    assert_equals_pyarrow(tmp_path / "a.parquet")


def test_a_folder_from_spark_is_read_with_its_partitions(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [2023, 2024, 2024], "city": ["a/b c", "é", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    (tmp_path / "_SUCCESS").touch()
    write(tmp_path / "_temporary" / "0" / "part-9.snappy.parquet", {"x": [9]})
    assert exactly(sorted(Parquet(tmp_path), key=lambda r: r["x"])) == exactly(table.to_pylist())
    assert [*Parquet(tmp_path, columns=["year"])] == [{"year": y} for y in (2023, 2024, 2024)]
    assert list(Parquet(tmp_path / "year=2023")) == table.to_pylist()[:1]
    with pytest.raises(DataError, match="unfinished job"):
        Parquet(tmp_path / "_temporary")


def test_a_folder_further_up_is_a_column_only_if_files_differ_in_it(tmp_path):
    paths = [write(tmp_path / f"lr={n}" / "out" / "a.parquet", {"x": [0]}) for n in (1, 2)]
    assert list(Parquet(paths[0])) == [{"x": 0}]
    assert list(Parquet(paths)) == [{"x": 0, "lr": 1}, {"x": 0, "lr": 2}]


def test_files_agree_if_their_python_values_do(tmp_path):
    write(tmp_path / "a.parquet", {"n": [1], "s": ["x"], "l": [[]]})
    write(tmp_path / "b.parquet", {"other": pa.array([], pa.int8())})
    write(tmp_path / "c.parquet", {"l": [["y"]], "s": [None], "n": [0.5]})
    expected = [{"n": 1.0, "s": "x", "l": []}, {"n": 0.5, "s": None, "l": ["y"]}]
    assert exactly(Parquet(tmp_path)) == exactly(expected)
    write(tmp_path / "d.parquet", {"n": [1], "s": ["x"], "l": [[1]]})
    with pytest.raises(DataError, match=r"'l' holds \['text'\] in .*c.parquet.*d.parquet"):
        Parquet(tmp_path)
    write(tmp_path / "e.parquet", {"n": [1]})
    with pytest.raises(DataError, match=r"a.parquet' has the column 's', but .*e.parquet"):
        Parquet(tmp_path)
    assert len(Parquet(tmp_path, columns=["n"])) == 4
    with pytest.raises(ValueError, match="The columns are 'n', 's', 'l'"):
        Parquet(tmp_path, columns=["z"])


def test_a_file_that_was_compressed_again_is_read(tmp_path, numbered):
    path = saved(tmp_path, gzip.compress(numbered.read_bytes()), ".parquet.gz")
    assert Parquet(path)[-1] == {"id": 399, "text": "row 399"}


def test_each_row_group_is_decoded_once_in_any_order_and_few_stay_mapped(numbered, monkeypatch):
    monkeypatch.setattr(columnar, "_MAPPED_GROUPS", 1)
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *args: decoded.append(args[1]) or decode(*args))
    dataset, order = Parquet(numbered), random.Random(0).sample(range(400), 400)
    assert dataset.blocks().ends.tolist() == list(range(10, 401, 10))
    with ThreadPoolExecutor(4) as pool:
        assert [row["id"] for row in pool.map(dataset.__getitem__, order)] == order
    assert len(dataset._groups) <= 16
    assert [row["id"] for row in pickle.loads(pickle.dumps(dataset))] == list(range(400))
    assert sorted(decoded) == list(range(40))


def test_only_the_chosen_columns_are_read_and_read_ahead(tmp_path, monkeypatch):
    blobs = [random.Random(n).randbytes(10_000) for n in range(100)]
    columns = {"a": range(100), "blob": blobs, "b": [{"c": 1, "d": 2}] * 100, "e": range(100)}
    path = write(tmp_path / "a.parquet", columns, row_group_size=50, write_statistics=False)
    dataset, read = Parquet(path, columns=["e", "a", "b"]), File.read
    dataset[0]  # The footer has now been read.
    reads, ahead = set(), set()
    monkeypatch.setattr(File, "read_ahead", lambda _, at, n: ahead.update(range(at, at + n)))
    monkeypatch.setattr(
        File, "read", lambda file, at, n: reads.update(range(at, at + n)) or read(file, at, n)
    )
    dataset.read_ahead([0, 1])
    assert exactly([dataset[50]]) == exactly([{"e": 50, "a": 50, "b": {"c": 1, "d": 2}}])
    assert reads == ahead
    assert 0 < len(reads) < 2000


def test_other_columns_of_a_remote_file_are_not_downloaded(tmp_path, web):
    blobs = [random.Random(n).randbytes(1_000_000) for n in range(40)]
    columns = {"id": range(40), "blob": blobs}
    path = write(tmp_path / "a.parquet", columns, row_group_size=20, write_statistics=False)
    dataset = Parquet(f"{web.url}/a.parquet", columns=["id"])
    dataset.read_ahead(range(2))
    assert [row["id"] for row in dataset] == list(range(40))
    assert web.bytes_sent <= 3 * CHUNK < path.stat().st_size / 3  # Each row group, and the footer.


@pytest.mark.parametrize("keep", [0, 3, 100, -1])
def test_a_file_cut_short_is_refused_on_opening(tmp_path, numbered, keep):
    path = saved(tmp_path, numbered.read_bytes()[:keep], ".parquet")
    with pytest.raises(DataError, match=f"{path.name}' can't be read as Parquet"):
        Parquet(path)


def test_damage_anywhere_in_the_footer_is_an_error_or_loses_no_row(tmp_path):
    """In a process of its own, because some such damage makes pyarrow abort."""
    columns = {"x": [[1, 2]] * 4, "n": [1, None, 3, 4]}
    path = write(tmp_path / "a.parquet", columns, row_group_size=2, store_schema=False)
    script = """if True:
        import pathlib, sys
        from aloader.datasets.formats.parquet.dataset import Parquet
        from aloader.errors import DataError
        data = pathlib.Path(sys.argv[1]).read_bytes()
        for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
            path = pathlib.Path(f"{sys.argv[1]}-{at}.parquet")
            path.write_bytes(data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :])
            try:
                print(len(list(Parquet(path))))
            except DataError:
                print("refused")
    """
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert set(output.split()) == {"4", "refused"}


@pytest.mark.parametrize("total", [0, 50])
def test_a_footer_may_leave_out_its_count_of_rows_but_not_miscount(tmp_path, total):
    path = write(tmp_path / "a.parquet", {"x": [[n] for n in range(60)]}, row_group_size=25)
    data, field = path.read_bytes(), b"\x16%c\x19\x3c"  # The count, and then three row groups.
    assert data.count(field % (2 * 60)) == 1
    path.write_bytes(data.replace(field % (2 * 60), field % (2 * total)))
    assert pq.read_metadata(path).num_rows == total
    if total:
        with pytest.raises(DataError, match="counts 50 rows, but 60 in its row groups"):
            Parquet(path)
    else:
        assert list(Parquet(path)) == [{"x": [n]} for n in range(60)]


def test_a_damaged_row_group_is_named_and_the_others_are_read(tmp_path):
    options = {"row_group_size": 1, "compression": "none", "write_statistics": False}
    path = write(tmp_path / "a.parquet", {"x": ["aaa", "bbb"]}, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"bbb", b"bad"))
    dataset = Parquet(path)
    with pytest.raises(DataError, match=r"a.parquet', row group 1, can't be read"):
        dataset[1]
    assert dataset[0] == {"x": "aaa"}


def test_a_value_that_python_cant_hold_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": pa.array([0, 10**7], pa.date32())})
    with pytest.raises(DataError, match=r"a.parquet', row 1 has no Python value"):
        Parquet(path)[1]


@pytest.mark.parametrize("dictionary", [True, False])
def test_a_row_group_that_decodes_to_too_much_is_refused(tmp_path, monkeypatch, dictionary):
    monkeypatch.setattr(reading, "MAX_GROUP_BYTES", 100_000)
    columns = {"n": range(2000), "x": ["a" * 100] * 2000}
    path = write(tmp_path / "a.parquet", columns, use_dictionary=dictionary)
    with pytest.raises(DataError, match="row group 0, is over 100,000 bytes when decoded"):
        Parquet(path)[0]
    assert Parquet(path, columns=["n"])[-1] == {"n": 1999}


@pytest.fixture(params=["sizes in the footer", "an older writer"])
def any_writer(request, monkeypatch):
    if request.param == "an older writer":
        monkeypatch.setattr(scan, "statistics", lambda *_: iter(()))


def repeating(path, picks, texts, nested=False, **options):
    """A tiny file, in which each row is one of ``texts``."""
    column = pa.DictionaryArray.from_arrays(pa.array(picks, pa.int32()), texts)
    if nested:
        column = pa.ListArray.from_arrays(range(0, len(picks) + 1, 2), column)
    options |= {"compression": "zstd", "dictionary_pagesize_limit": 1 << 30}
    return write(path, {"x": column}, store_schema=False, **options)


@pytest.fixture
def most_held(monkeypatch):
    """The most memory that pyarrow has held after any step of decoding."""
    held, before, check = [0], pa.total_allocated_bytes(), decoding.check_size
    monkeypatch.setattr(
        decoding,
        "check_size",
        lambda *args: held.append(pa.total_allocated_bytes() - before) or check(*args),
    )
    return lambda: max(held)


@pytest.mark.parametrize("nested", [False, True])
def test_a_tiny_file_of_gigabytes_is_refused_before_it_is_decoded(
    tmp_path, any_writer, nested, monkeypatch
):
    path = repeating(tmp_path / "a.parquet", [0] * 2000 + [1] * 6000, ["", "x" * 2**20], nested)
    monkeypatch.setattr(decoding, "without_dictionary", pytest.fail)
    assert path.stat().st_size < 2000
    with pytest.raises(DataError, match="row group 0, is over 4,294,967,296 bytes when decoded"):
        Parquet(path)[0]


@pytest.mark.parametrize("small", [0, 10_000])
def test_large_repeated_rows_are_decoded_a_few_at_a_time(
    tmp_path, any_writer, small, most_held, monkeypatch
):
    monkeypatch.setattr(decoding, "_STEP_BYTES", 2**20)
    monkeypatch.setattr(decoding, "_SAFE_BYTES", 2**20)
    monkeypatch.setattr(row_groups, "_RUN_BYTES", 2**20)
    monkeypatch.setattr(reading, "MAX_GROUP_BYTES", 2**26)  # Less than if all rows were large.
    path = repeating(tmp_path / "a.parquet", [0] * small + [1] * 500, ["a", "x" * 2**16])
    assert Parquet(path)[-1] == {"x": "x" * 2**16}
    assert most_held() < 2**23


def test_rows_stored_as_differences_are_decoded_a_few_at_a_time(tmp_path, any_writer, monkeypatch):
    monkeypatch.setattr(decoding, "_STEP_BYTES", 2**20)
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = write(tmp_path / "a.parquet", {"x": ["x" * 2**16] * 500}, **options)
    steps = [len(step) for (step,) in Parquet(path)._decode(0, 0, ["x"])]
    assert sum(steps) == 500 and max(steps) <= 16


def test_a_large_group_of_large_rows_stays_unmapped(tmp_path, monkeypatch):
    for name in ("_LARGE_GROUP", "_RUN_BYTES"):
        monkeypatch.setattr(row_groups, name, 2**19)
    monkeypatch.setattr(decoding, "_STEP_BYTES", 2**19)
    rows = [{"n": n, "x": str(n) * 200_001} for n in range(9)]
    dataset = Parquet(write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)))
    assert list(dataset) == rows and dataset.read_batch(np.arange(9), Out(range(9))) is None
    assert not dataset._groups[0].stays_mapped and not any(dataset._groups[0]._runs)


def test_the_decoded_size_is_that_of_the_chosen_columns(tmp_path, any_writer):
    ids = pa.array([[7] * 50] * 1000, pa.list_(pa.uint16()))
    path = write(tmp_path / "a.parquet", {"ids": ids, "x": ["a" * 96] * 1000}, row_group_size=300)
    assert Parquet(path, columns=["ids"])._window_bytes() == 100_000
    assert 100_000 < Parquet(path)._window_bytes() <= 200_000


def test_an_empty_row_group_is_no_block(tmp_path):
    table = pa.table({"x": [1, 2]})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for part in (table[:0], table, table[:0], table):
            writer.write_table(part)
    dataset = Parquet(tmp_path)
    assert [row["x"] for row in dataset] == [1, 2, 1, 2]
    assert dataset.blocks().ends.tolist() == [2, 4]


def test_the_stored_forms_keep_their_meaning(tmp_path):
    path = write(tmp_path / "a.parquet", {"n": [1, 2, 3], "s": [["a"]] * 3}, row_group_size=2)
    index = Parquet(path)._index
    assert index.of(0, "ends").tolist() == [2, 3]
    assert index.of(0, "sizes").tolist() == [16, 10, 8, 5]
    facts = {"columns": [["n", "numbers"], ["s", ["text"]]], "guesses": {}, "features": {}}
    facts["numbers"] = {"n": ["int64", False, 0, 3, 0]}
    assert index.summaries[0].facts == facts
    assert index.of(0, "ranges").reshape(2, 2, 2)[0, 0, 0] == len(b"PAR1")
    batch = pa.record_batch({"n": [1, 2, 3]})
    with open(tmp_path / "decoded", "wb") as out:
        row_groups.write_runs([batch.columns], ["n"], out)
    data = (tmp_path / "decoded").read_bytes()
    assert pa.ipc.open_stream(data).read_next_batch() == batch
    assert np.frombuffer(data[-24:], "<i8").tolist() == [3, len(data) - 24, 1]


def test_pyarrow_still_reads_a_folder_with_a_saved_index(tmp_path):
    write(tmp_path / "a.parquet", {"n": [1, 2, 3]})
    Parquet(tmp_path)._save_index()
    assert pq.read_table(tmp_path).to_pydict() == {"n": [1, 2, 3]}


def test_workers_give_each_row_once(numbered):
    with aloader.Loader(Parquet(numbered), 16, shuffle=True, workers=2) as loader:
        pairs = [pair for batch in loader for pair in zip(batch["id"], batch["text"], strict=True)]
    assert sorted(pairs) == [(n, f"row {n}") for n in range(400)]
