"""Work on the next epoch begins early, and is used only where it is right."""

import asyncio
from pathlib import Path

import numpy as np
import pytest

import aloader
from aloader import Loader, Shards
from aloader.engine.scheduler import Scheduler
from aloader.foresight import reads_nothing_else
from aloader.order.batch_sampler import BatchSampler
from tests import faults
from tests.resuming import plain, with_draw
from tests.support import Made, eventually, outcomes

faults.send_by_value(__name__)


def source(kind, gate):
    if kind == "shards":
        return Shards([range(0, 7), range(7, 12)], lambda shard: map(gate.note, shard)), {}
    if kind == "tokens":
        order = aloader.TokenBatches([1] * 12, 2, shuffle=True)
        return Made(12, gate.note), {"batch_sampler": order, "batch_size": 1, "shuffle": False}
    return Made(12, gate.note), {"sampler": [*range(12)]} if kind == "listed" else {}


def loaders(kind, gate):
    for workers, notes in (1, gate), (0, type("Silent", (), {"note": int})):
        dataset, options = source(kind, notes)
        options = {"batch_size": 2, "shuffle": True, "prefetch": 2, "across_epochs": True} | options
        yield Loader(dataset, workers=workers, transform=with_draw, **options)


@pytest.mark.parametrize("kind", ["indexed", "listed", "tokens", "shards"])
def test_the_next_epoch_is_begun_early_and_nothing_is_read_twice(kind, gate):
    loader, expected = loaders(kind, gate)
    with loader, expected:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert plain(list(loader)) == plain(list(expected))
            eventually(lambda epoch=epoch: len(gate.notes()) >= 12 * (epoch + 1) + 4)
            assert loader.state_dict() == expected.state_dict()
    assert len(gate.notes()) <= 36 + 6  # A lane reads one sample beyond its batch.


@pytest.mark.parametrize("kind", ["indexed", "shards"])
def test_a_wrong_guess_is_dropped(kind, gate):
    loader, expected = loaders(kind, gate)
    with loader, expected:
        next(iter(expected))
        midway = expected.state_dict()
        other_seed = Loader(expected.dataset, 2, shuffle=True, seed=9).state_dict()
        for turn in [None, 5, None, None, 7, None, None, midway, None, None, other_seed, None]:
            for each in loader, expected:
                if turn is not None:
                    (each.set_epoch if type(turn) is int else each.load_state_dict)(turn)
            assert plain(list(loader)) == plain(list(expected))


def test_a_changed_dataset_or_list_of_indices_shows_from_the_first_batch(gate):
    dataset, indices = Made(6, gate.note), [0, 1, 2, 3]
    with Loader(dataset, 2, sampler=indices, workers=1, prefetch=2, across_epochs=True) as loader:
        list(loader)
        eventually(lambda: len(gate.notes()) == 8)
        indices[3] = 5
        assert plain(list(loader)) == [[0, 1], [2, 5]]
        list(loader), list(loader)
        dataset.make = lambda index: -index
        assert plain(list(loader)) == [[0, -1], [-2, -5]]


def test_nothing_is_begun_early_over_shared_memory(tmp_path, gate):
    shared = np.memmap(tmp_path / "value", np.uint8, "w+", shape=1)
    dataset = Made(4, lambda _: gate.note(int(shared[0])))
    with Loader(dataset, 2, workers=1, across_epochs=True) as loader:
        for value in range(3):
            shared[0] = value
            assert plain(list(loader)) == [[value] * 2] * 2
            eventually(lambda: not loader._engine.driver._scheduler.oldest)
        assert len(gate.notes()) == 12


@pytest.mark.parametrize("kind", ["indexed", "shards"])
def test_what_failed_early_is_tried_again_in_its_own_pass(kind, gate, tmp_path):
    def make(index):
        if len(gate.notes()) >= 6 and not Path(tmp_path, "arrived").exists():
            raise FileNotFoundError(gate.note(index))
        return gate.note(index)

    dataset = Made(6, make)
    if kind == "shards":
        dataset = Shards([range(6)], lambda shard: (make(index) for index in shard))
    with Loader(dataset, 2, workers=1, prefetch=2, across_epochs=True) as loader:
        list(loader)
        eventually(lambda: len(gate.notes()) > 6)
        eventually(lambda: not loader._engine.driver._scheduler.oldest)
        Path(tmp_path, "arrived").touch()
        assert plain(asyncio.run(outcomes(loader))) == [[0, 1], [2, 3], [4, 5]]


def works_ahead(loader):
    with loader:
        list(loader)
        eventually(lambda: not loader._engine.driver._scheduler.oldest)
        return loader._metrics.made > len(loader)


@pytest.fixture
def rows(tmp_path):
    np.save(tmp_path / "rows.npy", np.zeros(4, int))
    return aloader.Arrays(tmp_path / "rows.npy")


@pytest.mark.parametrize("where", ["dataset", "wrapped", "map", "transform", "collate", "shards"])
def test_labels_that_are_rewritten_between_epochs_are_never_stale(where, rows, tmp_path):
    path = tmp_path / "label"

    def label(_):  # It opens nothing, so no watch on files would see it.
        return path.stat().st_size

    dataset, options = {
        "dataset": (Made(4, label), {}),
        "wrapped": (aloader.Dataset(Made(4, label))[:4], {}),
        "map": (rows.map(label)[:2] + rows.map(label)[2:], {}),
        "transform": (rows, {"transform": label}),
        "collate": (rows, {"collate": lambda samples: np.array([*map(label, samples)])}),
        "shards": (Shards([range(4)], lambda shard: map(label, shard)), {}),
    }[where]
    with Loader(dataset, 2, workers=1, **options) as loader:
        for epoch in range(3):
            path.write_bytes(bytes(epoch))
            assert plain(list(loader)) == [[epoch] * 2] * 2
            eventually(lambda: not loader._engine.driver._scheduler.oldest)


def test_aloaders_own_datasets_are_begun_early_unless_told_otherwise(rows):
    assert works_ahead(Loader(rows[:2] + rows[2:], 2, workers=1, prefetch=4))
    assert not works_ahead(Loader(rows, 2, workers=1, prefetch=4, across_epochs=False))
    with pytest.raises(TypeError, match="across_epochs"):
        Loader(rows, across_epochs="no")


@pytest.mark.torch
def test_torchs_views_and_transforms_count_until_they_hold_the_users_code(rows):
    from torch.utils.data import ConcatDataset, Subset
    from torchvision.transforms import v2

    def is_known(dataset, transform=None):
        return reads_nothing_else(Loader(dataset, transform=transform)._config.recipe)

    usual = [v2.RandomResizedCrop(8), v2.RandomApply([v2.ColorJitter(1)]), v2.Normalize([0], [1])]
    assert is_known(Subset(ConcatDataset([rows, rows.map(v2.ToImage())]), [0]), v2.Compose(usual))
    assert not is_known(rows, v2.Compose([*usual, v2.RandomApply([v2.Lambda(np.load)])]))
    assert not is_known(rows, type("Mine", (v2.Identity,), {"__module__": __name__})())
    assert not is_known(Subset(ConcatDataset([rows, Made(4)]), [0]))


def test_after_a_wrong_guess_none_is_run_until_one_would_have_been_right():
    sampler, scheduler = BatchSampler(2, 1), Scheduler(1, 4, 1, True)
    scheduler.worker_ready(0)

    def epochs_run(epoch):
        sampler.set_epoch(epoch)
        sampler._foresee(feed := sampler._begin())
        scheduler.begin(feed)
        jobs = scheduler.assign(0)
        for worker, job_id, _ in jobs:
            scheduler.job_done(worker, job_id, None)
        assert scheduler.drained and [step.job.epoch for step, _ in scheduler.due] == [epoch] * 2
        return [step.job.epoch for _, _, step in jobs]

    found = [*map(epochs_run, [0, 1, 1, 1, 2, 3])]
    assert found == [[0, 0, 1, 1], [2, 2], [1, 1], [1, 1], [2, 2, 3, 3], [4, 4]]
