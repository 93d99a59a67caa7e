"""Reading a batch of rows at once gives what reading them singly does."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, strategies as st

import aloader
from aloader.datasets.formats import json_values
from aloader.datasets.formats.columnar import row_groups
from aloader.datasets.protocol import Out
from tests.batch.test_collation import described

ROWS = [{"n": n, "text": "café " * n or None, "list": [n] * (n % 3), "x": n / 7} for n in range(90)]


def write(folder, format, encoding="utf-8-sig"):
    for name, (start, stop) in enumerate([(0, 25), (25, 25), (25, 90)]):
        path = folder / f"part={name}" / f"rows.{format}"
        path.parent.mkdir()
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist(ROWS)[start:stop], path, 20)
        else:
            lines = (json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS[start:stop])
            path.write_text("".join(lines) or "\n", encoding)
    return folder


@pytest.mark.parametrize(
    ("format", "encoding", "columns"),
    [
        ("jsonl", "utf-8-sig", None),
        ("jsonl", "utf-16", ["text", "n"]),
        ("jsonl", "cp1252", None),
        ("parquet", None, None),
        ("parquet", None, ["text", "part", "n"]),
        ("parquet", None, ["part"]),
    ],
)
def test_a_batch_equals_its_rows(tmp_path, monkeypatch, format, encoding, columns):
    monkeypatch.setattr(row_groups, "_RUN_BYTES", 300)  # Several runs in each row group.
    options = {"encoding": encoding} if encoding else {}
    dataset = aloader.open_dataset(write(tmp_path, format, encoding), columns=columns, **options)
    random, pad = np.random.default_rng(0), aloader.pad_collate(lengths=True)
    for size in [16, 17, 200] * 3:
        indices = random.integers(0, 90, size).tolist()
        singly = [dataset[i] for i in indices]
        together = dataset.read_batch(np.array(indices), Out(range(size)))
        assert described(pad(together)) == described(pad(singly))
        assert described(list(together)) == described(singly)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_loader_still_gives_samples_to_the_users_code_and_names_bad_ones(tmp_path, format):
    def only(dataset, **options):
        with aloader.Loader(dataset, 90, workers=0, **options) as loader:
            return next(iter(loader))

    dataset = aloader.open_dataset(write(tmp_path, format), columns=["n", "list"])

    class Negated(type(dataset)):
        def __getitem__(self, index):
            return -super().__getitem__(index)["n"]

    assert only(dataset, transform=lambda row: row["n"]).tolist() == list(range(90))
    assert only(dataset, collate=lambda rows: rows.pop()) == {"n": 89, "list": [89, 89]}
    assert only(Negated(tmp_path)).tolist() == list(range(0, -90, -1))
    assert only(dataset, sampler=range(-90, 0), collate=list) == list(dataset)
    with pytest.raises(aloader.CollateError, match=r"sample\['list'\]: sample 0 .* sample 1 "):
        only(dataset)
    with pytest.raises(IndexError) as raised:
        only(dataset, sampler=range(1, 91))
    assert raised.value.sample_index == 90


NUMBERS = st.from_regex(
    r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?", fullmatch=True
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@given(NUMBERS | VALUES.map(json.dumps))
@example('{"a": 1, "b": [NaN, 1e999, "\\ud800"], "a": -0}')
def test_the_quick_parser_gives_what_the_standard_one_does(text):
    assert json_values._msgspec() is not None
    assert repr(json_values.parse_quickly(text.encode())) == repr(json.loads(text))


async def _same(sample):
    return sample


@pytest.mark.parametrize("transform", [None, _same], ids=["serial", "concurrent"])
async def test_async_for_reads_whole_batches_with_any_executor(tmp_path, workers, transform):
    class Together(aloader.JsonLines):
        def read_batch(self, indices, out):
            return [{"n": n, "together": True} for n in indices.tolist()]

    dataset = Together(write(tmp_path, "jsonl"))
    async with aloader.Loader(dataset, 30, workers=workers, transform=transform) as loader:
        batches = [batch async for batch in loader]
    assert [n for batch in batches for n in batch["n"]] == list(range(90))
    assert all(batch["together"].all() for batch in batches)
