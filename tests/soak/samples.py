"""The soak's samples. Workers import this module, so it stays light.

Every word of a sample depends on its key, which is new in each epoch. So nothing that an earlier
batch left in a slab can pass for a part of a later one.
"""

import functools
import os

import numpy as np

import aloader
from tests import faults

WORDS = 4096
NOISE = np.random.default_rng(0).integers(1 << 63, size=1 << 17)
_ENDS = faults.be_killed, faults.exit_quietly


def tail_length(key):
    """In words. A rare long one makes a slab grow, and the pool retire it later."""
    return len(NOISE) if key % 2003 == 0 else key % 150


def label(number):
    """What a sample is made from."""
    return number, int(aloader.rng().integers(1 << 63))


def read_shard(shard):
    return map(label, shard)


def body(number, key):
    return {
        "number": number,
        "words": NOISE[number % WORDS :][:WORDS] ^ key,
        "tail": (NOISE[: tail_length(key)] ^ key).tobytes(),
    }


@functools.cache
def _condemned(path):
    return np.memmap(path, np.int64, "r").view(np.ndarray)


def finish(path, sample):
    """The transform. The process whose id is in the file at ``path`` ends within a batch."""
    sample = sample if type(sample) is dict else body(*sample)
    if _condemned(path)[0] == os.getpid() and sample["number"] % 3 == 0:
        _ENDS[sample["number"] % 2]()
    return sample | {"worker": os.getpid()}
