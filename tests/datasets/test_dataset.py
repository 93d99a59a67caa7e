"""``Dataset``'s operations give what the same ones do on a list, also through a loader."""

import itertools
import json
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils.data import Subset

import aloader
from aloader import Blocks, Columns, Dataset, Loader, mix
from tests.support import Awaited, Made, lists


class Stored(Dataset):
    """A format of the user's, which notes the blocks that it is told of and reads."""

    def __init__(self, first, blocks, size, window=2):
        self.first, self.count, self.size, self.window = first, blocks, size, window
        self.announced, self.touched = set(), []

    def __len__(self):
        return self.count * self.size

    def read_sample(self, index):
        self.touched.append(index // self.size)
        return {"x": self.first + index}

    def read_batch(self, indices, out):
        self.touched += (indices // self.size).tolist()
        return Columns({"x": self.first + indices})

    def blocks(self):
        return Blocks(np.arange(1, self.count + 1) * self.size, self.window)

    def read_ahead(self, numbers):
        self.announced.update(numbers)

    def fetches(self, kept):
        """How many blocks a cache of ``kept`` would have fetched."""
        cache, count = {}, 0
        for block in self.touched:
            count += cache.pop(block, 1)
            cache[block] = 0
            if len(cache) > kept:
                del cache[next(iter(cache))]
        return count


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    rows = [{"x": x, "text": "é" * (x % 5)} for x in range(300)]
    pq.write_table(pa.Table.from_pylist(rows[:150]), folder / "a.parquet", 7)
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[150:230]))
    options = {"cache_dir": folder / "cache"}
    return [
        (aloader.Parquet(folder / "a.parquet", window=2, **options), rows[:150]),
        (aloader.Parquet(folder / "a.parquet", **options), rows[:150]),
        (aloader.JsonLines(folder / "a.jsonl", **options), rows[150:230]),
        (Dataset(rows[230:]), rows[230:]),
    ]


def moved(row):
    return {**row, "x": row["x"] + 1000}


def draw_chain(data, sources, steps):
    dataset, rows = data.draw(st.sampled_from(sources))
    for _ in range(steps):
        count = len(rows)
        operation = data.draw(st.sampled_from(["slice", "pick", "mask", "split", "add", "map"]))
        if operation == "slice":
            part = data.draw(st.slices(count))
            dataset, rows = dataset[part], rows[part]
        elif operation == "pick" and count:
            indices = data.draw(st.lists(st.integers(-count, count - 1), min_size=5, max_size=60))
            dataset, rows = dataset.select(indices), [rows[index] for index in indices]
        elif operation == "mask":
            dataset = dataset.select(dataset.column("x") % 3 > 0)
            rows = [row for row in rows if row["x"] % 3]
        elif operation == "split" and count > 9:
            options = {"seed": data.draw(st.integers(0, 9))}
            options["stratify"] = data.draw(st.sampled_from([None, np.arange(count) % 3]))
            which = data.draw(st.integers(0, 2))
            dataset = dataset.split([0.5, 0.2, 0.3], **options)[which]
            rows = list(Dataset(rows).split([0.5, 0.2, 0.3], **options)[which])
        elif operation == "add":
            other, more = draw_chain(data, sources, steps // 2)
            dataset, rows = dataset + other, rows + more
        elif operation == "map":
            dataset = dataset.map(moved, batched=data.draw(st.booleans()))
            rows = [moved(row) for row in rows]
    return dataset, rows


def pairs(batches):
    return [pair for b in batches for pair in zip(b["x"].tolist(), b["text"], strict=True)]


@settings(deadline=None, max_examples=150)
@given(st.data())
def test_any_chain_equals_the_same_on_a_list_through_a_resume_on_other_ranks(sources, data):
    dataset, rows = draw_chain(data, sources, data.draw(st.integers(0, 4)))
    expected = [(row["x"], row["text"]) for row in rows]
    assert list(pickle.loads(pickle.dumps(dataset))) == rows
    assert dataset.column("x").tolist() == [x for x, _ in expected]
    assert dataset.column("text").tolist() == [text for _, text in expected]
    assert dataset.lengths("text").tolist() == [len(text) for _, text in expected]
    assert pairs(Loader(dataset, 16, workers=0)) == expected

    def ranks():
        count, size = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 9))
        options = {"shuffle": True, "even": False, "workers": 0, "world_size": count}
        return [Loader(dataset, size, rank=rank, **options) for rank in range(count)]

    before, steps = ranks(), data.draw(st.integers(0, 5))
    found = [pair for loader in before for pair in pairs(itertools.islice(loader, steps))]
    if (state := before[0].state_dict())["epoch"] == 0:
        for loader in ranks():
            loader.load_state_dict(state)
            found += pairs(loader)
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda stored: stored.split([0.8, 0.2])[0],
        lambda stored: stored.split([0.8, 0.2], stratify=np.arange(len(stored)) % 2)[1],
        lambda stored: stored[::-1].split([0.5, 0.5])[0].map(moved),
        lambda stored: stored.select(np.random.default_rng(0).permutation(len(stored))),
        lambda stored: Stored(10**6, 5, 50) + stored.map(moved, batched=True),
        lambda stored: stored + [{"x": -1}] * 500,
        lambda stored: Dataset(torch.utils.data.random_split(stored, [0.9, 0.1])[0]),
        lambda stored: mix([stored], [1]),
        lambda stored: mix([stored, Stored(10**6, 9, 50), [{"x": -1}]], [4, 1, 1], length=3000),
        lambda stored: mix([mix([stored.map(moved)], [1]), [{"x": -1}]], [1, 1], length=4000),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_view_is_shuffled_with_respect_for_storage(view, ranks):
    fetches = 0
    for rank in range(ranks):
        stored = Stored(0, 40, 50)
        options = {"shuffle": True, "workers": 0, "rank": rank, "world_size": ranks}
        loader = Loader(view(stored), 20, **options)
        stored.touched.clear()
        first = [batch["x"] for batch in loader][0]  # noqa: RUF015 - the whole epoch is read.
        assert first.tolist() != sorted(first.tolist())
        assert set(stored.touched) <= stored.announced
        fetches += stored.fetches(kept=6)
    assert 40 <= fetches <= 40 + 4 * ranks


@pytest.mark.parametrize("options", [{"weights": np.arange(2000)}, {"sampler": range(0, 2000, 3)}])
def test_so_are_weights_and_lists_of_indices(options):
    stored = Stored(0, 40, 50)
    assert len(list(Loader(stored, 20, shuffle=True, workers=0, **options))) > 30
    assert stored.fetches(kept=4) <= 40
    assert set(stored.touched) <= stored.announced


def test_a_part_without_blocks_is_spread_over_the_epoch_beside_one_with_them():
    joined = Stored(10**6, 20, 50, window=4) + [{"x": x} for x in range(1000)]
    for batch in Loader(joined, 100, shuffle=True, workers=0):
        assert len(own := batch["x"][batch["x"] < 1000]) < 20 or np.ptp(own) > 500


@given(st.integers(0, 700), st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(0, 99))
def test_a_splits_parts_are_disjoint_in_order_and_of_the_sizes_asked_for(extra, counts, seed):
    counts[0] += extra
    parts = [list(part) for part in Dataset(range(sum(counts))).split(counts, seed=seed)]
    assert [len(part) for part in parts] == counts
    assert all(part == sorted(part) for part in parts)
    assert sorted(itertools.chain(*parts)) == list(range(sum(counts)))


def test_every_sample_is_as_likely_to_be_held_out():
    held = Counter(x for s in range(300) for x in Dataset(range(150)).split([0.9, 0.1], seed=s)[1])
    assert len(held) == 150
    assert max(held.values()) < 60


@pytest.mark.parametrize("stratify", [None, np.arange(400)])
def test_a_small_share_may_come_from_anywhere(stratify):
    splits = (Dataset(range(400)).split([398, 2], seed=s, stratify=stratify) for s in range(150))
    assert {x // 40 for _, held_out in splits for x in held_out} == set(range(10))


def test_a_stratified_split_shares_out_each_class():
    labels = np.repeat(["a", "b", "c", "d"], [500, 45, 10, 5])
    train, held_out = Dataset([{"y": y} for y in labels]).split([0.8, 0.2], stratify="y")
    assert Counter(held_out.column("y")) == {"a": 100, "b": 9, "c": 2, "d": 1}
    assert len(train) == 448


def test_a_split_is_the_same_in_every_release():
    _, held_out = Dataset(range(200)).split([0.96, 0.04], seed=3)
    assert list(held_out) == [44, 56, 71, 76, 112, 133, 174, 196]
    _, held_out = Dataset(range(20)).split([0.8, 0.2], stratify=[0, 1] * 10)
    assert list(held_out) == [15, 16, 18, 19]


def test_splitting_and_joining_take_constant_memory():
    tracemalloc.start()
    train, held_out = Stored(0, 1000, 10**12).split([0.9, 0.1])
    batch = next(iter(Loader(train + held_out, 64, shuffle=True, workers=0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(held_out), len(set(batch["x"].tolist()))) == (10**14, 64)
    assert peak < 20 << 20


async def test_views_run_in_workers_with_each_samples_own_draws(workers):
    def noisy(row):
        return {**row, "draw": aloader.rng().integers(1 << 30)}

    stored = Stored(0, 4, 5) + Stored(100, 2, 5)
    async with Loader(stored.map(noisy)[::2], 4, workers=workers) as loader:
        mapped = [batch["draw"].tolist() async for batch in loader]
    transformed = Loader(list(stored[::2]), 4, transform=noisy, workers=0)
    assert mapped == [batch["draw"].tolist() for batch in transformed]


async def test_views_of_async_datasets_and_async_maps_are_awaited(workers):
    async def doubled(x):
        return 2 * x

    dataset = Dataset(Awaited(6))[3:].map(str).map(int) + Dataset(Made(2)).map(doubled) + [9]
    async with Loader(dataset, 6, workers=workers) as loader:
        assert await lists(loader) == [[3, 4, 5, 0, 2, 9]]
    with pytest.raises(TypeError, match="async"):
        dataset.column("x")


@pytest.mark.parametrize("batched", [False, True])
def test_a_failing_map_names_its_sample(batched):
    def checked(row):
        if np.any(row["x"] == 7):
            raise ValueError("seven")
        return row

    dataset = Stored(0, 2, 5).map(checked, batched=batched)
    with pytest.raises(ValueError, match="seven") as raised:
        list(Loader(dataset, 10, workers=0))
    assert raised.value.sample_index == 7
    with Loader(dataset, 10, workers=0, on_error="skip") as loader:
        assert next(iter(loader))["x"].tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_a_map_may_refill_one_array():
    buffer = np.zeros(2)

    def refill(row):
        buffer[:] = row["x"]
        return {"y": buffer}

    dataset = Stored(0, 2, 2).map(refill)
    assert next(iter(Loader(dataset, 4, workers=0)))["y"][:, 0].tolist() == [0, 1, 2, 3]
    assert dataset.column("y")[:, 0].tolist() == [0, 1, 2, 3]


def test_a_subclass_that_changes_the_samples_is_never_bypassed(tmp_path):
    class Negated(aloader.Parquet):
        def __getitem__(self, index):
            return {"x": -super().__getitem__(index)["x"]}

    pq.write_table(pa.table({"x": range(40), "y": range(40)}), tmp_path / "a.parquet")
    view, expected = Negated(tmp_path).select(range(2, 40)), list(range(-2, -40, -1))
    assert view.column("x").tolist() == expected
    assert next(iter(Loader(view, 38, workers=0)))["x"].tolist() == expected
    assert view.version() is None


def test_a_column_keeps_values_that_one_array_would_change():
    def column(*parts):
        return sum(Dataset([{"x": x} for x in part]) for part in parts).column("x").tolist()

    assert column([1], ["1"]) == [1, "1"]
    assert column([2**60 + 1], [0.5]) == [2**60 + 1, 0.5]
    assert column([None, 1]) == [None, 1]


class Labelled(Made):
    def __init__(self, *classes):
        super().__init__(2)
        self.classes = list(classes)


def test_labels_that_were_mapped_may_be_joined_with_any():
    mapped = Dataset(Labelled("a")).map(int)[:1]
    assert len(mapped + Labelled("b")) == len(mix([mapped, Labelled("b")], [1, 1])) == 3


def test_a_batched_map_gets_one_form_in_every_batch_and_no_rounded_number(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 3)))
    arrays = aloader.open_dataset(tmp_path / "a.npz")

    def forms(dataset):
        named = dataset.map(lambda c: {"form": [type(c["x"]).__name__] * len(c["x"])}, batched=True)
        return {form for batch in Loader(named, 3, workers=0) for form in batch["form"]}

    assert (forms(arrays), forms(arrays + arrays.map(dict))) == ({"ndarray"}, {"list"})
    for values in [2**60 + 1, 0.5], [2**63 + 1, -1], [2**63 + 1, 2**63]:
        kept = Dataset([{"x": x} for x in values]).map(dict, batched=True)
        assert kept.column("x").tolist() == values


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda d: d.select([10]), IndexError, "index 10"),
        (lambda d: d.select([True]), ValueError, "mask has 1 entries"),
        (lambda d: d.select([0.5]), TypeError, "float64"),
        (lambda d: d.select({1}), TypeError, "not a set"),
        (lambda d: d.split([0.5, 0.4]), ValueError, "add up to 0.9"),
        (lambda d: d.split(0.5), TypeError, "shares"),
        (lambda d: d.split([0.99, 0.01]), ValueError, r"shares\[1\].*none"),
        (lambda d: d.split([0.5, 0.5], stratify=[1]), ValueError, "stratify"),
        (lambda d: d.column("y"), ValueError, r"no field 'y': it has \['x'\]"),
        (lambda d: d.lengths("x"), TypeError, "no lengths"),
        (lambda d: d.map(3), TypeError, "function"),
        (lambda d: d.map(lambda c: {"x": []}, batched=True)[0], ValueError, "number of rows"),
        (lambda d: d.map(lambda c: [1], batched=True)[0], TypeError, "dict of columns"),
        (lambda d: d.with_decode(None), TypeError, "media"),
        (lambda d: d + 3, TypeError, "indexed dataset"),
        (lambda d: Dataset(iter(d)), TypeError, "indexed dataset"),
        (lambda d: Dataset(Labelled("a", "b")) + Labelled("b"), ValueError, "different classes"),
        (lambda d: mix([Labelled("a"), Labelled("b")], [1, 1]), ValueError, "different classes"),
        (lambda d: d + Labelled("a") + Labelled("b"), ValueError, "different classes"),
        (lambda d: Dataset(Subset(mix([d], [1]), [1, 2]))[:1], TypeError, "mix them last"),
        (lambda d: mix([d], [1]).split([0.5, 0.5]), TypeError, "mix them last"),
        (lambda d: mix([d], [1]).map(moved)[:3], TypeError, "mix them last"),
        (lambda d: mix([d], [1]).column("x"), TypeError, "mix them last"),
        (lambda d: Dataset(mix([d], [1])).lengths("x"), TypeError, "mix them last"),
        (lambda d: d + mix([d], [1]), TypeError, "mix them last"),
        (lambda d: Loader(mix([d], [1]), balance="x"), ValueError, "balance.*mix"),
    ],
)
def test_a_bad_operation_is_refused_by_name(operation, error, message):
    with pytest.raises(error, match=message):
        operation(Stored(0, 2, 5))


def test_a_balanced_stratified_pair_from_a_photo_folder_decodes_no_image(tmp_path):
    for label, count in ("cat", 50), ("dog", 10):
        (tmp_path / label).mkdir()
        for number in range(count):
            (tmp_path / label / f"{number}.jpg").write_text("This would fail to decode.")
    photos = aloader.open_dataset(tmp_path)
    train, held_out = photos.split([0.8, 0.2], stratify="label")
    assert (held_out.classes, Counter(held_out.column("label"))) == (["cat", "dog"], {0: 10, 1: 2})
    assert not {*train.column("path")} & {*held_out.column("path")}
    assert len(Loader(train, 8, balance="label")) == 6
    loader = Loader(train.with_decode(False), 8, balance="label", workers=0)
    labels = next(batches := iter(loader))["label"].tolist()
    (tmp_path / "cat/0.jpg").rename(tmp_path / "cat/zero.jpg")
    renamed = aloader.open_dataset(tmp_path).split([0.8, 0.2], stratify="label")[0]
    with pytest.raises(aloader.StateError, match="other data"):
        Loader(renamed, 8, balance="label").load_state_dict(loader.state_dict())
    (tmp_path / "cat/zero.jpg").rename(tmp_path / "cat/0.jpg")
    assert Counter(labels + [n for batch in batches for n in batch["label"]]) == {0: 24, 1: 24}


def test_a_v2_transform_applies_under_map():
    from torchvision.transforms import v2

    dataset = Dataset([{"image": np.zeros((8, 8, 3), np.uint8)}]).map(v2.Resize(4))
    assert dataset[0]["image"].shape == (3, 4, 4)
