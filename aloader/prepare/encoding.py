"""From some samples to the bytes of one block. This is part of the stored format.

Dicts with the same text keys are stored by field. Any other samples are one field, named None.
A field is its values end to end. Unless they all have one length, ``int64`` offsets follow, and
for text and records then what ``len`` gives for each, or -1.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.prepare.records import Buffer, to_bytes, write_record
from aloader.prepare.values import Kind, flatten

RAGGED = -1


class StoredField(NamedTuple):
    name: str | None
    kind: Kind
    start: int
    """Of the values, in bytes."""
    offsets: int
    """Where the offsets start, in bytes."""
    length: int
    """Of every row, or ``RAGGED``."""


class Encoded(NamedTuple):
    rows: int
    fields: list[StoredField]
    data: np.ndarray
    origins: int | None
    """Where each row's index in the source is stored, if they are."""
    weight: int = 0
    """About how many bytes the samples took before the function. It isn't stored."""


def by_field(samples: list[Any]) -> Mapping[str | None, Sequence[Any]]:
    first = samples[0] if samples else None
    if type(first) is dict and first and all(type(key) is str for key in first):  # noqa: SIM102
        if all(type(sample) is dict and sample.keys() == first.keys() for sample in samples):
            return {name: [sample[name] for sample in samples] for name in first}
    return {None: samples}


def encode(columns: Mapping[str | None, Sequence[Any]], origins: Sequence[int] | None) -> Encoded:
    buffer, rows = Buffer(), len(next(iter(columns.values())))
    fields = [_write_field(name, values, buffer) for name, values in columns.items() if rows]
    buffer.align()
    place = None if origins is None else buffer.add(np.array(origins, "<i8"))
    return Encoded(rows, fields, np.frombuffer(b"".join(buffer.pieces), np.uint8), place)


def _write_field(name: str | None, values: Sequence[Any], buffer: Buffer) -> StoredField:
    start, types = buffer.align(), set(map(type, values))
    if (flat := flatten(values)) is not None:
        buffer.add(flat.array)
        if len(set(flat.lengths)) == 1:
            return StoredField(name, flat.kind, start, 0, flat.lengths[0])
        kind, offsets = flat.kind, np.cumsum([0, *flat.lengths], dtype="<i8")
    elif types in ({str}, {bytes}):
        kind = Kind("text" if types == {str} else "bytes")
        pieces = [*map(to_bytes, values)] if types == {str} else values
        buffer.add(b"".join(pieces))
        offsets = np.append(np.cumsum([0, *map(len, pieces)]), [*map(len, values)])
    else:
        kind, ends = Kind("record"), [0]
        for value in values:
            write_record(value, buffer, "the sample" if name is None else f"sample[{name!r}]")
            ends.append(buffer.size - start)
        offsets = np.array([*ends, *map(_length, values)])
    return StoredField(name, kind, start, buffer.add(offsets.astype("<i8")), RAGGED)


def _length(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        return -1
