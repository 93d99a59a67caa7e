"""From a Pillow image in any mode to an array, (height, width, channels), in the mode asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262


def colours(image: Image, mode: str) -> np.ndarray:
    """8-bit pixels that can be interpolated. For "RGB", grey stays one channel."""
    from PIL import Image as pillow

    if image.mode.startswith(("I", "F")):
        image = pillow.fromarray(_narrow_grey(image))
    if image.has_transparency_data and mode != "RGBA":
        # Dropping alpha would show whatever colour is stored under it: a black drawing on a
        # clear background would come out all black.
        front = image.convert("RGBA")
        image = pillow.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    mode = "L" if mode == "RGB" and image.mode in ("1", "L") else mode
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def values(image: Image, tile: Any) -> np.ndarray:
    """The numbers in the file, where Pillow stretches some. ``tile`` is from before loading."""
    codec, _, _, arguments = tile[0] if tile else ("", "", "", "")
    packing = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    most: Any = arguments[1] if codec in ("ppm", "ppm_plain") and image.mode != "1" else 0
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.itemsize == 1 and (packing.endswith((";16B", ";16L", ";16N")) or most > 255):
        raise ValueError(
            "it has several channels of 16 bits, of which Pillow reads only 8. Store it as .npy, "
            "or pass decode=False and decode it in a transform"
        )
    if image.mode == "I" and image.format != "TIFF":  # Pillow widens some 16-bit files.
        pixels = pixels.astype(np.uint16)
    if packing.startswith(("L;2", "L;4")):
        most = 2 ** int(packing[2]) - 1
    if most:
        pixels = np.rint(pixels * (most / np.iinfo(pixels.dtype).max)).astype(pixels.dtype)
    if image.mode == "1":
        return pixels.astype(np.uint8).clip(0, 1)
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def _narrow_grey(image: Image) -> np.ndarray:
    """Scale deep grey to 8 bits, where Pillow's own conversion would clip it at 255."""
    # Pillow widens some 16-bit files to mode "I". In a TIFF that mode means signed or 32-bit.
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError(
            "its pixels are floating-point, signed or 32-bit, with no set range to scale to "
            '8 bits. Pass decode=aloader.Image(mode="raw") or aloader.Mask() to keep them'
        )
    tags = getattr(image, "tag_v2", {})
    white = 2 ** tags.get(_BITS_PER_SAMPLE_TAG, (16,))[0] - 1
    deep = np.asarray(image).astype(np.uint32)
    grey: np.ndarray = ((deep * 255 + white // 2) // white).astype(np.uint8)
    if tags.get(_PHOTOMETRIC_TAG) == 0:  # Zero is white. Pillow inverts only up to 8 bits.
        grey = 255 - grey
    if "transparency" in image.info:
        return np.dstack([grey, (deep != image.info["transparency"]) * np.uint8(255)])
    return grey
