"""A field's picture, encoded or already an array: its upright shape, and any frame of it as bytes.

Pixels stay as they are stored until they have been scaled, so turning them costs least.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from aloader.errors import DataError
from aloader.media import jpeg, modes, resizing
from aloader.media.framing import Frame, Shape
from aloader.media.images import blamed_on, open_image, quoted
from aloader.media.specs import CHANNELS

_ORIENTATION_TAG = 274
# A JPEG is decoded at 1/2, 1/4 or 1/8 size only if that leaves this many pixels across each new
# one. With fewer, its pixels are further than 45 dB from those of a full decode.
_SPARE = 3


class Orientation(NamedTuple):
    """How stored pixels become upright: mirror the stored axes, then swap them."""

    mirror_x: bool = False
    mirror_y: bool = False
    swap: bool = False


_UPRIGHT = Orientation()
_ORIENTATIONS = {
    2: Orientation(mirror_x=True),
    3: Orientation(mirror_x=True, mirror_y=True),
    4: Orientation(mirror_y=True),
    5: Orientation(swap=True),
    6: Orientation(mirror_y=True, swap=True),
    7: Orientation(mirror_x=True, mirror_y=True, swap=True),
    8: Orientation(mirror_x=True, swap=True),
}


class Picture:
    """Results are (height, width, channels), and may be read-only views."""

    orientation = _UPRIGHT
    stored_mode: str | None = None
    """Pillow's name for how a file holds its pixels. None for an array."""
    is_jpeg = False
    _stored: Shape

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def shape(self) -> Shape:
        return self._stored[::-1] if self.orientation.swap else self._stored

    def pixels(self, frame: Frame, mode: str) -> np.ndarray:
        """For "RGB", a grey picture gives one channel, and a fourth is padding."""
        return self._upright(self._filtered(self.as_stored(frame), mode), frame.flip)

    def values(self, frame: Frame) -> np.ndarray:
        return self._upright(resizing.nearest(self._values(), self.as_stored(frame)), frame.flip)

    def plain_jpeg(self) -> bytes | None:
        """The file, if it is a JPEG that every decoder reads alike, and with no error."""
        return None

    def _filtered(self, frame: Frame, mode: str) -> np.ndarray:
        raise NotImplementedError

    def _values(self) -> np.ndarray:
        raise NotImplementedError

    def as_stored(self, frame: Frame) -> Frame:
        if self.orientation is _UPRIGHT:
            return frame
        (top, left, bottom, right, size, flip, cut), (height, width) = frame, self._stored
        if self.orientation.swap:
            top, left, bottom, right, size = left, top, right, bottom, size[::-1]
        if self.orientation.mirror_x:
            left, right = width - right, width - left
        if self.orientation.mirror_y:
            top, bottom = height - bottom, height - top
        return Frame(top, left, bottom, right, size, flip, cut)

    def _upright(self, pixels: np.ndarray, flip: bool) -> np.ndarray:
        mirror_x, mirror_y, swap = self.orientation
        pixels = pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]
        pixels = pixels.swapaxes(0, 1) if swap else pixels
        return pixels[:, ::-1] if flip else pixels


def open_picture(source: Any, name: str) -> Picture:
    """Errors call it ``name``."""
    if isinstance(source, np.ndarray) and source.ndim > 1:
        return _Array(source, name)
    if isinstance(source, bytes | bytearray | memoryview | np.ndarray):
        return _Encoded(bytes(source), name)
    kind = type(source).__name__
    raise DataError(f"can't decode {quoted(name)}: it is a {kind}, not a file's bytes or an array")


class _Encoded(Picture):
    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(name)
        with blamed_on(name, data):
            image = open_image(data)
            self._data, self._image, self._tile = data, image, image.tile
            self.is_jpeg = image.format in ("JPEG", "MPO")
            if not self.is_jpeg:
                # Only JPEG gains from loading late. Loading turns a TIFF upright and clears its
                # tag, and finds a PNG's tag when that follows the pixels.
                image.load()
        self._stored, self.stored_mode = image.size[::-1], image.mode
        try:
            self.orientation = _ORIENTATIONS.get(image.getexif().get(_ORIENTATION_TAG), _UPRIGHT)
        except Exception:  # Broken metadata is common, and viewers show the pixels as stored.
            self.orientation = _UPRIGHT

    def plain_jpeg(self) -> bytes | None:
        is_usual = self.is_jpeg and self._image.info.get("adobe_transform", 1) == 1
        return self._data if is_usual and jpeg.is_plain(self._data) else None

    def _filtered(self, frame: Frame, mode: str) -> np.ndarray:
        image = self._image
        with blamed_on(self.name, self._data):
            if mode == "raw":
                if image.mode == "P":  # Ids can't be interpolated.
                    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
                pixels = modes.values(image, self._tile)
                made = resizing.bilinear(pixels, frame, has_alpha=image.mode.endswith("A"))
                return made[..., : pixels.shape[2]]
            if self.is_jpeg:
                return self._filtered_jpeg(frame, mode)
            return resizing.bilinear(modes.colours(image, mode), frame, has_alpha=mode == "RGBA")

    def _filtered_jpeg(self, frame: Frame, mode: str) -> np.ndarray:
        image, (height, width), shrink = self._image, self._stored, 8
        rows, columns = frame.size
        spare = min((frame.bottom - frame.top) / rows, (frame.right - frame.left) / columns)
        while shrink > 1 and (spare < _SPARE * shrink or min(height, width) < 8 * shrink):
            shrink //= 2
        # The last row and column may then be only partly picture.
        frame = frame.scaled(1 / shrink, 1 / shrink)
        if (image.mode, mode) in (("RGB", "RGB"), ("L", "RGB"), ("L", "L")):
            channels = 1 if image.mode == "L" else 3 if resizing.is_plain_crop(frame) else 4
            needed = resizing.window(frame, height, width)[0].stop
            pixels = jpeg.top_rows(self._data, self._stored, needed, shrink, channels)
            if pixels is not None:
                return resizing.bilinear(pixels, frame)
        image.draft(None, (width // shrink, height // shrink))
        return resizing.bilinear(modes.colours(image, mode), frame)

    def _values(self) -> np.ndarray:
        with blamed_on(self.name, self._data):
            return modes.values(self._image, self._tile)


class _Array(Picture):
    def __init__(self, array: np.ndarray, name: str) -> None:
        super().__init__(name)
        self._array, self._stored = np.atleast_3d(array), (array.shape[0], array.shape[1])
        if array.ndim > 3 or not array.size or self._array.shape[2] > 4:
            raise self._refusal("(height, width), or that with 1 to 4 channels last")

    def _filtered(self, frame: Frame, mode: str) -> np.ndarray:
        pixels, channels = self._array, self._array.shape[2]
        if pixels.dtype != np.uint8 and (mode, channels) != ("raw", 1):
            raise self._refusal("uint8")
        if channels != CHANNELS.get(mode, channels) and (channels, mode) != (1, "RGB"):
            from PIL.Image import fromarray

            pixels = modes.colours(fromarray(pixels[..., 0] if channels == 1 else pixels), mode)
        made = resizing.bilinear(pixels, frame, has_alpha=pixels.shape[2] in (2, 4))
        return made[..., :channels] if mode == "raw" else made

    def _values(self) -> np.ndarray:
        return self._array

    def _refusal(self, expected: str) -> DataError:
        return DataError(
            f"can't crop {quoted(self.name)}: it is {self._array.dtype} of shape "
            f"{self._array.shape}, and stored pixels must be {expected}. Store them without mean, "
            "std, dtype or layout, and give those when they are read"
        )
