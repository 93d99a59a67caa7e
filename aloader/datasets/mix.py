"""Several datasets as one, in given proportions. Which sample an index gives is a stored format.

Every epoch takes the same whole number of samples from each source. The indices are dealt evenly
between two halves of the sources, then between the halves of each half, and so on. A source is
read in one seeded order, round and round, and each epoch goes on where the last one stopped.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from aloader import context
from aloader._util import checks
from aloader._util.threads import ThreadPool
from aloader.datasets.sources import SourceKind, is_torch_iterable, reading_awaits
from aloader.order.permutation import Permutation, derive_key


def mix(
    datasets: Iterable[Any], weights: Iterable[float], *, length: int | None = None, seed: int = 0
) -> Mix:
    """An indexed dataset that draws from ``datasets`` in proportion to ``weights``.

    A small source repeats, and a large one is read further in each of a loader's epochs. By the end
    of any epoch, no sample of a source has been used twice more than another. The result is async
    if any source is.

    Args:
        weights: A source's share of the samples is its weight over their sum, whatever its size.
        length: Samples in an epoch. By default, as many as the sources with any weight hold.
        seed: For the order in which each source is read.
    """
    sources, shares = _listed("datasets", datasets), _listed("weights", weights)
    seed = checks.seed(seed)
    if len(sources) != len(shares):
        raise ValueError(f"there are {len(sources)} datasets but {len(shares)} weights")
    sizes = [_size(source, number) for number, source in enumerate(sources)]
    shares = [_weight(weight, number) for number, weight in enumerate(shares)]
    used = [number for number, share in enumerate(shares) if share]
    if not used:
        raise ValueError("weights must have at least one that is above zero")
    if length is None:
        length = sum(sizes[number] for number in used)
    length = checks.integer("length", length, 0, checks.MAX_COUNT)
    counts = _apportion(length, shares)
    for number in used:
        if not sizes[number]:
            raise ValueError(f"datasets[{number}] has no samples, so its weight must be 0")
        if length and not counts[number]:
            raise ValueError(
                f"weights[{number}] gives datasets[{number}] none of an epoch's {length} samples. "
                "Raise that weight or length, or make the weight 0."
            )
    parts = [_Part(sources[n], sizes[n], counts[n], derive_key(seed, n)) for n in used]
    return (AsyncMix if any(part.awaits for part in parts) else Mix)(parts)


class _Part:
    def __init__(self, source: Any, size: int, count: int, key: int) -> None:
        self.source, self.size, self.count = source, size, count
        self.awaits = reading_awaits(SourceKind.INDEXED, source)
        # A mix within a mix is even over any run of its indices, but not over a scattered few.
        self.order = None if isinstance(source, Mix) else Permutation(size, key)


class Mix:
    """What ``mix`` returns."""

    def __init__(self, parts: list[_Part]) -> None:
        self._parts = parts
        self._before = [0, *itertools.accumulate(part.count for part in parts)]

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, index: int) -> Any:
        part, index = self._locate(index, context.current_epoch())
        return part.source[index]

    @property
    def _moves(self) -> bool:
        """Whether an index may give another sample in another epoch."""
        return any(p.count % p.size or (p.order is None and p.source._moves) for p in self._parts)

    def _locate(self, index: int, epoch: int) -> tuple[_Part, int]:
        before, length = self._before, self._before[-1]
        if not -length <= (index := operator.index(index)) < length:
            raise IndexError(f"index {index} is out of range for a mix of {length} samples")
        index %= length
        low, high = 0, len(self._parts)
        while high - low > 1:
            middle = (low + high) // 2
            first_half, total = before[middle] - before[low], before[high] - before[low]
            # How many of the earlier indices went to the first half, and whether this one does.
            earlier, rest = divmod(index * first_half + total // 2, total)
            if rest + first_half >= total:
                high, index = middle, earlier
            else:
                low, index = middle, index - earlier
        part = self._parts[low]
        rounds, position = divmod(epoch * part.count + index, part.size)
        if part.order is not None:
            return part, part.order.at(position)
        inner: Mix = part.source
        return inner._locate(position, rounds)


class AsyncMix(Mix):
    """Its sync sources take turns on one thread, so that they block neither loop nor async ones."""

    async def __getitem__(self, index: int) -> Any:
        part, index = self._locate(index, context.current_epoch())
        if part.awaits:
            sample = part.source[index]  # torch's ConcatDataset may join both kinds.
            return await sample if inspect.iscoroutine(sample) else sample
        return await self._thread.run(operator.getitem, part.source, index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread"}

    @functools.cached_property
    def _thread(self) -> ThreadPool:
        thread = ThreadPool(1, "aloader-mix")
        weakref.finalize(self, _dismiss, thread)
        return thread


def _dismiss(thread: ThreadPool) -> None:
    with contextlib.suppress(RuntimeError):  # This may be that very thread, which can't be joined.
        thread.close(0)


def _apportion(length: int, weights: list[Fraction]) -> list[int]:
    """Exact shares, rounded down. The largest remainders are rounded up, to make ``length``."""
    total = sum(weights)
    shares = [length * weight / total for weight in weights]
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(counts)), key=lambda number: counts[number] - shares[number])
    for number in by_remainder[: length - sum(counts)]:
        counts[number] += 1
    return counts


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, (str, bytes, Mapping, set)) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not a {type(values).__name__}")
    return list(values)


def _size(source: Any, number: int) -> int:
    kind = type(source)
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if not indexed or isinstance(source, (str, bytes)) or is_torch_iterable(source):
        raise TypeError(
            f"datasets[{number}] must be an indexed dataset, with __len__ and __getitem__, and "
            f"{kind.__name__} is not"
        )
    return len(source)


def _weight(weight: Any, number: int) -> Fraction:
    if not hasattr(weight, "__float__") or getattr(weight, "ndim", 0) > 0:
        raise TypeError(f"weights[{number}] must be a number, not {weight!r}")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"weights[{number}] must be finite and not negative, but is {weight!r}")
    return Fraction(float(weight))
