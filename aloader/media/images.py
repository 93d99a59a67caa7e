"""Opening an image file with Pillow, within the limits.

Under ``blamed_on``, whatever is wrong with an image is a ``DataError`` that names it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from aloader.errors import DataError, require
from aloader.media.file_parts import FileParts, Read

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


def check_header(read: Read, length: int, name: str) -> None:
    """Refuse a long file that is over the limit, or no image, before it is read into memory."""
    if length > LONG_FILE:
        with blamed_on(name, read(0, 32)):
            _open(io.BufferedReader(FileParts(read, length)))


def open_image(data: bytes) -> Any:
    """A Pillow image whose header has been read. Its format is told by its content."""
    if data.startswith(_PNG_SIGNATURE):
        _check_png(data)
    return _open(io.BytesIO(data))


def _open(file: IO[bytes]) -> Any:
    pillow, formats = _pillow()
    image = pillow.open(file, formats=formats)
    # Pillow itself only warns until an image is twice over its limit.
    limit = pillow.MAX_IMAGE_PIXELS
    if limit is not None and image.width * image.height > limit:
        raise pillow.DecompressionBombError
    return image


@contextlib.contextmanager
def blamed_on(name: str, start: bytes) -> Iterator[None]:
    _pillow()
    try:
        yield
    except (MemoryError, ImportError, ConnectionError, TimeoutError):
        raise  # They say nothing about this image, so it must not be skipped as bad data.
    except Exception as error:  # Pillow's parsers raise many types on damaged input.
        raise DataError(f"can't decode {quoted(name)}: {_cause(error, start)}") from error


def quoted(name: str) -> str:
    """A file's name for a message, printable even if it isn't valid Unicode."""
    return f"'{name.encode(errors='backslashreplace').decode()}'"


@functools.cache
def _pillow() -> tuple[Any, tuple[str, ...]]:
    """The ``PIL.Image`` module, and those of our formats that this version of it knows."""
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
