"""The soak's sources, each with the batches that it must give."""

import itertools

import numpy as np

from aloader import Loader, Shards
from tests.soak import samples
from tests.soak.samples import NOISE, WORDS
from tests.support import Awaited, Made

BATCH_SIZE = 4
_LENGTH = 1001


def check(batch, labels, where):
    """Hold a batch to its labels, by arithmetic that the loader has no part in."""
    numbers, keys = labels
    assert batch["number"].tolist() == numbers.tolist(), (
        f"{where} is lost or repeated: it has samples {batch['number']}, and should have {numbers}"
    )
    words = np.lib.stride_tricks.sliding_window_view(NOISE, WORDS)[numbers % WORDS] ^ keys[:, None]
    tails = [np.bitwise_xor(NOISE[: samples.tail_length(k)], k).tobytes() for k in keys.tolist()]
    found = batch["words"]
    assert (found.shape, found.dtype) == (words.shape, words.dtype), f"{where} has another shape"
    assert found.tobytes() == words.tobytes() and batch["tail"] == tails, f"{where} is torn"


class Resumable:
    """Its labels are those of an undisturbed run with no worker, slab or large sample."""

    resumable = True

    def __init__(self, dataset, seed, **options):
        self._dataset, self._options = dataset, {"shuffle": True, "seed": seed, **options}
        self._epoch, self._labels = None, []

    def open(self, place, **options):
        return Loader(self._dataset, BATCH_SIZE, **self._options, **options)

    def labels(self, epoch, step):
        """None past the epoch's end."""
        if epoch != self._epoch:
            with Loader(self._dataset, BATCH_SIZE, workers=0, **self._options) as loader:
                loader.set_epoch(epoch)
                self._epoch, self._labels = epoch, list(loader)
            numbers = np.concatenate([numbers for numbers, _ in self._labels])
            assert sorted(numbers.tolist()) == list(range(_LENGTH))
        return self._labels[step] if step < len(self._labels) else None


class Live:
    """Large items without end, which reach the workers through slabs too."""

    resumable = False

    def __init__(self, seed, awaits):
        self._seed, self._awaits = seed, awaits

    def open(self, place, **options):
        numbers = itertools.count(place.step * BATCH_SIZE)
        items = (samples.body(number, self._key(number)) for number in numbers)

        async def awaited():
            for item in items:
                yield item

        return Loader(awaited() if self._awaits else items, BATCH_SIZE, **options)

    def labels(self, epoch, step):
        numbers = range(step * BATCH_SIZE, (step + 1) * BATCH_SIZE)
        return np.array(numbers, np.int64), np.array(list(map(self._key, numbers)), np.int64)

    def _key(self, number):
        return (number + 1 + (self._seed << 32)) * 0x9E3779B97F4A7C15 % (1 << 63)


def _shards():
    edges = [0, 3, 90, 200, 200, 450, 700, 705, _LENGTH]
    spans = list(itertools.starmap(range, itertools.pairwise(edges)))
    return Shards(spans, samples.read_shard, lanes=4, shuffle_buffer=30)


SOURCES = {
    "indexed": lambda seed: Resumable(Made(_LENGTH, samples.label), seed),
    "async": lambda seed: Resumable(Awaited(_LENGTH, samples.label), seed, concurrency=8),
    "shards": lambda seed: Resumable(_shards(), seed),
    "live": lambda seed: Live(seed, awaits=False),
    "async-live": lambda seed: Live(seed, awaits=True),
}
