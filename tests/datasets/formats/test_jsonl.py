import gzip
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import aloader
from aloader.datasets.formats.jsonl import scan
from aloader.datasets.formats.jsonl.dataset import JsonLines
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
        as_stored = JsonLines(path, nulls={key: None for _, row, _ in lines for key in row})
        assert exactly(as_stored) == exactly(row for _, row, _ in lines)


def test_files_saved_in_different_ways_make_one_dataset(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(TEXT.encode("utf-16")))
    (tmp_path / "b.ndjson.zst").write_bytes(zstd.compress(TEXT.encode()))
    (tmp_path / "c.jsonl").write_bytes(b"\n")
    (tmp_path / "d.JSONL").write_bytes(TEXT.encode("cp1252"))
    (tmp_path / "e.jsonl").write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert list(JsonLines(tmp_path)) == ROWS * 5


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
    monkeypatch.setattr(scan, "_MAX_KEYS", 3)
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
        ('[{"a": 1}, {"a": 2}]', "one JSON document"),
        ('[\n{"a": 1}\n]', "one JSON document"),
        ('{\n  "a": 1\n}', "one JSON document"),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1: lists and objects are nested more"),
        ("", "no samples"),
    ],
    ids=lambda value: value[:20].strip("\0"),
)
def test_a_damaged_file_is_refused_with_its_name_and_line(tmp_path, text, message):
    path = saved(tmp_path, text, ".jsonl")
    with pytest.raises(DataError, match=re.escape(message)) as caught:
        JsonLines(path)
    assert path.name in str(caught.value)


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
