import contextlib
import io
import struct
import subprocess
import sys
import warnings
import zlib
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import aloader
from aloader import DataError
from aloader.media.decoding import Decoding

FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF"]
if ".avif" in Image.registered_extensions():
    FORMATS.append("AVIF")
Size = namedtuple("Size", "height width")
RED = (200, 30, 60)

with_and_without_size = pytest.mark.parametrize("size", [None, Size(4, 6)])


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def decode(data, size=None, **options):
    return decode_as(aloader.Image(size, **options), data)


def decode_as(spec, data):
    return Decoding({"photo.x": spec}).sample({"photo.x": data})["photo.x"]


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def resize_then_crop(image, size):
    """The plain way, which computes the whole resized image."""
    if image.width * size.height > image.height * size.width:
        scaled = (image.width * size.height // image.height, size.height)
    else:
        scaled = (size.width, image.height * size.width // image.width)
    pixels = np.asarray(image.resize(scaled, Image.Resampling.BILINEAR))
    top, left = round((scaled[1] - size.height) / 2), round((scaled[0] - size.width) / 2)
    return pixels[top : top + size.height, left : left + size.width]


def assert_colour(pixels, colour, tolerance=0):
    assert pixels.dtype == np.uint8
    assert pixels.shape[2:] == (3,)
    assert_allclose(pixels, np.broadcast_to(colour, pixels.shape), atol=tolerance)


def test_pixels_are_exact_contiguous_and_writable():
    pixels = decode(encode(noise(5, 7)))
    assert_array_equal(pixels, np.asarray(noise(5, 7)), strict=True)
    assert pixels.flags.c_contiguous
    assert pixels.flags.writeable


@with_and_without_size
@pytest.mark.parametrize("format", FORMATS)
def test_every_ordinary_format_decodes(format, size):
    pixels = decode(encode(Image.new("RGB", (24, 16), RED), format), size)
    assert pixels.shape[:2] == (size or (16, 24))
    assert_colour(pixels, RED, tolerance=6)  # Some of them are lossy.


@with_and_without_size
@pytest.mark.parametrize(
    ("mode", "stored", "format", "colour"),
    [
        ("1", 1, "PNG", 255),
        ("L", 77, "PNG", 77),
        ("L", 77, "JPEG", 77),
        ("P", RED, "PNG", RED),
        ("CMYK", (55, 225, 195, 0), "JPEG", RED),
        ("CMYK", (55, 225, 195, 0), "TIFF", RED),
        ("RGBA", (*RED, 255), "PNG", RED),
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("RGBA", (0, 100, 255, 51), "PNG", (204, 224, 255)),
        ("LA", (0, 51), "PNG", 204),
    ],
)
def test_every_mode_becomes_rgb_over_white(mode, stored, format, colour, size):
    pixels = decode(encode(Image.new(mode, (24, 16), stored), format), size)
    assert_colour(pixels, colour, tolerance=2 if format == "JPEG" else 0)


@pytest.mark.parametrize(("format", "clear"), [("PNG", 0), ("GIF", 0), ("PNG", b"\x00\xfe")])
def test_a_clear_palette_entry_is_white(format, clear):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, *RED])
    assert_allclose(decode(encode(image, format, transparency=clear)), [[[255] * 3, RED]], atol=1)


@pytest.mark.parametrize("mode", ["1", "P"])
def test_palette_and_bilevel_images_are_antialiased(mode):
    board = Image.fromarray((np.indices((32, 32)).sum(0) % 2 * 255).astype(np.uint8))
    assert_colour(decode(encode(board.convert(mode)), Size(4, 4)), 128, tolerance=1)


DEEP = np.array([[0, 255, 100 * 257, 65535]], np.uint16)


@pytest.mark.parametrize(
    "data",
    [
        encode(Image.fromarray(DEEP)),
        encode(Image.fromarray(DEEP), "TIFF"),
        encode(Image.fromarray(DEEP.astype(">u2")), "TIFF"),
        encode(Image.fromarray(~DEEP), "TIFF", tiffinfo={262: 0}),
        b"P5 4 1 65535\n" + DEEP.astype(">u2").tobytes(),
        b"P5 4 1 1020\n" + struct.pack(">4H", 0, 4, 400, 1020),
    ],
    ids=["png", "tiff", "big-endian tiff", "inverted tiff", "pgm", "10-bit pgm"],
)
def test_deep_grey_is_scaled_not_clipped(data):
    assert decode(data).tolist() == [[[value] * 3 for value in (0, 1, 100, 255)]]
    assert decode(data, Size(1, 2)).tolist() == [[[1] * 3, [100] * 3]]


def test_twelve_bit_grey_is_scaled_by_its_own_range():
    stored = Image.frombytes("I;16", (2, 1), b"\x80\x0f\xff\0")  # 0x800 and 0xfff, packed.
    bits = struct.pack("<HHI", 258, 3, 1)
    data = encode(stored, "TIFF").replace(bits + b"\x10", bits + b"\x0c")
    assert decode(data)[0, :, 0].tolist() == [128, 255]


@pytest.mark.parametrize("mode", ["I", "F"])
def test_pixels_without_a_set_range_are_refused(mode):
    with pytest.raises(DataError, match=r"'photo\.x'.*no set range"):
        decode(encode(Image.new(mode, (2, 2), 1000), "TIFF"))


def test_an_animation_gives_its_first_frame():
    first, second = Image.new("RGB", (4, 4), RED), Image.new("RGB", (4, 4), "blue")
    assert_colour(decode(encode(first, "GIF", save_all=True, append_images=[second])), RED)


@with_and_without_size
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {"progressive": True}),
        ("JPEG", {"optimize": True, "dpi": (300, 300), "comment": b"caf\xe9"}),
        ("MPO", {"save_all": True, "append_images": [noise(8, 8)]}),
    ],
)
def test_jpegs_as_cameras_and_editors_save_them_give_the_same_pixels(format, options, size):
    data = encode(noise(32, 48), format, exif=exif(6), **options)
    plain = encode(noise(32, 48), "JPEG", exif=exif(6))
    assert_array_equal(decode(data, size), decode(plain, size))


sides = st.integers(1, 40)


@settings(deadline=None)
@given(sides, sides, st.builds(Size, sides, sides), st.integers(1, 8))
def test_size_equals_turning_then_resizing_then_cropping(height, width, size, orientation):
    data = encode(noise(height, width), exif=exif(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    # Each of the resize's two passes rounds, and turning swaps their order.
    assert_allclose(decode(data, size), resize_then_crop(upright, size), atol=2)


def test_an_image_that_needs_only_cropping_is_not_blurred():
    assert_array_equal(decode(encode(noise(8, 11)), Size(8, 8)), np.asarray(noise(8, 11))[:, 2:10])


@pytest.mark.parametrize("format", sorted({"JPEG", "PNG", "WEBP", "TIFF", "AVIF"} & {*FORMATS}))
@pytest.mark.parametrize(
    ("orientation", "store"),
    [
        (1, np.asarray),
        (2, np.fliplr),
        (3, lambda pixels: np.rot90(pixels, 2)),
        (4, np.flipud),
        (5, lambda pixels: pixels.swapaxes(0, 1)),
        (6, np.rot90),
        (7, lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1)),
        (8, lambda pixels: np.rot90(pixels, -1)),
    ],
)
def test_exif_orientation_is_applied_once(format, orientation, store):
    upright = noise(2, 3).resize((96, 64), Image.Resampling.BILINEAR)
    stored = Image.fromarray(store(np.asarray(upright)))
    quality = {} if format == "TIFF" else {"quality": 95}
    data = encode(stored, format, exif=exif(orientation), **quality)
    assert np.abs(decode(data) - np.asarray(upright, int)).mean() < 3
    size = Size(16, 10)
    assert np.abs(decode(data, size) - resize_then_crop(upright, size).astype(int)).mean() < 4


@pytest.mark.parametrize("tags", [exif(0), exif(9), b"Exif\0\0not a TIFF header"])
def test_broken_exif_leaves_the_image_as_stored(tags):
    assert_array_equal(decode(encode(noise(4, 6), exif=tags)), np.asarray(noise(4, 6)))


@with_and_without_size
@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_image_is_a_data_error(format, size):
    data = encode(noise(64, 64), format)
    for length in (10, len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(DataError, match=r"can't decode 'photo\.x'"):
            decode(data[:length], size)


def test_a_changed_byte_in_a_png_is_a_data_error():
    data = bytearray(encode(noise(16, 16), compress_level=0))
    data[100] ^= 1
    with pytest.raises(DataError, match="fails its checksum"):
        decode(bytes(data))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_bytes_after_the_image_are_ignored(format):
    data = encode(noise(8, 8), format)
    assert_array_equal(decode(data + b"\0\0\0\1IDAT and more"), decode(data))


@pytest.mark.parametrize("format", FORMATS)
def test_random_damage_raises_nothing_but_data_error(format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100_000)
    rng = np.random.default_rng(0)
    for _ in range(50):
        data = np.frombuffer(encode(noise(12, 12), format), np.uint8).copy()
        data[rng.integers(0, 200, 2) % len(data)] = rng.integers(0, 256, 2)
        with contextlib.suppress(DataError):
            assert decode(data.tobytes(), Size(4, 6)).shape == (4, 6, 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"<html>404 Not Found</html>", "starts with b'<html>404"),
        (encode(noise(4, 4), "EPS"), "none of JPEG, PNG"),
        (encode(noise(4, 4), "PCX"), "none of JPEG, PNG"),
    ],
    ids=["empty", "html", "eps", "pcx"],
)
def test_other_content_is_refused_with_its_cause(data, cause):
    with pytest.raises(DataError, match=cause):
        decode(data)


@pytest.mark.parametrize("action", ["error", "ignore"])
@pytest.mark.parametrize("side", [10_000, 60_000])
def test_an_oversized_image_is_refused_from_its_header(side, action):
    data = bytearray(encode(noise(1, 1)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with warnings.catch_warnings(action=action), pytest.raises(DataError, match="89,478,485 pix"):
        decode(bytes(data), Size(4, 4))


@pytest.mark.parametrize("limit", [64, None])
def test_the_pixel_limit_can_be_changed(limit, monkeypatch):
    data = encode(noise(8, 8))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 63)
    with pytest.raises(DataError, match="more than 63 pixels"):
        decode(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert decode(data).shape == (8, 8, 3)


def test_pillow_is_needed_only_to_decode_and_the_error_says_how_to_get_it(tmp_path):
    noise(2, 2).save(tmp_path / "a.png")
    script = """
import sys

class NoPillow:
    def find_spec(self, name, *_):
        if name == "PIL":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NoPillow())
import aloader
images = aloader.ImageFolder(sys.argv[1])
print(len(images))
images[0]
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert run.stdout == "1\n"
    assert run.stderr.splitlines()[-1] == (
        "ModuleNotFoundError: Decoding images needs pillow. Install it with: pip install pillow"
    )


@pytest.mark.parametrize(
    ("mode", "stored", "asked", "expected"),
    [
        ("RGB", RED, "L", [84]),
        ("RGB", RED, "RGBA", [*RED, 255]),
        ("RGBA", (255, 0, 255, 51), "RGBA", [255, 0, 255, 51]),
        ("RGBA", (0, 0, 0, 0), "L", [255]),
        ("L", 77, "raw", [77]),
        ("LA", (255, 51), "raw", [255, 51]),
        ("RGB", RED, "raw", [*RED]),
        ("P", RED, "raw", [*RED]),
        ("CMYK", (1, 2, 3, 0), "raw", [1, 2, 3, 0]),
        ("I;16", 929, "raw", [929]),
        ("I", -70_000, "raw", [-70_000]),
        ("F", 0.25, "raw", [0.25]),
    ],
)
@with_and_without_size
def test_each_mode_gives_its_channels(mode, stored, asked, expected, size):
    pixels = decode(encode(Image.new(mode, (24, 16), stored), "TIFF"), size, mode=asked)
    assert pixels.shape == (*(size or (16, 24)), len(expected))
    assert pixels.dtype == {"I;16": np.uint16, "I": np.int32, "F": np.float32}.get(mode, np.uint8)
    assert (pixels == expected).all()


def png(width, bits, kind, row):
    """One row, at a depth that Pillow can't write."""
    header = struct.pack(">IIBBBBB", width, 1, bits, kind, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def palette(ids):
    image = Image.frombytes("P", (len(ids), 1), bytes(ids))
    image.putpalette(bytes(range(256))[::-1] * 3)
    return image


@pytest.mark.parametrize(
    ("data", "values", "dtype"),
    [
        (encode(palette([0, 7, 255])), [0, 7, 255], "u1"),
        (encode(palette([0, 7, 3]), bits=4), [0, 7, 3], "u1"),
        (encode(Image.fromarray(np.array([[True, False]]))), [1, 0], "u1"),
        (png(4, 2, 0, bytes([0b00011011])), [0, 1, 2, 3], "u1"),
        (png(2, 4, 0, b"\x7f"), [7, 15], "u1"),
        (encode(Image.fromarray(DEEP)), DEEP[0], "u2"),
        (encode(Image.fromarray(DEEP.astype(">u2")), "TIFF"), DEEP[0], "u2"),
        (b"P5 3 1 20\n\0\7\x14", [0, 7, 20], "u1"),
        (b"P5 2 1 1020\n" + struct.pack(">2H", 501, 929), [501, 929], "u2"),
        (b"P5 2 1 65535\n" + struct.pack(">2H", 501, 929), [501, 929], "u2"),
        (encode(Image.new("F", (1, 1), 1.5), "TIFF"), [1.5], "f4"),
        (encode(Image.new("RGB", (1, 1), RED)), [RED], "u1"),
    ],
    ids=range(12),
)
def test_a_mask_has_the_numbers_in_the_file(data, values, dtype):
    assert_array_equal(decode_as(aloader.Mask(), data), np.array([values], dtype), strict=True)


@pytest.mark.parametrize("spec", [aloader.Mask(), aloader.Image(mode="raw")])
@pytest.mark.parametrize("data", [png(1, 16, 2, bytes(6)), b"P6 1 1 65535\n" + bytes(6)])
def test_values_that_pillow_would_cut_to_8_bits_are_refused(spec, data):
    with pytest.raises(DataError, match="several channels of 16 bits"):
        decode_as(spec, data)
