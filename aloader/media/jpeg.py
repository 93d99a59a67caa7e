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
_END, _FIRST_BLOCK = 0xD9, 2048
# Each component's sampling, for grey, 4:4:4, 4:2:2, 4:4:0 and 4:2:0.
_USUAL_SAMPLING = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11")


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
    if needed < height and (found := _only_scan(data, _RESTARTS)):
        view, at = memoryview(data), found[0] + 5
        data, height = b"".join((view[:at], needed.to_bytes(2), view[at + 2 :])), needed
    pixels = np.empty((-(height // -shrink), -(width // -shrink), channels), np.uint8)
    colours = {1: "GRAY", 3: "RGB", 4: "RGBX"}[channels]
    least = {"min_height": len(pixels), "min_width": pixels.shape[1]} if shrink > 1 else {}
    try:
        made = simplejpeg.decode_jpeg(data, colours, buffer=pixels, strict=True, **least)
    except ValueError as error:
        return pixels if height < shape[0] and _STOPPED_EARLY in str(error) else None
    return pixels if made.shape == pixels.shape else None


def is_plain(data: bytes) -> bool:
    """Whether it is one whole scan of the usual kind, with tables that libjpeg accepts.

    libjpeg only warns of any other damage to such a file, so it isn't a bad sample.
    """
    if not (found := _only_scan(data, None)):
        return False
    frame, scan = found
    components = data[frame + 10 : frame + 10 + 3 * data[frame + 9]]
    if data[frame + 4] != 8 or components[1::3] not in _USUAL_SAMPLING or components[::3] == b"RGB":
        return False
    code = np.frombuffer(data, np.uint8)[scan + 2 :]
    following = code[1:][np.flatnonzero(code[:-1] == 0xFF)]
    markers = following[(following != 0) & (following & 0xF8 != 0xD0)]
    if markers[:1].tolist() != [_END]:
        return False
    # The tables are tried on a picture of one pixel.
    one = b"".join(
        (data[: frame + 5], b"\0\1\0\1", data[frame + 9 : scan + _FIRST_BLOCK], b"\xff\xd9")
    )
    try:
        _library().decode_jpeg(one, strict=True)
    except ValueError as error:
        return "extraneous bytes before marker" in str(error)
    return True


@functools.cache
def _library() -> Any:
    return importlib.util.find_spec("simplejpeg") and importlib.import_module("simplejpeg")


def _only_scan(data: bytes, unwanted: int | None) -> tuple[int, int] | None:
    """Where the frame's and the scan's headers are, if one scan holds the picture."""
    at, frame = 2, None
    while at + 9 < len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        if marker == _SCAN:
            return (frame, at) if frame and data[at + 4] == data[frame + 9] else None
        if marker == unwanted or not 0xC0 <= marker < 0xFF or 0xD0 <= marker <= 0xD9:
            break
        if marker in _SEQUENTIAL:
            frame = at
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return None
