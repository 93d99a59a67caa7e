"""Batches held by column."""

import numpy as np

from aloader.datasets.columns import Columns, Ragged, joined
from aloader.datasets.protocol import Out


def ragged(rows, dtype="i4"):
    return Ragged.of([np.array(row, dtype) for row in rows], np.empty(0, dtype))


def test_ragged_rows_are_taken_as_a_copy_in_any_order():
    rows = Ragged(np.arange(9, dtype="u2"), np.array([2, 5, 5, 9]))
    taken = Ragged.of(rows.views(np.array([2, 1, 0, -1])), rows.values)
    assert [row.tolist() for row in taken] == [[5, 6, 7, 8], [], [2, 3, 4], [5, 6, 7, 8]]
    assert taken.values.dtype == "u2" and not np.shares_memory(taken.values, rows.values)
    assert len(Ragged.of([], rows.values)) == 0


def test_parts_fill_their_places_and_unlike_columns_become_lists():
    one = {"n": np.array([1, 2]), "ids": ragged([[1], [2, 2]]), "s": ["a", "b"], "x": np.ones(2)}
    other = {"x": np.zeros(1, int), "s": ["c"], "ids": ragged([[]]), "n": np.array([3])}
    places = [np.array([2, 0]), np.array([1])]
    whole = joined([Columns(one), Columns(other)], places, Out(range(3))).columns
    assert whole["n"].tolist() == [2, 3, 1] and whole["s"] == ["b", "c", "a"]
    assert whole["ids"].values.tolist() == [2, 2, 1] and whole["ids"].ends.tolist() == [0, 2, 2, 3]
    assert repr(whole["x"]) == "[1.0, 0, 1.0]"
    assert joined([Columns(one), Columns({"n": np.array([3])})], places, Out(range(3))) is None


def test_each_joined_sample_is_what_its_own_dataset_gives():
    parts = [Columns({"n": np.array([1])}), Columns({"n": np.array([2])}, iter)]
    whole = joined(parts, [np.array([1]), np.array([0])], Out(range(2)))
    assert whole.columns["n"].tolist() == [2, 1]
    assert [type(sample["n"]) for sample in whole] == [np.int64, int]
