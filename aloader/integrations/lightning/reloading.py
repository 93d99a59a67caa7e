"""A resume under ``reload_dataloaders_every_n_epochs``.

New loaders may take over from the old: a generator, a sampler, or the very same loader. Only the
program knows what. So the loaders that Lightning has made for the resume stand for the old ones,
and get their states. Lightning then reloads, as it does in an unbroken run.
"""

from __future__ import annotations

from typing import Any

from aloader.errors import StateError
from aloader.integrations import steering
from aloader.integrations.lightning.progress import FitPlace


def is_due(trainer: Any, place: FitPlace, stage: str) -> bool:
    """Whether an unbroken run has new loaders for the pass that comes next."""
    every, epoch = trainer.reload_dataloaders_every_n_epochs, place.epoch + place.last
    return stage == "after" and bool(every) and epoch % every == 0


def keep_schedule(trainer: Any, place: FitPlace, has_old_loaders: bool) -> None:
    """Lightning would count the epochs from the resume."""
    if every := trainer.reload_dataloaders_every_n_epochs:
        made_by = place.epoch - (has_old_loaders and not place.batches)
        trainer.fit_loop._last_train_dl_reload_epoch = made_by // every * every


def resume(trainer: Any, place: FitPlace, loaders: list[Any], saved: dict[str, Any]) -> bool:
    """Where a reload is due. The result is whether ``loaders`` can count as the new ones."""
    source, pairs = trainer.fit_loop._data_source, list(zip(loaders, saved["states"], strict=False))
    held = vars(source.instance).values() if source.is_module() else loaders
    lasting = any(loader is each for loader in loaders for each in held)
    if not (place.last or lasting or any(_has_parts_with_state(state) for _, state in pairs)):
        return True
    for loader, state in pairs:
        try:
            loader.load_state_dict(state)
        except StateError:  # The new ones are over other data.
            _restore_generators(loader, state, trainer.global_rank)
        else:
            steering.leave_loaded_pass(loader)
            steering.begin_with_iterator(loader)
    if saved["datamodule"] and not place.last:  # It may count the times that it is asked.
        trainer.datamodule.load_state_dict(saved["datamodule"])
    return False


def _has_parts_with_state(state: dict[str, Any]) -> bool:
    own = state.get("sampler")
    own = own["sampler"] if own and state.get("iterable") else own
    has_generator = bool({"loader", "sampler"} & state.get("generators", {}).keys())
    return has_generator or bool(any(own) if isinstance(own, list) else own)


def _restore_generators(loader: Any, state: dict[str, Any], rank: int) -> None:
    if steering.is_data_loader(loader) and state.get("rank") == rank:
        from aloader.compat.loader_state import generators_of

        generators, saved = generators_of(loader), state.get("generators", {})
        generators.restore({name: saved[name] for name in generators.names & saved.keys()})
