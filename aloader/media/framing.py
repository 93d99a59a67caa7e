"""Choosing the part of an upright picture to keep, from its height and width alone.

The arithmetic is torchvision's. The draws are a stored format: a saved state must lead to the same
crops in any release.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from aloader import context
from aloader.media.specs import Image

Shape = tuple[int, int]
"""A height and a width."""

_TRIES = 10


class Frame(NamedTuple):
    """A box in a picture, in pixels, and what it becomes."""

    top: float
    left: float
    bottom: float
    right: float
    size: Shape
    flip: bool = False
    cut: bool = False
    """Whether the box is cut out before scaling, so that the filter sees nothing outside it."""

    def scaled(self, down: float, across: float) -> Frame:
        top, left, bottom, right, *rest = self
        return Frame(top * down, left * across, bottom * down, right * across, *rest)  # type: ignore[arg-type]


def draw() -> list[float]:
    """The current sample's numbers: its flip, its box's place, and each try's area and ratio."""
    draws: list[float] = context.rng().random(3 + 2 * _TRIES).tolist()
    return draws


def choose_frame(spec: Image, shape: Shape, draws: list[float]) -> Frame:
    (height, width), size = shape, spec.size
    flip = spec.flip and draws[0] < 0.5
    if not isinstance(size, tuple):
        return Frame(0, 0, height, width, shape if size is None else cover(shape, size, size), flip)
    if spec.crop is None:
        return Frame(0, 0, height, width, size, flip)
    if spec.crop == "random":
        return Frame(*_random_box(spec, height, width, draws), size, flip, cut=True)
    rows, columns = cover(shape, *(size if spec.resize is None else (spec.resize, spec.resize)))
    top, left = round((rows - size[0]) / 2), round((columns - size[1]) / 2)
    return Frame(
        top * height / rows,
        left * width / columns,
        (top + size[0]) * height / rows,
        (left + size[1]) * width / columns,
        size,
        flip,
    )


def cover(shape: Shape, height: int, width: int) -> Shape:
    """``shape``, scaled until it just covers that height and width."""
    return max(height, shape[0] * width // shape[1]), max(width, shape[1] * height // shape[0])


def in_proportion(one: Shape, other: Shape) -> bool:
    """Whether one could be a scaled copy of the other, with its sides rounded."""
    return abs(one[0] * other[1] - one[1] * other[0]) < max(sum(one), sum(other))


def _random_box(
    spec: Image, height: int, width: int, draws: list[float]
) -> tuple[int, int, int, int]:
    (least, most), (narrowest, widest) = spec.scale, spec.ratio
    for at in range(3, len(draws), 2):
        area = height * width * (least + (most - least) * draws[at])
        ratio = narrowest * (widest / narrowest) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[1] * (height - rows + 1)), int(draws[2] * (width - columns + 1))
            return top, left, top + rows, left + columns
    rows = max(1, min(height, round(width / narrowest)))
    columns = max(1, min(width, round(height * widest)))
    top, left = (height - rows) // 2, (width - columns) // 2
    return top, left, top + rows, left + columns
