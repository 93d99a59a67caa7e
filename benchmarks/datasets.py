"""The datasets being loaded. A sample is `(array, index)`, so any batch can be verified.

Workers import this module, so it imports little.
"""

import time
from pathlib import Path

import numpy as np

Sample = tuple[np.ndarray, int]

IMAGE_SHAPE = (3, 224, 224)
CLIP_SHAPE = (4, 3, 112, 112)
TOKENS = 128
WAIT_SECONDS = 0.020
PYTHON_SECONDS = 0.00025


class Synthetic:
    """A dataset of any length. By default no timed run gets to the end of its first epoch."""

    def __init__(self, length: int = 2**26) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length


class ReadyImages(Synthetic):
    """Views of images that are already in memory, 77 MB in all so that they outgrow the cache."""

    def __init__(self) -> None:
        super().__init__()
        self.images = np.random.default_rng(0).random((128, *IMAGE_SHAPE), dtype=np.float32)

    def __getitem__(self, index: int) -> Sample:
        return self.images[index % len(self.images)], index


class FreshImages(Synthetic):
    """A newly allocated and computed image for each sample."""

    def __init__(self, length: int = 2**26) -> None:
        super().__init__(length)
        self.image = np.random.default_rng(0).random(IMAGE_SHAPE, dtype=np.float32)

    def __getitem__(self, index: int) -> Sample:
        return self.image * np.float32(1 + index % 251), index


class Clips(Synthetic):
    """A newly made clip of four small frames for each sample."""

    def __getitem__(self, index: int) -> Sample:
        return np.full(CLIP_SHAPE, 1 + index % 251, np.float32), index


class Tokens(Synthetic):
    """Rows of a token table: so cheap that only the loader's own overhead shows."""

    def __init__(self, length: int = 2**26) -> None:
        super().__init__(length)
        self.rows = np.random.default_rng(0).integers(1, 50_000, (4096, TOKENS), dtype=np.int32)

    def __getitem__(self, index: int) -> Sample:
        return self.rows[index % 4096], index


class PythonWork(Tokens):
    """Tokens that each cost a fixed amount of work under the GIL."""

    def __init__(self, spins: int) -> None:
        super().__init__()
        self.spins = spins

    def __getitem__(self, index: int) -> Sample:
        spin(self.spins)
        return super().__getitem__(index)


class AsyncWait(Tokens):
    """Tokens that each arrive after a wait, as from a remote store."""

    async def __getitem__(self, index: int) -> Sample:
        import asyncio

        await asyncio.sleep(WAIT_SECONDS)
        return super().__getitem__(index)


class Photographs(Synthetic):
    """JPEG files, decoded, resized and turned into float32 CHW arrays."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.paths = sorted(map(str, Path(folder).glob("*.jpg")))

    def __getitem__(self, index: int) -> Sample:
        from PIL import Image

        with Image.open(self.paths[index % len(self.paths)]) as image:
            small = image.resize(IMAGE_SHAPE[1:], Image.Resampling.BILINEAR)
        pixels = np.asarray(small).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        return pixels, index


def write_photographs(folder: str, count: int = 256) -> None:
    """Fill `folder` with 500x375 crops and flips of the photographs that scikit-learn ships."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = originals[number % len(originals)]
        top, left = rng.integers(pixels.shape[0] - 375), rng.integers(pixels.shape[1] - 500)
        crop = pixels[top : top + 375, left : left + 500][:, :: rng.choice([1, -1])]
        Image.fromarray(crop).save(Path(folder, f"{number:04}.jpg"), quality=90)


def spin(count: int) -> int:
    total = 0
    for number in range(count):
        total += number & 7
    return total


def spins_for(seconds: float) -> int:
    """Find the count that keeps `spin` busy for `seconds` on this machine."""
    count, timings = 10_000, []
    for _ in range(201):
        start = time.thread_time()
        spin(count)
        timings.append(time.thread_time() - start)
    return round(count * seconds / np.median(timings))
