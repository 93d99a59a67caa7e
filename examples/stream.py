"""Load data that has no length: a live source, and sharded files with a save and a resume.

python examples/stream.py
"""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aloader


async def sensor() -> AsyncIterator[int]:
    """Readings that come in bursts of six."""
    for first in range(0, 18, 6):
        await asyncio.sleep(0.5)
        for reading in range(first, first + 6):
            yield reading


async def live() -> None:
    # With max_wait, the end of a burst leaves as a short batch, and doesn't wait for the next.
    loader = aloader.Loader(sensor(), batch_size=4, transform=lambda x: 10 * x, max_wait=0.05)
    async with loader:
        async for batch in loader:
            print("live:", batch.tolist())


def write_shards(folder: Path) -> list[Path]:
    paths = [folder / f"{number}.jsonl" for number in range(4)]
    for number, path in enumerate(paths):
        path.write_text("".join(json.dumps({"id": 12 * number + n}) + "\n" for n in range(12)))
    return paths


def read(path: Path) -> Iterator[dict[str, int]]:
    """Runs in the workers, on each shard."""
    with path.open() as lines:
        yield from map(json.loads, lines)


async def sharded(folder: Path) -> None:
    shards = aloader.Shards(write_shards(folder), read, shuffle_buffer=8)
    checkpoint = folder / "state.json"

    async with aloader.Loader(shards, batch_size=6, shuffle=True, seed=0, workers=2) as loader:
        step = 0
        async for batch in loader:
            print("shards:", batch["id"].tolist())
            if (step := step + 1) == 3:
                await aloader.save_state(loader.state_dict(), checkpoint)
                break

    # A new loader goes on from the next batch, even with another number of workers.
    async with aloader.Loader(shards, batch_size=6, shuffle=True, seed=0, workers=1) as loader:
        loader.load_state_dict(await aloader.load_state(checkpoint))
        async for batch in loader:
            print("resumed:", batch["id"].tolist())


async def main() -> None:
    await live()
    with tempfile.TemporaryDirectory() as folder:
        await sharded(Path(folder))


if __name__ == "__main__":
    asyncio.run(main())
