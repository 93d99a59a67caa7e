import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import aloader
from aloader.datasets.formats.jsonl import keys
from aloader.datasets.formats.jsonl.dataset import JsonLines
from aloader.datasets.formats.text import lines as text_lines
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from tests.datasets.formats.tables import chunks_of, exactly, saved
from tests.datasets.formats.test_json_values import awkward_text, values
from tests.storage.support import zstd

ROWS = [{"id": n, "text": f"Zoë {n}", "tags": [n, n + 1]} for n in range(50)]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lines=st.lists(
        st.tuples(
            st.sampled_from(["", " ", "\n", "\r\n \t\r\n"]),
            st.dictionaries(awkward_text, values, max_size=3),
            st.sampled_from(["\n", "\r\n", "\r", " \n"]),
        ),
        min_size=1,
        max_size=5,
    ),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    escaped=st.booleans(),
    final_line_end=st.booleans(),
    size=st.integers(1, 40),
)
def test_rows_are_those_that_json_wrote(tmp_path, lines, encoding, escaped, final_line_end, size):
    text = "".join(a + json.dumps(row, ensure_ascii=escaped) + b for a, row, b in lines)
    path = saved(tmp_path, (text if final_line_end else text.rstrip()).encode(encoding), ".jsonl")
    with chunks_of(size):
        nulls = {key: None for _, row, _ in lines for key in row}
        as_stored = JsonLines(path, nulls=nulls, encoding=encoding)
        assert exactly(as_stored) == exactly(row for _, row, _ in lines)


def test_files_saved_in_different_ways_make_one_dataset(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(TEXT.encode()))
    (tmp_path / "b.ndjson.zst").write_bytes(zstd.compress(TEXT.encode()))
    (tmp_path / "c.jsonl").write_bytes(b"\n")
    (tmp_path / "d.JSON").write_bytes(TEXT.encode())
    (tmp_path / "f.json.gz").write_bytes(gzip.compress(json.dumps(ROWS, indent=1).encode()))
    (tmp_path / "e.jsonl").write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert list(JsonLines(tmp_path)) == ROWS * 6


def test_columns_are_chosen_in_order_and_absent_keys_are_none(tmp_path):
    path = saved(tmp_path, '{"a": 1, "c": 0}\n{"a": 2, "b": "x"}\n', ".jsonl")
    expected = [{"b": None, "a": 1}, {"b": "x", "a": 2}]
    assert exactly(JsonLines(path, columns=["b", "a"])) == exactly(expected)
    with pytest.raises(
        ValueError, match=r"'z', which isn't a column. The columns are 'a', 'c', 'b'"
    ):
        JsonLines(path, columns=["z"])


@pytest.mark.parametrize("columns", ["id", {"id"}, [], ["id", "id"], [0], 3])
def test_bad_columns_are_refused(tmp_path, columns):
    with pytest.raises((TypeError, ValueError), match="columns"):
        JsonLines(saved(tmp_path, TEXT, ".jsonl"), columns=columns)


def test_files_disagree_only_about_keys_that_one_always_has(tmp_path):
    plain = saved(tmp_path, '{"a": 1}\n', ".jsonl")
    sometimes = saved(tmp_path, '{"a": 2}\n{"a": 3, "b": 0}\n', ".jsonl")
    always = saved(tmp_path, '{"a": 4, "b": 0}\n', ".jsonl")
    assert len(JsonLines([plain, sometimes])) == 3
    with pytest.raises(DataError, match=f"{always.name}' has the column 'b', but .*{plain.name}"):
        JsonLines([plain, always])
    assert list(JsonLines([plain, always], columns=["a"])) == [{"a": 1}, {"a": 4}]


def test_keys_that_are_data_are_not_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_MAX_KEYS", 3)
    path = saved(tmp_path, "".join(f'{{"w{n}": 1}}\n' for n in range(9)), ".jsonl")
    dataset = JsonLines(path, columns=["w8"])
    assert dataset[-1] == {"w8": 1}
    assert "w0" not in repr(dataset._index.summaries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n\n  {"a": oops}\n', "line 3: invalid JSON (Expecting value at column 9"),
        ('{"a": 1}\n{"a": 1} {"a": 2}\n', "line 2: invalid JSON (Extra data"),
        ('{"a": 1}\n{"a": "cu', "cut short"),
        ('{"a": 1}\n\0\0\0\0', "line 2: invalid JSON"),
        ('{"a": 1}\n7\n', "line 2: it holds '7', and each line must hold an object"),
        ('[{"a": 1},\n2]', "line 2: it has '2]' where an object should be"),
        ('[{"a": 1},\r\n\r\n]', "line 3: invalid JSON (there is a comma before"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: invalid JSON (it has"),
        ('[{"a": 1}]\n[{"a": 2}]', "where the file's end should be"),
        ('[\n{"é": 1},\n{"a": oops}]', "line 3: invalid JSON (Expecting value at offset 19"),
        ('[{"a": 1},\n{"a": "cu', "cut short"),
        ('[{"a": 1}', "never closed"),
        ('[{},\n{"a": ' + "[" * 100 + "]" * 100 + "}]", "line 2: lists and objects are nested"),
        ("[]", "no samples"),
        ('{\n  "a": 1\n}', "one JSON document"),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1: lists and objects are nested more"),
        ("", "no samples"),
    ],
    ids=lambda value: value[:20].strip("\0"),
)
@pytest.mark.parametrize("size", [1, 1000])
def test_a_damaged_file_is_refused_with_its_name_and_line(tmp_path, text, message, size):
    path = saved(tmp_path, text, ".jsonl")
    with chunks_of(size), pytest.raises(DataError, match=re.escape(message)) as caught:
        JsonLines(path)
    assert path.name in str(caught.value)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    rows=st.lists(st.dictionaries(awkward_text, values, max_size=3), min_size=1, max_size=4),
    indent=st.sampled_from([None, 0, 2]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    escaped=st.booleans(),
    size=st.integers(1, 40),
)
def test_an_arrays_objects_are_those_that_json_wrote(
    tmp_path, rows, indent, encoding, escaped, size
):
    text = " \r\n" * size + json.dumps(rows, indent=indent, ensure_ascii=escaped) + "\n"
    path = saved(tmp_path, text.encode(encoding), ".json")
    with chunks_of(size):
        dataset = JsonLines(path, nulls={k: None for row in rows for k in row}, encoding=encoding)
    assert exactly(dataset) == exactly(rows)
    assert exactly(dataset.read_batch(np.arange(len(rows)), Out([]))) == exactly(rows)


@pytest.mark.parametrize("size", [1, 1000])
def test_an_array_with_a_bad_byte_names_its_line(tmp_path, size):
    path = saved(tmp_path, b'[{"a": "\xc3\xa9"},\n{"a": 1},\n{"a": "\xc3"}]', ".json")
    with chunks_of(size), pytest.raises(DataError, match=r"line 3: the bytes c3 at offset 31 "):
        JsonLines(path)


@pytest.mark.parametrize("size", [16, 10**6])
def test_the_limit_is_on_an_arrays_objects_and_not_on_its_line(tmp_path, monkeypatch, size):
    monkeypatch.setattr(text_lines, "MAX_ROW_BYTES", 100)
    with chunks_of(size):
        assert list(JsonLines(saved(tmp_path, json.dumps(ROWS), ".json"))) == ROWS
        with pytest.raises(DataError, match="line 2: the row is over 100 bytes"):
            JsonLines(saved(tmp_path, '[{},\n{"a": "' + "x" * 10**4 + '"}]', ".json"))


@pytest.mark.parametrize("whole", [{"version": 1, "data": ROWS}, {"a": {"0": 1}, "b": {"0": 2}}])
def test_a_document_on_one_line_is_not_taken_for_one_sample(tmp_path, whole):
    path = saved(tmp_path, json.dumps(whole), ".json")
    with pytest.raises(DataError, match=r"is one JSON object, .* columns="):
        JsonLines(path)
    assert list(JsonLines(path, columns=[*whole])) == [whole]
    assert list(JsonLines(saved(tmp_path, json.dumps(whole), ".jsonl"))) == [whole]


@pytest.mark.parametrize("size", [1, 1000])
def test_bad_lines_can_be_left_out_and_are_listed(tmp_path, size):
    data = b'oops\n{"a": 1}\n\n7\n{"a": "\xc3"}\n{"a": 2}\n{"b": ' + b"[" * 200 + b'\n{"a": 3'
    paths = [saved(tmp_path, '{"a": 0}', ".jsonl"), saved(tmp_path, data, ".jsonl")]
    with pytest.raises(DataError, match=r"line 2: .*on_bad_line='skip'"):
        JsonLines(saved(tmp_path, "{}\noops\n", ".jsonl"))
    for _ in range(2):  # The second time, from the stored index.
        with chunks_of(size), pytest.warns(match="5 bad lines were left out, first .*, line 1: "):
            dataset = JsonLines(paths, on_bad_line="skip")
        assert list(dataset) == [{"a": 0}, {"a": 1}, {"a": 2}]
        assert dataset.column("a").tolist() == [0, 1, 2]
        files, numbers, causes = zip(*dataset.bad_lines, strict=True)
        assert (files, numbers) == ((str(paths[1]),) * 5, (1, 4, 5, 7, 8))
        assert all(map(re.search, ["oops", "'7'", "bytes c3", "nested", "cut short"], causes))
    with pytest.raises(DataError, match="line"):
        JsonLines(paths)
    assert JsonLines(paths[0], on_bad_line="skip").bad_lines == []


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"data": [\n{"a": 1},\n{"a": 2}\n]}', "one JSON document"), ("a,b\n", "no samples.*line 1")],
)
def test_a_file_of_another_kind_is_not_skipped_line_by_line(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        JsonLines(saved(tmp_path, text, ".jsonl"), on_bad_line="skip")
    with pytest.raises(ValueError, match="on_bad_line must be"):
        JsonLines(tmp_path, on_bad_line=True)


def test_the_stored_index_keeps_its_meaning(tmp_path):
    index = JsonLines(saved(tmp_path, '\ufeff{"a":1}\r\n\n{"a":2,"b":3}', ".jsonl"))._index
    assert index.of(0, "offsets").tolist() == [3, 13]
    assert index.of(0, "lengths").tolist() == [9, 13]
    assert index.summaries[0][:2] == (2, 26)


def test_workers_give_each_row_once(tmp_path):
    dataset = JsonLines(saved(tmp_path, TEXT, ".jsonl"))
    with aloader.Loader(dataset, 8, shuffle=True, workers=2) as loader:
        pairs = [pair for batch in loader for pair in zip(batch["id"], batch["text"], strict=True)]
    assert sorted(pairs) == [(row["id"], row["text"]) for row in ROWS]
