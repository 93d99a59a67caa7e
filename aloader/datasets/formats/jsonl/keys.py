"""What the keys of a JSON file's objects hold, counted over the whole file."""

from __future__ import annotations

import collections
import itertools
from typing import Any

from aloader.datasets.formats.numbers import Numbers

_MAX_KEYS = 10_000  # Where keys are data, such as words, listing them would take unbounded memory.


class KeyCounts:
    """What each key has held so far."""

    def __init__(self) -> None:
        self._counts, self.rows = collections.Counter[str](), 0
        self._types: dict[str, set[type]] = collections.defaultdict(set)
        self._ends: dict[str, tuple[int, int]] = {}
        self._orders: set[tuple[str, ...]] = set()

    def add(self, records: list[dict[str, Any]]) -> None:
        self.rows += len(records)
        if len(self._counts) > _MAX_KEYS:
            return
        for keys, joined in _alike(records).items():
            if len(self._orders) < 2:
                self._orders.add(keys)
            for place, key in enumerate(keys):
                values = joined[place :: len(keys)]
                self._counts[key] += len(values)
                self._types[key] |= (types := {*map(type, values)})
                if int in types:
                    integers = [v for v in values if type(v) is int] if types - {int} else values
                    integers.extend(self._ends.get(key, ()))
                    self._ends[key] = min(integers), max(integers)

    def facts(self) -> dict[str, Any]:
        """``alike`` is whether all rows have the same keys in the same order."""
        keys = list(self._counts) if len(self._counts) <= _MAX_KEYS else None
        return {
            "keys": keys,
            "always": [key for key in keys or () if self._counts[key] == self.rows],
            "alike": keys is not None and len(self._orders) == 1,
            "numbers": {key: found for key in keys or () if (found := self._numbers(key))},
        }

    def _numbers(self, key: str) -> Numbers | None:
        types, (least, greatest) = self._types[key] - {type(None)}, self._ends.get(key, (0, 0))
        if not types <= {int, float} and types != {bool}:
            return None
        if types != {int}:
            dtype = "float64" if float in types else "bool" if types else None
        elif least >= -(2**63) and greatest < 2**63:
            dtype = "int64"
        elif least >= 0 and greatest < 2**64:
            dtype = "uint64"
        else:
            return None  # No array holds these, but a transform may still want them.
        return Numbers(dtype, type(None) in self._types[key], least, greatest)


def _alike(records: list[dict[str, Any]]) -> dict[tuple[str, ...], list[Any]]:
    """For each order of keys, the values of the rows that have it, end to end."""
    orders = [*map(tuple, records)]
    if orders and orders.count(orders[0]) == len(orders):
        return {orders[0]: [*itertools.chain.from_iterable(map(dict.values, records))]}
    alike = collections.defaultdict[tuple[str, ...], list[Any]](list)
    for order, record in zip(orders, records, strict=True):
        alike[order] += record.values()
    return alike
