"""``prepare``: Accelerate's, except that aloader's loaders stay aloader's."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from aloader.errors import require, warn

if not TYPE_CHECKING:
    require("accelerate", "accelerate", "aloader.integrations.accelerate")

import torch

from aloader.integrations.accelerate.prepared import PreparedLoader
from aloader.integrations.steering import is_ours, seed_aside

__all__ = ["PreparedLoader", "prepare"]
_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def prepare(accelerator: Any, *objects: Any) -> Any:
    """``accelerator.prepare(*objects)``, with a ``PreparedLoader`` for each loader of aloader's.

    ``accelerator.save_state`` and ``load_state`` then include each one's position. They tell the
    loaders apart by the order in which they were prepared.

    Args:
        accelerator: An ``accelerate.Accelerator``.
        *objects: Models, optimisers, schedulers and loaders. They come back in the same order.
    """
    if accelerator.deepspeed_plugin is not None and any(map(is_ours, objects)):
        return _under_deepspeed(accelerator, objects)
    kept = [_kept(accelerator, each) if is_ours(each) else each for each in objects]
    return accelerator.prepare(*kept)


def _under_deepspeed(accelerator: Any, objects: tuple[Any, ...]) -> Any:
    """Accelerate sets it up by torch's loaders alone, and only then knows the ranks."""
    plugin, others = accelerator.deepspeed_plugin, [each for each in objects if not is_ours(each)]
    has_model = any(isinstance(each, torch.nn.Module) for each in others)
    if has_model and getattr(accelerator.parallelism_config, "sp_size", 1) > 1:
        raise ValueError(
            "DeepSpeed's sequence parallelism splits only torch's loaders by itself. Prepare the "
            "model, then the loader, and give both to accelerator.deepspeed_ulysses_dl_adapter."
        )
    if others and plugin.is_auto(_MICRO_BATCH):
        sizes = [each.batch_size for each in objects if hasattr(each, "batch_size")]
        if None in sizes:
            raise ValueError(
                f"a loader has no batch_size, so DeepSpeed's {_MICRO_BATCH} can't be 'auto'. "
                "Give it a number."
            )
        size = min(sizes) if plugin.is_train_batch_min else max(sizes)
        parts = accelerator.num_processes if accelerator.split_batches else 1
        plugin.deepspeed_config[_MICRO_BATCH] = size // parts
    done = accelerator.prepare(*others) if others else ()
    prepared = iter([done] if len(others) == 1 else done)
    result = [_kept(accelerator, each) if is_ours(each) else next(prepared) for each in objects]
    return tuple(result) if len(result) > 1 else result[0]


def _kept(accelerator: Any, loader: Any) -> PreparedLoader:
    prepared = PreparedLoader(accelerator, loader)
    if accelerator not in _loaders:
        _loaders[accelerator] = _Loaders(accelerator)
    seed_aside(prepared.loader, len(_loaders[accelerator].all))
    _loaders[accelerator].all.append(weakref.ref(prepared))
    return prepared


class _Loaders:
    """One accelerator's. These are hooks, since it saves only rank 0's registered objects.

    After a ``break``, a run that was stopped goes on from there, but an evaluation starts afresh.
    To take one for an evaluation needs two signs, so that no training loses its place: it was left
    with training switched off, and the backward passes were all outside its loops.
    """

    def __init__(self, accelerator: Any) -> None:
        self.all: list[weakref.ref[PreparedLoader]] = []  # Dropping one must end its workers.
        self._trained: set[str] = set()
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)
        accelerator.backward = functools.partial(self._backward, accelerator.backward)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled accelerator comes without the loaders."""
        return {"all": [], "_trained": set()}

    def _named(self) -> dict[str, PreparedLoader]:
        loaders = enumerate(reference() for reference in self.all)
        return {f"aloader_{number}": each for number, each in loaders if each is not None}

    def _backward(self, theirs: Any, /, *arguments: Any, **options: Any) -> Any:
        for name, loader in self._named().items():
            if loader in loader.gradient_state.dataloader_references:
                self._trained.add(name)
        return theirs(*arguments, **options)

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        for name, loader in self._named().items():
            if self._trained and name not in self._trained:
                loader._give_up_left_evaluation()
            loader._save(folder, name)

    def _load(self, models: Any, folder: str) -> None:
        for name, loader in self._named().items():
            if not loader._load(folder, name):
                warn(f"{folder} holds no state for this loader ({name}), so it stays where it is.")


_loaders: weakref.WeakKeyDictionary[Any, _Loaders] = weakref.WeakKeyDictionary()
