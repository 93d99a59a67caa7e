"""Giving running workers a new parcel, which saves starting new ones and importing torch again.

The new parcel takes over the old one's descriptor, so a worker that is behind always finds a
parcel under that path, and can tell whether it is still the one that it was told of.
"""

from __future__ import annotations

import os
import sys

from aloader.memory import linux
from aloader.wire import shared_pickle
from aloader.wire.recipe import Recipe


def is_possible(recipe: Recipe) -> bool:
    """Only a worker that runs its jobs in turn has a moment at which none is running."""
    in_turn = recipe.concurrency == 1 and not recipe.awaits
    return in_turn and sys.platform == "linux" and os.path.isdir(f"/proc/{os.getpid()}/fd")


def replace(old: shared_pickle.Parcel, recipe: Recipe) -> tuple[shared_pickle.Parcel, str]:
    """The new parcel, and its name."""
    new, descriptor = shared_pickle.pack(recipe), old.address.descriptor
    try:
        os.dup2(new.address.descriptor, descriptor, inheritable=False)
    finally:
        new.close()
    address = new.address._replace(descriptor=descriptor)
    return shared_pickle.Parcel(address, new.known), linux.name_of(descriptor)


def find(name: str) -> int | None:
    """In a worker: a descriptor of the parcel, or None if it has been replaced in its turn."""
    try:
        return linux.open_named(name)
    except FileNotFoundError as error:
        if os.path.exists(error.filename):
            return None
        raise
