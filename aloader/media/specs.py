"""``Image``, ``Mask`` and ``Audio``: what a field is decoded to, as checked and frozen options."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from aloader._util import checks

CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}


@dataclass(frozen=True)
class Image:
    """How to decode a picture. Only the pixels that the crop needs are computed.

    Args:
        size: An int or (height, width). Without it, an image keeps its own size, so a batch needs a
            ``transform`` that makes the sizes equal, or ``pad_collate``.
        crop: "center" scales the image until it covers ``size``, and keeps its centre. "random" is
            torchvision's ``RandomResizedCrop``. None is its ``Resize``: an int is the shorter side,
            and a pair stretches the image.
        resize: The shorter side before a centre crop, as in 256 and then 224.
        scale: The least and greatest share of the area that a random crop takes.
        ratio: The least and greatest width of a random crop, over its height.
        flip: Mirror left to right, half of the time.
        mean: What is subtracted from pixels in 0 to 1: a number, or one for each channel.
        std: What they are then divided by.
        dtype: ``uint8``, or ``float16``, ``float32`` or ``float64`` for pixels in 0 to 1. With
            ``mean`` or ``std``, the default is ``float32``. ``bfloat16`` is made on a loader's
            torch device.
        layout: "HWC" or "CHW". By default NumPy's bytes are HWC, and floats and tensors CHW.
        mode: "RGB", "L", "RGBA", or "raw" for the stored channels and dtype, with a palette's
            colours. There is always an axis of channels.
        output: "numpy", "pil", or "torch" for torchvision's ``tv_tensors``.
        on: "device" decodes JPEGs on the loader's NVIDIA GPU, whose pixels differ slightly.
    """

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    crop: Literal["center", "random"] | None = "center"
    resize: int | None = None
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dtype: Any = None
    layout: Literal["HWC", "CHW"] | None = None
    mode: Literal["RGB", "L", "RGBA", "raw"] = "RGB"
    output: Literal["numpy", "pil", "torch"] = "numpy"
    on: Literal["host", "device"] = "host"

    def __post_init__(self) -> None:
        """Defaults are filled in, so that equal meanings are equal records."""
        _choice("crop", self.crop, "center", "random", None)
        _choice("layout", self.layout, "HWC", "CHW", None)
        _choice("mode", self.mode, *CHANNELS, "raw")
        _choice("output", self.output, "numpy", "pil", "torch")
        vars(self).update(self._checked_geometry())
        vars(self).update(self._checked_values())
        _choice("on", self.on, "host", "device")
        if self.device_option and self.output != "numpy":
            raise ValueError(f"{self.device_option} gives tensors on the device. Leave output out")
        if self.on == "device" and (not isinstance(self.size, tuple) or self.mode != "RGB"):
            raise ValueError(
                'on="device" gives RGB images of one size, so it needs mode="RGB" and a size that '
                'fixes both sides, as in Image(224, on="device")'
            )

    @property
    def device_option(self) -> str | None:
        """The option, if any, that only a loader's device can carry out."""
        if self.on == "device":
            return 'on="device"'
        return 'dtype="bfloat16"' if self.dtype == "bfloat16" else None

    @property
    def defers(self) -> bool:
        """Whether it has a step that a loader may leave to its device."""
        return self.on == "device" or (self.dtype is not None and self.output == "numpy")

    def _checked_geometry(self) -> dict[str, Any]:
        size, resize = _size(self.size), self.resize
        if self.crop is not None and isinstance(size, int):
            size = size, size
        if self.crop == "random" and size is None:
            raise ValueError('crop="random" needs a size, as in Image(224, crop="random")')
        if resize is not None:
            resize = checks.integer("resize", resize, 1)
            if self.crop != "center" or not isinstance(size, tuple) or resize < max(size):
                raise ValueError(
                    "resize is the shorter side before a centre crop, so it needs "
                    'crop="center" and a size that is no larger, as in Image(224, resize=256)'
                )
        scale, ratio = _bounds("scale", self.scale), _bounds("ratio", self.ratio)
        if self.crop != "random" and (scale, ratio) != (Image.scale, Image.ratio):
            raise ValueError('scale and ratio shape a random crop, so they need crop="random"')
        flip = checks.boolean("flip", self.flip)
        return {"size": size, "resize": resize, "scale": scale, "ratio": ratio, "flip": flip}

    def _checked_values(self) -> dict[str, Any]:
        normalised = self.mean is not None or self.std is not None
        dtype = _dtype(self.dtype) if self.dtype is not None else "float32" if normalised else None
        dtype = None if dtype == "uint8" and self.mode != "raw" else dtype
        if normalised and dtype is None:
            raise ValueError("mean and std give floats, so they can't go with dtype=uint8")
        if dtype and self.mode == "raw":
            raise ValueError(
                'mode="raw" keeps the stored values, so it takes no mean, std or dtype'
            )
        if self.output == "pil" and (dtype or self.layout == "CHW"):
            raise ValueError('output="pil" holds bytes, so it takes no mean, std, dtype or layout')
        if self.output == "torch" and self.layout == "HWC":
            raise ValueError('output="torch" is CHW, as torchvision needs. Leave layout out')
        layout = self.layout or ("CHW" if dtype or self.output == "torch" else "HWC")
        mean, std = self._by_channel("mean", self.mean), self._by_channel("std", self.std)
        if std is not None and min(std) <= 0:
            raise ValueError(f"std must be positive, not {self.std!r}")
        for name, values in (("mean", mean), ("std", std)):
            if values is not None and max(values) > 2:
                raise ValueError(f"{name} is for pixels in 0 to 1, so divide {values} by 255")
        return {"dtype": dtype, "layout": layout, "mean": mean, "std": std}

    def _by_channel(self, name: str, given: Any) -> tuple[float, ...] | None:
        if given is None:
            return None
        values, channels = _numbers(name, given), CHANNELS[self.mode]
        if len(values) not in (1, channels):
            raise ValueError(f"{name} has {len(values)} values, for {channels} in {self.mode!r}")
        return values * (channels // len(values))


@dataclass(frozen=True)
class Mask:
    """How to decode class ids or depths: the stored values and dtype, and the nearest pixel.

    It takes the crop, the flip and the ``output`` of its sample's first ``Image``.

    Args:
        size: An int or (height, width). Without it, the mask is resized as that image is.
    """

    size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        vars(self).update(size=_size(self.size))


@dataclass(frozen=True)
class Audio:
    """How to decode a WAV, FLAC, MP3 or Ogg file, to float32 samples whose full scale is 1.

    Args:
        rate: Samples a second to resample to. Without it, a clip keeps its file's rate, and the
            sample has that in another field: ``audio_rate`` beside ``audio``.
        mono: Average the channels, for a flat array. Otherwise it is (samples, channels).
        seconds: Make every clip this long, by cutting off its end or adding silence there.
    """

    rate: int | None = None
    _: KW_ONLY
    mono: bool = True
    seconds: float | None = None

    def __post_init__(self) -> None:
        rate, seconds = self.rate, self.seconds
        if isinstance(rate, float) and rate.is_integer():
            rate = int(rate)
        # The least catches a rate in kHz.
        rate = None if rate is None else checks.integer("rate, in Hz,", rate, 100, 1_000_000)
        if seconds is not None and not (seconds := checks.seconds("seconds", seconds)):
            raise ValueError("seconds must be more than 0, or None for each clip's own length")
        vars(self).update(rate=rate, mono=checks.boolean("mono", self.mono), seconds=seconds)


def _size(size: Any) -> int | tuple[int, int] | None:
    if size is None:
        return None
    expected = f"size must be a positive int or (height, width), not {size!r}"
    is_pair = isinstance(size, tuple | list)
    sides = size if is_pair else (size, size)
    if any(isinstance(side, bool) or not isinstance(side, int | np.integer) for side in sides):
        raise TypeError(expected)
    if len(sides) != 2 or min(sides) < 1:
        raise ValueError(expected)
    return (int(size[0]), int(size[1])) if is_pair else int(size)


def _choice(name: str, value: Any, *choices: str | None) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = values if isinstance(values, tuple | list) else [values]
    if not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values):
        raise TypeError(f"{name} must hold finite numbers, not {given!r}")
    return tuple(map(float, values))


def _bounds(name: str, given: Any) -> tuple[float, ...]:
    values = _numbers(name, given)
    if len(values) != 2 or not 0 < values[0] <= values[1]:
        raise ValueError(f"{name} must be (least, greatest), both positive, not {given!r}")
    return values


def _dtype(given: Any) -> str:
    """The name of a type of NumPy's or torch's."""
    name = np.dtype(given).name if isinstance(given, type) else str(given).removeprefix("torch.")
    _choice("dtype", name, "uint8", "bfloat16", "float16", "float32", "float64")
    return name
