"""A Delta table gives the rows of its latest version, or a refusal."""

import sys

import deltalake
import pyarrow as pa
import pytest

from aloader import DataError, Parquet, open_dataset
from tests.datasets.folders.trees import zipped

ROWS = [
    {"x": 1, "day": "a b"},
    {"x": 3, "day": "a b"},
    {"x": 4, "day": "c/d"},
    {"x": 5, "day": "c/d"},
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """With a deleted row, a checkpoint, a later commit, and a feed of its changes."""
    folder = tmp_path_factory.mktemp("delta") / "table"
    first = pa.Table.from_pylist([*ROWS[:3], {"x": 2, "day": "a b"}])
    feed = {"delta.enableChangeDataFeed": "true"}
    deltalake.write_deltalake(folder, first, partition_by="day", configuration=feed)
    deltalake.DeltaTable(folder).delete("x = 2")
    deltalake.DeltaTable(folder).create_checkpoint()
    deltalake.write_deltalake(folder, pa.Table.from_pylist(ROWS[3:]), mode="append")
    return folder


def rows(dataset):
    return sorted(dataset, key=lambda row: row["x"])


def test_deleted_rows_stay_deleted(table, tmp_path):
    files = {p.relative_to(table.parent).as_posix(): p.read_bytes() for p in table.rglob("*.*")}
    archive = zipped(tmp_path / "a.zip", files)
    for source in (table, table.parent, table / "day=*/*.parquet", table / "**", archive):
        assert rows(open_dataset(source)) == ROWS, source
    assert rows(Parquet(table)) == rows(open_dataset(table, format="parquet")) == ROWS
    assert rows(open_dataset(next(table.glob("day=a*")))) == ROWS[:2]


def test_a_table_in_a_bucket(table, bucket):
    bucket.upload(table, "t/")
    for source in ("t", "t/day=*/*.parquet"):
        assert rows(open_dataset(f"{bucket.url}/{source}", storage_options=bucket.options)) == ROWS


def test_a_table_that_its_files_alone_do_not_give_is_refused(table, tmp_path):
    vectors = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(tmp_path, pa.table({"x": [1]}), configuration=vectors)
    with pytest.raises(DataError, match="uses deletionVectors"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path, skip="_delta_log")) == 1


def test_a_missing_file_a_damaged_log_or_no_library_is_refused(table, tmp_path, monkeypatch):
    for x in (1, 2):
        deltalake.write_deltalake(tmp_path, pa.table({"x": [x]}), mode="append")
    next(tmp_path.glob("*.parquet")).unlink()
    with pytest.raises(DataError, match=r"lists '.*parquet', which is missing"):
        open_dataset(tmp_path)
    next(tmp_path.glob("_delta_log/*0.json")).write_text("{")
    with pytest.raises(DataError, match="can't read the log of the Delta table"):
        open_dataset(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ModuleNotFoundError, match="pip install deltalake"):
        open_dataset(table)
