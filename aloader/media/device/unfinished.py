"""What a worker sends in the place of images that the device is to finish.

A batch of them is three arrays however many images it has, so the parent does little for each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from aloader.batch.stacking import Joinable, Space, stack_arrays
from aloader.media import resizing
from aloader.media.framing import Frame
from aloader.media.pictures import Picture
from aloader.media.specs import Image

# A row of the table says where a file lies, and its height and width. The rest is for the kernel:
# a part of the image as an upright, flipped view of bytes, and the box to sample in the view.
FILE, SHAPE, VIEW = slice(0, 2), slice(2, 4), slice(4, 13)
ONE = 1 << 32
"""A box's numbers are in fixed point."""
# Each image is held whole on the device. Workers decode larger ones, often at a fraction of that.
MOST_PIXELS = 1 << 21
_BYTE = np.dtype(np.uint8)


class Unfinished(Joinable):
    """One image: bytes that only need normalising, or a JPEG file and its row of the table."""

    __slots__ = ("data", "row", "spec")

    def __init__(self, spec: Image, data: np.ndarray, row: list[int] | None = None) -> None:
        self.spec, self.data, self.row = spec, data, row

    @staticmethod
    def join(values: Sequence[Any], space: Space) -> UnfinishedBatch:
        spec = values[0].spec
        if type(values) is Stacked:
            return UnfinishedBatch(values.block, HostPart(spec))
        if spec.on == "host":
            pixels = stack_arrays([value.data for value in values], _BYTE, space)
            return UnfinishedBatch(pixels, HostPart(spec))
        (height, width), end, rows, decoded = spec.size, 0, [], list[np.ndarray]()
        files = space.allocate((sum(value.data.size for value in values if value.row),), _BYTE)
        for value in values:
            if value.row is None:
                view = [len(decoded) * height * width * 3, width * 3, 3, height, width]
                rows.append([0] * SHAPE.stop + view + [0, 0, ONE, ONE])
                decoded.append(value.data)
            else:
                start, end = end, end + value.data.size
                files[start:end] = value.data
                rows.append([start, end, *value.row])
        pixels = stack_arrays(decoded, _BYTE, space) if decoded else np.empty(0, _BYTE)
        return UnfinishedBatch(pixels, HostPart(spec, files, np.array(rows, np.int64)))


class Stacked(list[Unfinished]):
    """Images that are the rows of ``block``."""

    block: np.ndarray


class HostPart:
    """It is no container, so its arrays aren't copied to the device."""

    def __init__(self, spec: Image, files: Any = None, table: Any = None) -> None:
        self.spec, self.files, self.table = spec, files, table


@dataclass
class UnfinishedBatch:
    pixels: Any
    """The bytes of the images that the worker decoded."""
    host: HostPart


def undecoded(spec: Image, picture: Picture, frame: Frame) -> Unfinished | None:
    """None if the worker must decode it."""
    if math.prod(picture.shape) > MOST_PIXELS or (data := picture.plain_jpeg()) is None:
        return None
    rows, columns = resizing.window(frame, *picture.shape)
    height, width = rows.stop - rows.start, columns.stop - columns.start
    region = picture.as_stored(Frame(rows.start, columns.start, rows.stop, columns.stop, (0, 0)))
    mirror_x, mirror_y, swap = picture.orientation
    stored = picture.shape[::-1] if swap else picture.shape
    down, across = (-3 if mirror_y else 3) * stored[1], -3 if mirror_x else 3
    down, across = (across, down) if swap else (down, across)
    across, start = (
        (-across, columns.stop - frame.right)
        if frame.flip
        else (across, frame.left - columns.start)
    )
    first = 3 * (int(region.top) * stored[1] + int(region.left))
    first += max(0, -down) * (height - 1) + max(0, -across) * (width - 1)
    steps = (frame.bottom - frame.top) / frame.size[0], (frame.right - frame.left) / frame.size[1]
    box = (round(value * ONE) for value in (frame.top - rows.start, start, *steps))
    row = [*stored, first, down, across, height, width, *box]
    return Unfinished(spec, np.frombuffer(data, _BYTE), row)
