"""A fresh interpreter's imports, and whether it can still fork safely after them. For Linux."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

assert sys.platform != "win32"

_OWN_THREADS = 2  # This one, and the one that writes its stack while it starts.
_STATELESS = ("/dev/null", "/dev/random", "/dev/urandom")


class Imports:
    def __init__(self, modules: Iterable[str]) -> None:
        descriptors, before = _descriptors(), _generators()
        for name in modules:
            with contextlib.suppress(ModuleNotFoundError):  # If it is needed, a worker will say so.
                importlib.import_module(name)
        self._seeded = [then != now for then, now in zip(before, _generators(), strict=True)]
        self._random = random.getstate()
        self.can_fork = len(os.listdir("/proc/self/task")) <= _OWN_THREADS and all(
            map(_can_be_shared, _descriptors() - descriptors)
        )
        """False if they have started a thread, or left open a file, a connection or a device."""

    def seed_as_if_fresh(self) -> None:
        """In a worker: a global generator is its own, unless an import has seeded it."""
        if self._seeded[0]:
            random.setstate(self._random)  # Python seeds this one at each fork.
        if not self._seeded[1]:
            np.random.seed()
        torchs = getattr(sys.modules.get("torch"), "default_generator", None)
        if torchs is not None and not any(self._seeded):
            torchs.seed()


def _generators() -> tuple[Any, str]:
    return random.getstate(), repr(np.random.get_state(legacy=False))


def _descriptors() -> set[tuple[int, str]]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return found


def _can_be_shared(descriptor: tuple[int, str]) -> bool:
    """As a log can, which is only written to."""
    number, target = descriptor
    only_writes = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    return target in _STATELESS or (only_writes and os.path.isfile(target))
