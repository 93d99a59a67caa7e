"""Hugging Face ``datasets``, read by a real loader."""

import numpy as np
import pytest
import torch
from torch.utils import data

from aloader import DataLoader, Loader
from tests.compat.support import exact
from tests.resuming import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**OFFLINE, "HF_HOME": tmp_path_factory.mktemp("hf")}.items():
            patch.setenv(name, str(value))
        import datasets
        import tqdm

        patch.setattr(tqdm.tqdm, "monitor_interval", 0)  # Its thread would never end.
        datasets.disable_progress_bars()
        rows = {"id": range(24), "text": [f"row {at}" for at in range(24)]}
        table = datasets.Dataset.from_dict(rows | {"pixels": np.arange(96.0).reshape(24, 4)})
        # What it opens once for the whole process is no test's leak.
        list(table.to_iterable_dataset().shuffle(seed=0))
        yield table


def test_a_hugging_face_dataset_gives_torchs_batches(table):
    def batches(kind, dataset, **options):
        torch.manual_seed(0)
        return exact(list(kind(dataset, 5, True, **options)))

    for dataset in table, table.with_format("numpy"):
        assert batches(DataLoader, dataset) == batches(data.DataLoader, dataset)
    dataset = table.with_format("torch")
    assert batches(DataLoader, dataset, num_workers=1) == batches(data.DataLoader, dataset)


def test_a_loader_resumes_a_hugging_face_dataset(table):
    assert_resumes(lambda: Loader(table, 5, shuffle=True, workers=0), [[2, 3, 1]])
    with Loader(table, 5, workers=1) as loader:
        batch = next(iter(loader))
    assert batch["pixels"].tolist() == table[:5]["pixels"]
    assert batch["text"] == table[:5]["text"]


def shuffled(table):
    return table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=1)


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_a_hugging_face_stream_resumes(table, kind):
    options = {"workers": 0} if kind is Loader else {}
    assert_resumes(lambda: kind(shuffled(table), 5, **options), [[2, 3, 1], [5, 5]])


def test_a_hugging_face_stream_is_split_among_workers_and_follows_set_epoch(table):
    def ids(loader, epoch):
        stream.set_epoch(epoch)
        return [int(at) for batch in loader for at in batch["id"]]

    stream = shuffled(table)
    assert ids(DataLoader(stream, 3), 4) == ids(data.DataLoader(stream, 3), 4)
    with DataLoader(stream, 3, num_workers=2, persistent_workers=True) as loader:
        first, same, other = ids(loader, 1), ids(loader, 1), ids(loader, 2)
    assert first == same != other
    assert sorted(first) == sorted(other) == list(range(24))
