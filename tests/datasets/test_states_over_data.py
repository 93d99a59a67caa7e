"""A state against the data that it was saved over, and states that earlier releases saved there.

Each stored file holds a ``state`` and the samples that come ``after`` it. Never change one.
"""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import aloader
from aloader import DataLoader, Loader, StateError, mix, open_dataset
from tests.storage.conftest import web as web

FOLDER = Path(__file__).parent / "states"


def table(path, start, count=60, **options):
    pq.write_table(pa.table({"x": range(start, start + count)}), path, 4)
    return open_dataset(path, **options)


def lines(path, start):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"x": x}) + "\n" for x in range(start, start + 8)))
    return path


def blend(folder):
    sources = [table(folder / "a.parquet", 0, window=2), table(folder / "b.parquet", 100, window=3)]
    return mix(sources, [2, 1], length=30)


def seeded():
    return torch.Generator().manual_seed(0)


def samples(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def state_after(loader, count):
    assert len(list(itertools.islice(loader, count))) == count
    return loader.state_dict()


# Each loader, and how many passes its stored files cover.
STORED = {
    "small-parquet": (lambda f: Loader(table(f / "a.parquet", 0), 5, shuffle=True, workers=0), 1),
    "mix": (lambda f: Loader(blend(f), 5, shuffle=True, workers=0), 3),
    "hidden-mix": (lambda f: Loader(torch.utils.data.Subset(blend(f), range(30)), 5, workers=0), 3),
    "torch-mix": (lambda f: DataLoader(blend(f), 5, shuffle=True, generator=seeded()), 1),
    "balanced": (
        lambda f: Loader(table(f / "a.parquet", 0), 5, balance=np.arange(60) < 6, workers=0),
        2,
    ),
    "weighted": (
        lambda f: Loader(table(f / "a.parquet", 0, window=2), 5, weights=range(60), workers=0),
        2,
    ),
    "split": (
        lambda f: Loader(
            table(f / "a.parquet", 0, 200, window=2).split([0.3, 0.7])[0],
            5,
            shuffle=True,
            workers=0,
        ),
        1,
    ),
    "indices": (
        lambda f: Loader(
            table(f / "a.parquet", 0, window=2),
            5,
            sampler=range(59, 0, -2),
            shuffle=True,
            workers=0,
        ),
        2,
    ),
}


@pytest.mark.parametrize(
    "name", [f"{name}-2" for name in STORED] + [f"{name}-1" for name in list(STORED)[:4]]
)
async def test_a_stored_state_goes_on_in_the_order_that_it_began(tmp_path, name):
    stored = await aloader.load_state(FOLDER / f"{name}.json")
    make, passes = STORED[name[:-2]]
    state, found = stored["state"], []
    for _ in range(passes):  # Each is saved again, as this release saves it.
        with make(tmp_path) as loader:
            loader.load_state_dict(state)
            found.append(samples(loader))
            state = loader.state_dict()
    assert found == stored["after"]


@pytest.mark.parametrize(
    "kind", [lambda data: Loader(data, 4, workers=0), lambda data: DataLoader(data, 4)]
)
def test_other_data_of_the_same_length_is_refused_within_an_epoch(tmp_path, kind):
    a, b, c = (
        lines(tmp_path / f"{n}.jsonl", start) for n, start in zip("abc", (10, 20, 30), strict=True)
    )
    first, second = open_dataset(a), open_dataset(b)
    both, subset = open_dataset([a, b]), torch.utils.data.Subset
    for saved, other in [
        (both, open_dataset([b, a])),
        (both, open_dataset([a, c])),
        (first + second, second + first),
        (both[:8], both[8:]),
        (both.split([0.5, 0.5])[0], both.split([0.5, 0.5], seed=1)[0]),
        (subset(both, range(8)), subset(both, range(1, 9))),
        (mix([first, second], [1, 1]), mix([first, second], [3, 1])),
    ]:
        with pytest.raises(StateError, match="other data"):
            kind(other).load_state_dict(state_after(kind(saved), 1))
        loader = kind(other)
        loader.load_state_dict(state_after(kind(saved), len(loader)))
        assert loader.epoch == 1


@pytest.mark.parametrize(
    "kind", [lambda data: Loader(data, 4, workers=0), lambda data: DataLoader(data, 4)]
)
def test_a_state_is_of_the_selection_that_its_own_epoch_had(kind):
    def subset(start):
        return torch.utils.data.Subset(range(20), range(start, start + 8))

    loader = kind(changing := subset(0))
    next(batches := iter(loader))
    first = loader.state_dict()
    list(batches)
    changing.indices = range(10, 18)
    second = state_after(loader, 1)
    with pytest.raises(StateError, match="other data"):
        kind(subset(0)).load_state_dict(second)
    (resumed := kind(subset(10))).load_state_dict(second)
    assert [batch.tolist() for batch in resumed] == [[14, 15, 16, 17]]
    changing.indices = range(8)
    loader.load_state_dict(first)
    assert [batch.tolist() for batch in loader] == [[4, 5, 6, 7]]


def test_a_state_survives_a_move_new_names_and_other_code(tmp_path, web):
    files = [lines(tmp_path / "old" / f"{n}.jsonl", n * 10 + 10) for n in range(2)]
    state = state_after(Loader(open_dataset(files).map(dict), 4, workers=0), 1)
    (tmp_path / "new").mkdir()
    renamed = [shutil.copy(file, tmp_path / "new" / f"part-{file.name}") for file in files]
    for source in renamed, web.url + "/old/{0,1}.jsonl":
        with Loader(open_dataset(source).map(lambda row: row), 4, workers=0) as loader:
            loader.load_state_dict(state)
            assert samples(loader) == [*range(14, 18), *range(20, 28)]
    with pytest.raises(StateError, match="other data"):
        Loader(open_dataset(web.url + "/old/{1,0}.jsonl"), 4).load_state_dict(state)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_small_sorted_table_is_shuffled_as_a_whole(tmp_path, ranks):
    pq.write_table(pa.table({"x": np.repeat(np.arange(100), 50)}), tmp_path / "a.parquet", 50)
    options = {"shuffle": True, "rank": 0, "world_size": ranks, "workers": 0}
    batches = list(Loader(open_dataset(tmp_path), 250, **options))
    assert min(len(set(batch["x"].tolist())) for batch in batches) > 80


def test_files_that_look_alike_are_told_apart_by_their_order(tmp_path):
    paths = [tmp_path / "a.npy", tmp_path / "b.npy"]
    for number, path in enumerate(paths):
        np.save(path, np.eye(1, 80_000, 5000 + number, np.uint8).reshape(8, -1))
    state = state_after(Loader(open_dataset(paths), 4, workers=0), 1)
    with pytest.raises(StateError, match="other data"):
        Loader(open_dataset(paths[::-1]), 4).load_state_dict(state)
