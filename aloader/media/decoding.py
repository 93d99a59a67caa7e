"""``Decoding``: a checked ``decode=`` argument, which decodes the pictures and clips of samples.

A field's source is a file's bytes, or pixels that were decoded before. A sample takes three steps:
``_frames`` chooses boxes from the headers, a ``Picture`` gives the bytes of its box, and
``finishing`` writes them. ``sample`` and ``batch`` take the same steps and make the same draws.
For a loader whose device takes the last steps, images come out as ``Unfinished``. A clip is
decoded by itself, in ``audio/``.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media import finishing
from aloader.media.audio import clips, containers
from aloader.media.device.unfinished import Stacked, Unfinished, undecoded
from aloader.media.framing import Frame, choose_frame, cover, draw, in_proportion
from aloader.media.images import EXTENSIONS, quoted
from aloader.media.pictures import Picture, open_picture
from aloader.media.specs import Audio, Image, Mask

Spec: TypeAlias = Image | Mask | Audio
Decode: TypeAlias = bool | Spec | Mapping[str, Spec]
Namer: TypeAlias = Callable[[str], str]
"""From a field to what errors call it, such as its file's name."""
Chooser: TypeAlias = Callable[[str], bool]
_Allocate: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], np.ndarray]

_PIXELS_VERSION = 1  # It goes up whenever the same options come to give other pixels.
RATE = "_rate"
"""After a clip's name, it names the field that has the rate of its file."""
HOLDS_VALUES = re.compile(
    r"(?<![a-z])(seg(m|mentation|map)?|mask|label|annotation|instance|semantic|panoptic|trimap"
    r"|depth|disp(arity)?)s?(?![a-z])"
)


class Decoding:
    """One spec for every picture or every clip of a sample, or a spec for each of some fields."""

    def __init__(self, spec: Spec | Mapping[str, Spec], said: bool = True) -> None:
        """``said`` is False where the user hasn't said that the files are pictures."""
        self.spec = dict(spec) if isinstance(spec, Mapping) else spec
        specs = [*self.spec.values()] if isinstance(self.spec, dict) else [self.spec]
        fields = self.spec if isinstance(self.spec, dict) else ()
        are_specs = specs and all(isinstance(each, Image | Mask | Audio) for each in specs)
        if not are_specs or not all(isinstance(field, str) for field in fields):
            raise TypeError(
                "decode must be True, False, an aloader.Image(...), an aloader.Mask(...), an "
                f"aloader.Audio(...), or a dict of those by field, not {spec!r}"
            )
        images = [each for each in specs if isinstance(each, Image)]
        if len({(i.crop == "random", i.scale, i.ratio, i.flip) for i in images}) > 1:
            raise ValueError(
                "the images of a sample share one random crop and flip, so give each Image in "
                "decode the same crop, scale, ratio and flip"
            )
        self.is_said, self._output = said, images[0].output if images else "numpy"
        self.images, self._defers = images, False
        self.is_random = any(image.crop == "random" or image.flip for image in images)
        pictures = [each for each in specs if not isinstance(each, Audio)]
        self.fills_rows = (
            len(pictures) == len(specs)
            and all(isinstance(image.size, tuple) and image.output == "numpy" for image in images)
            and bool(images or all(mask.size for mask in pictures))
        )
        """Whether all samples give arrays of one size, which ``batch`` writes into ``out``."""

    @staticmethod
    def of(decode: Decode, size: int | tuple[int, int] | None = None) -> Decoding | None:
        """For a dataset's arguments. None leaves bytes as they are."""
        is_flag = isinstance(decode, int | np.bool_) and decode in (True, False)
        if is_flag and decode:
            return Decoding(Image(size), said=False)
        decoding = None if is_flag else Decoding(decode)  # type: ignore[arg-type]
        if size is not None:
            raise ValueError(
                f"size goes in the decoder, as in decode=aloader.Image({size!r})"
                if decoding
                else "size resizes decoded images, so it can't go with decode=False"
            )
        return decoding

    @property
    def key(self) -> str:
        """Text that is equal, in any process, only for options that give the same results."""

        def options(spec: Any) -> list[Any]:
            fields = dataclasses.fields(spec)
            # Defaults are left out, so that a new option doesn't change old keys.
            given = {f.name: value for f in fields if (value := getattr(spec, f.name)) != f.default}
            return [type(spec).__name__, given]

        spec = [*self.spec.items()] if isinstance(self.spec, dict) else self.spec
        return json.dumps([_PIXELS_VERSION, spec], default=options, sort_keys=True)

    @property
    def form(self) -> Any:
        """Equal for decoders whose images a device can finish as one batch."""

        def form(spec: Spec) -> Any:
            names = "on", "size", "mean", "std", "dtype", "layout", "mode", "output"
            return tuple(getattr(spec, name, None) for name in names)

        if isinstance(self.spec, dict):
            return frozenset((field, form(spec)) for field, spec in self.spec.items())
        return form(self.spec)

    def deferring(self) -> Decoding:
        """A copy that leaves what it can to the device."""
        other = copy.copy(self)
        other._defers = True
        return other

    def specs_for(
        self, sample: Mapping[str, Any], is_media: Chooser | None = None
    ) -> Mapping[str, Spec]:
        """The fields to decode. A single spec is for those that ``is_media`` chooses.

        By default those are ``uint8`` arrays with 1, 3 or 4 channels last, and bytes in a field
        that is named as an image file is, such as ``jpg`` or ``left.png``. For ``Audio``, they
        are bytes in a field that is named ``audio``, or as an audio file is.
        """
        if isinstance(self.spec, dict):
            return self.spec
        looks_right = _looks_like_clip if isinstance(self.spec, Audio) else _looks_like_picture
        chosen = filter(is_media or (lambda field: looks_right(field, sample[field])), sample)
        return dict.fromkeys(chosen, self.spec)

    def clip_spec(self, field: str, is_clip: bool = True) -> Audio | None:
        """How ``field`` is decoded, if as a clip. A single spec is for it only if ``is_clip``."""
        spec = self.spec.get(field) if isinstance(self.spec, dict) else is_clip and self.spec
        return spec if isinstance(spec, Audio) else None

    def sample(
        self, sample: Mapping[str, Any], name: Namer = str, is_media: Chooser | None = None
    ) -> dict[str, Any]:
        """A copy of ``sample`` whose media are decoded, with draws from ``aloader.rng()``."""
        specs = self.specs_for(sample, is_media)
        made = self._decode(sample, specs, name, lambda _, shape, dtype: np.empty(shape, dtype))
        for field, spec in specs.items():
            if isinstance(spec, Audio):
                made[field], rate = clips.decode(sample[field], spec, name(field))
                if spec.rate is None:
                    made.setdefault(field + RATE, rate)
                continue
            output = spec.output if isinstance(spec, Image) else self._output
            made[field] = finishing.as_output(made[field], output, isinstance(spec, Mask))
        return made

    def batch(
        self,
        samples: Iterable[Mapping[str, Any]],
        count: int,
        out: Out,
        is_media: Chooser | None = None,
    ) -> Columns | list[dict[str, Any]]:
        """``sample`` for each of ``count`` samples, which are taken one at a time.

        Errors name only the field, since a batch that fails is read again a sample at a time.
        """
        blocks: dict[str, np.ndarray] = {}
        made: list[dict[str, Any]] = []
        rows = 0

        def row(field: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
            nonlocal rows
            if not made:
                blocks[field] = out.empty((count, *shape), dtype)
            block = blocks.get(field)
            if block is None or block.shape[1:] != shape or block.dtype != dtype:
                return np.empty(shape, dtype)
            rows += 1
            return block[len(made)]  # type: ignore[no-any-return]

        for at, sample in enumerate(samples):
            out.turn_to(at)
            if self.fills_rows:
                made.append(self._decode(sample, self.specs_for(sample, is_media), str, row))
            else:
                made.append(self.sample(sample, str, is_media))
        if (
            not blocks
            or rows < count * len(blocks)
            or any(s.keys() != made[0].keys() for s in made)
        ):
            return made
        return Columns({f: _column([s[f] for s in made], blocks.get(f)) for f in made[0]})

    def _frames(
        self, specs: Mapping[str, Image | Mask], opened: Mapping[str, Picture]
    ) -> dict[str, Frame]:
        """Each field's box, size and flip. Masks and random crops follow the first image."""
        draws, frames = draw() if self.is_random else [], dict[str, Frame]()
        first: tuple[Image, Picture, Frame] | None = None
        for field in sorted(specs, key=lambda field: isinstance(specs[field], Mask)):
            spec, picture = specs[field], opened[field]
            if first and (isinstance(spec, Mask) or spec.crop == "random"):
                frames[field] = _following(*first, spec, picture, draws)
            elif isinstance(spec, Mask):
                frames[field] = choose_frame(Image(spec.size), picture.shape, draws)
            else:
                frames[field] = choose_frame(spec, picture.shape, draws)
                first = first or (spec, picture, frames[field])
        return frames

    def _decode(
        self,
        sample: Mapping[str, Any],
        named: Mapping[str, Spec],
        name: Namer,
        allocate: _Allocate,
    ) -> dict[str, Any]:
        """A copy of ``sample`` whose pictures are decoded."""
        specs = {field: spec for field, spec in named.items() if not isinstance(spec, Audio)}
        for field in named.keys() - sample.keys():
            raise DataError(
                f"can't decode {quoted(name(field))}: decode names {field!r}, but the sample has "
                f"only {', '.join(map(repr, sample))}"
            )
        opened = {field: open_picture(sample[field], name(field)) for field in specs}
        made = dict(sample)
        for field, frame in self._frames(specs, opened).items():
            spec, picture = specs[field], opened[field]
            if isinstance(spec, Mask):
                values = picture.values(frame)
                values = values[..., 0] if values.shape[2] == 1 else values
                made[field] = allocate(field, values.shape, values.dtype)
                made[field][...] = values
                continue
            if spec is self.spec and not picture.is_jpeg:
                self._check_is_picture(field, spec, picture, frame, specs)
            made[field] = self._image(spec, picture, frame, functools.partial(allocate, field))
        return made

    def _image(self, spec: Image, picture: Picture, frame: Frame, allocate: Any) -> Any:
        defers = self._defers and spec.defers
        if not defers and (option := spec.device_option):
            raise TypeError(
                f"Image({option}) gives pixels only in a loader's batches, on its torch device. "
                f"To read them on the host, call with_decode with an Image that has no {option}"
            )
        if spec.on == "device":
            if (file := undecoded(spec, picture, frame)) is not None:
                return file
            allocate = np.empty
        pixels = picture.pixels(frame, spec.mode)
        written = finishing.unfinished(spec) if defers else spec
        target = allocate(*finishing.shape_and_dtype(written, pixels))
        finishing.write(written, pixels, target)
        return Unfinished(spec, target) if defers else target

    def _check_is_picture(
        self, field: str, spec: Image, picture: Picture, frame: Frame, fields: Collection[str]
    ) -> None:
        """Refuse to change what may be ids or depths, unless the user has said what it is."""
        mode, alone = picture.stored_mode, len(fields) == 1
        if mode is None or (alone and self.is_said):
            return
        is_deep, is_scaled = mode.startswith(("I", "F")), frame.size != picture.shape
        is_kept = mode in ("1", "L", "RGB") or (spec.mode == "raw" and mode != "P")
        if is_kept and not is_scaled:
            return
        if is_deep or (not alone and mode in ("1", "L", "P")) or HOLDS_VALUES.search(field):
            kinds = (f"{f!r}: aloader.{'Mask' if f == field else 'Image'}(...)" for f in fields)
            raise DataError(
                f"{quoted(picture.name)} may hold class ids or depths, which decoding it as a "
                "picture would change. Say what each field is, with Image for a picture and Mask "
                f"for values, as in decode={{{', '.join(kinds)}}}"
            )


def _column(values: list[Any], block: np.ndarray | None) -> Any:
    if block is None or type(values[0]) is not Unfinished:
        return values if block is None else block
    rows = Stacked(values)
    rows.block = block
    return rows


def _looks_like_clip(field: str, value: Any) -> bool:
    is_bytes = isinstance(value, bytes) or getattr(value, "dtype", None) == np.uint8
    return is_bytes and is_named_as_clip(field)


def is_named_as_clip(field: str) -> bool:
    return field == "audio" or f".{field.rpartition('.')[2]}" in containers.EXTENSIONS


def _looks_like_picture(field: str, value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return value.dtype == np.uint8 and value.shape[2:] in ((1,), (3,), (4,))
    return isinstance(value, bytes | np.ndarray) and is_named_as_image(field)


def is_named_as_image(field: str) -> bool:
    return f".{field.rpartition('.')[2]}" in EXTENSIONS


def _following(
    leader: Image, led: Picture, frame: Frame, spec: Image | Mask, picture: Picture, draws: Any
) -> Frame:
    """The part of ``picture`` that shows what ``frame`` shows of ``led``."""
    shape, size = picture.shape, spec.size
    if not in_proportion(shape, led.shape):
        if isinstance(spec, Image):
            return choose_frame(spec, shape, draws)
        raise DataError(
            f"{quoted(picture.name)} is {shape[1]}x{shape[0]}, so it can't be a mask of "
            f"{quoted(led.name)}, which is {led.shape[1]}x{led.shape[0]} when upright. Save them "
            "in the same proportions and orientation"
        )
    if size is None:
        size = shape if leader.size is None else frame.size
    elif isinstance(size, int):
        size = cover(frame.size, size, size)
    return frame.scaled(shape[0] / led.shape[0], shape[1] / led.shape[1])._replace(size=size)
