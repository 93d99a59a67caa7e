"""A loader's files in a checkpoint: one from each process, so that none waits for another.

A program may save on all ranks at one time, and on the first alone at another, into one folder. So
each file has a stamp, which tells whether it belongs with rank 0's. All this is a stored format.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from aloader.checkpoint import read_state, write_state
from aloader.errors import StateError

_STAMP = "stamp"


class Saves:
    def __init__(self, process: int, processes: int) -> None:
        self._process, self._processes = process, processes
        self._began = time.time()
        self.loops = self.batches = 0
        """Loops begun in this run, and batches of the latest. Ranks in step agree on them."""

    def exist(self, folder: str, name: str) -> list[str]:
        """Rank 0's and then this one's, of those that exist."""
        return list(filter(os.path.exists, (_path(folder, name, n) for n in (0, self._process))))

    def write(self, folder: str, name: str, state: dict[str, Any]) -> None:
        os.makedirs(folder, exist_ok=True)
        path = _path(folder, name, self._process)
        try:
            earlier = read_state(path)[_STAMP]["saves"]
        except (FileNotFoundError, StateError, KeyError):
            earlier = 0
        stamp = {"saves": earlier + 1, "place": [self.loops, self.batches]}
        write_state(state | {_STAMP: stamp | {"began": self._began, "time": time.time()}}, path)

    def read(self, folder: str, name: str, load: Callable[[Any], None]) -> bool:
        """Whether there was a state. Rank 0's stands in where this rank's wasn't saved with it."""
        if not (paths := self.exist(folder, name)):
            return False
        first, own = read_state(paths[0]), read_state(paths[-1])
        together = _are_of_one_save(first.pop(_STAMP, None), own.pop(_STAMP, None))
        state = own if together and first.get("processes") == self._processes else first
        try:
            load(state)
        except StateError as error:
            alone = not together or paths[-1] != _path(folder, name, self._process)
            cause = f", whose last save left out rank {self._process}" if alone else ""
            raise StateError(f"the loader can't resume from {folder}{cause}: {error}") from None
        return True


def _path(folder: str, name: str, process: int) -> str:
    return os.path.join(folder, f"{name}_{process}.json")


def _are_of_one_save(first: Any, own: Any) -> bool:
    """Either neither rank has missed a save here, or both saved at one place in one run."""
    if first is None or own is None:
        return first is own
    in_step = own["place"] == first["place"] and own["time"] >= first["began"]
    return bool(own["saves"] == first["saves"] or in_step)
