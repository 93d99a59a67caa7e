"""What a framework needs to ask of a ``Loader`` or a ``DataLoader``, in the same words for both.

Importing this imports neither, so that a program which has no loader of ours pays nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def is_loader(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("aloader.loader"), "Loader", ()))


def is_data_loader(value: Any) -> bool:
    module = sys.modules.get("aloader.compat.data_loader")
    return isinstance(value, getattr(module, "DataLoader", ()))


def is_ours(value: Any) -> bool:
    return is_loader(value) or is_data_loader(value)


def is_within_loaded_pass(loader: Any) -> bool:
    """Whether a ``DataLoader``'s next pass is the rest of one that was saved."""
    loaded = loader._aloader_state.loaded
    return loaded is not None and loaded["pass"] is not None


def leave_loaded_pass(loader: Any) -> None:
    """Have the next pass start afresh, as after a ``break``, once it has been told its epoch."""
    if is_loader(loader):
        loader.sampler._position._loaded = loader.sampler._position._peek = None
    elif is_within_loaded_pass(loader):
        loader._aloader_state.loaded |= {"pass": None, "sampler": None}


def leave_pass(loader: Any) -> None:
    """Move a loader whose loop was left to where its next loop would start."""
    if not is_loader(loader):
        state = loader._aloader_state
        state._mix, state.latest = state._next_mix(), None
    elif (position := loader.sampler._position)._midway:
        epoch = position.point.epoch + 1 if position._peek is None else position._peek[0].epoch
        leave_loaded_pass(loader)
        loader.set_epoch(epoch)


def begin_with_iterator(loader: Any) -> None:
    """Have a new pass after a load draw its seeds at ``iter``, as an unbroken run's does."""
    if is_data_loader(loader) and not is_within_loaded_pass(loader):
        loader._aloader_state.waits = False


def seed_aside(loader: Any, number: int) -> None:
    """Unless a loader's order comes from torch's global generator, have it leave that alone.

    A resume from an epoch's last step leaves out the validation that follows, whose seed would
    otherwise have moved the next epoch's order. ``number`` tells a program's loaders apart.
    """
    import numpy as np
    import torch
    from torch.utils import data

    from aloader.compat.loader_state import source_of

    fixed = data.SequentialSampler, data.DistributedSampler, Sequence, np.ndarray, torch.Tensor
    if is_data_loader(loader) and (
        isinstance(loader.dataset, data.IterableDataset)
        or isinstance(source_of(loader)._parts[-1], fixed)
    ):
        loader._aloader_state.aside = number


def is_between_passes(state: Mapping[str, Any]) -> bool:
    return bool(state["pass"] is None if "pass" in state else state["offset"] == 0)


def is_ordered(loader: Any) -> bool:
    if is_loader(loader):
        return bool(loader._config.ordered)
    return bool(loader.in_order or not loader.num_workers)


def keep_order(loader: Any) -> None:
    if is_loader(loader):
        loader._config = dataclasses.replace(loader._config, ordered=True)
    else:
        loader.in_order = True


def hides_its_end(loader: Any) -> bool:
    """Whether only taking another batch tells that there is none."""
    from aloader.datasets.sources import is_torch_iterable
    from aloader.order.consumption import Consumption

    if is_loader(loader) and loader.sampler._kind == "live":
        return True
    dataset = loader.dataset
    restarts = hasattr(dataset, "set_epoch") or hasattr(dataset, "load_state_dict")
    return is_torch_iterable(dataset) and not restarts and bool(Consumption(dataset))


def has_ended(loader: Any) -> bool:
    """Whether the batch that was just delivered is its pass's last. This takes no other."""
    if is_loader(loader):
        loader._find_end()
        return not loader.sampler._position._midway
    from aloader.compat.passes import IndexedPass

    latest = loader._aloader_state.latest
    latest.find_end()
    if isinstance(latest, IndexedPass):
        latest.fill(1)
    return bool(latest.finished)


def gave_final_step(loader: Any) -> bool:
    """Whether the batch that was just delivered out of order is the last of its indexed order."""
    if is_loader(loader):
        return bool(loader.sampler._position.was_final)
    latest = loader._aloader_state.latest
    latest.fill(latest.mark.batches - latest.delivered + 1)
    return bool(latest.complete and latest.mark.batches == latest.run.mark.batches)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """On that one object, for as long as the block runs."""
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(earlier)
