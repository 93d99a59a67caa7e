"""Lightning's scenarios. No callback is passed: the entry point brings it."""

import copy
import logging
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

import aloader
from tests.integrations.launch import expect, run_program
from tests.integrations.support import (
    Rows,
    Stream,
    Unsized,
    drawn,
    indices,
    of_all_ranks,
    rank,
    read_shard,
    seed_all,
)

logging.disable(logging.INFO)
warnings.simplefilter("ignore")
warnings.filterwarnings("error", "set_epoch|A new loop|The checkpoint is of other")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    def __init__(self, make, fail_at=None):
        super().__init__()
        self.make, self.fail_at, self.seen, self.layer = make, fail_at, [], torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch, index):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError
        parts = batch if type(batch) is list else [batch]
        rows = torch.cat([torch.as_tensor(part) for part in parts if part is not None])
        self.seen.append([self.current_epoch, index, rows.tolist()])
        return self.layer(torch.rand(1)).sum()  # It draws from torch's generator, as dropout does.

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Model(Steps, L.LightningModule):
    pass


class Validated(Model):
    def val_dataloader(self):
        return data.DataLoader(Rows(2), 2)

    def validation_step(self, batch, index):
        torch.rand(1)


class WithGenerator(Validated):
    def __init__(self, make):
        super().__init__(make)
        self.generator = torch.Generator().manual_seed(torch.initial_seed())


class SavesEverywhere(L.pytorch.callbacks.Checkpoint):
    """At each hook where ``ModelCheckpoint`` may. A name starts with the batches done."""

    def save(self, trainer, hook):
        trainer.save_checkpoint(f"all/{len(trainer.lightning_module.seen)}-{hook}.ckpt", False)

    def on_train_batch_end(self, trainer, *_):
        self.save(trainer, "batch")

    def on_validation_end(self, trainer, _):
        if not trainer.sanity_checking:
            self.save(trainer, "validation")

    def on_train_epoch_end(self, trainer, _):
        self.save(trainer, "epoch")


def trainer_of(*callbacks, **options):
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks)} | QUIET | options
    if torch.distributed.is_initialized():
        options |= {"devices": 2, "strategy": "ddp"}
    return L.Trainer(accelerator="cpu", callbacks=list(callbacks), **options)


def fit(make, *callbacks, resume=None, model=Model, **options):
    seed_all(rank() + (100 if resume else 0))  # A resumed run can't lean on its seed.
    trainer_of(*callbacks, **options).fit(module := model(make), ckpt_path=resume)
    return module.seen


def check_resumes(make, only="*", **options):
    """From every checkpoint of the first two epochs, or those that match."""
    unbroken = fit(make, SavesEverywhere(), **options)
    paths = {path: int(path.stem.split("-")[0]) for path in Path("all").glob(f"{only}.ckpt")}
    paths = {path: done for path, done in sorted(paths.items()) if unbroken[done - 1][0] < 2}
    assert paths
    for path, done in paths.items():
        expect(fit(make, resume=path, **options), unbroken[done:], f"{path} with {options}")
    of_all_ranks(None)
    for path in () if rank() else Path("all").iterdir():
        path.unlink()
    of_all_ranks(None)
    return unbroken


def data_loader(**options):
    return aloader.DataLoader(Rows(6), 2, shuffle=True, **options)


def loader(**options):
    return aloader.Loader(Rows(6, drawn), 2, shuffle=True, **{"workers": 0} | options)


def shards(steps=None, **options):
    source = aloader.Shards(range(2), read_shard, steps=steps)
    return aloader.Loader(source, 3, shuffle=True, workers=0, **options)


def unsized():
    return aloader.DataLoader(Rows(6), 2, sampler=Unsized())


def alone_a_program_without_aloader_is_left_as_it_is():
    """This comes first, while the process has no loader of ours."""
    trainer = trainer_of(ModelCheckpoint(".", "last"), max_epochs=1)
    trainer.fit(Validated(lambda: data.DataLoader(Rows(4), 2)))
    trainer_of().fit(Validated(lambda: data.DataLoader(Rows(4), 2)), ckpt_path="last.ckpt")
    expect(type(trainer.callbacks[0]).__name__, "ResumeLoaders")
    expect("aloader" in torch.load("last.ckpt"), False)
    light = ("aloader.integrations", "aloader.errors")
    expect([m for m in sys.modules if m.startswith("aloader.") and not m.startswith(light)], [])
    pickle.dumps(trainer_of().callbacks[0])


def alone_the_guides_program_runs():
    expect(run_program("Lightning")["trainer"].global_step, 30)


def alone_an_unbroken_run_has_torchs_batches():
    theirs = fit(lambda: data.DataLoader(Rows(6), 2, shuffle=True), model=Validated)
    expect(fit(data_loader, SavesEverywhere(), model=Validated), theirs)


def alone_each_kind_of_loader_resumes_from_every_checkpoint():
    for make in data_loader, loader, shards, unsized:
        check_resumes(make)
    check_resumes(lambda: aloader.Loader(Stream(6), 2, workers=0), "[134]-*")
    check_resumes(lambda: aloader.DataLoader(Stream(6), 2), "[134]-*")


def alone_it_resumes_around_validation():
    for make in data_loader, unsized:
        check_resumes(make, model=Validated)
    check_resumes(loader, "3-*", model=Validated)
    check_resumes(shards, "3-*", model=Validated)
    check_resumes(data_loader, "[23]-*", model=Validated, val_check_interval=2)
    check_resumes(data_loader, "[36]-*", model=Validated, check_val_every_n_epoch=2)
    check_resumes(unsized, "2-*", model=Validated, val_check_interval=1)
    by_steps = {"val_check_interval": 2, "check_val_every_n_epoch": None}
    check_resumes(data_loader, "[346]-*", model=Validated, **by_steps)


def validated_by(make):
    return type("Validated", (Validated,), {"val_dataloader": lambda self: make()})


def alone_it_resumes_around_a_validation_with_persistent_workers():
    def persistent(kind):
        return validated_by(lambda: kind(Rows(2), 2, num_workers=1, persistent_workers=True))

    ours, unchecked = persistent(aloader.DataLoader), {"num_sanity_val_steps": 0}
    check_resumes(data_loader, "1-*", model=persistent(data.DataLoader))
    check_resumes(data_loader, "3-[bv]*", model=ours, **unchecked)
    check_resumes(data_loader, "1-*", model=ours, check_val_every_n_epoch=2)
    check_resumes(data_loader, "[36]-epoch", model=ours, reload_dataloaders_every_n_epochs=2)


def alone_it_resumes_a_generator_that_the_validation_shares():
    class Shares(WithGenerator):
        def train_dataloader(self):
            return data_loader(generator=self.generator)

        def val_dataloader(self):
            return aloader.DataLoader(Rows(2), generator=self.generator)

    check_resumes(None, "3-*", model=Shares)


def alone_a_loader_validates_tests_and_predicts():
    class Evaluated(Model):
        def validation_step(self, batch):
            looked.extend(indices([batch.tolist()]))

        test_step = predict_step = validation_step

    def evaluation():
        return aloader.Loader(Rows(7, drawn), 2, workers=0)

    for options, expected in (
        ({}, [*range(4), *range(7), *range(7)]),
        ({"limit_val_batches": 1, "num_sanity_val_steps": 0, "val_check_interval": 1}, [0, 1] * 6),
    ):
        looked = []
        trainer_of(max_epochs=2, **options).fit(Evaluated(None), loader(), evaluation())
        expect(looked, expected, options)
    for name in "validate", "test", "predict":
        looked = []
        getattr(trainer_of(), name)(Evaluated(None), evaluation())
        expect(looked, [*range(7)], name)
    check_resumes(loader, "3-*", model=validated_by(evaluation))


def alone_it_resumes_under_max_steps():
    for model in Model, Validated:
        for make in data_loader, shards:
            check_resumes(make, "[23]-*", model=model, max_steps=9, max_epochs=-1)


def alone_it_resumes_epochs_that_are_cut_or_reloaded():
    for make in data_loader, loader, unsized:
        check_resumes(make, "[12]-*", limit_train_batches=2)
    for make in data_loader, loader:
        check_resumes(make, "[34]-*", reload_dataloaders_every_n_epochs=1)
    check_resumes(data_loader, "[23]-*", accumulate_grad_batches=2)


def alone_it_resumes_several_loaders():
    def make():
        return [aloader.Loader(Rows(4, drawn), 2, shuffle=True, workers=0), data_loader()]

    check_resumes(make, "[234]-*")


def alone_it_resumes_combined_loaders_that_have_run_out():
    def short():
        return aloader.DataLoader(Rows(4), 2, shuffle=True)

    def native(length):
        return aloader.Loader(Rows(length, drawn), 1, shuffle=True, workers=0)

    def stream(length):
        return aloader.Loader(Stream(length, drawn), 1, workers=0)

    for mode, makers, only in (
        ("max_size", [short, lambda: native(1), data_loader], "[23]-*"),
        ("max_size", [short, lambda: stream(4)], "[23]-batch"),
        ("max_size_cycle", [short, lambda: stream(5), unsized], "[2-5]-batch"),
        ("max_size_cycle", [lambda: native(3), lambda: native(5)], "4-batch"),
        ("min_size", [short, lambda: stream(3)], "[12]-batch"),
    ):
        check_resumes(lambda: CombinedLoader([make() for make in makers], mode), only)  # noqa: B023


def alone_it_resumes_generators_that_outlast_a_reload():
    class Shares(WithGenerator):
        """Its loaders have one generator, and grow in the last epoch."""

        def train_dataloader(self):
            rows = Rows(6 + 2 * (self.current_epoch == 2))
            return aloader.DataLoader(rows, 2, shuffle=True, generator=self.generator)

    class Keeps(Model):
        def train_dataloader(self):
            return vars(self).setdefault("kept", self.make())

    def seeded():
        return data_loader(generator=torch.Generator().manual_seed(1))

    reloads = {"reload_dataloaders_every_n_epochs": 1}
    check_resumes(None, "[36]-[be]*", model=Shares, **reloads)
    check_resumes(seeded, "3-*", model=Keeps, **reloads)
    check_resumes(seeded, "3-epoch", **reloads)
    check_resumes(seeded, "[346]-[be]*", model=Validated, reload_dataloaders_every_n_epochs=2)

    class Counts(L.LightningDataModule):
        calls = 0

        def train_dataloader(self):
            self.calls += 1
            return data_loader(generator=torch.Generator().manual_seed(self.calls))

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    trainer_of(SavesEverywhere(), **reloads).fit(unbroken := Model(None), Counts())
    trainer_of(**reloads).fit(resumed := Model(None), Counts(), ckpt_path="all/3-epoch.ckpt")
    expect(resumed.seen, unbroken.seen[3:], "a data module that counts")


def alone_it_resumes_from_a_callback_that_saves_before_ours_has_run():
    class SavesFirst(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(f"{trainer.global_step}.ckpt", False)

    for make in data_loader, shards:
        unbroken = fit(make, SavesFirst(), SavesEverywhere())
        for done in 1, 3, 4:
            for path in f"{done}.ckpt", f"all/{done}-batch.ckpt":
                expect(fit(make, resume=path), unbroken[done:], f"{make.__name__} from {path}")


def alone_it_resumes_an_epoch_that_the_module_ended_early():
    class Ends(Validated):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 2 else None

    by_steps = {"val_check_interval": 2, "check_val_every_n_epoch": None}
    check_resumes(data_loader, "2-epoch", model=Ends, **by_steps)


def alone_another_release_of_lightning_is_left_to_itself():
    unbroken = fit(loader, SavesEverywhere())
    for release in "2.5.5", "3.0.0":
        with mock.patch.object(type(trainer_of().callbacks[0]), "_release", release):
            with pytest.warns(UserWarning, match=f"Lightning 2.6 .* this is {release}"):
                seen = fit(loader, ModelCheckpoint(".", release), resume="all/2-batch.ckpt")
            expect(seen, unbroken[2:])
            expect("aloader" in torch.load(f"{release}.ckpt"), False)
            with warnings.catch_warnings(record=True, action="always") as heard:
                fit(lambda: data.DataLoader(Rows(2)), max_epochs=1)
            expect([each for each in heard if "this is" in str(each.message)], [])


def alone_an_epoch_that_a_hook_gives_the_dataset_holds_after_a_resume():
    class SetsEpoch(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    check_resumes(lambda: aloader.DataLoader(Stream(6), 2), "[345]-*", model=SetsEpoch)


def alone_it_resumes_workers():
    check_resumes(lambda: data_loader(num_workers=1), "[23]-*")


def alone_a_stop_within_an_epoch_goes_on_in_that_epoch():
    class Stops(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 4

    for make in data_loader, shards:
        unbroken = fit(make, model=Validated)
        for callbacks, options in ([], {"max_steps": 4}), ([Stops()], {}):
            saves = ModelCheckpoint(".", "stop", enable_version_counter=False)
            fit(make, saves, *callbacks, model=Validated, **options)
            expect(fit(make, resume="stop.ckpt", model=Validated), unbroken[4:], options)


def alone_a_step_that_raised_is_taken_again():
    for make in data_loader, loader, shards:
        unbroken = fit(make)
        for step in 3, 4:
            with pytest.raises(ZeroDivisionError):
                fit(make, OnExceptionCheckpoint("."), model=lambda make: Model(make, step))  # noqa: B023
            seed_all(100)
            trainer_of().fit(model := Model(make), ckpt_path="on_exception.ckpt")
            expect(model.seen, unbroken[step:], f"{make.__name__} at {step}")
            Path("on_exception.ckpt").unlink()


def alone_a_resumed_run_resumes_again():
    for make in data_loader, unsized, shards:
        unbroken, path = fit(make, model=Validated), None
        for done in range(1, 6):
            saves = ModelCheckpoint(make.__name__, "{step}", every_n_train_steps=1)
            seen = fit(make, saves, resume=path, model=Validated, max_steps=done)
            expect(seen, unbroken[done - 1 : done], f"{make.__name__} at {done}")
            path = f"{make.__name__}/step={done}.ckpt"


def alone_other_data_is_refused_within_an_epoch_and_warned_of_between_two():
    def longer():
        return aloader.DataLoader(Rows(8), 2)

    fit(data_loader, SavesEverywhere())
    with pytest.raises(aloader.StateError, match="length=6"):
        fit(longer, resume="all/1-batch.ckpt")
    with pytest.warns(UserWarning, match="other data"):
        expect(len(fit(longer, resume="all/3-epoch.ckpt")), 8)


def alone_the_stored_form_still_opens():
    unbroken = fit(loader, SavesEverywhere())
    checkpoint = torch.load("all/2-batch.ckpt")
    place = {"epoch": 0, "batches": 2, "total_batches": 2}
    place |= {"last": False, "validates": False, "validated": False}
    states = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    own = {"states": states, "delivered": 2, "stage": "within", "generators": {}}
    own |= {"dataset_epochs": [None], "cycled": []}
    expect(checkpoint["aloader"], {"version": 1, "place": place, "ranks": [own]})
    persistent = validated_by(lambda: data_loader(num_workers=1, persistent_workers=True))
    fit(loader, ModelCheckpoint(".", "validated"), model=persistent, max_epochs=1)
    [saved] = torch.load("validated.ckpt")["aloader"]["ranks"]
    expect(saved["validation"], {"begun": [True], "loaded_in": 0})
    del checkpoint["aloader"]["ranks"][0]["cycled"]
    torch.save(checkpoint, "uncycled.ckpt")
    expect(fit(loader, resume="uncycled.ckpt"), unbroken[2:])
    torch.save(checkpoint | {"aloader": {"version": 2}}, "later.ckpt")
    with pytest.raises(aloader.StateError, match="Upgrade aloader"):
        fit(loader, resume="later.ckpt")
    del checkpoint["aloader"]
    torch.save(checkpoint, "earlier.ckpt")
    expect(fit(loader, resume="earlier.ckpt"), unbroken[2:])


def alone_a_save_after_a_test_resumes_too():
    class Tested(Model):
        def test_step(self, batch):
            pass

    unbroken = fit(loader)
    (trainer := trainer_of(max_epochs=1)).fit(model := Tested(loader))
    trainer.test(model, data.DataLoader(range(1)), verbose=False)
    trainer.save_checkpoint("tested.ckpt", False)
    expect(fit(loader, resume="tested.ckpt"), unbroken[3:])


def alone_a_second_copy_of_the_callback_does_nothing():
    unbroken, again = fit(shards, SavesEverywhere()), copy.copy(trainer_of().callbacks[0])
    expect(fit(shards, again, resume="all/2-batch.ckpt", enable_checkpointing=False), unbroken[2:])


def alone_pytorch_lightning_has_it_too():
    import pytorch_lightning as pl

    class Other(Steps, pl.LightningModule):
        pass

    saves = pl.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    options = {"max_epochs": 2, "accelerator": "cpu"} | QUIET
    pl.Trainer(callbacks=[saves], **options).fit(unbroken := Other(data_loader))
    pl.Trainer(**options).fit(resumed := Other(data_loader), ckpt_path="epoch=0.ckpt")
    expect(resumed.seen, unbroken.seen[3:])


def ranks_share_the_data_and_resume():
    def injected(kind=aloader.DataLoader):
        return kind(Rows(12), 2, shuffle=True)

    def split():
        return aloader.Loader(Rows(12, drawn), 2, shuffle=True, distributed=True, workers=0)

    def sampled():
        return aloader.Loader(
            Rows(12, drawn), 2, sampler=data.DistributedSampler(Rows(12)), workers=0
        )

    for make, model in (
        (injected, Validated),
        (injected, Model),
        (split, validated_by(split)),
        (sampled, Model),
    ):
        seen = of_all_ranks(check_resumes(make, "[34]-*", model=model))
        for epoch in range(3):
            batches = [batch for own in seen for at, _, batch in own if at == epoch]
            expect(sorted(indices(batches)), list(range(12)), make.__name__)
    expect(fit(injected), fit(lambda: injected(data.DataLoader)), "torch's batches")


def ranks_resume_their_own_streams():
    check_resumes(lambda: shards(steps=3, distributed=True), "[134]-*")
    check_resumes(lambda: aloader.Loader(Stream(6, first=rank() * 6), 2, workers=0), "[134]-*")

    def own():
        return aloader.DataLoader(Stream(6, first=rank() * 6), 2)

    check_resumes(own, "[134]-*", model=Validated)


def ranks_wait_for_no_other_rank_when_they_save_on_an_exception():
    def split():
        return aloader.Loader(Rows(12, drawn), 2, shuffle=True, distributed=True, workers=0)

    unbroken = fit(split)
    with mock.patch("torch.distributed.all_gather_object", side_effect=AssertionError):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            fit(split, OnExceptionCheckpoint("."), model=lambda make: Model(make, 4))
    expect(fit(split, resume="on_exception.ckpt"), unbroken[4:])


def ranks_wait_for_no_other_rank_when_they_save_on_slurms_signal():
    class Signalled(L.Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 4:
                with (
                    mock.patch("torch.distributed.all_gather_object", side_effect=AssertionError),
                    mock.patch(f"{type(trainer._signal_connector).__module__}.call"),  # No requeue.
                    mock.patch.dict("os.environ", SLURM_JOB_ID="1"),
                ):
                    trainer._signal_connector._slurm_sigusr_handler_fn(0, None)

    def split():
        return aloader.Loader(Rows(12, drawn), 2, shuffle=True, distributed=True, workers=0)

    unbroken = fit(split, Signalled(), enable_checkpointing=False)
    expect(fit(split, resume=min(Path().glob("hpc_ckpt_*"))), unbroken[4:])
