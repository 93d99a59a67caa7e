"""Plug in a device of your own, check it, and load batches on to it.

    python examples/custom_device.py

The "device" here is a folder: an array on it is a file, and a thread stands in for the copy engine.
"""

from __future__ import annotations

import asyncio
import tempfile
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

import aloader
from aloader.devices import Device, Event, Stream
from aloader.testing import check_device


class Folder(Device):
    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def open_stream(self) -> Stream:
        return Writer(self.path)


class Writer(Stream):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []

    def copy(self, array: np.ndarray) -> Path:
        # The loader leaves the array alone until the next event is done.
        file = self._folder / f"{uuid.uuid4()}.npy"
        self._writes.append(self._thread.submit(np.save, file, array))
        return file

    def record(self) -> Event:
        writes, self._writes = self._writes, []
        return Written(writes)

    def close(self) -> None:
        self._thread.shutdown()


class Written(Event):
    def __init__(self, writes: list[Future[None]]) -> None:
        self._writes = writes

    def done(self) -> bool:
        return all(write.done() for write in self._writes)

    def wait(self) -> None:
        wait(self._writes)  # All of them first: an error must mean that none is still reading.
        for write in self._writes:
            write.result()


async def load(device: Folder) -> None:
    dataset = [{"values": np.full(3, index), "name": f"sample {index}"} for index in range(6)]
    async with aloader.Loader(dataset, batch_size=2, workers=1, device=device) as loader:
        async for batch in loader:
            print(batch["name"], "sum to", np.load(batch["values"]).sum())


def main() -> None:
    with tempfile.TemporaryDirectory() as path:
        device = Folder(path)
        check_device(device, read=np.load)
        print("The device passes the check.")
        asyncio.run(load(device))


if __name__ == "__main__":
    main()
