"""What a worker does for ``prepare``: read some samples, apply the function, and encode a block.

To the engine this is a dataset whose ``__getitems__`` gives a whole batch. So it is the engine that
finds and names a sample which raises or kills its worker.
"""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from aloader.batch import tensors
from aloader.datasets.protocol import Indexed, Out, Singly
from aloader.datasets.reading import as_columns, awaits, gives_arrays, read_samples
from aloader.datasets.sources import is_async
from aloader.datasets.views.mapped import checked_columns
from aloader.prepare.encoding import Encoded, by_field, encode
from aloader.prepare.plan import PROBE_ROWS
from aloader.prepare.values import plain_copy

_AWAITED_AT_ONCE = 32


def work_for(
    source: Indexed, function: Callable[[Any], Any] | None, batched: bool, arranged: bool
) -> Encoder:
    """``arranged``: samples aren't read in their order, so each row's origin is noted."""
    is_awaited = awaits(source) or is_async(function)
    if batched and is_awaited:
        raise TypeError("batched=True needs a sync function and a sync dataset")
    kind = _Batched if batched else _Awaiting if is_awaited else Encoder
    return kind(source, as_it_is if function is None else function, arranged)


def as_it_is(value: Any) -> Any:
    return value


class Encoder(Indexed):
    def __init__(self, source: Indexed, function: Callable[[Any], Any], arranged: bool) -> None:
        self._source, self._function, self._arranged = source, function, arranged

    def __len__(self) -> int:
        return len(self._source)

    def read_ahead(self, numbers: Sequence[int]) -> None:
        self._source.read_ahead(numbers)

    def __getitems__(self, indices: list[int]) -> Any:
        given, made, weight = self._read(indices), [], 0
        for at in range(len(indices)):  # A plain loop would end quietly at an IndexError.
            sample = given[at]
            weight += _weight(sample) if len(indices) <= PROBE_ROWS else 0
            made.append(plain_copy(self._function(sample)))
        return self._encode(made, indices, weight)

    def _read(self, indices: list[int]) -> Sequence[Any]:
        try:
            return read_samples(self._source, np.array(indices, np.int64), Out(range(len(indices))))
        except (ConnectionError, TimeoutError):
            raise
        except Exception:  # What can't be read as a batch may be readable singly.
            return Singly(lambda at: self._source[indices[at]], len(indices))

    def _encode(self, samples: list[Any], indices: list[int], weight: int) -> Encoded:
        kept = [at for at, sample in enumerate(samples) if sample is not None]
        origins = [indices[at] for at in kept] if self._arranged else None
        return encode(by_field([samples[at] for at in kept]), origins)._replace(weight=weight)


class _Awaiting(Encoder):
    async def __getitems__(self, indices: list[int]) -> Encoded:
        made: list[Any] = [None] * len(indices)
        todo, errors, weights = enumerate(indices), list[BaseException](), list[int]()

        async def read() -> None:
            try:
                while not errors and (task := next(todo, None)):
                    sample = await _result(self._source[task[1]])
                    weights.append(_weight(sample) if len(indices) <= PROBE_ROWS else 0)
                    made[task[0]] = plain_copy(await _result(self._function(sample)))
            except BaseException as error:  # A task's SystemExit would end the worker's loop.
                errors.append(error)

        await asyncio.gather(*(read() for _ in range(min(_AWAITED_AT_ONCE, len(indices)))))
        if errors:
            raise errors[0]
        return self._encode(made, indices, sum(weights))


class _Batched(Encoder):
    def __getitems__(self, indices: list[int]) -> Encoded:
        if not self._arranged:
            columns, weight = self._apply(indices)
            return encode(columns or {None: []}, None)._replace(weight=weight)
        # The function may drop, add or move rows, so only a call for each shows whose they are.
        made, origins, weight = [], list[int](), 0
        for index in indices:
            columns, more = self._apply([index])
            rows = zip(*columns.values(), strict=True)
            made += [plain_copy(dict(zip(columns, row, strict=True))) for row in rows]
            origins += [index] * (len(made) - len(origins))
            weight += more
        return self._encode(made, origins, weight)

    def _apply(self, indices: list[int]) -> tuple[dict[str | None, Sequence[Any]], int]:
        given = as_columns(self._read(indices), gives_arrays(self._source))
        weight = _weight(given) if len(indices) <= PROBE_ROWS else 0
        if (made := self._function(given)) is None:
            return {}, weight
        named = made.items() if isinstance(made, Mapping) else ()
        lengths = {
            name: len(column)
            for name, column in named
            if isinstance(column, Sized) and not isinstance(column, (str, bytes))
        }
        if len(set(lengths.values())) > 1 or not all(type(name) is str for name in lengths):
            raise ValueError(
                f"a batched function must give columns of one length, named by text, not {lengths}"
            )
        if any(tensors.is_tensor_type(type(column)) for _, column in named):
            made = plain_copy(made)  # Without their gradients.
        columns = checked_columns(made, max(lengths.values(), default=0))
        return {name: [*columns.values_of(each)] for name, each in columns.columns.items()}, weight


async def _result(value: Any) -> Any:
    return await value if inspect.iscoroutine(value) else value


def _weight(value: Any) -> int:
    """Roughly the bytes of a sample of any type."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, (Mapping, list, tuple)):
        return sum(map(_weight, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "getbands"):  # One of Pillow's images.
        return int(math.prod(value.size)) * 4
    return size if type(size := getattr(value, "nbytes", None)) is int else 8
