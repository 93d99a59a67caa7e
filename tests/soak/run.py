"""The soak of one source: a consumer that checks every batch while events fall on it.

The first fifth has no event that ends a process, so that a leak in a worker shows. The first
three fifths are one loader's, so that a leak in a loader shows. The seed fixes the data and when
each event is due. Where in a worker's work it lands is up to the system.
"""

import asyncio
import functools
import gc
import json
import random
import warnings
from collections import Counter, deque
from pathlib import Path
from typing import NamedTuple

from tests import resources
from tests.soak import samples
from tests.soak.gauges import Gauges
from tests.soak.sources import SOURCES, check
from tests.soak.strikes import Strikes
from tests.support import eventually

_WORKERS = 3
_KEPT = 50  # More than the pool lends, so that some batches are copies.
_LONGEST_WAIT = 120


class Plan(NamedTuple):
    batches: int
    kills: int
    stops: int
    breaks: int
    resumes: int
    readings: int
    timeout: float = 3.0
    patience: float = 30.0
    """Seconds after which what is still held counts as a leak."""


class Place(NamedTuple):
    epoch: int = 0
    step: int = 0


def soak(name, plan, seed, folder):
    """What happened, as counts, and the gauges' readings. A failed check is an AssertionError."""
    before = resources.held()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "aloader's worker")
        warnings.filterwarnings("ignore", "A new loop leaves the rest")
        results = asyncio.run(_Consumer(name, plan, seed, Path(folder)).run())
    gc.collect()
    eventually(
        lambda: resources.held() <= before,
        lambda: f"left behind: {sorted(resources.held() - before)}",
        plan.patience,
    )
    return results


def _schedule(plan, chance):
    """Each event and the batch that it is due at, in order."""
    due = []
    for event, start in {"kills": 0.2, "stops": 0.2, "breaks": 0, "resumes": 0.6}.items():
        count = getattr(plan, event)
        due += [
            (start + (1 - start) * (at + chance.random()) / count, event) for at in range(count)
        ]
    due += [((at + 1) / plan.readings, "readings") for at in range(plan.readings)]
    return deque((share * plan.batches, event) for share, event in sorted(due))


class _Consumer:
    def __init__(self, name, plan, seed, folder):
        self._name, self._plan, self._source = name, plan, SOURCES[name](seed)
        self._random, self._counts = random.Random(f"{name} {seed}"), Counter()
        self._due = _schedule(plan, self._random)
        self._strikes = Strikes(folder / f"{name}.condemned", self._random, self._counts)
        self._gauges = Gauges(plan.patience)
        self._kept = deque()
        self._place = Place()
        self._workers_seen = set()
        self._loaded_at = 0

    async def run(self):
        self._open(_WORKERS)
        try:
            while self._due or not self._strikes.settled:
                worker = await self._step()
                if self._is_time():
                    event = self._due.popleft()[1]
                    await self._act(event, worker)
                    self._counts[event] += 1
        finally:
            await self._close()
            self._strikes.close()
        self._let_go(0)
        return self._counts, self._gauges.readings

    def _is_time(self):
        return (
            self._due
            and self._due[0][0] <= self._counts["batches"]
            and self._strikes.settled
            and (self._gauges.readings or len(self._workers_seen) >= _WORKERS)
        )

    async def _act(self, event, worker):
        if event == "kills":
            self._strikes.kill(worker)
        elif event == "stops":
            self._strikes.stop(worker)
        elif event == "breaks":
            self._break()
        elif event == "resumes":
            await self._resume()
        else:
            self._let_go(0)
            self._workers_seen.clear()
            await self._gauges.take(self._loader, self._workers)

    async def _step(self):
        """Take and check a batch. The result is the worker that made it."""
        if (labels := self._source.labels(*self._place)) is None:
            assert await self._next() is None, f"{self._where()} is past the epoch's end"
            self._place, self._batches = Place(self._place.epoch + 1), aiter(self._loader)
            labels = self._source.labels(*self._place)
        batch = await self._next()
        assert batch is not None, f"{self._where()} is lost: the epoch ended before it"
        check(batch, labels, self._where())
        self._counts["batches"] += 1
        self._counts["views"] += not _owns_its_memory(batch["words"])
        self._counts["bytes"] += batch["words"].nbytes + sum(map(len, batch["tail"]))
        if self._random.random() < 0.2:
            self._kept.append((batch, labels, f"{self._where()}, since it was delivered,"))
            self._let_go(_KEPT if self._random.random() < 0.98 else 0)
        self._place = self._place._replace(step=self._place.step + 1)
        self._strikes.batch_came()
        self._workers_seen.add(worker := int(batch["worker"][0]))
        return worker

    async def _next(self):
        async with asyncio.timeout(_LONGEST_WAIT):
            while self._random.random() < 0.2:
                waiting = asyncio.ensure_future(anext(self._batches, None))
                for _ in range(self._random.randrange(1, 6)):
                    await asyncio.sleep(0)
                waiting.cancel()
                await asyncio.wait([waiting])
                if not waiting.cancelled():
                    return waiting.result()
                self._counts["cancellations"] += 1
            return await anext(self._batches, None)

    def _let_go(self, keep):
        while len(self._kept) > keep:
            check(*self._kept.popleft())
            self._counts["checked again"] += 1

    def _break(self):
        """A new loop: a live source goes on, and the others begin the next epoch or are resumed."""
        is_peek = self._counts["batches"] <= self._loaded_at + 1  # That would not end its epoch.
        if self._source.resumable and (self._random.random() < 0.5 or is_peek):
            self._load(self._loader.state_dict())
        elif self._source.resumable:
            self._place = Place(self._place.epoch + 1)
        self._batches = aiter(self._loader)

    async def _resume(self):
        """A new loader, from a state that the old one had gone some way past."""
        place, state = self._place, self._source.resumable and self._loader.state_dict()
        for _ in range(self._random.randrange(4)):
            await self._step()
        await self._close()
        self._place = place
        self._open(self._random.randint(1, _WORKERS))
        if state:
            self._load(state)

    def _load(self, state):
        self._loaded_at = self._counts["batches"]
        self._loader.load_state_dict(json.loads(json.dumps(state)))
        if self._source.labels(*self._place) is None:
            self._place = Place(self._place.epoch + 1)

    def _open(self, workers):
        transform = functools.partial(samples.finish, self._strikes.path)
        options = {"transform": transform, "workers": workers, "timeout": self._plan.timeout}
        # A prefetch that tunes itself would move the gauges, and hide a slow leak.
        self._loader = self._source.open(self._place, prefetch=2, **options)
        self._workers = workers
        self._batches = aiter(self._loader)

    async def _close(self):
        await self._loader.aclose()
        self._counts["restarts"] += self._loader.stats().restarts

    def _where(self):
        return f"{self._name}: batch {self._place.step} of epoch {self._place.epoch}"


def _owns_its_memory(array):
    while hasattr(array.base, "base"):
        array = array.base
    return not hasattr(array.base, "address")
