"""Measure what workers cost to start: `DataLoader`'s beside torch's, and many beside one."""

import resource
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import psutil

import aloader
from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, run_parts

FORKED, MANY = 4, 8
BATCH_SIZE, STEPS, PASSES = 8, 64, 5


class Augmented:
    """Photographs under torchvision's usual training transform, with ImageNet's kind of index."""

    def __init__(self) -> None:
        import torch
        from torchvision.transforms import v2

        self.paths = [(f"train/{n % 1000}/{n}.JPEG", n % 1000) for n in range(100_000)]
        self.image = torch.randint(256, (3, 375, 500), dtype=torch.uint8)
        steps = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()
        self.transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(self.image), self.paths[index][1]


def first_batches(kind: str) -> dict[str, float]:
    """Return the seconds to the first pass's first batch and to later ones', and the PSS."""
    from torch.utils import data

    dataset, waits, memory = Augmented(), [], 0
    make = {"torch": data.DataLoader, "aloader": aloader.DataLoader}[kind]
    began = time.perf_counter()
    loader = make(dataset, BATCH_SIZE, shuffle=True, num_workers=FORKED)
    for _ in range(PASSES):
        batches = iter(loader)
        next(batches)
        waits.append(time.perf_counter() - began)
        if not memory:
            for _ in range(STEPS):
                next(batches)[0].sum()
            root = psutil.Process()
            memory = sum(p.memory_full_info().pss for p in [root, *root.children(recursive=True)])
        del batches
        while psutil.Process().children():
            time.sleep(0.01)
        began = time.perf_counter()
    return {"first": waits[0], "later": median(waits[1:]), "memory": memory}


def cpu_to_start(workers: int) -> float:
    """Return the CPU seconds of all processes, until each worker has made a batch and has ended."""
    import torch

    def cpu() -> float:
        kinds = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
        return sum(sum(resource.getrusage(kind)[:2]) for kind in kinds)

    def number(_: Any) -> int:
        time.sleep(0.01)
        return aloader.worker_info().id

    dataset, seen, before = torch.utils.data.TensorDataset(torch.ones(10_000)), set(), cpu()
    with aloader.Loader(dataset, None, transform=number, workers=workers) as loader:
        for worker in loader:
            seen.add(worker)
            if len(seen) == workers:
                break
    return cpu() - before


def beside_torch(repeats: int, seconds: float) -> Iterator[Check]:
    trials = {kind: Trial(first_batches, {"kind": kind}) for kind in ("torch", "aloader")}
    runs = alternate(trials, repeats)
    for figure, name, unit, template, bound in (
        ("first", "First batch", 1e-3, "{:.0f} ms", 1.5),
        ("later", "First batch of a later pass", 1e-3, "{:.0f} ms", 1.5),
        ("memory", "PSS of all processes", 1e6, "{:.0f} MB", 1.2),
    ):
        found = {kind: median(run[figure] for run in each) for kind, each in runs.items()}
        for kind, value in found.items():
            yield Check(f"{name}, {kind}", value / unit, template=template)
        yield Check(f"{name}, against torch", found["aloader"] / found["torch"], at_most=bound)


def many_workers(repeats: int, seconds: float) -> Iterator[Check]:
    trials = {count: Trial(cpu_to_start, {"workers": count}) for count in (1, MANY)}
    spent = {count: median(runs) for count, runs in alternate(trials, repeats).items()}
    for count, value in spent.items():
        yield Check(f"CPU to start, workers={count}", value, template="{:.2f} s")
    yield Check(f"CPU to start {MANY} workers, against one", spent[MANY] / spent[1], at_most=1.3)


PARTS = {"torch": beside_torch, "many": many_workers}


if __name__ == "__main__":
    run_parts("starting", __doc__, PARTS, repeats=5, seconds=1)
