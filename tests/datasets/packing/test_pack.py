"""What ``pack`` puts in its rows, from every kind of dataset, and what it refuses."""

import itertools
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

import aloader
from aloader import DataError, Dataset, Loader, StateError, cu_seqlens, mix, pack
from tests.datasets.formats.megatron import write_megatron
from tests.resuming import assert_resumes, plain


def numbered(lengths, first=1):
    """Documents in which no token comes twice."""
    ends = list(itertools.accumulate(lengths, initial=first))
    return [list(range(start, stop)) for start, stop in itertools.pairwise(ends)]


DOCUMENTS = numbered(np.random.default_rng(0).integers(0, 17, 90).tolist(), 200)


def as_dicts(documents):
    return [{"input_ids": ids} for ids in documents]


def stored(samples):
    return Dataset(samples, version=repr(samples)).prepare(key="tokens", workers=0)


def arrays_of(row):
    assert row.pop("use_cache", ()) == ()
    return plain(row)


def rows_of(dataset):
    singly = [arrays_of(row) for row in dataset]
    with Loader(dataset, 5, workers=0) as loader:
        batches = [arrays_of(batch) for batch in loader]
    assert [dict(zip(b, row)) for b in batches for row in zip(*b.values())] == singly  # noqa: B905
    return singly


def test_documents_run_on_across_rows():
    assert rows_of(pack([[1, 2, 3], [], [4, 5, 6, 7, 8, 9], [10]], 4, pad=77)) == [
        {
            "input_ids": [1, 2, 3, 4],
            "labels": [-100, 2, 3, -100],
            "position_ids": [0, 1, 2, 0],
            "segment_ids": [1, 1, 1, 2],
        },
        {
            "input_ids": [5, 6, 7, 8],
            "labels": [-100, 6, 7, 8],
            "position_ids": [0, 1, 2, 3],
            "segment_ids": [1, 1, 1, 1],
        },
        {
            "input_ids": [9, 10, 77, 77],
            "labels": [-100, -100, -100, -100],
            "position_ids": [0, 0, 0, 0],
            "segment_ids": [1, 2, 0, 0],
        },
    ]


@given(st.lists(st.integers(0, 12), max_size=40).filter(any), st.integers(1, 20), st.booleans())
def test_every_token_comes_once_with_its_position(lengths, length, whole):
    length, documents = max(length, max(lengths) * whole), numbered(lengths)
    owners = {token: n for n, ids in enumerate(documents) for token in ids}
    pieces = []
    for row in pack(documents, length, whole=whole):
        ids, labels, positions, segments = arrays_of(row).values()
        bounds = cu_seqlens(row).tolist()
        for number, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
            piece, size = ids[start:stop], stop - start
            found = labels[start:stop], positions[start:stop], segments[start:stop]
            if any(piece):
                assert found == ([-100, *piece[1:]], list(range(size)), [number] * size)
                assert len({owners[token] for token in piece}) == 1
                pieces.append(piece)
            else:
                assert found == ([-100] * size, [0] * size, [0] * size) and stop == length
    if whole:
        assert sorted(pieces) == [ids for ids in documents if ids]
    else:
        assert list(itertools.chain(*pieces)) == list(owners)


@pytest.mark.parametrize("keep", [list, stored])
def test_every_field_is_packed_alike(keep):
    samples = [
        {
            "labels": [-100, *ids[1:-1], -100][: len(ids)],
            "input_ids": np.array(ids, np.uint16),
            "weights": np.array(ids, np.float32) / 2,
            "mask": [True] * len(ids),
        }
        for ids in ([1, 2, 3], [4, 5], [6, 7, 8])
    ]
    rows = pack(keep(samples), 6, whole=True, pad={"input_ids": 9, "weights": 0.25})
    assert rows_of(rows)[1] == {
        "input_ids": [4, 5, 9, 9, 9, 9],
        "labels": [-100] * 6,
        "weights": [2, 2.5, 0.25, 0.25, 0.25, 0.25],
        "mask": [True, True, False, False, False, False],
        "position_ids": [0, 1, 0, 0, 0, 0],
        "segment_ids": [1, 1, 0, 0, 0, 0],
    }
    assert rows[0]["labels"].tolist() == [-100, 2, -100, -100, 7, -100]
    assert [field.dtype.name for field in [*rows[0].values()][:-1]] == (
        ["int64", "int64", "float32", "bool", "int64", "int64"]
    )


@pytest.mark.parametrize("keep", [list, stored])
def test_a_tokenizers_mask_is_left_out_and_its_padding_is_refused(keep):
    masks = [1, 1], [1, 1, 1], [1, 0]
    documents = Dataset(keep([{"attention_mask": m, "input_ids": [5] * len(m)} for m in masks]))
    masked, bare = pack(documents[:2], 4, pad=9), pack([[5] * 2, [5] * 3], 4, pad=9)
    assert rows_of(masked + bare) == rows_of(bare) * 2
    with pytest.raises(DataError, match="document 2: its 'attention_mask' has zeros"):
        pack(documents, 4)[1]


def test_fields_can_be_chosen_and_have_further_axes():
    samples = [{"url": "x", "top": np.full((n, 2), n), "labels": [n] * n} for n in (1, 2)]
    [row] = rows_of(pack(samples, 4, fields=["top", "labels"], pad={"labels": -1}))
    assert row["top"] == [[1, 1], [2, 2], [2, 2], [0, 0]] and row["labels"] == [-1, -1, 2, -1]
    assert list(pack(samples, 4, fields=["top"])[0]) == ["top", "position_ids", "segment_ids"]


def as_parquet(folder, documents, **options):
    pq.write_table(pa.table({"input_ids": documents}), folder / "a.parquet", 10)
    return aloader.open_dataset(folder / "a.parquet", **options)


def as_jsonl(folder, documents):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, as_dicts(documents))))
    return aloader.open_dataset(folder / "a.jsonl")


def as_megatron(folder, documents):
    write_megatron(folder / "a", documents[:40])
    write_megatron(folder / "b", documents[40:], "int32")
    return aloader.Megatron([folder / "a", folder / "b"])


SOURCES = {
    "prepared": lambda _, documents: stored(as_dicts(documents)),
    "prepared lists": lambda _, documents: stored(documents),
    "megatron": as_megatron,
    "parquet": as_parquet,
    "parquet with nulls": lambda folder, docs: as_parquet(folder, [ids or None for ids in docs]),
    "jsonl": as_jsonl,
    "mapped": lambda _, documents: Dataset(documents).map(np.array),
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_dataset_is_packed_through_its_views(tmp_path, source):
    def views(ds):
        train = ds.split([0.8, 0.2])[0]
        joined = train[5:30] + ds.select([7, 3, 3, 80]) + (ds[::-4] + train)[10:40]
        return ds, train, joined.split([0.5, 0.5], seed=1)[1]

    found = views(SOURCES[source](tmp_path, DOCUMENTS))
    for view, documents in zip(found, views(Dataset(DOCUMENTS)), strict=True):
        for whole in False, True:
            rows = pickle.loads(pickle.dumps(pack(view, 16, whole=whole)))
            assert rows_of(rows) == [*map(arrays_of, pack(list(documents), 16, whole=whole))]


def test_datasets_of_different_kinds_join_and_mix(tmp_path):
    parts = [SOURCES[name](tmp_path, DOCUMENTS) for name in ("megatron", "prepared", "parquet")]
    assert rows_of(pack(sum(parts), 16)) == [*map(arrays_of, pack(DOCUMENTS * 3, 16))]
    packs = [pack(part, 16, whole=True, pad=n) for n, part in enumerate(parts)]
    other = pack(DOCUMENTS, 16, whole=True, pad={"labels": -1})
    assert rows_of(packs[0] + other) == rows_of(packs[0]) + rows_of(other)
    assert rows_of(sum(packs)) == [row for each in packs for row in rows_of(each)]
    for sources in packs, [packs[0][:9], packs[1]]:
        assert len(rows_of(mix(sources, [1] * len(sources)))) == sum(map(len, sources))


def test_a_subclass_gives_its_own_documents(tmp_path):
    class Ended(aloader.Megatron):
        def __getitem__(self, index):
            return {"input_ids": [*super().__getitem__(index)["input_ids"], 9]}

    rows = pack(Ended(write_megatron(tmp_path / "a", [[1], [2, 3]])), 5)
    assert rows[0]["input_ids"].tolist() == [1, 9, 2, 3, 9]


def test_a_dataset_may_refill_its_array_and_draw_at_random():
    array = np.zeros(3, np.int64)

    def draw(_):
        array[:] = aloader.rng().integers(1, 1 << 40)
        return array

    rows = pack(Dataset(range(12)).map(draw), 6)
    with Loader(rows, 6, workers=0) as together, Loader(rows, 2, workers=0) as in_pairs:
        [batch], pairs = list(together), [pair["input_ids"] for pair in in_pairs]
    assert len(np.unique(batch["input_ids"])) == 12
    assert batch["input_ids"].tolist() == np.concatenate(pairs).tolist()


def test_a_mix_of_packs_has_its_weights_in_tokens():
    short, long = pack([[1] * 3] * 400, 12), pack([[2] * 60] * 20, 12)
    tokens = np.array([row["input_ids"] for row in mix([short, long], [0.7, 0.3])])
    assert (tokens == 1).mean() == pytest.approx(0.7)


def test_a_shuffled_mix_of_packs_resumes_on_other_ranks(tmp_path):
    def loader(size=4, length=16, **options):
        train, _ = stored(as_dicts(DOCUMENTS)).split([0.9, 0.1])
        rows = mix([pack(train, length), pack(books, length, whole=True)], [0.7, 0.3], length=48)
        return Loader(rows, size, shuffle=True, **{"workers": 0} | options)

    books = as_megatron(tmp_path, numbered([5, 9, 2] * 20, 5000))
    assert_resumes(loader, [[3], [12, 5]], epochs=2)
    with loader(workers=1) as one:
        unbroken = [batch["input_ids"].tolist() for batch in one]
    with loader(2, rank=0, world_size=2) as first, loader(2, rank=1, world_size=2) as second:
        halves = itertools.islice(zip(first, second, strict=True), 5)
        steps = [[row for half in step for row in half["input_ids"].tolist()] for step in halves]
        state = first.state_dict()
    with loader() as one:
        one.load_state_dict(state)
        assert steps + [batch["input_ids"].tolist() for batch in one] == unbroken
    with loader(length=17) as other, pytest.raises(StateError):
        other.load_state_dict(state)


@pytest.mark.parametrize("whole", [False, True])
def test_rows_are_shuffled_in_the_blocks_of_their_documents(tmp_path, monkeypatch, whole):
    documents, asked = as_parquet(tmp_path, numbered([4] * 100), window=2), []
    monkeypatch.setattr(type(documents), "read_ahead", lambda _, blocks: asked.extend(blocks))
    rows = pack(documents[20:], 8, whole=whole)
    assert (rows.blocks().ends.tolist(), rows.blocks().window) == (list(range(5, 41, 5)), 2)
    with Loader(rows, 10, shuffle=True, workers=0) as loader:
        groups = [set(((batch["input_ids"] - 1) // 40).flat) for batch in loader]
    assert [*map(len, groups)] == [2] * 4 and set(asked) == set(range(2, 10))


def test_rows_can_be_prepared_and_other_rows_are_prepared_again():
    documents = Dataset([[1, 2, 3]], version="1")
    for pad in 7, 8:
        rows = pack(documents, 4, pad=pad).prepare(key="rows", workers=0)
        assert rows[0]["input_ids"].tolist() == [1, 2, 3, pad]


def test_cu_seqlens_part_rows_documents_and_padding():
    segments = np.array([[1, 1, 2, 0, 0], [1, 1, 1, 1, 1], [1, 2, 2, 3, 0]])
    for batch in segments, {"segment_ids": segments}:
        assert cu_seqlens(batch).tolist() == [0, 2, 3, 5, 10, 11, 13, 14, 15]
        assert cu_seqlens(batch).dtype == np.int32
    with pytest.raises(ValueError, match="a row or a batch"):
        cu_seqlens(segments[None])


class Awaited:
    def __len__(self):
        return 1

    async def __getitem__(self, index):
        return [1]


BOTH = [{"input_ids": [1], "loss_mask": [1]}]


@pytest.mark.parametrize(
    ("samples", "options", "error", "cause"),
    [
        ([[1], [1] * 5, [1] * 6], {"whole": True}, ValueError, "document 1, of 5 .* 2 of the 3"),
        (BOTH, {"pad": 9}, ValueError, r"dict by field, such as pad=\{'input_ids': 9\}"),
        (BOTH, {"pad": {"ids": 9}}, ValueError, "pad has the field 'ids'"),
        (BOTH, {"pad": {"input_ids": 0.5}}, ValueError, "int64, so it can't be padded with 0.5"),
        (BOTH, {"pad": None}, TypeError, "pad must be a number"),
        (BOTH, {"fields": ["ids"]}, ValueError, "fields must be some of the samples'"),
        (BOTH, {"fields": "input_ids"}, TypeError, "fields must be a list"),
        (BOTH, {"length": 0}, ValueError, "length must be at least 1"),
        ([{"input_ids": [1], "id": 7}], {}, TypeError, r"'id'.* Pass fields=\['input_ids'\]"),
        ([{"input_ids": [1], "position_ids": [0]}], {}, TypeError, "pack makes itself"),
        ([{"text": "Hello"}], {}, TypeError, "is a str.*Tokenise the documents first"),
        ([([1], [1])], {}, TypeError, "dicts of lists of numbers, or such lists, not a tuple"),
        ([{"input_ids": [[1, 2]]}] * 2, {}, ValueError, r"batch of one, of shape \(1, 2\)"),
        ([{"attention_mask": [1]}], {}, ValueError, "no field to pack but"),
        ([], {}, ValueError, "no documents"),
        ([[], []], {}, ValueError, "all empty"),
        (mix([[[1]]], [1]), {}, TypeError, "pack can't be used on a mix"),
        (Awaited(), {}, TypeError, "prepare an async dataset first"),
    ],
)
def test_bad_arguments_are_refused_at_once(samples, options, error, cause):
    with pytest.raises(error, match=cause):
        pack(samples, **{"length": 4} | options)


@pytest.mark.parametrize("keep", [Dataset, stored])
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"input_ids": [1, 2], "mask": [1]}, "its 'mask' has 1 values, but it had 2 in its 'input"),
        ({"input_ids": [1], "mask": [0.5]}, "its 'mask' holds float64"),
        ({"input_ids": [1], "mask": ["a"]}, "its 'mask' is a list, not a list of numbers"),
        ({"input_ids": np.array([2**63], "u8"), "mask": [1]}, "its 'input_ids' holds uint64"),
        ({"input_ids": [1]}, r"it has the fields \['input_ids'\], but the first one"),
        ({"input_ids": [1], "mask": [1], "labels": [1]}, "it has the fields"),
    ],
)
def test_a_document_that_does_not_fit_the_first_is_named(keep, second, cause):
    rows = pack(keep([{"input_ids": [1], "mask": [1]}]) + keep([second]), 4)
    with pytest.raises(DataError, match=f"can't pack document 1: {cause}"):
        rows[0]


def test_a_document_whose_length_has_changed_is_named():
    rows = pack(documents := [[1], [2, 3]], 4)
    documents[1].append(4)
    with pytest.raises(DataError, match="document 1: the sample has 3 values, but it had 2 when"):
        rows[0]
