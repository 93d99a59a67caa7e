"""Lightning, Hugging Face ``datasets`` and Accelerate, each driving a real loader."""

import contextlib
import json
import os
import socket
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch.utils import data

from aloader import DataLoader, Loader
from tests.compat.support import exact
from tests.resuming import assert_resumes
from tests.scripts import ROOT, in_own_group

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

# The trainers start threads and set process-wide state, so each runs in a process of its own.
PRELUDE = """
import json, os, warnings
import torch
from torch.utils import data
from aloader import DataLoader, Loader
from tests.compat.support import augmented
from tests.resuming import plain, with_draw
from tests.support import Made

def report(value):
    with open(f"rank{os.environ.get('RANK', 0)}.json", "w") as file:
        json.dump(value, file)
"""
LIGHTNING = """
import lightning as L

class Model(L.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.make, self.seen, self.layer = make, [], torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch, index):
        self.seen.append([self.current_epoch, plain(batch)])
        return self.layer(torch.rand(1)).sum()  # It draws from torch's generator, as dropout does.

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class ResumeLoader(L.Callback):
    state = None

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["loader"] = trainer.train_dataloader.state_dict()

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.state = checkpoint["loader"]

    def on_train_start(self, trainer, module):
        if self.state is not None:
            trainer.train_dataloader.load_state_dict(self.state)

def fit(make, folder, resume=None, extra=(), **options):
    L.seed_everything(0 if resume is None or "devices" in options else 1, verbose=False)
    saves = [
        L.pytorch.callbacks.ModelCheckpoint(folder, name, save_top_k=-1, **when)
        for name, when in [("{step}", {"every_n_train_steps": 1}), ("{epoch}", {})]
    ]
    trainer = L.Trainer(
        max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False,
        enable_model_summary=False, callbacks=[*saves, *(kind() for kind in extra)], **options,
    )
    trainer.fit(model := Model(make), ckpt_path=resume)
    return model.seen

def runs(name, make, checkpoints, **options):
    found = {"unbroken": fit(make, name, **options)}
    for checkpoint in checkpoints:
        found[checkpoint] = fit(make, name, f"{name}/{checkpoint}.ckpt", **options)
    return found
"""


def run_ranks(folder, *sources, ranks=1):
    """What each rank reports. Several meet on loopback."""
    path = folder / "script.py"
    path.write_text("".join(map(textwrap.dedent, [PRELUDE, *sources])))
    environment = {**os.environ, **OFFLINE, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    if ranks > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        environment |= {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            command = ["sh", "-c", 'exec "$0" "$1" >"$2" 2>&1', sys.executable, path, f"{rank}.log"]
            processes.append(stack.enter_context(in_own_group(command, environment | own, folder)))
        for rank, process in enumerate(processes):
            assert process.wait(170) == 0, (folder / f"{rank}.log").read_text()[-4000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]


def assert_resumed(found, steps):
    """Each run from a checkpoint gave the rest of the unbroken one, in the same epochs."""
    unbroken = found["unbroken"]
    assert len(unbroken) == 3 * steps
    for checkpoint in found.keys() - {"unbroken"}:
        unit, count = checkpoint.split("=")
        done = int(count) if unit == "step" else (int(count) + 1) * steps
        assert found[checkpoint] == unbroken[done:], checkpoint


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    source = """
        dataset, every = Made(12, augmented), ["step=2", "step=4", "step=7", "epoch=0", "epoch=1"]
        def loader(**options):
            return lambda: Loader(range(12), 3, shuffle=True, transform=with_draw, **options)
        # Lightning itself loads no loader's state from the end of an epoch.
        always = {"extra": [ResumeLoader]}
        report({
            "Loader": runs("a", loader(workers=0), every),
            "Loader, workers": runs("b", loader(workers=2), every[2:4]),
            "DataLoader": runs("c", lambda: DataLoader(dataset, 3, True), every, **always),
            "DataLoader, workers": runs(
                "d", lambda: DataLoader(dataset, 3, True, num_workers=1), every[2:4], **always
            ),
            "DataLoader, no callback": runs("f", lambda: DataLoader(dataset, 3, True), every[:3]),
            "torch": fit(lambda: data.DataLoader(dataset, 3, True), "e"),
        })
    """
    return run_ranks(tmp_path_factory.mktemp("lightning"), LIGHTNING, source)[0]


@pytest.mark.parametrize(
    "name",
    ["Loader", "Loader, workers", "DataLoader", "DataLoader, workers", "DataLoader, no callback"],
)
def test_lightning_resumes_within_and_between_epochs(fitted, name):
    assert_resumed(fitted[name], 4)


def test_lightning_trains_on_the_same_batches_as_with_torchs_loader(fitted):
    assert fitted["DataLoader"]["unbroken"] == fitted["torch"]


def test_lightning_splits_by_rank_and_resumes_every_rank_from_rank_0s_state(tmp_path):
    source = """
        ddp, points = {"devices": 2, "strategy": "ddp"}, ["step=4", "epoch=0"]
        def shuffled(kind):
            return lambda: kind(range(12), 2, shuffle=True)
        def sampled():
            return Loader(range(12), 2, sampler=data.DistributedSampler(range(12)), workers=0)
        def split():
            return Loader(range(12), 2, shuffle=True, distributed=True, workers=0)
        report({
            "injected": runs("a", shuffled(DataLoader), points, **ddp),
            "sampled": runs("b", sampled, points, **ddp),
            "split": runs("c", split, points, **ddp),
            "torch": {"unbroken": fit(shuffled(data.DataLoader), "d", **ddp)},
        })
    """
    ranks = run_ranks(tmp_path, LIGHTNING, source, ranks=2)
    for name in ranks[0]:
        for found in ranks:
            assert_resumed(found[name], 3)
        for epoch in range(3):
            seen = [b for found in ranks for e, b in found[name]["unbroken"] if e == epoch]
            assert sorted(np.ravel(seen)) == list(range(12))
    for found in ranks:
        assert found["injected"]["unbroken"] == found["torch"]["unbroken"]


def test_accelerate_splits_by_rank_and_saves_the_position(tmp_path):
    source = """
        import accelerate
        from accelerate.utils import set_seed

        accelerator = accelerate.Accelerator(cpu=True)
        def prepared(kind):
            set_seed(0)
            return accelerator.prepare(kind(range(12), 2, True))
        found = {"prepared": [plain(list(prepared(k))) for k in (DataLoader, data.DataLoader)]}

        def sampled():
            return DataLoader(range(12), 2, sampler=data.DistributedSampler(range(12)))
        def split():
            return Loader(range(12), 2, shuffle=True, distributed=True, workers=0)
        for make in sampled, split:
            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.register_for_checkpointing(loader := make())
            batches = iter(loader)
            first = next(batches)
            accelerator.save_state(make.__name__)
            accelerator.wait_for_everyone()
            rest = list(batches)
            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.register_for_checkpointing(loader := make())
            accelerator.load_state(make.__name__)
            found[make.__name__] = plain([[first, *rest], [first, *loader]])
        report(found)
        torch.distributed.destroy_process_group()
    """
    ranks = run_ranks(tmp_path, source, ranks=2)
    for name in "prepared", "sampled", "split":
        assert all(found[name][0] == found[name][1] for found in ranks)
        assert sorted(np.ravel([found[name][0] for found in ranks])) == list(range(12))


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
