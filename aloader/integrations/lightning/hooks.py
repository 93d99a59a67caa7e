"""The callback's hooks: they save every rank's loaders as of the last batch that was trained on.

That is not always where the loaders stand. Lightning reads a batch ahead from one with no length,
and it saves in the middle of a step on an exception or a signal. So states are noted as the fit
goes, and a checkpoint gets the latest that isn't too far on. What it gets is a stored format.

Without a loader of ours, each hook returns at once and a checkpoint is left as it is. So it is
under a release of Lightning whose loops we don't know, which any environment may have.
"""

from __future__ import annotations

import copy
import sys
import traceback
from typing import Any, Literal, NamedTuple

from aloader.errors import StateError, warn
from aloader.integrations import steering
from aloader.integrations.lightning import fetching, reloading, validation
from aloader.integrations.lightning.progress import FitPlace

_KEY, _VERSION = "aloader", 1
_Stage = Literal["before", "within", "after"]


class _Note(NamedTuple):
    states: list[dict[str, Any]]
    delivered: int
    """Batches of this epoch."""
    stage: _Stage
    """Of an epoch's pass. Only from "within" does the next batch come without a new one."""
    cycled: list[bool]
    """Which of a combination's loaders have run out and begun again, if any has."""


class ResumeHooks:
    _release: str
    """Lightning's."""
    _place: FitPlace | None = None
    """None unless a loader of ours is being trained on."""
    _notes: tuple[_Note, ...] = ()
    _generators: dict[str, Any] | None = None
    """The global ones that a ``DataLoader`` draws from, which the model's steps move too."""
    _validation: dict[str, Any] | None = None
    """Of the same moment: which of the validation's loaders will draw no more seeds."""
    _loaded: tuple[FitPlace, dict[str, Any], list[Any]] | None = None
    _has_iterator = False
    """Whether this epoch's iterator was made before the epoch began, as a fit's first is."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._place, self._loaded, self._notes = None, None, ()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loaded, self._loaded = self._loaded, None
        if not self._knows_release() and steering.is_ours(trainer.train_dataloader):
            warn(
                f"aloader resumes exactly under Lightning 2.6 or a later 2.x, and this is "
                f"{self._release}. A resumed run may repeat or lose batches."
            )
        if not (self._is_in_charge(trainer) and _ours(trainer)):
            return
        self._has_iterator = trainer.current_epoch == 0 or trainer.ckpt_path is not None
        if loaded is not None:
            self._resume(trainer, *loaded)
            return
        self._place, self._validation = FitPlace.at_start(trainer), validation.note(trainer)
        if trainer.ckpt_path is None and self._has_iterator:
            self._note_first_pass(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._place is not None and not self._has_iterator:
            self._place = FitPlace.at_start(trainer)
            self._note(trainer, 0, "before")

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if self._place is not None:
            self._place = FitPlace.after_batch(trainer)
            self._note_place(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # A stop has a validation of its own, whose draws an unbroken run doesn't make.
        if self._place is not None and self._place.validates and trainer.state.fn == "fit":
            self._place = self._place._replace(validated=True)
            self._validation = validation.note(trainer)
            self._note_place(trainer)  # What is read next will follow these draws.

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._place is None:
            return
        self._catch_up(trainer)
        self._has_iterator = False
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self._place.last or not stopped:
            self._place = self._place.next_epoch()
            for loader in filter(steering.is_loader, _loaders(trainer)):
                steering.leave_loaded_pass(loader)  # One that cycled may be in a later epoch.
            self._note_place(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._catch_up(trainer)
        if (place := self._place) is None:
            return
        note = self._latest(place)
        closing = note and note.stage == "after" and not (place.batches or self._has_iterator)
        if closing and trainer.training:
            self._note_generators()  # The module's own end of the epoch comes after ours.
        if place.last and not place.validates:
            place, note = place.next_epoch(), note and note._replace(delivered=0)
        epochs = [_epoch_of(loader.dataset) for loader in _ours(trainer)]
        own = note and {**note._asdict(), "generators": self._generators, "dataset_epochs": epochs}
        if own and self._validation:
            own["validation"] = self._validation
        ranks = _gathered(trainer, own)
        if None not in ranks:
            checkpoint[_KEY] = {"version": _VERSION, "place": place._asdict(), "ranks": ranks}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY not in checkpoint or trainer.state.fn != "fit" or not self._is_in_charge(trainer):
            return
        saved, loop = checkpoint[_KEY], checkpoint["loops"]["fit_loop"]
        if saved["version"] > _VERSION:
            raise StateError("the checkpoint is from a later release of aloader. Upgrade aloader.")
        place = FitPlace(**saved["place"])
        place.write_to(loop)
        rank = trainer.global_rank if len(saved["ranks"]) == trainer.world_size else 0
        own = dict(saved["ranks"][rank])
        if rank != trainer.global_rank:
            own["generators"] = None  # Ranks that were seeded apart must stay so.
        if reloading.is_due(trainer, place, own["stage"]):
            data = trainer.datamodule
            own["datamodule"] = None if data is None else copy.deepcopy(data.state_dict())
            _restore(own["generators"])  # Now, since making the loaders may draw from them.
        # Lightning would load rank 0's states on every rank.
        self._loaded = place, own, loop["state_dict"].pop("combined_loader", [])

    def _knows_release(self) -> bool:
        major, minor = self._release.split(".")[:2]
        return major == "2" and minor.isdecimal() and int(minor) >= 6

    def _is_in_charge(self, trainer: Any) -> bool:
        """A trainer that is given another's callbacks has this one twice."""
        copies = (each for each in trainer.callbacks if isinstance(each, ResumeHooks))
        return self._knows_release() and self is next(copies)

    def _catch_up(self, trainer: Any) -> None:
        """We hear of a batch's end after the user's callbacks, and never if it was skipped."""
        if self._place is not None and self._place.is_behind(trainer):
            self.on_train_batch_end(trainer)

    def _resume(self, trainer: Any, place: FitPlace, own: dict[str, Any], all_: list[Any]) -> None:
        note = _Note(own["states"], own["delivered"], own["stage"], own.get("cycled", []))
        self._place, self._notes, self._generators = place, (note,), own["generators"]
        loop, reloaded, self._validation = trainer.fit_loop, False, own.get("validation")
        validation.resume(trainer, self._validation)
        if reloading.is_due(trainer, place, note.stage):
            reloaded = reloading.resume(trainer, place, _ours(trainer), own)
        else:
            _load(trainer, note, own.get("dataset_epochs", []), between_epochs=not place.batches)
        reloading.keep_schedule(trainer, place, note.stage == "after" and not reloaded)
        if place.epoch and not place.batches and note.stage != "within":
            # It is then like any epoch, whose iterator Lightning makes after the first hooks.
            loop._resuming_from_checkpoint = loop.epoch_loop.restarting = False
            self._has_iterator = False
            _restore(None if reloaded else own["generators"])
            return
        if place.batches:
            _load_others(trainer, all_)
        if not place.last:
            for loader in _loaders(trainer) if note.stage == "before" else ():
                _set_epoch(loader, place.epoch)
            states = zip(_ours(trainer), note.states, strict=True) if note.delivered else ()
            ended = [loader for loader, state in states if steering.is_between_passes(state)]
            fetching.reopen(trainer, ended, note.cycled)
            for _ in range(place.batches - note.delivered):
                next(loop._data_fetcher)
        _restore(own["generators"])
        _keep_position(trainer)
        if fetching.ahead(trainer) and not place.last:
            self._note(trainer, place.batches + fetching.ahead(trainer), "within")

    def _note_first_pass(self, trainer: Any) -> None:
        if ahead := fetching.ahead(trainer):
            _keep_position(trainer)
        self._note(trainer, ahead, "within")

    def _note_place(self, trainer: Any) -> None:
        assert self._place is not None
        if self._place.batches and not self._place.last:
            self._note(trainer, self._place.batches + fetching.ahead(trainer), "within")
        else:
            self._note(trainer, self._place.batches, "after")

    def _note(self, trainer: Any, delivered: int, stage: _Stage) -> None:
        try:
            states = [loader.state_dict() for loader in _ours(trainer)]
            cycled = fetching.cycled(trainer) if stage == "within" else []
            note = _Note(states, delivered, stage, cycled)
        except StateError:  # It has none now. If a checkpoint is due, Lightning raises this.
            self._notes = ()
        else:
            earlier = [each for each in self._notes if each.delivered < delivered]
            self._notes = (*earlier[-1:], note) if stage == "within" else (note,)
            self._generators = {
                name: saved
                for state in note.states
                for name, saved in state.get("generators", {}).items()
                if name not in ("loader", "sampler")
            }

    def _note_generators(self) -> None:
        if self._generators:
            from aloader.compat.generators import Generators

            now = Generators(None, None).capture()
            self._generators = {name: now[name] for name in self._generators}

    def _latest(self, place: FitPlace) -> _Note | None:
        return next((n for n in reversed(self._notes) if n.delivered <= place.batches), None)


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader  # A test after the fit drops it.
    return [] if combined is None else list(combined.flattened)


def _ours(trainer: Any) -> list[Any]:
    """A program that hasn't imported a loader of ours never reaches Lightning's internals."""
    if not {"aloader.loader", "aloader.compat.data_loader"} & sys.modules.keys():
        return []
    return list(filter(steering.is_ours, _loaders(trainer)))


def _epoch_of(dataset: Any) -> int | None:
    """Programs set it in ``on_train_epoch_start``, which a resume within an epoch leaves out."""
    epoch = getattr(dataset, "epoch", None)
    return epoch if type(epoch) is int and hasattr(dataset, "set_epoch") else None


def _load(trainer: Any, note: _Note, epochs: list[int | None], *, between_epochs: bool) -> None:
    loaders = _ours(trainer)
    try:
        if len(loaders) != len(note.states):
            raise StateError(f"it has {len(note.states)} of aloader's loaders, not {len(loaders)}")
        for loader, state in zip(loaders, note.states, strict=True):
            loader.load_state_dict(state)
            if note.stage != "within":
                steering.leave_loaded_pass(loader)
                steering.begin_with_iterator(loader)
        for loader, epoch in zip(loaders, epochs, strict=False):
            if epoch is not None and _epoch_of(loader.dataset) not in (None, epoch):
                loader.dataset.set_epoch(epoch)
    except StateError as error:
        if not between_epochs:
            raise
        warn(f"The checkpoint is of other data, so the loaders' states aren't used: {error}")


def _load_others(trainer: Any, states: list[Any]) -> None:
    """As Lightning would have. It lists the state of each loader that has one."""
    loaders = [each for each in _loaders(trainer) if hasattr(each, "load_state_dict")]
    for loader, state in zip(loaders, states, strict=True):
        if not steering.is_ours(loader):
            loader.load_state_dict(state)


def _restore(generators: dict[str, Any] | None) -> None:
    if generators:
        from aloader.compat.generators import Generators

        Generators(None, None).restore(generators)


def _set_epoch(loader: Any, epoch: int) -> None:
    """As Lightning does before it makes an epoch's iterator."""
    for owner in loader, getattr(loader, "batch_sampler", None):
        sampler: Any = getattr(owner, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _keep_position(trainer: Any) -> None:
    """Lightning is about to call ``set_epoch``, too late: each ``Loader`` has its pass by now."""
    for loader in filter(steering.is_loader, _loaders(trainer)):
        attributes = vars(loader.sampler)
        attributes["set_epoch"] = lambda epoch, own=attributes: own.pop("set_epoch")


def _gathered(trainer: Any, own: Any) -> list[Any]:
    """From every rank, unless the others may be anywhere in a step and unable to answer."""
    from torch import distributed

    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    sudden = trainer.interrupted or "_slurm_sigusr_handler_fn" in callers
    if trainer.world_size == 1 or sudden or not distributed.is_initialized():
        return [own]
    ranks = [None] * distributed.get_world_size()
    distributed.all_gather_object(ranks, own)
    return ranks
