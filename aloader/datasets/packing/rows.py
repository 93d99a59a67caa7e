"""Filling a batch's rows from their pieces, and finding the pieces' bounds in a batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.columns import Column, Columns
from aloader.datasets.protocol import Out

TOKENS, LABELS, POSITIONS, SEGMENTS = "input_ids", "labels", "position_ids", "segment_ids"


class Row(NamedTuple):
    sizes: list[int]
    """Of each piece."""
    room: int
    """What is left for padding."""
    fields: Mapping[Any, list[np.ndarray]]
    """Each field's pieces, and then its padding if there is room."""
    ignored: Any
    """The label for padding and for first tokens."""


def filled(rows: Sequence[Row], paddings: Mapping[Any, np.ndarray], out: Out) -> Columns:
    """``paddings`` have the shape and dtype of a row of each field."""
    count, length = len(rows), len(next(iter(paddings.values())))
    columns: dict[Any, Column] = {}

    def flat(name: Any, shape: tuple[int, ...] = (), dtype: Any = np.int64) -> np.ndarray:
        column = columns[name] = out.empty((count, length, *shape), dtype)
        return column.reshape(count * length, *shape)

    flats = {}
    for name, like in paddings.items():
        pieces = [piece for row in rows for piece in row.fields[name]]
        flats[name] = flat(name, like.shape[1:], like.dtype)
        np.concatenate(pieces, out=flats[name], casting="unsafe")
    labels = flats.get(LABELS)
    if labels is None and TOKENS in flats:
        (labels := flat(LABELS, flats[TOKENS].shape[1:], flats[TOKENS].dtype))[:] = flats[TOKENS]
    positions, segments, ramp, at = flat(POSITIONS), flat(SEGMENTS), _ramp(length), 0
    for sizes, room, _, ignored in rows:
        for number, size in enumerate(sizes, 1):
            stop = at + size
            positions[at:stop], segments[at:stop] = ramp[:size], number
            if labels is not None:
                labels[at] = ignored
            at = stop
        if room:
            positions[at : at + room] = segments[at : at + room] = 0
            if labels is not None:
                labels[at : at + room] = ignored
            at += room
    return Columns(columns)


@functools.lru_cache(8)
def _ramp(length: int) -> np.ndarray:
    return np.arange(length, dtype=np.int64)


def cu_seqlens(batch: Any) -> Any:
    """The bounds of the sequences in a packed batch whose rows are laid end to end, as ``int32``.

    This is what attention kernels for variable lengths take. A row's padding is a sequence too.
    For tensors the result is a tensor on their device, which has to be waited for.

    Args:
        batch: A batch or a row of ``pack``, or its ``segment_ids``.
    """
    segments = batch[SEGMENTS] if isinstance(batch, Mapping) else batch
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(segments, torch.Tensor)
    ids = np.asarray(segments.cpu() if is_tensor else segments)
    if not 1 <= ids.ndim <= 2 or ids.dtype.kind not in "iu" or ids.size >= 1 << 31:
        raise ValueError(
            f"segment_ids must be a row or a batch of under 2**31 integers, not {ids.dtype} of "
            f"shape {ids.shape}"
        )
    begins = np.ones(ids.shape, bool)
    np.not_equal(ids[..., 1:], ids[..., :-1], out=begins[..., 1:])
    bounds = np.append(np.flatnonzero(begins), ids.size).astype(np.int32)
    return torch.from_numpy(bounds).to(segments.device) if torch and is_tensor else bounds
