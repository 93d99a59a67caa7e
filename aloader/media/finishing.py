"""The last step for a frame's bytes: normalising them, and writing them once in their layout."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from aloader.errors import require
from aloader.media.specs import CHANNELS, Image


def shape_and_dtype(spec: Image, pixels: np.ndarray) -> tuple[tuple[int, ...], np.dtype[Any]]:
    height, width, channels = pixels.shape
    channels = CHANNELS.get(spec.mode, channels)
    shape = (channels, height, width) if spec.layout == "CHW" else (height, width, channels)
    return shape, np.dtype(spec.dtype or pixels.dtype)


def write(spec: Image, pixels: np.ndarray, target: np.ndarray) -> None:
    """One channel of ``pixels`` fills all of the target's."""
    if spec.dtype is None and spec.layout == "HWC" and pixels.strides[1:] == target.strides[1:]:
        target[...] = pixels
        return
    # A plane at a time, since NumPy is slow along an axis of three, and a plane stays in cache.
    planes = target if spec.layout == "CHW" else target.transpose(2, 0, 1)
    in_place = spec.dtype is None or (spec.layout == "CHW" and spec.dtype != "float16")
    for channel, plane in enumerate(planes):
        work = plane if in_place else np.empty(plane.shape, np.result_type(plane, np.float32))
        work[...] = pixels[..., channel % pixels.shape[2]]
        if spec.dtype is not None:
            factor, offset = factors(spec)[channel]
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
