"""One Triton kernel that crops, scales, turns and normalises every image of a batch.

Its filter is that of ``media/resizing.py``, in floats. Triton reads the function's annotations, so
they can't be postponed.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001
import triton.language as tl


def resample(
    table,
    factors,
    out,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program makes ``BLOCK`` pixels of one image, whose row of ``table`` is a ``VIEW``."""
    blocks = (HEIGHT * WIDTH + BLOCK - 1) // BLOCK
    image = (tl.program_id(0) // blocks).to(tl.int64)
    places = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    wanted = places < HEIGHT * WIDTH

    row = table + image * 9
    source = tl.load(row).to(tl.pointer_type(tl.uint8))
    down, across = tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    height, width = tl.load(row + 3).to(tl.int32), tl.load(row + 4).to(tl.int32)
    top = tl.load(row + 5).to(tl.float32) / 4294967296.0
    left = tl.load(row + 6).to(tl.float32) / 4294967296.0
    step_y = tl.load(row + 7).to(tl.float32) / 4294967296.0
    step_x = tl.load(row + 8).to(tl.float32) / 4294967296.0

    reach_y, reach_x = tl.maximum(step_y, 1.0), tl.maximum(step_x, 1.0)
    centre_y = top + ((places // WIDTH).to(tl.float32) + 0.5) * step_y - 0.5
    centre_x = left + ((places % WIDTH).to(tl.float32) + 0.5) * step_x - 0.5
    first_y = tl.floor(centre_y - reach_y).to(tl.int32) + 1
    first_x = tl.floor(centre_x - reach_x).to(tl.int32) + 1

    red = tl.full((BLOCK,), 0.0, tl.float32)
    green = tl.full((BLOCK,), 0.0, tl.float32)
    blue = tl.full((BLOCK,), 0.0, tl.float32)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    tap_y = 0
    while tap_y < 2 * reach_y:
        y = first_y + tap_y
        weight_y = tl.maximum(1 - tl.abs(y - centre_y) / reach_y, 0.0)
        has_row = wanted & (y >= 0) & (y < height)
        tap_x = 0
        while tap_x < 2 * reach_x:
            x = first_x + tap_x
            inside = has_row & (x >= 0) & (x < width)
            weight = weight_y * tl.maximum(1 - tl.abs(x - centre_x) / reach_x, 0.0)
            weight = tl.where(inside, weight, 0.0)
            pixel = source + (y * down + x * across)
            red += weight * tl.load(pixel, inside, 0).to(tl.float32)
            green += weight * tl.load(pixel + 1, inside, 0).to(tl.float32)
            blue += weight * tl.load(pixel + 2, inside, 0).to(tl.float32)
            total += weight
            tap_x += 1
        tap_y += 1

    total = tl.where(wanted, total, 1.0)
    target = out + image * (3 * HEIGHT * WIDTH)
    for channel in tl.static_range(3):
        summed = red if channel == 0 else (green if channel == 1 else blue)
        byte = tl.floor(summed / total + 0.5)
        value = byte * tl.load(factors + channel) + tl.load(factors + 3 + channel)
        at = channel * HEIGHT * WIDTH + places if PLANAR else places * 3 + channel
        tl.store(target + at, value.to(out.dtype.element_ty), wanted)
