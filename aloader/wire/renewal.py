"""Giving running workers a new recipe, which saves starting new ones and importing torch again.

The new shared pickle takes over the old one's descriptor. A worker that is behind therefore always
finds a pickle under that path, and can tell whether it is still the one that it was told of.
"""

from __future__ import annotations

import os
import sys

from aloader.memory import linux
from aloader.wire import shared_pickle
from aloader.wire.recipe import Recipe


def is_possible(recipe: Recipe) -> bool:
    """Only a worker that runs its jobs in turn has a moment at which none is running."""
    return (
        recipe.runs_in_turn and sys.platform == "linux" and os.path.isdir(f"/proc/{os.getpid()}/fd")
    )


def replace(
    old: shared_pickle.SharedPickle, recipe: Recipe
) -> tuple[shared_pickle.SharedPickle, str]:
    """The new shared pickle, and its name."""
    new, descriptor = shared_pickle.pack(recipe), old.address.descriptor
    try:
        os.dup2(new.address.descriptor, descriptor, inheritable=False)
    finally:
        new.close()
    address = new.address._replace(descriptor=descriptor)
    return shared_pickle.SharedPickle(address, new.known, new.modules), linux.name_of(descriptor)


def find(name: str) -> int | None:
    """In a worker: a descriptor of that pickle, or None if a newer one has replaced it."""
    try:
        return linux.open_named(name)
    except FileNotFoundError as error:
        if os.path.exists(error.filename):
            return None
        raise
