"""The decoded lengths of many clips, from their headers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from aloader.errors import warn
from aloader.media.audio.clips import BadClip, Header
from aloader.media.specs import Audio

_STEP = 1024


def clip_lengths(
    spec: Audio,
    count: int,
    header_of: Callable[[int], Header | None],
    each: Callable[..., Iterable[Any]] = map,
) -> np.ndarray:
    """0 where there is no clip, or none that could be decoded. ``each`` may map side by side.

    One bad file among a million must not stop this: it is a bad sample when it is read.
    """
    faults: dict[int, str] = {}

    def length_of(index: int) -> int:
        try:
            header = header_of(index)
        except BadClip as error:
            faults[index] = str(error)
            return 0
        return 0 if header is None else header.length(spec)

    lengths = np.empty(count, np.int64)
    for start in range(0, count, _STEP):
        indices = range(start, min(start + _STEP, count))
        lengths[start : indices.stop] = [*each(length_of, indices)]
    if faults:
        warn(
            f"{len(faults):,} of {count:,} audio files can't be read, and have the length 0. "
            f"Leave them out with select(lengths > 0). The first: {faults[min(faults)]}"
        )
    return lengths
