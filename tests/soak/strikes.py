"""Killing and stopping workers, within what the loader promises to survive."""

import contextlib
import threading

import numpy as np
import psutil

from tests import resources

# More than can be undelivered at once. So only a second kill can hit a batch that is being made
# again, and no sample is struck so often that it would rightly be blamed.
_BATCHES_BETWEEN = 40
_SECOND_KILL_EVERY = 4


class Strikes:
    def __init__(self, path, random, counts):
        self.path = str(path)
        self._condemned = np.memmap(path, np.int64, "w+", shape=1)
        self._random, self._counts = random, counts
        self._victim = self._thread = None
        self._calm = _BATCHES_BETWEEN

    def batch_came(self):
        if self._victim is not None and not self._thread.is_alive() and _is_gone(self._victim):
            self._victim, self._condemned[0] = None, 0
        self._calm = 0 if self._victim is not None else self._calm + 1

    @property
    def settled(self):
        """Whether the last victim is gone, and the batches that it held have been delivered."""
        return self._calm >= _BATCHES_BETWEEN

    def kill(self, pid):
        number = self._counts["kills"]
        if number % 2:
            self._strike(pid, self._condemn)
        elif number // 2 % _SECOND_KILL_EVERY == _SECOND_KILL_EVERY - 1:
            self._strike(pid, self._kill_two, self._random.random())
        else:
            self._strike(pid, psutil.Process.kill)

    def stop(self, pid):
        self._strike(pid, psutil.Process.suspend)

    def close(self):
        if self._thread is not None:
            self._thread.join()
        del self._condemned  # Windows can't remove a file that is mapped.

    def _strike(self, pid, act, *args):
        """From a thread, so that it falls at no particular point of the consumer's step."""
        self._victim, self._calm = psutil.Process(pid), 0
        self._thread = threading.Timer(self._random.random() / 500, act, (self._victim, *args))
        self._thread.start()

    def _condemn(self, victim):
        self._condemned[0] = victim.pid

    def _kill_two(self, victim, chance):
        """The second is starting in the first one's place, or making its batches again."""
        victim.kill()
        threading.Event().wait(chance**3 / 4)
        if others := [child for child in resources.children() if child != victim]:
            with contextlib.suppress(psutil.NoSuchProcess):
                others[int(chance * 1000) % len(others)].kill()
                self._counts["second kills"] += 1


def _is_gone(process):
    return resources.is_gone(process.pid) or not process.is_running()  # Ids are reused.
