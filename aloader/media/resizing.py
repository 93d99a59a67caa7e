"""From a frame of some pixels, (height, width, channels), to pixels of the frame's size.

Bytes are filtered in integer arithmetic, which ``cykooz.resizer`` does many times faster than NumPy
and with the same result. It has no wheel for some platforms, so it can't be required.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from typing import Any

import numpy as np

from aloader.media.framing import Frame, Shape

_Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


def window(frame: Frame, height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns that the filter reads."""

    def span(start: float, stop: float, size: int, limit: int) -> slice:
        reach = 0 if frame.cut else max((stop - start) / size, 1)
        return slice(max(0, math.floor(start - reach)), min(limit, math.ceil(stop + reach)))

    rows = span(frame.top, frame.bottom, frame.size[0], height)
    return rows, span(frame.left, frame.right, frame.size[1], width)


def is_plain_crop(frame: Frame) -> bool:
    sides = frame.bottom - frame.top, frame.right - frame.left
    return sides == frame.size and frame.top % 1 == frame.left % 1 == 0


def bilinear(pixels: np.ndarray, frame: Frame, has_alpha: bool = False) -> np.ndarray:
    """The antialiased filter that Pillow and torchvision use.

    The result may be read-only, and three channels may gain a fourth, which is padding.
    """
    if is_plain_crop(frame):
        return pixels[int(frame.top) : int(frame.bottom), int(frame.left) : int(frame.right)]
    rows, columns = window(frame, *pixels.shape[:2])
    part = pixels[rows, columns]
    top, left = max(frame.top - rows.start, 0), max(frame.left - columns.start, 0)
    bottom = min(frame.bottom - rows.start, part.shape[0])
    right = min(frame.right - columns.start, part.shape[1])
    box = left, top, right, bottom
    if has_alpha or part.dtype != np.uint8:
        return _with_pillow(part, box, frame.size, has_alpha)
    return (_with_simd if _simd() else _with_numpy)(part, box, frame.size)


def nearest(pixels: np.ndarray, frame: Frame) -> np.ndarray:
    """The pixel under each new pixel's centre."""

    def centres(start: float, stop: float, size: int) -> np.ndarray:
        return (start + (np.arange(size) + 0.5) * ((stop - start) / size)).astype(np.intp)

    rows = pixels.take(centres(frame.top, frame.bottom, frame.size[0]), 0)
    return rows.take(centres(frame.left, frame.right, frame.size[1]), 1)


@functools.cache
def _simd() -> Any:
    return importlib.util.find_spec("cykooz_resizer") and importlib.import_module("cykooz_resizer")


def _with_simd(pixels: np.ndarray, box: _Box, size: Shape) -> np.ndarray:
    fast, (height, width, channels), (left, top, right, bottom) = _simd(), pixels.shape, box
    data, padded = pixels.tobytes(), channels
    if channels == 3:
        # Four channels are filtered faster than three, by more than it costs to pad them.
        data, padded = np.ndarray(height * width, np.uint32, data + b"\0", 0, 3).tobytes(), 4
    kind = fast.PixelType["U8" if padded == 1 else f"U8x{padded}"]
    options = fast.ResizeOptions(
        resize_alg=fast.ResizeAlg.convolution(fast.FilterType.bilinear),
        crop_box=fast.CropBox(left, top, right - left, bottom - top),
        use_alpha=False,
    )
    target = fast.ImageData(size[1], size[0], kind)
    fast.Resizer().resize(fast.ImageData(width, height, kind, data), target, options)
    return np.ndarray((*size, padded), np.uint8, target.get_buffer())


def _with_numpy(pixels: np.ndarray, box: _Box, size: Shape) -> np.ndarray:
    left, top, right, bottom = box
    turned = np.ascontiguousarray(_filter_rows(pixels, top, bottom, size[0]).swapaxes(0, 1))
    return _filter_rows(turned, left, right, size[1]).swapaxes(0, 1)


def _filter_rows(pixels: np.ndarray, start: float, stop: float, count: int) -> np.ndarray:
    """The weights are as fine as 16 bits can hold, and the result is rounded to bytes."""
    step = (stop - start) / count
    reach = max(step, 1)
    centres = start + (np.arange(count) + 0.5) * step
    firsts = np.maximum(np.floor(centres - 0.5 - reach) + 1, 0).astype(np.intp)
    rows = firsts + np.arange(math.ceil(2 * reach))[:, None]
    weights = np.maximum(1 - abs((rows - (centres - 0.5)) * (1 / reach)), 0) * (rows < len(pixels))
    weights /= weights.cumsum(0)[-1]
    bits = next((n for n in range(14, 21) if weights.max() * (2 << n) + 0.5 >= 1 << 15), 21)
    whole = np.floor(weights * (1 << bits) + 0.5).astype(np.int32)
    total = np.full((count, *pixels.shape[1:]), 1 << (bits - 1), np.int32)
    for row, weight in zip(np.minimum(rows, len(pixels) - 1), whole, strict=True):
        total += pixels[row] * weight[:, None, None]
    total >>= bits
    return total.clip(0, 255, out=total).astype(np.uint8)


def _with_pillow(pixels: np.ndarray, box: _Box, size: Shape, has_alpha: bool) -> np.ndarray:
    """Colours are weighted by their alpha, and deep grey is filtered as floats."""
    from PIL.Image import Resampling, fromarray

    image = fromarray(pixels if has_alpha else pixels[..., 0].astype(np.float32))
    made = np.atleast_3d(np.asarray(image.resize(size[::-1], Resampling.BILINEAR, box)))
    return (np.rint(made) if made.dtype.kind != pixels.dtype.kind else made).astype(pixels.dtype)
