"""The rules of collation, and that the fast path follows them."""

import collections
import dataclasses
import enum
import itertools
import pathlib
import pickle
import types

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image

from aloader import CollateError, collate, pad_collate
from aloader.batch import layout
from aloader.batch.collation import Collator
from aloader.batch.staging import BatchBuilder
from tests.optional import torch, with_torch

Pair = collections.namedtuple("Pair", "left right")
Level = enum.IntEnum("Level", "LOW HIGH")


def described(value):
    """Something that compares equal only for the same structure, types, dtypes and values."""
    if isinstance(value, np.ndarray) or (torch and torch.is_tensor(value)):
        return type(value), str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return type(value), {key: described(child) for key, child in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value), [described(child) for child in value]
    return value


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([True, False], "bool"),
        ([True, 2], "int64"),
        ([True, 2, 0.5], "float64"),
        ([Level.LOW, 5], "int64"),
        ([np.float32(1), np.float32(2)], "float32"),
        ([np.float32(1), 0.1], "float64"),
        ([np.uint8(200), np.int8(-1)], "int16"),
        ([np.uint8(200), np.int8(-1), np.float16(1)], "float16"),
        ([np.array(["a"]), np.array(["long"])], "<U4"),
        ([np.ones(2, ">i2"), np.ones(2, ">i2")], ">i2"),
        ([np.ones(3000, "i2"), np.full(3000, 0.5, "f4")], "float32"),
        ([[1, 2], [0.5, 3]], "float64"),
        ([[1, 2], np.array([3, 4], "i1")], "int64"),
        ([[np.float32(1)], [np.float32(2)]], "float32"),
        ([[], []], "int64"),
    ],
    ids=str,
)
def test_numbers_and_arrays_promote_whichever_comes_first(samples, dtype):
    for order in itertools.permutations(samples):
        assert described(collate(order)) == described(np.array(order, dtype))


@pytest.mark.parametrize(
    "samples",
    [
        ["a", "b"],
        [b"a", b""],
        ["a", np.str_("b")],
        ["a", pathlib.Path("c")],
        [["a"], [], ["b", "c"]],
        [1, None],
        [{"a": 1}, None],
        [{1}, {2}],
    ],
    ids=str,
)
def test_text_objects_and_fields_with_none_become_lists(samples):
    for order in itertools.permutations(samples):
        assert collate(order) == list(order)


def test_containers_keep_their_types():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Record:
        size: int

        def __post_init__(self):
            assert isinstance(self.size, int)

    class Wrapper(collections.abc.Mapping):
        def __init__(self, *, items):
            self.inner = items

        def __getitem__(self, key):
            return self.inner[key]

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    def sample(n):
        return {
            "pair": Pair(n, [np.array(n), "a"]),
            "tuple": (n, [np.array([n]), [n, n]]),
            "record": Record(n),
            "ordered": collections.OrderedDict(a=n),
            "default": collections.defaultdict(list, a=n),
            "user": collections.UserDict(a=n),
            "proxy": types.MappingProxyType({"a": n}),
            "wrapper": Wrapper(items={"a": n}),
        }

    samples = [sample(1), sample(2)]
    batch = collate(samples)
    both = np.array([1, 2])
    assert described(batch["pair"]) == described(Pair(both, [both, ["a", "a"]]))
    assert described(batch["tuple"]) == described((both, [both[:, None], np.stack([both] * 2, 1)]))
    assert type(batch["record"]) is Record and batch["record"].size.tolist() == [1, 2]
    for key in "ordered", "default", "user", "proxy", "wrapper":
        assert type(batch[key]) is (dict if key == "wrapper" else type(samples[0][key]))
        assert batch[key]["a"].tolist() == [1, 2] and samples[0][key]["a"] == 1


PLACES = pytest.mark.parametrize(
    ("put", "key"),
    [(lambda x: {"x": x}, "x"), (lambda x: ("a", x), 1), (lambda x: ["a", x], 1)],
    ids=["mapping", "tuple", "record"],
)


@PLACES
@pytest.mark.parametrize(
    "values",
    [
        [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        [[(0, 3), (4, 7), (8, 9)], [[0, 1], [2, 5], [6, 7.5]]],
        [[[[True]], [[False]]]] * 3,
        [[[1, 2]], np.array([[3, 4]])],
    ],
    ids=str,
)
def test_nested_numbers_are_an_array_with_the_sample_first(put, key, values):
    assert described(collate(list(map(put, values)))[key]) == described(np.array(values))


@PLACES
@pytest.mark.parametrize(
    "values",
    [
        [[{"role": "user"}, {"role": "bot"}], [{"role": "user"}], []],
        [[{"n": 1}, {"n": 2}], [{"n": 3}, {"n": 4}]],
        [[["a", "b"], ["c", "d"]], [["e", "f"], ["g", "h"]]],
        [[1, None], [2, 3]],
        [[1, "a"], [2, "b"]],
        [[1, [2]], [3, [4]]],
        [[[1], [2, 3]], [[4], [5, 6]]],
        [[[np.ones(1)], [np.ones(1)]], [[np.zeros(1)], [np.zeros(1)]]],
    ],
    ids=str,
)
def test_any_other_list_in_a_sample_stays_one_entry(put, key, values):
    assert described(collate(list(map(put, values)))[key]) == described(values)


def test_a_sample_that_is_a_list_is_a_record_unless_it_holds_only_dicts():
    ids, labels = collate([[[1, 2], [3]], [[4, 5], [6]]])
    assert (ids.tolist(), labels.tolist()) == ([[1, 2], [4, 5]], [[3], [6]])
    fields, names = collate([[{"n": 1}, "a"], [{"n": 2}, "b"]])
    assert (fields["n"].tolist(), names) == ([1, 2], ["a", "b"])
    chats = [[{"n": 1}, {"n": 2}], [{"n": 3}]]
    assert collate(chats) == chats


@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), min_size=1))
def test_nested_numbers_are_padded_on_every_axis(values):
    values = [*values, [[1]]]
    rows, columns = max(map(len, values)), max(len(row) for value in values for row in value)
    expected = [
        [row + [-1] * (columns - len(row)) for row in value + [[]] * (rows - len(value))]
        for value in values
    ]
    for last in [[1]], np.array([[1]]):
        batch = pad_collate(-1, lengths=True)([{"x": x} for x in [*values[:-1], last]])["x"]
        assert described(batch.values) == described(np.array(expected))
        assert batch.lengths.tolist() == list(map(len, values))


def test_an_integer_that_a_float_would_change_is_refused():
    for samples in [0.5, 2**53 + 1], [[0.5], [2**53 + 1]], [[0.5, 1], [0.5, 2**53 + 1]]:
        with pytest.raises(CollateError, match=f"sample 1 has the integer {2**53 + 1}"):
            collate(samples)
    assert collate([2**60, float("inf"), 1e300]).tolist() == [2**60, float("inf"), 1e300]


def test_images_and_masks():
    images = [Image.new("RGB", (3, 2), (n, 0, 0)) for n in (1, 2)]
    assert collate(images).shape == (2, 2, 3, 3) and collate(images)[1, 0, 0, 0] == 2
    assert collate([np.ma.array([1, 2], mask=[0, 1]), np.array([3, 4])]).tolist() == [
        [1, None],
        [3, 4],
    ]


@pytest.mark.torch
def test_tensors():
    for size in 2, 5000:
        for dtypes in [(torch.bfloat16,) * 2, (torch.int8, torch.float16), (torch.bool,) * 2]:
            rows = [torch.ones(size, dtype=dtype) for dtype in dtypes]
            assert described(collate(rows)) == described(torch.stack(rows))
        assert collate([torch.ones(size, requires_grad=True)] * 2).requires_grad


@pytest.mark.parametrize(
    ("a", "b", "first", "second"),
    [
        (np.ones(2), np.ones(3), "shape (2,)", "shape (3,)"),
        (np.ones((3000, 1)), np.ones((3000, 2)), "shape (3000, 1)", "shape (3000, 2)"),
        (np.ones(1), 1.0, "shape (1,)", "shape ()"),
        (np.ones((1, 1)), np.ones(1), "shape (1, 1)", "shape (1,)"),
        ([1], [], "shape (1,)", "shape (0,)"),
        (np.int64(1), np.uint64(1), "dtype int64", "dtype uint64"),
        (np.array(["a"]), np.ones(1), "dtype <U1", "dtype float64"),
        ("a", 1, "type str", "type int"),
        ((1, "a"), [1, "a"], "type tuple", "type list"),
        ((np.ones(1),), [np.ones(1)], "type tuple", "type list"),
        ([[1, 2]], [[1, 2], [3, 4]], "shape (1, 2)", "shape (2, 2)"),
        ((1, 2), (1,), "2 items", "1 items"),
        ({"a": 1}, {"b": 1}, "keys ['a']", "keys ['b']"),
        ({"a": 1}, {"a": 1, "b": 1}, "keys ['a']", "keys ['a', 'b']"),
        ({"a": 1}, collections.defaultdict(int, b=1), "keys ['a']", "keys ['b']"),
    ],
)
def test_a_misfit_names_the_field_and_both_samples(a, b, first, second):
    for x, y, x_has, y_has in (a, b, first, second), (b, a, second, first):
        with pytest.raises(CollateError) as caught:
            collate([{"in": Pair(0, x)}, {"in": Pair(0, y)}])
        assert f"sample['in'].right: sample 0 has {x_has}, but sample 1 has {y_has}" in str(
            caught.value
        )


@pytest.mark.torch
def test_a_misfit_among_tensors_is_named_too():
    check = test_a_misfit_names_the_field_and_both_samples
    check(torch.ones(2), torch.ones(3), "shape (2,)", "shape (3,)")
    check(torch.ones(1), np.ones(1), "type Tensor", "type ndarray")


@pytest.mark.parametrize("samples", [[], [1, 2**63], [[1], [-(2**63) - 1]], [2**63, np.int8(1)]])
def test_nothing_and_huge_integers_are_refused(samples):
    with pytest.raises(CollateError):
        collate(samples)


def test_padding():
    batch = pad_collate(-1)([{"x": [1, 2], "y": np.ones((1, 2))}, {"x": [], "y": np.ones((2, 1))}])
    assert described(batch["x"]) == described(np.array([[1, 2], [-1, -1]]))
    assert batch["y"].tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert pad_collate()([np.array(["a"]), np.array(["b", "c"])]).tolist() == [
        ["a", ""],
        ["b", "c"],
    ]


@pytest.mark.torch
def test_padding_tensors():
    rows = [torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]
    assert pad_collate(0.5)(rows).tolist() == [[1, 0.5], [1, 1]]


@pytest.mark.torch
def test_lengths_are_given_whether_or_not_a_batch_is_ragged():
    for second in [3], [3, 4]:
        batch = pad_collate(lengths=True)([([1, 2], torch.ones(3), 7), (second, torch.ones(1), 8)])
        assert batch[0].lengths.tolist() == [2, len(second)] and batch[0].values.shape == (2, 2)
        assert described(batch[1].lengths) == described(torch.tensor([3, 1]))
        assert batch[2].tolist() == [7, 8]


@pytest.mark.parametrize("value", [-100, 0.5, float("nan"), "x"])
@pytest.mark.parametrize(
    "ones", [np.ones, with_torch(lambda n, _: torch.ones(n, dtype=torch.uint8))]
)
def test_padding_that_the_dtype_would_change_is_refused(value, ones):
    with pytest.raises(CollateError, match="padding value"):
        pad_collate(value)([ones(1, "u1"), ones(2, "u1")])


@st.composite
def leaves(draw):
    size = draw(st.sampled_from([5000] * 6 + [5001, 3]))
    array = (np.arange(size) + draw(st.integers(0, 99))).astype(draw(st.sampled_from("ffffffd")))
    tensor = torch.from_numpy(array) if torch else array
    return draw(st.sampled_from([array] * 8 + [array[::-1], tensor, None, 1]))


@given(
    st.lists(st.tuples(leaves(), leaves()), min_size=1, max_size=4),
    st.sampled_from([0, 30_000, 90_000, 10**6]),
    st.booleans(),
    st.sampled_from(
        [
            lambda a, b: {"a": a, "more": (b, "text")},
            lambda a, b: {"a": a, "b": b},
            lambda a, b: (a, b),
        ]
    ),
    st.randoms(use_true_random=False),
)
def test_building_in_a_buffer_equals_plain_collation(pairs, size, can_grow, form, chance):
    samples = [form(a, b) for a, b in pairs]

    def build():
        buffer = np.full(size, 0xAB, np.uint8) if size else None
        arena = layout.Arena(buffer, lambda n: np.full(n, 0xCD, np.uint8) if can_grow else None)
        builder = BatchBuilder(len(samples), Collator(), arena)
        for place in chance.sample(range(len(samples)), len(samples)):
            builder.add(place, samples[place])
        tree = layout.pack(builder.collate(builder.samples, None), {}, arena)
        return layout.unpack(tree, [], arena.buffer, arena.used, lambda: arena.buffer)

    def result(make):
        try:
            return described(make())
        except CollateError as error:
            return str(error)

    assert result(build) == result(lambda: collate(samples))


SMALL = [np.ones(3), np.zeros(3), np.ones(2), np.ones(3, "f4"), np.array(1), np.ones(700)]
SMALL += [1, 0.5, 2**70, None, "a", np.int8(1), [1], {"c": 1}, (), np.array(["a"])]
if torch:
    SMALL += [torch.ones(3), torch.zeros(3), torch.tensor(1), torch.ones(3).bfloat16()]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(SMALL), min_size=2, max_size=2),
    st.lists(st.none() | st.none() | st.sampled_from(SMALL), min_size=3, max_size=4),
    st.sampled_from([lambda a, b: a, lambda a, b: (a, b), lambda a, b: {"a": {0: a}, "b": (b,)}]),
    st.randoms(use_true_random=False),
)
def test_small_samples_in_columns_equal_plain_collation(usual, others, form, chance):
    samples = [form(usual[0] if other is None else other, usual[1]) for other in others]
    builder = BatchBuilder(len(samples), Collator(), layout.Arena())
    for place in chance.sample(range(len(samples)), len(samples)):
        builder.add(place, samples[place])

    def result(make):
        try:
            return described(make())
        except CollateError as error:
            return str(error)

    assert result(lambda: builder.collate(builder.samples, None)) == result(
        lambda: collate(samples)
    )


def test_large_samples_are_written_once_as_they_come():
    arena = layout.Arena(np.zeros(10**6, np.uint8))
    builder = BatchBuilder(2, Collator(), arena)
    builder.add(1, {"x": np.full(20_000, 7, np.uint8)})
    assert (arena.buffer[20_000:40_000] == 7).all()
    builder.add(0, {"x": np.ones(20_000, np.uint8)})
    layout.pack(builder.collate(builder.samples, None), {}, arena)
    assert arena.used == 40_000


@given(
    st.lists(st.sampled_from(["f4", "?", ">i2", "U1", "O", "M8[s]", "c8"]), max_size=5),
    st.lists(st.sampled_from([(), (0, 3), (250,), (3, 400), (200, 200)]), min_size=5, max_size=5),
    st.sampled_from([tuple, list, lambda fields: dict(zip("abcde", fields, strict=False)), None]),
    st.booleans(),
)
def test_a_flat_batch_arrives_as_it_would_in_a_pickle(dtypes, shapes, form, tensors):
    fields = [
        np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T
        for dtype, shape in zip(dtypes, shapes, strict=False)
    ]
    if torch and tensors:
        fields = [torch.from_numpy(each) if each.dtype == "f4" else each for each in fields]
    batch = form(fields) if form else next(iter(fields), None)
    arena = layout.Arena(None, lambda size: np.zeros(size, np.uint8))
    tree = pickle.loads(pickle.dumps(layout.pack(batch, {}, arena)))
    assert described(layout.unpack(tree, [], arena.buffer)) == described(batch)
    assert len(pickle.dumps(tree)) < 4096


@pytest.mark.parametrize("room", [0, 1 << 20])
@pytest.mark.parametrize(
    "items", [[], ["é\ud800", None, b"b", 1.5, True], (), ("a", 1), ["long" * 99] * 99, [(), (1,)]]
)
def test_plain_lists_beside_arrays_arrive_as_they_were_and_hold_no_slab(items, room):
    batch = {"items": items, "x": np.arange(500)}
    arena = layout.Arena(np.zeros(room, np.uint8))
    tree = layout.pack(batch, {}, arena)
    assert (type(tree) is list) == (room > 0 and items != [(), (1,)])
    found = layout.unpack(tree, [], arena.buffer, arena.used, lambda: pytest.fail("leased"))
    arena.buffer[:] = 0
    assert repr(found["items"]) == repr(items) and found["x"].tolist() == [*range(500)]


def test_the_arrays_of_an_unpickled_dataset_need_no_pickle_either():
    dtype = pickle.loads(pickle.dumps(np.dtype("i4")))
    assert type(layout.pack((np.zeros(3, dtype), np.arange(2)), {}, layout.Arena())) is list
