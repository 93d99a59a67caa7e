"""The optional libraries give exactly the pixels that come without them."""

import contextlib
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

from aloader import DataError
from aloader.media import jpeg, resizing
from aloader.media.framing import Frame
from aloader.media.pictures import open_picture
from tests.media.test_images import decode, encode, exif, noise

KINDS = [
    *({"subsampling": number} for number in range(3)),
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"keep_rgb": True},
]


@contextlib.contextmanager
def without_libraries():
    assert jpeg._library() and resizing._simd()
    with mock.patch.object(jpeg, "_library", bool), mock.patch.object(resizing, "_simd", bool):
        yield


@st.composite
def frames(draw, height, width):
    def span(side):
        start = draw(st.integers(0, 7 * (side - 1)))
        return start / 7, draw(st.integers(start + 7, 7 * side)) / 7

    (top, bottom), (left, right), cut = span(height), span(width), draw(st.booleans())
    box = [int(edge) if cut else edge for edge in (top, left, bottom, right)]
    sides = st.integers(1, 8) | st.integers(1, 70)
    return Frame(*box, (draw(sides), draw(sides)), draw(st.booleans()), cut)


@settings(deadline=None, max_examples=300)
@given(st.data(), st.integers(1, 200), st.integers(1, 200), st.integers(1, 4))
def test_the_filters_agree(data, height, width, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    frame = data.draw(frames(height, width))
    fast = resizing.bilinear(pixels, frame)[..., :channels]
    with without_libraries():
        assert_array_equal(resizing.bilinear(pixels, frame), fast)


@settings(deadline=None, max_examples=300)
@given(st.data(), st.integers(1, 200), st.integers(1, 200), st.sampled_from(KINDS))
def test_the_decoders_agree(data, height, width, kind):
    image = noise(height, width).convert(data.draw(st.sampled_from(["RGB", "RGB", "L"])))
    file = encode(image, "JPEG", exif=exif(data.draw(st.integers(1, 8))), **kind)
    frame = data.draw(frames(*open_picture(file, "").shape))
    fast = open_picture(file, "").pixels(frame, "RGB")[..., :3]
    with without_libraries():
        assert_array_equal(open_picture(file, "").pixels(frame, "RGB"), fast)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_normalised_pixels_agree(dtype):
    file, options = encode(noise(40, 50), "JPEG"), {"mean": (0.1, 0.2, 0.3), "std": 0.7}
    fast = decode(file, 9, dtype=dtype, **options)
    with without_libraries():
        assert_array_equal(decode(file, 9, dtype=dtype, **options), fast, strict=True)


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
def test_decoding_stops_soon_after_the_last_row_that_is_needed(shrink):
    file = encode(noise(203, 99), "JPEG")
    (whole := Image.open(io.BytesIO(file))).draft(None, (99 // shrink, 203 // shrink))
    pixels = jpeg.top_rows(file, (203, 99), 10, shrink, 3)
    assert len(pixels) == 12
    assert_array_equal(pixels[:10], np.asarray(whole)[:10])


def test_a_file_that_is_cut_short_below_the_crop_is_still_refused():
    file = encode(noise(200, 40), "JPEG")
    with pytest.raises(DataError, match="truncated"):
        open_picture(file[:-200], "").pixels(Frame(0, 0, 8, 8, (4, 4)), "RGB")


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_damaged_file_has_the_same_outcome(kind, monkeypatch):
    def outcome(file):
        try:
            return decode(file, (6, 24)).tolist()
        except DataError as error:
            return str(error)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    random, whole = np.random.default_rng(0), encode(noise(96, 24), "JPEG", **kind)
    for _ in range(150):
        file = np.frombuffer(whole, np.uint8).copy()
        file[random.integers(len(file), size=2)] = random.choice([255, *random.bytes(2)], 2)
        fast = outcome(file.tobytes())
        with without_libraries():
            assert outcome(file.tobytes()) == fast
