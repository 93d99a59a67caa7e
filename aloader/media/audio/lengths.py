"""The decoded lengths of many clips, from their headers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from aloader.errors import warn
from aloader.media.audio.clips import BadClip, Header
from aloader.media.specs import Audio

T = TypeVar("T")


def clip_lengths(
    spec: Audio,
    clips: Iterable[T],
    header_of: Callable[[T], Header | None],
    each: Callable[..., Iterable[Any]] = map,
) -> np.ndarray:
    """0 where there is no clip, or none that could be decoded. ``each`` may map side by side.

    One bad file among a million must not stop this: it is a bad sample when it is read.
    """
    faults: dict[int, str] = {}

    def length_of(numbered: tuple[int, T]) -> int:
        try:
            header = header_of(numbered[1])
        except BadClip as error:
            faults[numbered[0]] = str(error)
            return 0
        return 0 if header is None else header.length(spec)

    lengths = np.fromiter(each(length_of, enumerate(clips)), np.int64)
    if faults:
        warn(
            f"{len(faults):,} of {len(lengths):,} audio files can't be read, and have the length "
            f"0. Leave them out with select(lengths > 0). The first: {faults[min(faults)]}"
        )
    return lengths
