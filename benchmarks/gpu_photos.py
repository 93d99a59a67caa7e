"""Training photographs decoded on a GPU: the loader alone, and under a ResNet-50 in bfloat16.

aloader has 4 cores, and torch's loader 16. Each is timed at the best of its settings.
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import aloader
from aloader.media import finishing
from benchmarks import file_data
from benchmarks.photos import TRAINING, photographs
from benchmarks.racing import Entrant, Settings, print_results, race, rate_of
from benchmarks.report import Check, machine, print_checks, save_json

OUR_CORES, TORCHS_CORES = 4, 16
# A round ends with a wait for the GPU, so that no work is counted before it has happened.
REAL = {"side": 224, "batch_size": 256, "files": 1 << 17, "round": 16, "warm_up": 3}
REHEARSAL = {"side": 96, "batch_size": 2, "files": 16, "round": 1, "warm_up": 1}


def with_aloader(candidates: Sequence[Settings], **run: Any) -> list[float]:
    return [
        _rate(_aloader_batches(run, **settings), run) for settings in _on(OUR_CORES, candidates)
    ]


def with_torch(candidates: Sequence[Settings], **run: Any) -> list[float]:
    return [
        _rate(_torch_batches(run, **settings), run) for settings in _on(TORCHS_CORES, candidates)
    ]


def resnet_fed(candidates: Sequence[Settings], **run: Any) -> list[float]:
    return [
        _rate(_aloader_batches(run, **settings, training=True), run, _resnet_step(run["device"]))
        for settings in _on(OUR_CORES, candidates)
    ]


def resnet_constant(candidates: Sequence[Settings], **run: Any) -> list[float]:
    [settings] = _on(OUR_CORES, candidates)
    batches = _aloader_batches(run, **settings, training=True)
    batch = next(batches)
    batches.close()
    return [_rate((batch for _ in itertools.count()), run, _resnet_step(run["device"]))]


def _on(cores: int, candidates: Sequence[Settings]) -> Sequence[Settings]:
    """Before torch starts any thread, so that all of them inherit it."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    return candidates


def _aloader_batches(run: Settings, *, workers: int, training: bool = False) -> Iterator[Any]:
    """For training, the images are bfloat16 and ``channels_last``."""
    spec, options = replace(TRAINING, size=run["side"], on="device"), {}
    if training:
        spec = replace(spec, dtype="bfloat16", layout="HWC")
        options["device_transform"] = lambda b: {**b, "image": b["image"].permute(0, 3, 1, 2)}
    images = aloader.ImageFolder(run["folder"], decode=spec)
    options |= {"shuffle": True, "drop_last": True, "workers": workers, "device": run["device"]}
    with aloader.Loader(images, run["batch_size"], **options) as loader:
        while True:
            for batch in loader:
                yield batch["image"], batch["label"]


def _torch_batches(run: Settings, *, workers: int, pixels: str) -> Iterator[Any]:
    """Bytes cross the bus from pinned memory, and are normalised on the GPU."""
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    device = run["device"]
    steps = [v2.RandomResizedCrop(run["side"]), v2.RandomHorizontalFlip()]
    if pixels == "pil":
        images = datasets.ImageFolder(run["folder"], v2.Compose([*steps, v2.PILToTensor()]))
    else:
        images = datasets.ImageFolder(run["folder"], v2.Compose(steps), loader=io.decode_image)
    options = {"persistent_workers": True, "in_order": False, "pin_memory": device != "cpu"}
    loader = torch.utils.data.DataLoader(
        images, run["batch_size"], True, num_workers=workers, drop_last=True, **options
    )
    factor, offset = torch.tensor(finishing.factors(TRAINING), device=device).T[..., None, None]
    while True:
        for batch in loader:
            images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
            yield torch.addcmul(offset, images, factor), labels


def _resnet_step(device: str) -> Callable[[Any, Any], None]:
    import torch
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)

    def step(images: Any, labels: Any) -> None:
        with torch.autocast(images.device.type, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def _rate(batches: Any, run: Settings, step: Callable[[Any, Any], None] | None = None) -> float:
    import torch

    def take_round(_: object = None) -> int:
        for images, labels in itertools.islice(batches, run["round"]):
            if step is not None:
                step(images, labels)
        if images.shape != (run["batch_size"], 3, run["side"], run["side"]):
            raise ValueError(f"a batch has the shape {tuple(images.shape)}")
        # Reading this value is the wait for the GPU.
        if images.device != torch.device(run["device"]) or not 0.1 < images.std().item() < 3:
            raise ValueError(f"a batch, on {images.device}, is blank or isn't normalised")
        return run["round"] * run["batch_size"]

    try:
        for _ in range(run["warm_up"]):
            take_round()
        return rate_of(itertools.count(), take_round, run["seconds"], run["files"])
    finally:
        batches.close()


def loader_alone(run: Settings, repeats: int, seconds: float) -> list[Check]:
    ours = [{"workers": workers} for workers in (3, 4)]
    theirs = [{"workers": w, "pixels": p} for w in (15, 16) for p in ("pil", "tensor")]
    if run["device"] == "cpu":
        ours, theirs = [{"workers": 1}], [{"workers": 1, "pixels": p} for p in ("pil", "tensor")]
    entrants = {"aloader": Entrant(with_aloader, ours), "torch": Entrant(with_torch, theirs)}
    results = race(entrants, run, repeats, seconds)
    print_results(f"aloader on {OUR_CORES} cores, and torch on {TORCHS_CORES}", results)
    rate = results["aloader"].rate
    return [
        Check("Device: images a second (the goal is for an H100)", rate, 20_000, None, "{:,.0f}"),
        Check("Device: against torch's loader", rate / results["torch"].rate, 5),
    ]


def under_resnet(run: Settings, repeats: int, seconds: float) -> list[Check]:
    tried = [{"workers": workers} for workers in ((1,) if run["device"] == "cpu" else (1, 2))]
    entrants = {"fed": Entrant(resnet_fed, tried), "constant": Entrant(resnet_constant, tried[:1])}
    results = race(entrants, run, repeats, seconds)
    print_results("ResNet-50 in bfloat16, fed from JPEG files and on a constant batch", results)
    share = results["fed"].rate / results["constant"].rate
    return [Check("ResNet-50: share of its speed on a constant batch", share, 0.97, None, "{:.1%}")]


def main() -> None:
    parts = {"device": loader_alone, "resnet": under_resnet}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_photos", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(parts), default=list(parts))
    add("--rehearse", action="store_true", help="run on the CPU, only to check this script")
    add("--repeats", type=int, default=3, help="runs to take the median of (default: 3)")
    add("--seconds", type=float, default=10.0, help="timed length of a run (default: 10)")
    add("--json", type=Path, metavar="PATH", help="save the figures")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.seconds) <= 0:
        parser.error("--repeats and --seconds must be positive")
    import torch

    cores = len(os.sched_getaffinity(0))
    if arguments.rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        run, hardware = {**REHEARSAL, "device": "cpu"}, "a rehearsal, whose figures mean nothing"
    elif torch.cuda.device_count() and (cores >= TORCHS_CORES or "device" not in arguments.parts):
        run, hardware = {**REAL, "device": "cuda:0"}, torch.cuda.get_device_name(0)
    else:
        sys.exit(
            f"error: this benchmark needs a CUDA device, and {TORCHS_CORES} cores for torch's "
            "loader. --rehearse runs its steps on the CPU."
        )
    print(machine(), f"torch {torch.__version__}, {hardware}", "", sep="\n", flush=True)
    checks = []
    with tempfile.TemporaryDirectory() as folder:
        file_data.write_image_folder(
            Path(folder), photographs(min(256, run["files"])), run["files"]
        )
        for name in arguments.parts:
            checks += parts[name]({**run, "folder": folder}, arguments.repeats, arguments.seconds)
    if arguments.rehearse:
        checks = [replace(check, at_least=None) for check in checks]
    print_checks(checks)
    if arguments.json:
        save_json(arguments.json, checks, hardware=hardware, torch=torch.__version__, **run)


if __name__ == "__main__":
    main()
