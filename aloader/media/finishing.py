"""The last step for a frame's bytes: normalising them, and writing them once in their layout."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from aloader.errors import require
from aloader.media.specs import CHANNELS, Image


def shape_and_dtype(spec: Image, pixels: np.ndarray) -> tuple[tuple[int, ...], np.dtype[Any]]:
    height, width, stored = pixels.shape
    channels = stored if spec.mode == "raw" else CHANNELS[spec.mode]
    shape = (channels, height, width) if spec.layout == "CHW" else (height, width, channels)
    return shape, np.dtype(spec.dtype or pixels.dtype)


def write(spec: Image, pixels: np.ndarray, target: np.ndarray) -> None:
    """A single channel fills all of the target's, and one too many is left out.

    It goes a plane at a time: NumPy is slow along an axis of three, and a plane stays in cache.
    """
    planes = target if spec.layout == "CHW" else target.transpose(2, 0, 1)
    if spec.dtype is not None:
        _normalise(spec, pixels, planes)
    elif spec.layout == "HWC" and pixels.strides[1:] == target.strides[1:]:
        target[...] = pixels
    else:
        for channel, plane in enumerate(planes):
            plane[...] = pixels[..., channel % pixels.shape[2]]


def _normalise(spec: Image, pixels: np.ndarray, planes: np.ndarray) -> None:
    in_place = spec.layout == "CHW" and spec.dtype != "float16"
    # NumPy has SIMD for masking whole pixels, and none for gathering every fourth byte.
    is_padded = pixels.shape[2] > len(planes) and pixels.strides[2] == 1
    words = np.ascontiguousarray(pixels.view("<i4")[..., 0]) if is_padded else None
    for channel, (plane, (factor, offset)) in enumerate(zip(planes, factors(spec), strict=True)):
        work = plane if in_place else np.empty(plane.shape, np.result_type(plane, np.float32))
        if words is None:
            work[...] = pixels[..., channel % pixels.shape[2]]
        else:
            work[...], factor = words & (255 << 8 * channel), factor / 256**channel
        work *= factor
        work += offset
        if not in_place:
            plane[...] = work


@functools.lru_cache(maxsize=64)
def factors(spec: Image) -> list[tuple[float, float]]:
    """For each channel, what a byte is multiplied by, and what is then added."""
    channels = CHANNELS[spec.mode]
    means, stds = (np.broadcast_to(v, channels).tolist() for v in (spec.mean or 0, spec.std or 1))
    return [(1 / (255 * std), -mean / std) for mean, std in zip(means, stds, strict=True)]


@functools.lru_cache(maxsize=64)
def unfinished(spec: Image) -> Image:
    """For the bytes that a device finishes. Its decoder's layout is HWC."""
    layout = "HWC" if spec.on == "device" else spec.layout
    return dataclasses.replace(spec, mean=None, std=None, dtype=None, layout=layout, on="host")


def as_bytes(spec: Image, array: np.ndarray) -> np.ndarray:
    """The reverse of ``write``, for looking at normalised pixels."""
    factor, offset = np.transpose(factors(spec))
    pixels = np.moveaxis(array, 0, -1) if spec.layout == "CHW" else array
    return np.asarray((pixels - offset) / factor).round().clip(0, 255).astype(np.uint8)


def as_output(array: np.ndarray, output: str, is_mask: bool) -> Any:
    if output == "torch":
        kinds = require("torchvision.tv_tensors", "torchvision", 'output="torch"')
        if is_mask:
            return kinds.Mask(np.moveaxis(array, 2, 0) if array.ndim == 3 else array)
        return kinds.Image(array)
    if output == "pil":
        from PIL.Image import fromarray

        image = fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
        # Pillow never interpolates a palette image.
        return image.convert("P") if is_mask and image.mode == "L" else image
    return array
