"""The options of ``pad_collate``, for every form in which a field can come."""

import pickle

import numpy as np
import pytest

from aloader import CollateError, Columns, pad_collate
from aloader.datasets.columns import Ragged
from tests.batch.test_collation import Pair
from tests.optional import torch, with_torch
from tests.resuming import plain


def samples_of(convert):
    def make(**fields):
        rows = zip(*fields.values(), strict=True)
        return [dict(zip(fields, map(convert, row), strict=True)) for row in rows]

    return make


def in_columns(**fields):
    def column(rows):
        arrays = [*map(np.array, rows)]
        return np.stack(arrays) if len({*map(len, rows)}) == 1 else Ragged.of(arrays, arrays[0])

    return Columns({name: column(rows) for name, rows in fields.items()})


def lists_and_arrays(**fields):
    first, *others = samples_of(list)(**fields)
    return [{name: np.array(value) for name, value in first.items()}, *others]


SAMPLES = [
    samples_of(list),
    samples_of(np.array),
    with_torch(samples_of(lambda row: torch.tensor(row))),
    lists_and_arrays,
]
in_any_form = pytest.mark.parametrize("make", [*SAMPLES, in_columns])


@in_any_form
@pytest.mark.parametrize("value", [0, 50256])
def test_masks_and_labels_never_get_the_pad_token(make, value):
    expected = {
        "input_ids": value,
        "decoder_input_ids": value,
        "labels": -100,
        "chosen_labels": -100,
        "attention_mask": 0,
        "decoder_attention_mask": 0,
        "assistant_masks": 0,
        "token_type_ids": 0,
        "position_ids": 0,
        "special_tokens_mask": 1,
    }
    batch = pad_collate(value)(make(**{name: [[5], [5, 5]] for name in expected}))
    assert plain(batch) == {name: [[5, pad], [5, 5]] for name, pad in expected.items()}


@in_any_form
def test_each_field_may_have_its_own_value(make):
    names = "input_ids", "labels", "attention_mask", "other"
    samples = make(**{name: [[5], [5, 5]] for name in names})
    for value, expected in [
        ({"input_ids": 9}, [9, -100, 0, 0]),
        ({"labels": 0, "attention_mask": 2, "other": 3}, [0, 0, 2, 3]),
        (-1, [-1, -1, 0, -1]),
    ]:
        collate = pickle.loads(pickle.dumps(pad_collate(value)))
        assert [int(field[0, 1]) for field in collate(samples).values()] == expected


def test_fields_are_named_at_any_depth_and_by_place():
    samples = [
        ({"input_ids": ids, "labels": ids}, Pair(ids, (ids, ids)), ids) for ids in ([5], [5, 5])
    ]
    first, pair, last = pad_collate({"input_ids": 1, "right": 2, 2: 3})(samples)
    found = first["input_ids"], first["labels"], pair.left, *pair.right, last
    assert [field[0, 1] for field in found] == [1, -100, 0, 2, 2, 3]


@pytest.mark.parametrize(("value", "dtype"), [(19, np.uint8), (255, np.int64)])
def test_pictures_of_classes_keep_the_value(value, dtype):
    samples = [{"mask": np.ones((n, 1), int), "labels": np.ones((n, 1), dtype)} for n in (1, 2)]
    assert [field[0, 1, 0] for field in pad_collate(value)(samples).values()] == [value, value]


@in_any_form
@pytest.mark.parametrize("prefix", ["", "prompt_"])
def test_a_mask_stays_beside_its_tokens(make, prefix):
    ids, mask, rows = f"{prefix}input_ids", f"{prefix}attention_mask", [[1], [1, 1]]
    samples = make(**{ids: rows, mask: rows, "decoder_attention_mask": rows})
    batch = pad_collate(side={ids: "left"}, multiple_of={ids: 3})(samples)
    assert [field[0] for field in plain(batch).values()] == [[0, 0, 1], [0, 0, 1], [1, 0]]


@in_any_form
def test_the_side_of_labels_is_not_guessed(make):
    samples, left = make(input_ids=[[5], [5, 5]], labels=[[5], [5, 5]]), {"input_ids": "left"}
    with pytest.raises(CollateError, match="where to pad 'labels'"):
        pad_collate(side=left)(samples)
    assert plain(pad_collate(side=left | {"labels": "right"})(samples))["labels"][0] == [5, -100]
    assert pad_collate(side=left)([{"input_ids": [5], "labels": 1}])["labels"].tolist() == [1]


def test_labels_that_cannot_be_ignored_are_refused():
    samples = [{"labels": np.ones(n, np.uint16)} for n in (1, 2)]
    with pytest.raises(CollateError, match=r"\['labels'\].*uint16.*value -100"):
        pad_collate(50256)(samples)


@in_any_form
def test_a_misspelt_field_is_refused_but_labels_may_be_missing(make):
    samples = make(input_ids=[[5], [5, 5]])
    with pytest.raises(CollateError, match=r"field 'input_id', but .* only \['input_ids'\]"):
        pad_collate({"input_id": 9})(samples)
    assert pad_collate({"input_ids": 9, "labels": -100})(samples)["input_ids"][0, 1] == 9


@in_any_form
@pytest.mark.parametrize(
    ("options", "rows", "expected"),
    [
        ({"side": "left"}, [[1], [2, 3]], [[9, 1], [2, 3]]),
        ({"multiple_of": 3}, [[1], [2, 3]], [[1, 9, 9], [2, 3, 9]]),
        ({"multiple_of": 3}, [[1, 4], [2, 3]], [[1, 4, 9], [2, 3, 9]]),
        ({"multiple_of": 2}, [[1, 4], [2, 3]], [[1, 4], [2, 3]]),
        ({"multiple_of": 3, "side": "left"}, [[1, 4], [2, 3]], [[9, 1, 4], [9, 2, 3]]),
        ({"multiple_of": {"x": 3}, "side": {"x": "left"}}, [[1], [2]], [[9, 9, 1], [9, 9, 2]]),
    ],
)
def test_side_and_multiple(make, options, rows, expected):
    batch = pad_collate(9, lengths=True, **options)(make(x=rows))["x"]
    assert plain(batch) == [expected, [*map(len, rows)]]


@pytest.mark.parametrize("make", SAMPLES)
@pytest.mark.parametrize("axis", [-1, {"mel": 1}])
def test_the_axis_has_the_lengths_the_side_and_the_multiple(make, axis):
    samples = make(mel=[[[1], [2]], [[3, 4]]], ids=[[5], [6, 7]])
    batch = pad_collate(lengths=True, axis=axis, side="left", multiple_of=3)(samples)
    assert plain(batch["mel"]) == [[[[0, 0, 1], [0, 0, 2]], [[0, 3, 4], [0, 0, 0]]], [1, 2]]
    assert plain(batch["ids"]) == [[[0, 0, 5], [0, 6, 7]], [1, 2]]


@in_any_form
@pytest.mark.parametrize("rows", [[[1], [2]], [[1], [2, 3]]])
def test_an_axis_that_a_field_lacks_is_refused(make, rows):
    with pytest.raises(CollateError, match=r"\['x'\].*1 axis. So it has no axis=1"):
        pad_collate(lengths=True, axis=1)(make(x=rows))


def test_single_numbers_and_text_are_not_padded():
    samples = [{"n": n, "a": np.array(n), "text": "x"} for n in (1, 2)]
    batch = pad_collate(multiple_of=8, side="left", axis=-1)(samples)
    assert plain(batch) == {"n": [1, 2], "a": [1, 2], "text": ["x", "x"]}


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"side": "start"}, ValueError, "side must be 'left' or 'right'"),
        ({"multiple_of": 0}, ValueError, "multiple_of must be at least 1"),
        ({"axis": {"x": 0.5}}, TypeError, r"axis\['x'\] must be an integer"),
        ({"value": {"x": None}}, TypeError, r"value\['x'\] must be a number or text"),
        ({"value": [{"x": 1}]}, TypeError, "Call pad_collate to get the function"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, cause):
    with pytest.raises(error, match=cause):
        pad_collate(**options)
