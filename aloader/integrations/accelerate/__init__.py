"""``prepare``: Accelerate's, except that aloader's loaders stay aloader's."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aloader.errors import require, warn

if not TYPE_CHECKING:
    require("accelerate", "accelerate", "aloader.integrations.accelerate")

from aloader.integrations.accelerate.prepared import PreparedLoader
from aloader.integrations.steering import is_ours

__all__ = ["PreparedLoader", "prepare"]
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


def prepare(accelerator: Any, *objects: Any) -> Any:
    """``accelerator.prepare(*objects)``, with a ``PreparedLoader`` for each loader of aloader's.

    ``accelerator.save_state`` and ``load_state`` then include each one's position. They tell the
    loaders apart by the order in which they were prepared.
    """
    kept = [_kept(accelerator, each) if is_ours(each) else each for each in objects]
    return accelerator.prepare(*kept)


def _kept(accelerator: Any, loader: Any) -> PreparedLoader:
    prepared = PreparedLoader(accelerator, loader)
    name = f"aloader_{next(_numbers.setdefault(accelerator, itertools.count()))}"
    reference = weakref.ref(prepared)  # Dropping the loader must still end its workers.

    # Hooks, since Accelerate writes only rank 0's state of a registered object.
    def save(models: Any, weights: Any, folder: str) -> None:
        if (own := reference()) is not None:
            own._save(folder, name)

    def load(models: Any, folder: str) -> None:
        if (own := reference()) is not None and not own._load(folder, name):
            warn(f"{folder} holds no state for this loader ({name}), so it stays where it is.")

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return prepared
