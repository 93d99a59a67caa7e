"""Filling a batch's rows from their pieces, and finding the pieces' bounds in a batch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aloader.datasets.protocol import Out

TOKENS, LABELS, POSITIONS, SEGMENTS = "input_ids", "labels", "position_ids", "segment_ids"


class PackedBatch:
    """Its rows may be put in any order, and by several datasets."""

    def __init__(self, count: int, paddings: Mapping[Any, np.ndarray], out: Out) -> None:
        """``paddings`` have the shape and dtype of a row of each field."""
        likes = dict(paddings)
        self._copies_labels = LABELS not in likes and TOKENS in likes
        if self._copies_labels:
            likes[LABELS] = likes[TOKENS]
        likes[POSITIONS] = likes[SEGMENTS] = self._ramp = _ramp(len(next(iter(likes.values()))))
        self.columns: dict[Any, Any] = {
            name: out.empty((count, *like.shape), like.dtype) for name, like in likes.items()
        }

    def put(
        self,
        row: int,
        pieces: Iterable[Sequence[np.ndarray]],
        paddings: Mapping[Any, np.ndarray],
        ignored: Any,
    ) -> None:
        """Each piece has a part for each of ``paddings``. ``ignored`` is the label that is none."""
        columns, ramp, starts, at = self.columns, self._ramp, [], 0
        targets = [columns[name][row] for name in paddings]
        positions, segments = columns[POSITIONS][row], columns[SEGMENTS][row]
        for parts in pieces:
            starts.append(at)
            span = slice(at, at := at + len(parts[0]))
            for target, part in zip(targets, parts):  # noqa: B905
                target[span] = part
            positions[span], segments[span] = ramp[: len(parts[0])], len(starts)
        if is_padded := at < len(ramp):
            positions[at:] = segments[at:] = 0
            for target, padding in zip(targets, paddings.values(), strict=True):
                target[at:] = padding[at:]
        if LABELS in columns:
            labels = columns[LABELS][row]
            if self._copies_labels:
                labels[:] = columns[TOKENS][row]
            for start in starts:
                labels[start] = ignored
            if is_padded:
                labels[at:] = ignored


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
