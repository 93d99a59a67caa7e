"""Folders of small photographs."""

import io

import numpy as np
from PIL import Image


def photo(seed, height=90, width=120):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(image, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return encoded(image, exif=exif)


def write_folder(root, count):
    (root / "a").mkdir(parents=True)
    for number in range(count):
        image = photo(number, 40 + 13 * (number % 7), 150 - 17 * (number % 6))
        (root / f"a/{number:03}.jpg").write_bytes(encoded(image, subsampling=number % 3))
    return root


def write_odd_files(root):
    """Those in ``gpu`` are for the device's decoder, and those in ``worker`` are not."""
    image = photo(99)
    files = {
        **{f"gpu/turned{number}.jpg": turned(image, number) for number in range(2, 9)},
        "gpu/grey.jpg": encoded(image.convert("L")),
        "gpu/restarts.jpg": encoded(image, restart_marker_blocks=1),
        "gpu/trailer.jpg": encoded(image, optimize=True) + b"more\xff\xd8",
        "gpu/tiny.jpg": encoded(photo(1, 3, 2), subsampling=0),
        "worker/cmyk.jpg": encoded(image.convert("CMYK")),
        "worker/progressive.jpg": encoded(image, progressive=True),
        "worker/rgb.jpg": encoded(image, keep_rgb=True),
        "worker/png.jpg": encoded(image, "PNG"),
    }
    for name, data in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(data)
    return root


def decibels(one, other):
    error = np.mean((np.asarray(one, float) - np.asarray(other, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))
