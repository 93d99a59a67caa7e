"""The top rows of a JPEG, from libjpeg-turbo, with exactly the pixels that Pillow gives.

Most of a JPEG's cost is its entropy code, which has to be read from the top. So the saving is in
stopping at the last row that is needed, which is done by lowering the height in the header.
"""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

import numpy as np

_SEQUENTIAL, _SCAN, _RESTARTS = (0xC0, 0xC1), 0xDA, 0xDD
# What libjpeg says when it has written every row, and has passed over the rest to the file's end.
_STOPPED_EARLY = "extraneous bytes before marker 0xd9"


def top_rows(
    data: bytes, shape: tuple[int, int], rows: int, shrink: int, channels: int
) -> np.ndarray | None:
    """At least ``rows`` rows of the picture at 1/``shrink`` size. A fourth channel is padding.

    None leaves the file to Pillow: without simplejpeg, or if libjpeg has any complaint.
    """
    if not (simplejpeg := _library()):
        return None
    # Colour is interpolated from the rows below too.
    (height, width), needed = shape, (rows + 2) * shrink
    if needed < height and (at := _where_height_is(data)):
        view = memoryview(data)
        data, height = b"".join((view[:at], needed.to_bytes(2), view[at + 2 :])), needed
    pixels = np.empty((-(height // -shrink), -(width // -shrink), channels), np.uint8)
    colours = {1: "GRAY", 3: "RGB", 4: "RGBX"}[channels]
    least = {"min_height": len(pixels), "min_width": pixels.shape[1]} if shrink > 1 else {}
    try:
        made = simplejpeg.decode_jpeg(data, colours, buffer=pixels, strict=True, **least)
    except ValueError as error:
        return pixels if height < shape[0] and _STOPPED_EARLY in str(error) else None
    return pixels if made.shape == pixels.shape else None


@functools.cache
def _library() -> Any:
    return importlib.util.find_spec("simplejpeg") and importlib.import_module("simplejpeg")


def _where_height_is(data: bytes) -> int | None:
    """None unless one unbroken scan holds the picture, so that no marker comes before its end."""
    at, frame = 2, None
    while at + 9 < len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _SCAN:
            return frame + 5 if frame and data[at + 4] == data[frame + 9] else None
        if marker == _RESTARTS or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xD9:
            break
        if marker in _SEQUENTIAL:
            frame = at
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
