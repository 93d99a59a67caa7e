"""Measure batches delivered to a GPU: aloader, torch's pinned DataLoader, and a bare pinned copy.

The consumer does no work, so each figure is the most that a training loop could be fed.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import aloader
from benchmarks.datasets import IMAGE_SHAPE, ReadyImages
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, machine, print_checks, print_table, save_json

SAMPLE_BYTES = 4 * int(np.prod(IMAGE_SHAPE))
WARM_UP_ROUNDS = 8  # Enough for every slab and every cached block to have been pinned.


def bare_copy(device: str, batch_size: int, workers: int, seconds: float) -> float:
    """One pinned batch, copied over and over: what the bus allows."""
    dataset = ReadyImages()
    labels = torch.arange(batch_size)
    source = torch.from_numpy(np.stack([dataset[index][0] for index in range(batch_size)]))
    if device != "cpu":
        source = source.pin_memory()
    target = torch.empty_like(source, device=device)
    batches = ((target.copy_(source, non_blocking=True), labels) for _ in itertools.count())
    return _rate(batches, dataset, device, workers, seconds)


def with_torch(device: str, batch_size: int, workers: int, seconds: float) -> float:
    return _pinning(torch.utils.data.DataLoader, device, batch_size, workers, seconds)


def with_import_changed(device: str, batch_size: int, workers: int, seconds: float) -> float:
    return _pinning(aloader.DataLoader, device, batch_size, workers, seconds)


def _pinning(kind: Any, device: str, batch_size: int, workers: int, seconds: float) -> float:
    dataset = ReadyImages()
    # The DataLoader's pinning thread uses the current device.
    if device != "cpu":
        torch.cuda.set_device(device)
    loader = kind(dataset, batch_size, num_workers=workers, pin_memory=device != "cpu")
    batches = ([tensor.to(device, non_blocking=True) for tensor in batch] for batch in loader)
    return _rate(batches, dataset, device, workers, seconds)


def with_aloader(device: str, batch_size: int, workers: int, seconds: float) -> float:
    dataset = ReadyImages()
    with aloader.Loader(dataset, batch_size, workers=workers, device=device) as loader:
        return _rate(loader, dataset, device, workers, seconds)


CONTENDERS = {
    "aloader": with_aloader,
    "aloader.DataLoader, pin_memory and non_blocking": with_import_changed,
    "torch, pin_memory and non_blocking": with_torch,
    "bare pinned copy": bare_copy,
}


def _rate(
    batches: Iterable[Sequence[Any]], dataset: Any, device: str, workers: int, seconds: float
) -> float:
    """Samples per second that have arrived, in whole rounds of one batch from each worker."""
    batches = iter(batches)

    def take_round() -> Sequence[Any]:
        for _ in range(workers):
            batch = next(batches)
        # Else copies would pile up in the queue, and be counted before they had happened. This
        # stream only: aloader's batches have arrived, and its own stream holds later ones.
        if device != "cpu":
            torch.cuda.current_stream(device).synchronize()
        return batch

    for _ in range(WARM_UP_ROUNDS):
        take_round()
    samples, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        images, labels = take_round()
        samples += workers * len(labels)
        elapsed = time.perf_counter() - start
    expected = np.stack([dataset[index][0] for index in labels.tolist()])
    if images.device != torch.device(device) or not np.array_equal(images.cpu(), expected):
        raise ValueError(f"the last batch, on {images.device}, differs from the dataset")
    return samples / elapsed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    workers = max(1, min(8, (os.cpu_count() or 1) - 1))
    add("--gpu", type=int, default=0, metavar="INDEX", help="the CUDA device (default: 0)")
    add("--rehearse", action="store_true", help="run on the CPU, only to check this script")
    add("--workers", type=int, default=workers, help=f"for every loader (default: {workers})")
    add("--batch-size", type=int, default=64, help="3x224x224 float32 images (default: 64)")
    add("--repeats", type=int, default=5, help="runs to take the median of (default: 5)")
    add("--seconds", type=float, default=3.0, help="timed length of a run (default: 3)")
    add("--json", type=Path, metavar="PATH", help="save every run's figure")
    arguments = parser.parse_args()
    if min(arguments.workers, arguments.batch_size, arguments.repeats, arguments.seconds) <= 0:
        parser.error("--workers, --batch-size, --repeats and --seconds must be positive")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"cannot write {arguments.json}: there is no folder {arguments.json.parent}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.rehearse:
        device, hardware = "cpu", "no GPU: a rehearsal, whose figures mean nothing"
    elif 0 <= arguments.gpu < torch.cuda.device_count():
        device, hardware = f"cuda:{arguments.gpu}", torch.cuda.get_device_name(arguments.gpu)
    else:
        sys.exit(
            f"error: this benchmark needs a CUDA device, and torch {torch.__version__} finds no "
            f"cuda:{arguments.gpu}. --rehearse runs its steps on the CPU."
        )
    print(machine(), f"torch {torch.__version__}, {hardware}", "", sep="\n", flush=True)

    settings = {name: getattr(arguments, name) for name in ("batch_size", "workers", "seconds")}
    trials = {
        name: Trial(function, {"device": device, **settings}, timeout=180 + arguments.seconds)
        for name, function in CONTENDERS.items()
    }
    runs = alternate(trials, arguments.repeats)
    rates = {name: statistics.median(figures) for name, figures in runs.items()}
    rows = (
        [
            name,
            f"{rate:,.0f}",
            f"{min(runs[name]):,.0f} to {max(runs[name]):,.0f}",
            f"{rate * SAMPLE_BYTES / 1e9:.1f}",
        ]
        for name, rate in rates.items()
    )
    print_table(["Contender", "Samples/s", "Range", "GB/s"], rows)

    ours, drop_in, torchs, bare = rates.values()
    judged = not arguments.rehearse
    checks = [
        Check("aloader / bare pinned copy", ours / bare, at_least=0.9 if judged else None),
        Check("aloader / torch", ours / torchs, at_least=2 if judged else None),
        Check("aloader.DataLoader / torch", drop_in / torchs),
    ]
    print_checks(checks)
    if arguments.json:
        save_json(
            arguments.json, checks, device=hardware, torch=torch.__version__, runs=runs, **settings
        )


if __name__ == "__main__":
    main()
