"""FLAC files decoded, resampled to 16 kHz and padded, in batches of like durations.

The clips are mono, and 1 to 15 s long. All loaders have 2 workers, and a budget of 200 padded
seconds a batch. torch is given aloader's batches of indices, and the same soundfile and soxr calls,
and may deliver out of order. Lhotse has its own bucketing sampler and resampler. The limit is the
rate of two cores that only decode and resample. The runs alternate in one process.
"""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

import aloader
from benchmarks.racing import Result, rate_of
from benchmarks.report import Check, print_table, run_parts

STORED_RATE, RATE, BUDGET, WORKERS = 48_000, 16_000, 200.0, 2
DISTINCT, EPOCH = 64, 4096


def write_clips(folder: Path) -> None:
    """Harmonics and noise that swell and fade, which FLAC halves in size, as it does speech."""
    random = np.random.default_rng(0)
    for number, seconds in enumerate(random.uniform(1, 15, DISTINCT)):
        times = np.arange(int(seconds * STORED_RATE)) / STORED_RATE
        phase = 2 * np.pi * random.uniform(90, 250) * times
        voice = sum(np.sin(n * phase) / n for n in (1, 2, 3)) + random.normal(0, 0.02, len(times))
        path = folder / f"{number:04}.flac"
        soundfile.write(path, 0.2 * voice * np.sin(9 * times) ** 2, STORED_RATE)
        for copy in range(number + DISTINCT, EPOCH, DISTINCT):
            (folder / f"{copy:04}.flac").hardlink_to(path)


def _read(path: Path) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, RATE)


def _rate(loader: Any, seconds: float, padded: Any) -> float:
    """Seconds of sound a second, without the padding."""

    def take(batch: Any) -> int:
        samples, lengths = map(np.asarray, padded(batch))
        if samples.dtype != np.float32 or not 0.02 < samples.reshape(-1)[::1021].std() < 0.2:
            raise ValueError("a batch is silent, or isn't float32")  # This touches every page.
        return int(lengths.sum())

    # Two workers finish at about the same time, so only whole pairs of batches are timed.
    batches: Iterable[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    pairs = map(sum, zip(*[map(take, batches)] * WORKERS, strict=False))
    return rate_of(pairs, int, seconds, EPOCH * RATE * 8) / RATE


def _opened(folder: str) -> tuple[aloader.Dataset, aloader.TokenBatches]:
    clips = aloader.open_dataset(folder, decode=aloader.Audio(RATE))
    return clips, aloader.TokenBatches(clips.lengths("audio") / RATE, BUDGET, shuffle=True)


def with_aloader(folder: str, seconds: float) -> float:
    clips, batches = _opened(folder)
    collate = aloader.pad_collate(lengths=True)
    with aloader.Loader(clips, batch_sampler=batches, collate=collate, workers=WORKERS) as loader:
        return _rate(loader, seconds, lambda batch: batch["audio"])


def with_torch(folder: str, seconds: float) -> float:
    import torch

    paths = sorted(Path(folder).iterdir())

    class Clips(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> Any:
            return torch.from_numpy(_read(paths[index]))

    def collate(clips: list[Any]) -> Any:
        lengths = torch.tensor([*map(len, clips)])
        return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths

    options = {"collate_fn": collate, "num_workers": WORKERS, "in_order": False}
    loader = torch.utils.data.DataLoader(Clips(), batch_sampler=[*_opened(folder)[1]], **options)
    return _rate(loader, seconds, tuple)


def with_lhotse(folder: str, seconds: float) -> float:
    import lhotse
    import torch
    from lhotse.dataset import BucketingSampler, UnsupervisedWaveformDataset

    paths = sorted(Path(folder).iterdir())
    cuts = lhotse.CutSet(lhotse.Recording.from_file(path).to_cut() for path in paths)
    cuts = cuts.resample(RATE).to_eager()
    sampler = BucketingSampler(cuts, max_duration=BUDGET, num_buckets=30, shuffle=True)
    options = {"batch_size": None, "num_workers": WORKERS, "in_order": False}
    loader = torch.utils.data.DataLoader(UnsupervisedWaveformDataset(), sampler=sampler, **options)
    return _rate(loader, seconds, lambda batch: (batch["audio"], batch["audio_lens"]))


def limit(folder: str, seconds: float) -> float:
    began = time.process_time()
    samples = sum(len(_read(path)) for path in sorted(Path(folder).iterdir())[:DISTINCT])
    return WORKERS * samples / RATE / (time.process_time() - began)


def compare(repeats: int, seconds: float) -> Iterator[Check]:
    peers = {"torch with soundfile and soxr": with_torch, "Lhotse": with_lhotse}
    runs = {"aloader": with_aloader, **peers, "limit": limit}
    results = {name: Result({}, []) for name in runs}
    with tempfile.TemporaryDirectory() as folder:
        write_clips(Path(folder))
        for repeat in range(repeats):
            for name in [*runs][:: -1 if repeat % 2 else 1]:
                results[name].runs.append(runs[name](folder, seconds))
        clips, began = _opened(folder)[0], time.perf_counter()
        headers = len(clips.lengths("audio")) / (time.perf_counter() - began)
    rows = (
        [name, *(f"{rate:,.0f}" for rate in (r.rate, min(r.runs), max(r.runs)))]
        for name, r in results.items()
    )
    print_table(["Contender", "Seconds of sound a second", "Least", "Most"], rows)
    rate = results["aloader"].rate
    yield from (Check(f"Against {name}", rate / results[name].rate, 1.3) for name in peers)
    yield Check("Of the limit", rate / results["limit"].rate, template="{:.0%}")
    yield Check("Lengths read a second", headers, template="{:,.0f}")


if __name__ == "__main__":
    run_parts("speech", __doc__, {"compare": compare}, repeats=3, seconds=3.0)
