"""A sheet of samples' images, with their labels."""

from __future__ import annotations

import contextlib
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aloader.cli.fields import has_shape, is_pillow
from aloader.cli.output import CommandError, UsageError, printable, scrubbed
from aloader.errors import DataError, require
from aloader.media.decoding import Decoding
from aloader.media.finishing import as_bytes
from aloader.media.specs import CHANNELS, Image

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_LABELS = ("label", "cls", "class", "target", "y", "caption", "txt", "text")
_CHANNELS = (1, 3, 4)
_SIDE, _GAP, _CAPTION, _DPI = 144, 8, 32, 100  # In pixels.


class Grid:
    """It keeps only thumbnails. Whatever would stop it from being saved is found at the start."""

    def __init__(self, path: str) -> None:
        if not path.lower().endswith(_SUFFIXES):
            raise UsageError(f"--grid must end with one of {', '.join(_SUFFIXES)}, not {path!r}")
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise CommandError(f"can't write {path!r}: there is no folder {folder!r}")
        require("matplotlib", "matplotlib", "--grid")
        self._pillow = require("PIL.Image", "pillow", "--grid")
        self._path = path
        self._cells: list[tuple[Any, str]] = []

    def add(self, fields: Mapping[str, Any], classes: Sequence[Any], decoding: Any) -> None:
        values = (_as_decoded(name, value, decoding) for name, value in fields.items())
        pictures = [pixels for pixels in map(_pixels, values) if pixels is not None]
        if not pictures:
            return
        # A field with channels is more likely the picture than a mask or a matrix is.
        pixels = _stretched(max(pictures, key=lambda each: each.ndim))
        image = self._pillow.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        scale, methods = _SIDE / max(image.size), self._pillow.Resampling
        size = [max(1, round(side * scale)) for side in image.size]
        image = image.resize(size, methods.NEAREST if scale > 1 else methods.BILINEAR)
        self._cells.append((image.convert("RGBA"), _label(fields, classes)))

    def save(self) -> int:
        """The result is the number of images."""
        from matplotlib.figure import Figure

        if not self._cells:
            raise CommandError("--grid found no images among the samples' fields")
        columns = math.ceil(math.sqrt(len(self._cells)))
        across, down = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
        width, height = columns * across + _GAP, -(len(self._cells) // -columns) * down + _GAP
        figure = Figure((width / _DPI, height / _DPI), dpi=_DPI)
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        sheet = self._pillow.new("RGB", (width, height), "white")
        for number, (image, label) in enumerate(self._cells):
            row, column = divmod(number, columns)
            middle, bottom = _GAP + column * across + _SIDE // 2, _GAP + row * down + _SIDE
            sheet.paste(image, (middle - image.width // 2, bottom - image.height), image)
            text = textwrap.fill(label, 20, max_lines=2, placeholder="...")
            axes.text(middle, bottom + 3, text, size=8, ha="center", va="top", parse_math=False)
        axes.imshow(np.asarray(sheet), interpolation="none")
        figure.savefig(self._path, dpi=_DPI)
        return len(self._cells)


def _as_decoded(name: str, value: Any, decoding: Any) -> Any:
    """An image that the dataset's decoder normalised, in its own colours."""
    spec = decoding.spec if isinstance(decoding, Decoding) else None
    spec = spec.get(name) if isinstance(spec, dict) else spec
    if not (isinstance(spec, Image) and spec.dtype and has_shape(value)):
        return value
    array, axis = np.asarray(value), 2 if spec.layout == "HWC" else 0
    fits = array.dtype == spec.dtype and array.ndim == 3
    return as_bytes(spec, array) if fits and array.shape[axis] == CHANNELS[spec.mode] else value


def _pixels(value: Any) -> np.ndarray | None:
    """As (height, width) or (height, width, channels), if the value could be a picture."""
    if isinstance(value, bytes):
        with contextlib.suppress(DataError):
            return np.asarray(Decoding({"": Image()}).sample({"": value})[""])
    if is_pillow(value):
        return np.asarray(value.convert("RGBA"))
    if not has_shape(value) or value.ndim not in (2, 3):
        return None
    if not isinstance(value, np.ndarray):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if value.ndim == 3 and value.shape[2] not in _CHANNELS:
        value = value.transpose(1, 2, 0)
    fits = value.ndim == 2 or value.shape[2] in _CHANNELS
    return value if fits and value.dtype.kind in "buif" and min(value.shape[:2]) > 1 else None


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """Other types have no set range, as after normalising, so they are stretched over it all."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    values -= values.min()
    return np.asarray(values * (255 / (values.max() or 1))).round().astype(np.uint8)


def _label(fields: Mapping[str, Any], classes: Sequence[Any]) -> str:
    scalars = {
        name.lower(): value.item() if hasattr(value, "item") else value
        for name, value in fields.items()
        if isinstance(value, str | int | float) or getattr(value, "ndim", None) == 0
    }
    named = (scalars[key] for name in _LABELS for key in scalars if key.split(".")[-1] == name)
    label = next(named, next(iter(scalars.values()), ""))
    if type(label) is int and 0 <= label < len(classes):
        label = classes[label]
    return printable(" ".join(scrubbed(str(label)).split())[:200])
