"""A fresh interpreter's imports, and whether it can still fork safely after them. For Linux."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import gc
import importlib
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aloader.wire.own_modules import is_own

assert sys.platform != "win32"

_OWN_THREADS = 2  # This one, and the one that writes its stack while it starts.
_FROM_THE_SYSTEM = 2**64  # NumPy takes 128 bits for a generator that is given no seed.
_STATELESS = ("/dev/null", "/dev/random", "/dev/urandom")


class Imports:
    def __init__(self, modules: Iterable[str]) -> None:
        descriptors, before = _descriptors(), _generators()
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._has_exit_hook = False
        with (
            _watching(random.Random, "seed", self._note_seed),
            _watching(atexit, "register", self._note_exit_hook),
        ):
            for name in modules:
                with contextlib.suppress(ModuleNotFoundError):  # A worker that needs it says so.
                    importlib.import_module(name)
        self._seeded = [then != now for then, now in zip(before, _generators(), strict=True)]
        self._random = random.getstate()
        self._numpys = [*filter(_is_numpys_and_unseeded, gc.get_objects())]
        self.can_fork = (
            not self._has_exit_hook
            and all(map(_can_be_shared, _descriptors() - descriptors))
            and _has_no_threads()
        )
        """False if they have started a thread, or left open a file, a connection or a device.

        Or if the user's own code has an exit hook, which each worker must run on its own state.
        """

    def as_if_fresh(self) -> None:
        """In a worker: each generator is its own, unless an import has seeded it."""
        atexit.register(logging.shutdown)
        if self._seeded[0]:
            random.setstate(self._random)  # Python seeds this one at each fork.
        for own in self._unseeded:
            own.seed()
        for numpys in self._numpys:
            numpys.__setstate__(type(numpys)().__getstate__())
        torchs = getattr(sys.modules.get("torch"), "default_generator", None)
        if torchs is not None and not any(self._seeded):
            torchs.seed()

    def _note_seed(self, generator: random.Random, a: Any = None, *_: Any, **__: Any) -> None:
        with contextlib.suppress(TypeError):  # A subclass may not be hashable.
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)

    def _note_exit_hook(self, *_: Any, **__: Any) -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        self._has_exit_hook |= is_own(sys.modules.get(caller))


@contextlib.contextmanager
def _watching(owner: Any, name: str, note: Callable[..., None]) -> Iterator[None]:
    function = getattr(owner, name)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, watched)
    try:
        yield
    finally:
        if getattr(owner, name) is watched:
            setattr(owner, name, function)


def _is_numpys_and_unseeded(value: Any) -> bool:
    if not issubclass(type(value), np.random.BitGenerator):
        return False
    entropy = getattr(value._seed_seq, "entropy", None)
    return type(entropy) is int and entropy >= _FROM_THE_SYSTEM


def _generators() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _has_no_threads() -> bool:
    """Some libraries, such as OpenBLAS, stop theirs before a fork, so they are given one."""
    if len(os.listdir("/proc/self/task")) > _OWN_THREADS and threading.active_count() == 1:
        with contextlib.suppress(OSError), warnings.catch_warnings(action="ignore"):
            if (child := os.fork()) == 0:
                os._exit(0)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task")) <= _OWN_THREADS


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
