"""Decode one image to an upright, writable `uint8` array of shape (height, width, 3).

Whatever is wrong with an image, the result is a `DataError` that names it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aloader.errors import DataError, require

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

# Pillow knows dozens more, some through little-used parsers or, for EPS, an outside program.
# The formats that it loads without importing all its other plug-ins come first.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "AVIF": (".avif",),
}
EXTENSIONS = frozenset(extension for group in _FORMATS.values() for extension in group)
FORMAT_NAMES = ", ".join(_FORMATS)
LONG_FILE = 16 << 20

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS_PER_SAMPLE_TAG = 258
_PHOTOMETRIC_TAG = 262
_ORIENTATION_TAG = 274


class Size(NamedTuple):
    """The size of a decoded image, in pixels."""

    height: int
    width: int


class _Orientation(NamedTuple):
    """How stored pixels become upright: mirror the stored axes, then swap them."""

    method: str | None  # The member of `PIL.Image.Transpose` that does all of it.
    mirror_x: bool = False
    mirror_y: bool = False
    swap: bool = False


_UPRIGHT = _Orientation(None)
_ORIENTATIONS = {
    2: _Orientation("FLIP_LEFT_RIGHT", mirror_x=True),
    3: _Orientation("ROTATE_180", mirror_x=True, mirror_y=True),
    4: _Orientation("FLIP_TOP_BOTTOM", mirror_y=True),
    5: _Orientation("TRANSPOSE", swap=True),
    6: _Orientation("ROTATE_270", mirror_y=True, swap=True),
    7: _Orientation("TRANSVERSE", mirror_x=True, mirror_y=True, swap=True),
    8: _Orientation("ROTATE_90", mirror_x=True, swap=True),
}


def check_size(size: Any) -> Size | None:
    """Turn a user's `size` argument into a `Size`."""
    if size is None:
        return None
    expected = f"size must be a positive int or (height, width), not {size!r}"
    sides = size if isinstance(size, tuple | list) else (size, size)
    if any(isinstance(side, bool) or not isinstance(side, int | np.integer) for side in sides):
        raise TypeError(expected)
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(expected)
    return Size(*map(int, sides))


def check_header(read: Callable[[int, int], bytes], length: int, name: str) -> None:
    """Refuse a long file that is over the limit, or no image, before it is read into memory.

    `read(offset, length)` gives a part of the file.
    """
    if length > LONG_FILE:
        with _named(name, read(0, 32)):
            _open(io.BufferedReader(_Parts(read, length)))


def decode_image(data: bytes, name: str, size: Size | None = None) -> NDArray[np.uint8]:
    """Decode an image, whose format is told by its content. Errors call it `name`."""
    with _named(name, data):
        if data.startswith(_PNG_SIGNATURE):
            _check_png(data)
        with _open(io.BytesIO(data)) as image:
            return _to_array(image, size)


def _open(file: IO[bytes]) -> Any:
    pillow, formats = _pillow()
    image = pillow.open(file, formats=formats)
    # Pillow itself only warns until an image is twice over its limit.
    limit = pillow.MAX_IMAGE_PIXELS
    if limit is not None and image.width * image.height > limit:
        raise pillow.DecompressionBombError
    return image


@contextlib.contextmanager
def _named(name: str, start: bytes) -> Iterator[None]:
    _pillow()
    try:
        yield
    except (MemoryError, ConnectionError, TimeoutError):
        raise  # They say nothing about this image, so it must not be skipped as bad data.
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise DataError(f"can't decode {quoted(name)}: {_cause(error, start)}") from error


class _Parts(io.RawIOBase):
    """A file whose parts are read only when they are asked for."""

    def __init__(self, read: Callable[[int, int], bytes], length: int) -> None:
        self._read, self._length, self._at = read, length, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._length)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._length - self._at)
        data = self._read(self._at, count) if count > 0 else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def quoted(name: str) -> str:
    """A file's name for a message, printable even if it isn't valid Unicode."""
    return f"'{name.encode(errors='backslashreplace').decode()}'"


@functools.cache
def _pillow() -> tuple[Any, tuple[str, ...]]:
    """The `PIL.Image` module, and those of our formats that this version of it knows."""
    module = require("PIL.Image", "pillow", "Decoding images")
    has_avif = importlib.util.find_spec("PIL.AvifImagePlugin") is not None
    return module, tuple(name for name in _FORMATS if name != "AVIF" or has_avif)


def _cause(error: Exception, data: bytes) -> str:
    pillow, formats = _pillow()
    if not data:
        return "the file is empty"
    if isinstance(error, pillow.DecompressionBombError | pillow.DecompressionBombWarning):
        return (
            f"it has more than {pillow.MAX_IMAGE_PIXELS:,} pixels. If you trust it, "
            "raise PIL.Image.MAX_IMAGE_PIXELS in the loader's worker_init"
        )
    if isinstance(error, pillow.UnidentifiedImageError):
        # The first bytes give away a saved error page or a Git LFS pointer.
        return f"it is damaged, or is none of {', '.join(formats)}. It starts with {data[:32]!r}"
    return str(error) or type(error).__name__


def _check_png(data: bytes) -> None:
    """Check the pixel chunks' checksums. Pillow doesn't, and can return wrong pixels."""
    view = memoryview(data)
    start = len(_PNG_SIGNATURE)
    while (kind := data[start + 4 : start + 8]) and kind != b"IEND":
        end = start + 8 + int.from_bytes(data[start : start + 4])
        if kind == b"IDAT":
            if end + 4 > len(data):
                raise ValueError("the file is truncated")
            if zlib.crc32(view[start + 4 : end]) != int.from_bytes(data[end : end + 4]):
                raise ValueError(f"the pixel data at byte {start} fails its checksum")
        start = end + 4


def _to_array(image: Image, size: Size | None) -> NDArray[np.uint8]:
    pillow, _ = _pillow()
    if image.format not in ("JPEG", "MPO"):
        # Only JPEG gains from loading late. Loading turns a TIFF upright and clears its tag,
        # and finds a PNG's tag when that follows the pixels.
        image.load()
    orientation = _orientation(image)
    image = _grey_or_rgb(image) if size is None else _resize_and_crop(image, size, orientation)
    # Turning and expanding grey come last, when there are fewest pixels.
    if orientation.method:
        image = image.transpose(pillow.Transpose[orientation.method])
    if image.mode != "RGB":
        image = image.convert("RGB")
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
    return pixels.reshape(image.height, image.width, 3)


def _orientation(image: Image) -> _Orientation:
    try:
        return _ORIENTATIONS.get(image.getexif().get(_ORIENTATION_TAG, 1), _UPRIGHT)
    except Exception:  # Broken metadata is common, and viewers show the pixels as stored.
        return _UPRIGHT


def _resize_and_crop(image: Image, size: Size, orientation: _Orientation) -> Image:
    """Scale to cover `size` and keep the centre, computing only the pixels that are kept.

    The image stays in its stored orientation, so the crop is mapped back to that.
    """
    width, height = (size.height, size.width) if orientation.swap else (size.width, size.height)
    scaled_width = max(width, image.width * height // image.height)
    scaled_height = max(height, image.height * width // image.width)
    left = _margin(scaled_width - width, orientation.mirror_x)
    top = _margin(scaled_height - height, orientation.mirror_y)

    # A JPEG can be decoded at 1/2, 1/4 or 1/8 size. Its last row and column may then be only
    # partly picture, so its extent is fractional.
    reduced = image.draft(None, (scaled_width, scaled_height))
    extent_x, extent_y = reduced[1][2:] if reduced else image.size
    box = (
        left * extent_x / scaled_width,
        top * extent_y / scaled_height,
        (left + width) * extent_x / scaled_width,
        (top + height) * extent_y / scaled_height,
    )
    return _resample(_grey_or_rgb(image), (width, height), box)


def _resample(image: Image, size: tuple[int, int], box: tuple[float, ...]) -> Image:
    pillow, _ = _pillow()
    if (fast := _fast_resizer()) is None:
        return image.resize(size, pillow.Resampling.BILINEAR, box)  # type: ignore[arg-type]
    # Copy through bytes, since the resizer's own access relies on Pillow's memory layout.
    raw = "L" if image.mode == "L" else "RGBX"
    kind = fast.PixelType.U8 if raw == "L" else fast.PixelType.U8x4
    left, top, right, bottom = box
    options = fast.ResizeOptions(
        resize_alg=fast.ResizeAlg.convolution(fast.FilterType.bilinear),
        crop_box=fast.CropBox(left, top, right - left, bottom - top),
        use_alpha=False,
    )
    source = fast.ImageData(*image.size, kind, image.tobytes("raw", raw))
    fast.Resizer().resize(source, target := fast.ImageData(*size, kind), options)
    resized: Image = pillow.frombytes(image.mode, size, target.get_buffer(), "raw", raw)
    return resized


@functools.cache
def _fast_resizer() -> Any:
    """cykooz.resizer has Pillow's filter, with SIMD. Their pixels differ only by rounding."""
    try:
        return importlib.import_module("cykooz_resizer")
    except ImportError:
        return None


def _margin(excess: int, mirrored: bool) -> int:
    """Where a centred crop starts. An odd excess is split as torchvision's CenterCrop does."""
    margin = round(excess / 2)
    return excess - margin if mirrored else margin


def _grey_or_rgb(image: Image) -> Image:
    """Convert to opaque 8-bit pixels that can be interpolated."""
    pillow, _ = _pillow()
    if image.mode.startswith(("I", "F")):
        return _narrow_grey(image)
    if image.has_transparency_data:
        # Dropping alpha would show whatever colour is stored under it: a black drawing on a
        # clear background would come out all black.
        front = image.convert("RGBA")
        white: Image = pillow.new("RGB", image.size, "white")
        white.paste(front, mask=front)
        return white
    if image.mode in ("L", "RGB"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _narrow_grey(image: Image) -> Image:
    """Scale deep grey to 8 bits, where Pillow's own conversion would clip it at 255."""
    pillow, _ = _pillow()
    # Pillow widens some 16-bit files to mode "I". In a TIFF that mode means signed or 32-bit.
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError(
            "its pixels are floating-point, signed or 32-bit, with no set range to scale to "
            "8 bits. Convert it, or read it in a dataset of your own"
        )
    tags = getattr(image, "tag_v2", {})
    white = 2 ** tags.get(_BITS_PER_SAMPLE_TAG, (16,))[0] - 1
    deep = np.asarray(image).astype(np.uint32)
    grey = ((deep * 255 + white // 2) // white).astype(np.uint8)
    if tags.get(_PHOTOMETRIC_TAG) == 0:  # Zero is white. Pillow inverts only up to 8 bits.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    narrow: Image = pillow.fromarray(grey)
    return narrow
