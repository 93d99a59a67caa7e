"""Compare ImageFolder(size=224) with NVIDIA DALI's CPU pipeline, in speed and in error.

Both shuffle, decode, scale with an antialiased bilinear filter and crop the centre, and give
batches of uint8. The error is against a full decode that is scaled in floating point.
"""

import functools
import itertools
import math
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import aloader
from benchmarks import file_data
from benchmarks.harness import Trial
from benchmarks.racing import Entrant, Settings, print_results, race, rate_of
from benchmarks.report import Check, run_parts
from benchmarks.workloads import WORKERS

SIDE, BATCH_SIZE = 224, 32
EPOCH = 4096
COMPARED = 8
LEAST_PSNR = 30  # Below this, a contender isn't making the same picture.


def with_aloader(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    def run(settings: Settings) -> float:
        images = aloader.ImageFolder(folder, SIDE)
        with aloader.Loader(
            images, BATCH_SIZE, shuffle=True, workers=WORKERS, **settings
        ) as loader:
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            return _rate((batch["image"] for batch in batches), seconds)

    return [*map(run, candidates)]


def with_dali(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [_rate(_dali_batches(folder, True, **settings), seconds) for settings in candidates]


def errors(folder: str, settings: Settings) -> dict[str, float]:
    """Each contender's peak signal-to-noise ratio, in decibels."""
    images = aloader.ImageFolder(folder, SIDE)
    made = {
        "aloader": np.array([images[number]["image"] for number in range(COMPARED)]),
        "DALI": next(_dali_batches(folder, False, **settings))[:COMPARED].copy(),
    }
    exact = np.array([*map(_reference, _paths(folder)[:COMPARED])])
    return {name: 10 * math.log10(255**2 / np.mean((made[name] - exact) ** 2)) for name in made}


def _dali_batches(
    folder: str, shuffle: bool, *, decode: str, fast_idct: bool, threads: int
) -> Iterator[np.ndarray]:
    from nvidia.dali import fn, pipeline_def, types
    from PIL import Image

    # The images have one size, so DALI is spared working out the crop for each.
    with Image.open(_paths(folder)[0]) as image:
        size, (left, top, right, bottom) = image.size, _box(*image.size)

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=threads, device_id=None, seed=1)
    def pipeline() -> Any:
        data, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=shuffle)
        options, skipped = {"device": "cpu", "use_fast_idct": fast_idct}, 0
        if decode == "whole":
            pixels = fn.decoders.image(data, **options)
        else:  # Only the columns that the filter touches.
            skipped = max(0, int(left - size[1] / SIDE))
            part = {"start": [skipped], "end": [size[0] - skipped], "axes": [1]}
            pixels = fn.decoders.image_slice(data, **part, **options)
        region = {"roi_start": [top, left - skipped], "roi_end": [bottom, right - skipped]}
        filter = {"interp_type": types.INTERP_LINEAR, "antialias": True}
        return fn.resize(pixels, size=[SIDE, SIDE], **region, **filter), labels

    built = pipeline()
    built.build()
    while True:
        pixels, _ = built.run()
        yield np.asarray(pixels.as_tensor())


def _box(width: int, height: int) -> tuple[float, float, float, float]:
    """The part of a landscape image that ImageFolder keeps."""
    scaled = width * SIDE // height
    left = round((scaled - SIDE) / 2)
    return left * width / scaled, 0.0, (left + SIDE) * width / scaled, float(height)


def _reference(path: Path) -> np.ndarray:
    from PIL import Image

    with Image.open(path) as image:
        scaling = (SIDE, SIDE), Image.Resampling.BILINEAR, _box(*image.size)
        return np.dstack([band.convert("F").resize(*scaling) for band in image.split()])


def _paths(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*/*.jpg"))


def _rate(batches: Iterator[np.ndarray], seconds: float) -> float:
    def take(batch: np.ndarray) -> int:
        if batch.shape != (BATCH_SIZE, SIDE, SIDE, 3) or not batch.reshape(-1)[::4096].any():
            raise ValueError(f"a batch of the shape {batch.shape} is wrong or blank")
        return len(batch)

    # Two workers finish at about the same time, so only whole pairs of batches are timed.
    sizes = map(take, batches)
    return rate_of(map(sum, zip(*[sizes] * WORKERS, strict=False)), int, seconds, EPOCH)


def compare(across: int, repeats: int, seconds: float) -> list[Check]:
    """On photographs of `across` times 500x375."""
    knobs = itertools.product(("centre", "whole"), (True, False), (WORKERS, WORKERS + 1))
    tried = [dict(zip(("decode", "fast_idct", "threads"), each, strict=True)) for each in knobs]
    entrants = {
        "aloader": Entrant(with_aloader, [{"prefetch": 2}]),
        "DALI": Entrant(with_dali, tried),
    }
    images = file_data.photographs(256 // across**2)
    if across > 1:
        images = file_data.mosaics(images, len(images), across)
    with tempfile.TemporaryDirectory() as folder:
        file_data.write_image_folder(Path(folder), images, EPOCH)
        results = race(entrants, {"folder": folder}, repeats, seconds)
        psnr = Trial(errors, {"folder": folder, "settings": results["DALI"].settings}).run()

    title = f"{500 * across}x{375 * across} JPEG"
    heading = f"{title} of {np.mean([*map(len, images)]) / 1e3:,.0f} kB, batch {BATCH_SIZE}"
    print_results(heading, results, PSNR={name: f"{psnr[name]:.1f} dB" for name in psnr})
    ratio = results["aloader"].rate / results["DALI"].rate
    return [
        Check(f"{title}: against DALI {metadata.version('nvidia-dali-cuda120')}", ratio, 1),
        *(Check(f"{title}: {n}'s PSNR", psnr[n], LEAST_PSNR, template="{:.1f} dB") for n in psnr),
    ]


if __name__ == "__main__":
    parts = {"small": functools.partial(compare, 1), "large": functools.partial(compare, 4)}
    run_parts("dali", __doc__, parts, repeats=5, seconds=1.5)
