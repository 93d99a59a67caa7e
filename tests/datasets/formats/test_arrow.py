import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, reject, settings, strategies as st

import aloader
from aloader import Arrow, DataError
from aloader.datasets.formats.arrow import decoding, scan
from aloader.datasets.formats.columnar import reading
from aloader.storage import File
from tests.datasets.formats.tables import exactly, saved
from tests.datasets.formats.test_parquet import arrays

KINDS = pytest.mark.parametrize("kind", ["stream", "file"])
NUMBERED = pa.table({"id": range(400), "text": [f"row {n}" for n in range(400)]})


def encoded(parts, kind="stream", rows=None, **options):
    parts = parts if isinstance(parts, list) else [parts]
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(use_threads=False, **options)
    with getattr(pa.ipc, f"new_{kind}")(sink, parts[0].schema, options=options) as writer:
        for part in parts:
            writer.write_table(part, rows)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def write(tmp_path):
    return lambda *what, **how: saved(tmp_path, encoded(*what, **how), ".arrow")


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(scan, "_GROUP_BYTES", 500)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    array=arrays(),
    kind=st.sampled_from(["stream", "file"]),
    compression=st.sampled_from([None, "zstd", "lz4"]),
    rows=st.integers(1, 12),
    size=st.integers(1, 200),
)
def test_rows_are_those_of_pyarrow(write, monkeypatch, array, kind, compression, rows, size):
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:  # pyarrow builds some, with an empty dictionary inside a null struct.
        reject()
    monkeypatch.setattr(scan, "_GROUP_BYTES", size)
    monkeypatch.setattr(decoding, "_STEP_BYTES", size)
    table = pa.table(
        {"x": array, "n": [None, *range(1, len(array))]},
        pa.schema({"x": array.type, "n": pa.int8()}),
    )
    dataset = Arrow(write(table, kind, rows, compression=compression), nulls={"x": None, "n": -1})
    expected = [{"x": x, "n": n or -1} for n, x in enumerate(array.to_pylist())]
    assert exactly(dataset) == exactly(expected)


@KINDS
def test_batches_keep_the_stored_dtypes_whichever_batch_has_the_null(write, kind):
    columns = {"ids": pa.array([[n, n] for n in range(4)], pa.list_(pa.uint16()))}
    columns |= {"n": [0, 1, 2, None], "f": np.arange(4, dtype="f4"), "skip": [*"abcd"]}
    dataset = Arrow(write(pa.table(columns), kind, 1), columns=["f", "n", "ids"])
    with aloader.Loader(dataset, 2, workers=0) as loader:
        first, second = loader
    assert [(k, v.dtype.name) for k, v in first.items()] == [
        ("f", "float32"),
        ("n", "float64"),
        ("ids", "uint16"),
    ]
    np.testing.assert_equal(second, {"f": [2, 3], "n": [2, np.nan], "ids": [[2, 2], [3, 3]]})
    assert dataset.lengths("ids").tolist() == [2] * 4


@pytest.mark.parametrize("deltas", [True, False])
def test_dictionaries_that_change_along_a_stream(write, small_groups, deltas):
    words = [f"word {n}" for n in range(30)]
    parts = [
        pa.table({"x": pa.DictionaryArray.from_arrays([n, 0] * 5, words[: n + 1]), "n": range(10)})
        for n in range(30)
    ]
    dataset = Arrow(write(parts, emit_dictionary_deltas=deltas))
    assert 2 < len(dataset.blocks().ends) < 30
    assert [dataset[n] for n in range(300)[::-1]] == pa.concat_tables(parts).to_pylist()[::-1]
    assert Arrow(dataset._files[0].name, columns=["n"])[-1] == {"n": 9}


def test_files_from_other_writers_make_one_dataset(tmp_path):
    pd.DataFrame({"x": pd.Categorical(["a", "b"])}).to_feather(tmp_path / "a.feather")
    views = pa.table({"x": pa.array(["a long text, out of line", None], pa.string_view())})
    (tmp_path / "b.ipc").write_bytes(encoded(views, "file"))
    (tmp_path / "c.arrows.gz").write_bytes(gzip.compress(encoded(pa.table({"x": ["c"]}))))
    (tmp_path / "d.arrow").write_bytes(encoded(views[:0]))
    found = [row["x"] for row in aloader.open_dataset(tmp_path)]
    assert found == ["a", "b", "a long text, out of line", None, "c"]


@KINDS
def test_a_remote_file_is_read_ahead_by_groups(write, web, small_groups, monkeypatch, kind):
    dataset = Arrow(f"{web.url}/{write(NUMBERED, kind, 10).name}")
    ends, ahead = dataset.blocks().ends.tolist(), []
    monkeypatch.setattr(File, "read_ahead", lambda _, at, length: ahead.append((at, at + length)))
    dataset.read_ahead([0, 1])
    assert ends[:2] == [20, 40] and ahead[0][1] == ahead[1][0]
    assert list(dataset) == NUMBERED.to_pylist()


@KINDS
def test_a_file_cut_anywhere_is_refused_on_opening(tmp_path, kind):
    data = encoded(NUMBERED[:4], kind, 2)
    for keep in [*range(1, len(data), 37), len(data) - 8, len(data) - 1]:
        path = saved(tmp_path, data[:keep], ".arrow")
        with pytest.raises(DataError, match=f"{path.name}' can't be read as Arrow"):
            Arrow(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "It is empty"), (b"<html>", "starts with b'<html>'"), (encoded(NUMBERED) * 2, "joined")],
    ids=range(3),
)
def test_what_is_wrong_with_a_file_is_named(tmp_path, data, cause):
    with pytest.raises(DataError, match=cause):
        Arrow(saved(tmp_path, data, ".arrow"))


def test_damage_anywhere_is_an_error_or_loses_no_row(tmp_path):
    """In a process of its own, in case some damage makes pyarrow abort."""
    columns = {"x": [["a", "b"]] * 4, "n": pa.array([1, None, 3, 4]).dictionary_encode()}
    path = saved(tmp_path, encoded(pa.table(columns), "stream", 2), ".arrow")
    script = """if True:
        import pathlib, sys
        from aloader import Arrow, DataError
        data = pathlib.Path(sys.argv[1]).read_bytes()
        for at in range(0, len(data), 4):
            path = pathlib.Path(f"{sys.argv[1]}-{at}.arrow")
            path.write_bytes(data[:at] + bytes([data[at] ^ 66]) + data[at + 1 :])
            try:
                print(len(list(Arrow(path))))
            except DataError:
                print("refused")
    """
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert set(output.split()) == {"4", "refused"}


@KINDS
@pytest.mark.parametrize("packing", ["zstd", "dictionary"])
def test_a_tiny_file_of_too_much_is_refused_before_it_is_decoded(write, monkeypatch, kind, packing):
    monkeypatch.setattr(reading, "MAX_GROUP_BYTES", 100_000)
    column = pa.array(["a" * 1000] * 200)
    if packing == "zstd":
        path = write(pa.table({"x": column}), kind, compression="zstd")
        monkeypatch.setattr(decoding, "open_reader", pytest.fail)
    else:
        path = write(pa.table({"x": column.dictionary_encode()}), kind)
    assert path.stat().st_size < 5000
    with pytest.raises(DataError, match="is over 100,000 bytes when decoded"):
        Arrow(path)[0]


def save_to_disk(folder, count, **state):
    names = [f"data-{n:05}-of-{count:05}.arrow" for n in range(count)]
    for number, name in enumerate(names):
        (folder / name).write_bytes(encoded(pa.table({"n": [number]})))
    state["_data_files"] = [{"filename": name} for name in names]
    (folder / "state.json").write_text(json.dumps(state))
    return [folder / name for name in names]


def test_a_saved_folder_gives_only_its_current_shards(tmp_path):
    old, new = save_to_disk(tmp_path, 3), save_to_disk(tmp_path, 2)
    (cached := tmp_path / "cache-0123456789abcdef.arrow").write_bytes(encoded(NUMBERED))
    assert Arrow(tmp_path).column("n").tolist() == [0, 1]
    assert [len(Arrow(source)) for source in (new[1], old, cached)] == [1, 3, 400]
    new[1].unlink()
    with pytest.raises(DataError, match=r"lists 'data-00001-of-00002\.arrow', which is missing"):
        Arrow(tmp_path)


def test_a_saved_folder_whose_rows_arent_known_is_refused(tmp_path):
    save_to_disk(tmp_path, 1, _indices_data_files=[{"filename": "indices.arrow"}])
    with pytest.raises(DataError, match="file of indices"):
        Arrow(tmp_path)
    (tmp_path / "state.json").write_text("{")
    with pytest.raises(DataError, match=r"state\.json' is damaged"):
        Arrow(tmp_path)


@pytest.mark.parametrize("suffix", [".arrow", ".json", ".txt"])
def test_workers_give_each_row_once_across_a_resume(tmp_path, small_groups, suffix):
    texts = NUMBERED["text"].to_pylist()
    data = {".json": json.dumps(NUMBERED.to_pylist()), ".txt": "\n".join(texts)}
    path = saved(tmp_path, data.get(suffix) or encoded(NUMBERED, rows=10), suffix)
    kind = {".arrow": Arrow, ".json": aloader.JsonLines, ".txt": aloader.TextLines}[suffix]
    with aloader.Loader(kind(path, window=2), 16, shuffle=True, seed=1, workers=0) as loader:
        whole, state = [], None
        for batch in loader:
            whole += batch["text"]
            state = loader.state_dict() if len(whole) == 160 else state
    with aloader.Loader(kind(path, window=2), 16, shuffle=True, seed=1, workers=2) as loader:
        loader.load_state_dict(state)
        assert [text for batch in loader for text in batch["text"]] == whole[160:]
    assert whole != texts and sorted(whole) == sorted(texts)
