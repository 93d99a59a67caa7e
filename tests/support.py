"""Datasets and signals for tests. Workers import this module, so it stays light."""

import asyncio
import os
import sys
import time
from pathlib import Path

import numpy as np


class Made:
    """Sample ``i`` is ``make(i)``."""

    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Awaited(Made):
    """The same, as an async dataset. ``make`` may be async too."""

    async def __getitem__(self, index):
        await asyncio.sleep(0)
        sample = self.make(index)
        return await sample if asyncio.iscoroutine(sample) else sample


def picture(index):
    """A sample that is large enough to be delivered as a view of a slab."""
    return {"image": np.full((200, 100), index, np.int32), "index": index}


def assert_whole(batch):
    images, indices = np.asarray(batch["image"]), np.asarray(batch["index"])
    assert images.shape == (len(indices), 200, 100)
    assert (images == indices[:, None, None]).all()


def eventually(condition, explain=str, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"it never happened. {explain()}"
        time.sleep(0.002)


async def soon(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.002)


class Gate:
    """An event and a log that work across processes."""

    def __init__(self, path):
        self._open, self._log = Path(f"{path}.open"), Path(f"{path}.log")
        self._log.touch()

    def open(self):
        self._open.touch()

    def is_open(self):
        return self._open.exists()

    def wait(self):
        eventually(self.is_open)

    def note(self, value):
        descriptor = _open_to_append(self._log)
        os.write(descriptor, f"{value}\n".encode())
        os.close(descriptor)
        return value

    def notes(self):
        return [int(line) for line in self._log.read_text().split()]


def _open_to_append(path):
    if sys.platform != "win32":
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    import _winapi
    import msvcrt

    # O_APPEND is a seek and then a write there, so two processes would overwrite each other.
    append_only, shared = 0x100004, 7
    handle = _winapi.CreateFile(str(path), append_only, shared, 0, _winapi.OPEN_EXISTING, 0, 0)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def hold_the_gil():
    """Never returns, and lets no other thread of this process run."""
    import ctypes

    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(-1)
    while True:
        ctypes.PyDLL(None).sleep(1000)


async def collect(batches):
    return [batch async for batch in batches]


async def lists(batches):
    return [batch.tolist() async for batch in batches]


async def outcomes(loader):
    """Each batch, or the error that was raised in its place."""
    found, batches = [], aiter(loader)
    while True:
        try:
            found.append(await anext(batches))
        except StopAsyncIteration:
            return found
        except Exception as error:
            found.append(error)
            assert len(found) < 1000, error
