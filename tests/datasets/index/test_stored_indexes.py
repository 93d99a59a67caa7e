"""What each format's index holds. ``test_index.py`` pins the file around it, with a tar.

A saved index is read by other machines and later versions. So a change here needs a new version in
the scanner, which gives the saved index another name.
"""

import json
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

import aloader
from tests.datasets.formats.megatron import write_megatron


def header(descr, shape, fortran=False):
    return f"{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}}}"


def npy(text, size):
    """Not by NumPy, whose padding depends on its version. The data is at offset 128."""
    return b"\x93NUMPY\x01\x00\x76\x00" + f"{text:117}\n".encode() + bytes(range(size))


def stored(path, **options):
    """The saved index's name, and what a machine with an empty cache takes from it."""
    [name] = aloader.open_dataset(path, **options)._save_index()
    index = aloader.open_dataset(path, cache_dir=path.parent / ".other", **options)._index
    assert index.borrowed
    arrays = {key: items.tolist() for key, items in index.arrays.items() if key != "checks"}
    return name[len(str(path.parent)) + 1 :], *json.loads(json.dumps(index.summaries[0])), arrays


def test_an_array(tmp_path):
    (path := tmp_path / "a.npy").write_bytes(npy(text := header("<i2", (3, 2), True), 12))
    facts = {"fields": [[None, text, 128, None]]}
    assert stored(path) == ("_index-arrays-fd6d27e7.aloader", 3, 12, facts, {})


def test_an_archive_of_arrays(tmp_path):
    x, y = header("|u1", (2, 3)), header(">f4", (2,))
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", npy(x, 6))
        archive.writestr("y.npy", npy(y, 8), zipfile.ZIP_DEFLATED)
    facts = {"fields": [["y", y, 128, "y.npy"], ["x", x, 163, None]]}
    assert stored(path, columns=["y", "x"]) == ("_index-arrays-b618a754.aloader", 2, 14, facts, {})


@pytest.mark.parametrize(
    ("suffix", "dtype", "name", "offset"),
    [
        (".bin", "<u2", "_index-tokens-3cd88e37.aloader", 0),
        (".npy", None, "_index-tokens-9d07289c.aloader", 128),
    ],
)
def test_tokens(tmp_path, suffix, dtype, name, offset):
    (path := tmp_path / f"a{suffix}").write_bytes(npy(header("<u2", (7,)), 14)[128 - offset :])
    facts = {"fields": [[None, header("<u2", (2, 3)), offset, None]], "step": 6}
    assert stored(path, length=3, dtype=dtype) == (name, 2, 14, facts, {})


def test_megatron(tmp_path):
    """Its index is only ever in the cache."""
    dataset = aloader.Megatron(write_megatron(tmp_path / "a", [[1], [2, 3], [4]], marks=[0, 2, 3]))
    assert dataset._scanner.key() == '["megatron", 1, {}]'
    assert dataset._index.summaries == [(2, 8, {"dtype": "<u2"})]
    assert dataset._index.arrays["bounds"].tolist() == [0, 3, 4]


def test_json_lines(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"a":1}\r\n\n{"a":2,"b":3}')
    facts = {"encoding": "utf-8", "keys": ["a", "b"], "always": ["a"], "alike": False}
    facts["wraps"] = False
    facts["numbers"] = {"a": ["int64", False, 1, 2, 0], "b": ["int64", False, 3, 3, 0]}
    assert stored(path) == (
        "_index-jsonl-8db160ea.aloader",
        2,
        23,
        facts,
        {"offsets": [0, 10], "lengths": [9, 13], "bad_lines": [], "causes": []},
    )


def test_csv(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"x;y\n1,5;\xe9\n\n2;a\n")
    number, text = {"int": [1, 4, "2"]}, {"text": [2, 2, "é"]}
    kinds = [
        {".": number | {"text": [1, 2, "1,5"]}, ",": number | {"fraction": [1, 2, "1,5"]}},
        {".": text, ",": text},
    ]
    facts = {"encoding": "cp1252", "dialect": [";", True, False], "line": 1, "names": ["x", "y"]}
    arrays = {"offsets": [4, 11], "lengths": [6, 4]}
    facts |= {"kinds": kinds, "lists": [True, False]}
    found = stored(path, encoding="cp1252", decimal=",")
    assert found == ("_index-csv-33b3b6c8.aloader", 2, 15, facts, arrays)


def test_json_lines_with_one_left_out(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"{}\n7\n")
    with pytest.warns(match="left out"):
        *_, arrays = stored(path, on_bad_line="skip")
    assert arrays["bad_lines"] == [2]
    assert bytes(arrays["causes"]) == b"it holds '7', and each line must hold an object\n"


def test_plain_text(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfa\r\n\nbc")
    arrays = {"offsets": [3, 7], "lengths": [3, 2]}
    found = stored(path, format="text")
    assert found == ("_index-text-fd31b9ec.aloader", 2, 9, {"encoding": "utf-8"}, arrays)


def test_arrow(tmp_path):
    batch, path = pa.record_batch({"n": [1, None, 3]}), tmp_path / "a.arrow"
    with pa.ipc.new_stream(path, batch.schema) as writer:
        writer.write_batch(batch)
        writer.write_batch(batch)
    start, size = len(batch.schema.serialize()), path.stat().st_size
    facts = {"columns": [["n", "numbers"]], "numbers": {"n": ["int64", True, 0, 0, 0]}}
    facts |= {"features": {}, "stream": True}
    arrays = {"ends": [6], "groups": [start, size - 8, 64, 0, 2], "shared": [0, start, 0]}
    assert stored(path) == ("_index-arrow-42a89e59.aloader", 6, size, facts, arrays)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_table_with_a_saved_index_of_an_older_scanner_is_scanned_again(
    tmp_path, monkeypatch, suffix
):
    frame, path = pd.DataFrame({"x": [1.5, None], "y": [1, 2]}), tmp_path / f"a{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    scanner = type(aloader.open_dataset(path)._scanner)
    with monkeypatch.context() as older:
        older.setattr(scanner, "version", scanner.version - 1)
        aloader.open_dataset(path)._save_index()
    dataset = aloader.open_dataset(tmp_path, cache_dir=tmp_path / ".other")
    assert not dataset._index.borrowed
    assert repr(list(dataset)) == "[{'x': 1.5, 'y': 1}, {'x': nan, 'y': 2}]"
