"""Training photographs: a random resized crop, a flip and normalising, as float tensors.

Every contender shuffles JPEGs like ImageNet's, has two cores, and is timed at its best settings.
SPDL's decoder needs FFmpeg's shared libraries.
"""

import functools
import io
import itertools
import queue
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import aloader
from aloader.media import finishing, framing
from benchmarks import file_data
from benchmarks.racing import Entrant, Result, Settings, print_results, race, rate_of
from benchmarks.report import Check, run_parts
from benchmarks.workloads import WORKERS

SIDE, BATCH_SIZE, EPOCH = 224, 64, 8192
STORED_SHAPE = 375, 500
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAINING = aloader.Image(SIDE, crop="random", flip=True, mean=MEAN, std=STD)


def photographs(count: int) -> list[bytes]:
    """About 100 kB each, at a high quality and with full colour resolution."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals, rng, made = load_sample_images().images, np.random.default_rng(0), []
    for number in range(count):
        pixels, (height, width) = originals[number % len(originals)], STORED_SHAPE
        top, left = rng.integers(pixels.shape[0] - height), rng.integers(pixels.shape[1] - width)
        crop = pixels[top : top + height, left : left + width][:, :: rng.choice([1, -1])]
        Image.fromarray(crop).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        made.append(file.getvalue())
    return made


def with_aloader(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [_rate(_aloader_batches(folder, **settings), seconds) for settings in candidates]


def with_torchvision(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [_rate(_torchvision_batches(folder, **settings), seconds) for settings in candidates]


def with_dali(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [_rate(_dali_batches(folder, **settings), seconds) for settings in candidates]


def with_spdl(folder: str, candidates: Sequence[Settings], seconds: float) -> list[float]:
    return [_rate(_spdl_batches(folder, **settings), seconds) for settings in candidates]


def _aloader_batches(folder: str, *, stored: bool) -> Iterator[Any]:
    images = aloader.ImageFolder(Path(folder, "jpeg"))
    if stored:
        decoded = images.with_decode(aloader.Image(256, crop=None))
        images = decoded.prepare(key="256", folder=Path(folder, "stored"))
    options = {"shuffle": True, "workers": WORKERS, "device": "cpu"}
    with aloader.Loader(images.with_decode(TRAINING), BATCH_SIZE, **options) as loader:
        for batch in _endless(loader):
            yield batch["image"]


def _torchvision_batches(folder: str, *, pixels: str, normalise: str) -> Iterator[Any]:
    """`pixels="pil", normalise="worker"` is the usual recipe."""
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
    steps.insert({"pil": 2, "pil_then_tensor": 0, "tensor": 0}[pixels], v2.PILToTensor())
    if normalise == "worker":
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    reader = (
        {"loader": functools.partial(io.decode_image, mode="RGB")} if pixels == "tensor" else {}
    )
    images = datasets.ImageFolder(Path(folder, "jpeg"), v2.Compose(steps), **reader)
    options = {"num_workers": WORKERS, "persistent_workers": True, "in_order": False}
    factor, offset = torch.tensor(finishing.factors(TRAINING)).T[..., None, None]
    floats = torch.empty(BATCH_SIZE, 3, SIDE, SIDE)
    for batch, _ in _endless(torch.utils.data.DataLoader(images, BATCH_SIZE, True, **options)):
        if normalise == "main":  # Only bytes cross between processes, into a reused buffer.
            for row, image in zip(floats, batch, strict=True):
                row.copy_(image).mul_(factor).add_(offset)
        yield floats if normalise == "main" else batch


def _dali_batches(folder: str, *, fast_idct: bool, threads: int) -> Iterator[Any]:
    import torch
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH_SIZE, num_threads=threads, device_id=None, seed=1)
    def pipeline() -> Any:
        data, labels = fn.readers.file(file_root=f"{folder}/jpeg", shuffle_after_epoch=True)
        pixels = fn.decoders.image_random_crop(
            data,
            device="cpu",
            use_fast_idct=fast_idct,
            random_area=TRAINING.scale,
            random_aspect_ratio=TRAINING.ratio,
        )
        pixels = fn.resize(pixels, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in values] for values in (MEAN, STD))
        flip = fn.random.coin_flip()
        return fn.crop_mirror_normalize(pixels, mean=mean, std=std, mirror=flip), labels

    built = pipeline()
    built.build()
    while True:
        pixels, _ = built.run()
        yield torch.from_numpy(np.asarray(pixels.as_tensor()))


def _spdl_batches(folder: str, *, threads: int, read: str) -> Iterator[Any]:
    """It is spared reading each size, and normalises with aloader's code into reused buffers."""
    import spdl.io
    import torch

    from benchmarks.contenders.with_spdl import _pipeline

    paths, free = sorted(Path(folder, "jpeg").glob("*/*.jpg")), queue.SimpleQueue()
    for _ in range(threads + 2):
        free.put(np.zeros((BATCH_SIZE, 3, SIDE, SIDE), np.float32))

    class Batches:
        def __getitem__(self, number: int) -> np.ndarray:
            rng = np.random.default_rng(number)
            try:
                batch = free.get_nowait()
            except queue.Empty:
                batch = np.empty((BATCH_SIZE, 3, SIDE, SIDE), np.float32)
            for row, index in zip(batch, rng.integers(len(paths), size=BATCH_SIZE), strict=True):
                frame = framing.choose_frame(TRAINING, STORED_SHAPE, rng.random(23).tolist())
                top, left, bottom, right = frame[:4]
                steps = f"crop={right - left}:{bottom - top}:{left}:{top},"
                steps += f"scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
                source = paths[index].read_bytes() if read == "bytes" else str(paths[index])
                pixels = spdl.io.to_numpy(spdl.io.load_image(source, filter_desc=steps))
                finishing.write(TRAINING, pixels[:, ::-1] if frame.flip else pixels, row)
            return batch

    for batch in _pipeline(Batches(), range(10**9), 0, threads=threads, buffer=2):
        yield torch.from_numpy(batch)
        free.put(batch)


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _rate(batches: Any, seconds: float) -> float:
    def take(batch: Any) -> int:
        pixels = batch.numpy()
        if (pixels.shape, pixels.dtype) != ((BATCH_SIZE, 3, SIDE, SIDE), np.float32):
            raise ValueError(f"a batch is {pixels.dtype} of the shape {pixels.shape}")
        if not 0.5 < pixels.reshape(-1)[::1024].std() < 2:  # This also touches every page.
            raise ValueError("a batch is blank, or isn't normalised")
        return len(pixels)

    # Two workers finish at about the same time, so only whole pairs of batches are timed.
    try:
        pairs = map(sum, zip(*[map(take, batches)] * WORKERS, strict=False))
        return rate_of(pairs, int, seconds, EPOCH)
    finally:
        batches.close()


def _entrant(run: Callable[..., list[float]], **knobs: Sequence[Any]) -> Entrant:
    tried = itertools.product(*knobs.values())
    return Entrant(run, [dict(zip(knobs, each, strict=True)) for each in tried])


USUAL, TUNED = "torchvision, usual recipe", "torchvision, tuned"
_THREADS = WORKERS, WORKERS + 1
TORCHVISION = {
    USUAL: _entrant(with_torchvision, pixels=["pil"], normalise=["worker"]),
    TUNED: _entrant(
        with_torchvision, pixels=["pil", "pil_then_tensor", "tensor"], normalise=["worker", "main"]
    ),
}
PEERS = {
    "DALI": _entrant(with_dali, fast_idct=[True, False], threads=_THREADS),
    "SPDL": _entrant(with_spdl, threads=_THREADS, read=["bytes", "path"]),
}


def _race(stored: bool, others: Any, repeats: int, seconds: float) -> dict[str, Result]:
    entrants = {"aloader": _entrant(with_aloader, stored=[stored]), **others}
    images = photographs(256)
    with tempfile.TemporaryDirectory() as folder:
        file_data.write_image_folder(Path(folder, "jpeg"), images, EPOCH // 2 if stored else EPOCH)
        results = race(entrants, {"folder": folder}, repeats, seconds)
    source = "stored pixels, beside JPEGs" if stored else "JPEGs"
    size = np.mean([*map(len, images)]) / 1e3
    print_results(f"From {source} of 500x375 and {size:.0f} kB, batch {BATCH_SIZE}", results)
    return results


def against_torchvision(stored: bool, goal: float, repeats: int, seconds: float) -> list[Check]:
    results = _race(stored, TORCHVISION, repeats, seconds)
    path, rate = "Stored pixels" if stored else "Host", results["aloader"].rate
    return [
        Check(f"{path}: against {name}", rate / results[name].rate, goal) for name in TORCHVISION
    ]


def against_peers(repeats: int, seconds: float) -> list[Check]:
    results = _race(False, PEERS, repeats, seconds)
    rate = results["aloader"].rate
    return [Check(f"Host: against {name}", rate / results[name].rate, 1.5) for name in PEERS]


if __name__ == "__main__":
    parts = {
        "host": functools.partial(against_torchvision, False, 2.5),
        "peers": against_peers,
        "stored": functools.partial(against_torchvision, True, 8),
    }
    run_parts("photos", __doc__, parts, repeats=5, seconds=2.0)
