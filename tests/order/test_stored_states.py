"""States that earlier releases wrote. Add to the folder, and never change what is in it.

Each file holds a ``state``, and the batches with their ``rng()`` draws that come ``after`` it: the
rest of its epoch and then the next.
"""

from pathlib import Path

import pytest

from aloader import Loader, TokenBatches, load_state
from tests.optional import stateful, torch, with_torch
from tests.resuming import plain, with_draw

FOLDER = Path(__file__).parent / "states"
ORDERS = {
    "indexed": lambda: {"batch_size": 2, "shuffle": True, "rank": 1, "world_size": 2},
    "tokens": lambda: {"batch_sampler": TokenBatches(range(1, 11), 20, shuffle=True)},
    "sampler": lambda: {"batch_size": 3, "sampler": range(9, -1, -1)},
    "batch_sampler": lambda: {"batch_sampler": [[4], [2, 0, 7], [1, 1]]},
    "stateful": lambda: {
        "batch_size": 2,
        "sampler": stateful().StatefulDistributedSampler(range(10), 2, 1, shuffle=False),
    },
    "generator": lambda: {
        "batch_size": 4,
        "sampler": torch.utils.data.RandomSampler(range(10), generator=torch.Generator()),
    },
}


@pytest.mark.parametrize(
    "path",
    [
        (with_torch if name in ("stateful", "generator") else str)(f"{name}-1.json")
        for name in ORDERS
    ],
)
async def test_a_stored_state_still_loads_and_gives_the_same_batches(path):
    stored = await load_state(FOLDER / path)
    loader = Loader(range(10), transform=with_draw, workers=0, **ORDERS[path.split("-")[0]]())
    loader.load_state_dict(stored["state"])
    assert plain([list(loader), list(loader)]) == stored["after"]
