"""Filling a batch's rows from their pieces, and finding the pieces' bounds in a batch."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Out

TOKENS, LABELS, POSITIONS, SEGMENTS = "input_ids", "labels", "position_ids", "segment_ids"
MASK, USE_CACHE = "attention_mask", "use_cache"
"""Given a mask or a cache, transformers ignores the bounds that the positions show. So a row has no
mask, and turns the cache off with an empty tuple: unlike False, that is still false in a batch."""


Row = tuple[Sequence[Sequence[np.ndarray]], Mapping[Any, np.ndarray]]
"""Its pieces, each with a part for each field, and a row of each field's padding."""


def columns_of(rows: Sequence[Row], ignored: Any, out: Out) -> dict[Any, Any]:
    """A batch. The rows are laid end to end, so that one call fills each field."""
    likes = rows[0][1]
    ramp = _ramp(length := len(next(iter(likes.values()))))
    parts: list[Sequence[np.ndarray]] = []
    numbers: list[int] = []
    sizes, padded = [], []
    for row, (pieces, paddings) in enumerate(rows):
        parts += pieces
        sizes += (own := [len(piece[0]) for piece in pieces])
        numbers += range(1, len(own) + 1)
        if rest := length - sum(own):
            parts.append([padding[:rest] for padding in paddings.values()])
            sizes.append(rest)
            numbers.append(0)
            padded.append((row, slice(-rest, None)))

    def column(name: Any, like: np.ndarray) -> np.ndarray:
        columns[name] = block = out.empty((len(rows), *like.shape), like.dtype)
        return block.reshape(len(rows) * length, *like.shape[1:])

    columns: dict[Any, Any] = {}
    flat = {name: column(name, like) for name, like in likes.items()}
    for target, values in zip(flat.values(), zip(*parts, strict=True), strict=True):
        np.concatenate(values, out=target, casting="unsafe")
    if LABELS not in flat and TOKENS in flat:
        flat[LABELS] = column(LABELS, likes[TOKENS])
        flat[LABELS][:] = flat[TOKENS]
    np.concatenate([ramp[:size] for size in sizes], out=column(POSITIONS, ramp))
    column(SEGMENTS, ramp)[:] = np.array(numbers, np.int32).repeat(sizes)
    for place in padded:
        columns[POSITIONS][place] = 0
    if LABELS in flat:
        flat[LABELS][[0, *itertools.accumulate(sizes[:-1])]] = ignored
        for place in padded:
            columns[LABELS][place] = ignored
    if TOKENS in flat:
        columns[USE_CACHE] = [()] * len(rows)
    return columns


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
