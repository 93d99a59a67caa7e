"""A seeded permutation of ``range(length)`` that is computed, never stored.

The order for a seed is a stored format. It uses only 64-bit integer arithmetic, so it can't
depend on NumPy's generators or on the platform.

A short range is sorted by a hash of each index, which makes all orders equally likely. A long one
goes through a Feistel network over a ``rows`` by ``columns`` grid that just covers it; the few
results that fall outside the range go through again until they fall inside.
"""

from __future__ import annotations

import math

import numpy as np

_SORTED_UP_TO = 4096
_ROUNDS = 8
_FEW = 12  # So many positions take less time one by one than together.
_MASK = (1 << 64) - 1
# The increment and multipliers of the SplitMix64 generator.
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive_key(*numbers: int) -> int:
    """One well-mixed 64-bit number from several."""
    key = 0
    for number in numbers:
        key = ((key ^ number) + _GAMMA) & _MASK
        key = ((key ^ (key >> 30)) * _FIRST) & _MASK
        key = ((key ^ (key >> 27)) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def hash_all(values: np.ndarray, key: int) -> np.ndarray:
    """A 64-bit hash of each ``uint64``. No two values have the same one."""
    mixed: np.ndarray = values * np.uint64(_GAMMA)
    mixed += np.uint64(key)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(_FIRST)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(_SECOND)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def scaled(values: np.ndarray, times: int, plus: int, over: int) -> np.ndarray:
    """``(values * times + plus) // over``, exactly, also where the product is past ``int64``."""
    fits = (int(values.max(initial=0)) + 1) * times + plus < 1 << 63
    return np.asarray(
        ((values if fits else values.astype(object)) * times + plus) // over, np.int64
    )


class Permutation:
    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._table = None
        if length <= _SORTED_UP_TO:
            self._table = np.argsort(hash_all(np.arange(length, dtype=np.uint64), key))
        else:
            rows = math.isqrt(length - 1) + 1
            self._sides = np.uint64(rows), np.uint64(-(-length // rows))
            self._keys = [derive_key(key, number) for number in range(_ROUNDS)]

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        """The index at each position, as ``int64``."""
        if self._table is not None:
            return np.take(self._table, positions)
        values = self._network(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= np.uint64(self._length))) > _FEW:
            values[outside] = self._network(values[outside])
        values[outside] = [*map(self.at, values[outside].tolist())]
        return values.astype(np.int64)

    def at(self, position: int) -> int:
        """The index at one position. For so little work, plain integers beat NumPy tenfold."""
        if self._table is not None:
            return int(self._table[position])
        side, other_side = map(int, self._sides)
        while True:
            half, other_half = divmod(position, other_side)
            for key in self._keys:
                mixed = (other_half * _GAMMA + key) & _MASK
                mixed = ((mixed ^ (mixed >> 30)) * _FIRST) & _MASK
                mixed = ((mixed ^ (mixed >> 27)) * _SECOND) & _MASK
                half = (half + (((mixed ^ (mixed >> 31)) >> 32) * side >> 32)) % side
                half, other_half, side, other_side = other_half, half, other_side, side
            if (position := half * other_side + other_half) < self._length:
                return position

    def _network(self, values: np.ndarray) -> np.ndarray:
        side, other_side = self._sides
        half, other_half = np.divmod(values, other_side)
        for key in self._keys:
            # half = (half + a hash of other_half, scaled to the side) mod side, with no division.
            half += ((hash_all(other_half, key) >> np.uint64(32)) * side) >> np.uint64(32)
            half = np.minimum(half, half - side)
            half, other_half, side, other_side = other_half, half, other_side, side
        result: np.ndarray = half * other_side + other_half
        return result
