"""Disjoint parts of a dataset. Which samples a seed gives to each is a stored format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from aloader.datasets.protocol import Indexed
from aloader.datasets.views.picks import ListedPicks, SplitPicks
from aloader.datasets.views.selection import Selection
from aloader.order.permutation import derive_key, hash_all, scaled
from aloader.order.weights import classes_of


def split(dataset: Indexed, shares: Any, seed: int, strata: Any) -> list[Indexed]:
    counts = _counts(shares, len(dataset))
    if strata is None:
        return _halved(dataset, counts, derive_key(seed))
    classes = classes_of("stratify", strata, len(dataset))
    draws = hash_all(np.arange(len(dataset), dtype=np.uint64), derive_key(seed))
    order = np.lexsort((draws, hash_all(classes.astype(np.uint64), derive_key(seed, 1))))
    parts = _dealt(order, counts, derive_key(seed, 2))
    return [Selection(dataset, ListedPicks(np.sort(part))) for part in parts]


def apportion(length: int, weights: list[Fraction]) -> list[int]:
    """Exact shares, rounded down. The largest remainders are rounded up, to make ``length``."""
    total = sum(weights)
    shares = [length * weight / total for weight in weights]
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(counts)), key=lambda number: counts[number] - shares[number])
    for number in by_remainder[: length - sum(counts)]:
        counts[number] += 1
    return counts


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes, Mapping, set)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not a {type(values).__name__}")
    return list(values)


def fractions(name: str, values: Any) -> list[Fraction]:
    values = listed(name, values)
    for number, value in enumerate(values):
        if not hasattr(value, "__float__") or getattr(value, "ndim", 0) > 0:
            raise TypeError(f"{name}[{number}] must be a number, not {value!r}")
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name}[{number}] must be finite and not negative, but is {value!r}")
    return [Fraction(float(value)) for value in values]


def _counts(shares: Any, length: int) -> list[int]:
    weights = fractions("shares", shares)
    total = sum(weights)
    are_counts = total == length and all(weight.denominator == 1 for weight in weights)
    if not weights or not (are_counts or math.isclose(total, 1, abs_tol=1e-6)):
        raise ValueError(
            f"shares must add up to 1, or be counts that add up to the {length:,} samples, "
            f"but they add up to {float(total):g}"
        )
    counts = [*map(int, weights)] if are_counts else apportion(length, weights)
    for number, (weight, count) in enumerate(zip(weights, counts, strict=True)):
        if weight and not count:
            raise ValueError(f"shares[{number}] gives its part none of the {length:,} samples")
    return counts


def _halved(dataset: Indexed, counts: list[int], key: int) -> list[Indexed]:
    if len(counts) == 1:
        return [dataset]
    middle, parts = len(counts) // 2, []
    for others, half in enumerate([counts[:middle], counts[middle:]]):
        picks = SplitPicks(len(dataset), sum(counts[:middle]), key, others=bool(others))
        parts += _halved(Selection(dataset, picks), half, derive_key(key, others))
    return parts


def _dealt(indices: np.ndarray, counts: list[int], key: int) -> list[np.ndarray]:
    """``indices`` are in order of class, so dealing them evenly gives each class its share."""
    if len(counts) == 1 or not len(indices):
        return [indices] * len(counts)
    middle, total = len(counts) // 2, len(indices)
    first = np.diff(scaled(np.arange(total + 1), sum(counts[:middle]), key % total, total)) > 0
    return [
        *_dealt(indices[first], counts[:middle], derive_key(key, 0)),
        *_dealt(indices[~first], counts[middle:], derive_key(key, 1)),
    ]
