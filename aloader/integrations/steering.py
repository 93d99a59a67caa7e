"""What a framework needs to ask of a ``Loader`` or a ``DataLoader``, in the same words for both.

Importing this imports neither, so that a program which has no loader of ours pays nothing.
"""

from __future__ import annotations

import sys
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
        loader.sampler._position._loaded = None
    elif is_within_loaded_pass(loader):
        loader._aloader_state.loaded |= {"pass": None, "sampler": None}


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
