"""Train a torchvision model on a folder of photographs, with one sub-folder per class.

    python examples/train_images.py FOLDER [--model resnet50] [--checkpoint run.pt]

A tenth of each class is held out for validation. With `--checkpoint`, a run that is stopped goes on
from its last save, with the same batches and crops that it would have had. On an NVIDIA GPU, with
`aloader[images-cu13]` or `aloader[images-cu12]` installed, the JPEGs are decoded there.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

import aloader

NORMALISED = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def where_to_decode(device: str) -> str:
    if not device.startswith("cuda") or torch.version.hip:
        return "host"
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec"):
        return "device"
    print("decoding on the CPU, since nvImageCodec isn't installed")
    return "host"


def open_loaders(options: argparse.Namespace) -> tuple[aloader.Loader, aloader.Loader, list[str]]:
    photos, size = aloader.ImageFolder(options.folder), options.size
    training, held_out = photos.split([0.9, 0.1], stratify="label")
    if len(photos.classes) < 2 or len(training) < options.batch_size or not len(held_out):
        raise ValueError(
            f"{options.folder} needs two or more sub-folders of images, one per class, with enough "
            f"for a batch of {options.batch_size} once a tenth is held out"
        )
    print(f"{len(photos.classes)} classes, {len(training)} images, {len(held_out)} held out")
    finish = {**NORMALISED, "on": options.decode_on or where_to_decode(options.device)}
    training = training.with_decode(aloader.Image(size, crop="random", flip=True, **finish))
    held_out = held_out.with_decode(aloader.Image(size, resize=size * 8 // 7, **finish))
    shared = {"batch_size": options.batch_size, "device": options.device}
    return (
        aloader.Loader(training, shuffle=True, drop_last=True, **shared),
        aloader.Loader(held_out, **shared),
        photos.classes,
    )


def train(options: argparse.Namespace) -> None:
    training, held_out, classes = open_loaders(options)
    model = torchvision.models.get_model(options.model, num_classes=len(classes))
    model.to(options.device)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = options.epochs * len(training)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, options.rate, total_steps=steps)
    parts = {"model": model, "optimiser": optimiser, "schedule": schedule, "loader": training}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
        print(f"resuming at step {schedule.last_epoch} of {steps}")

    with training, held_out:
        for epoch in range(training.epoch, options.epochs):
            model.train()
            for batch in training:  # Cropped, flipped and normalised, and on the device.
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                schedule.step()
                if schedule.last_epoch % options.save_every == 0:
                    save(parts, options.checkpoint)
            save(parts, options.checkpoint)
            print(
                f"epoch {epoch + 1}: held-out accuracy {accuracy(model, held_out):.1%}", flush=True
            )


def save(parts: dict[str, Any], path: Path | None) -> None:
    """One file, replaced in one step, so that the weights and the position always agree."""
    if path is not None:
        partial = path.with_name(f"{path.name}.partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)


@torch.no_grad()
def accuracy(model: nn.Module, loader: aloader.Loader) -> float:
    model.eval()
    right = [model(batch["image"]).argmax(dim=1) == batch["label"] for batch in loader]
    return torch.cat(right).float().mean().item()


def main() -> None:
    found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    parser = argparse.ArgumentParser(description="Train a torchvision model on an image folder.")
    add = parser.add_argument
    add("folder", help="one sub-folder per class")
    add("--model", default="resnet18", help="a classifier of torchvision's (resnet18)")
    add("--size", type=int, default=224, help="the side of a crop (224)")
    add("--batch-size", type=int, default=64, help="images in a batch (64)")
    add("--epochs", type=int, default=10, help="passes over the images (10)")
    add("--rate", type=float, default=2e-3, help="the greatest learning rate (0.002)")
    add("--device", default=found.type if found else "cpu", help="(the accelerator, if any)")
    add("--decode-on", choices=["host", "device"], help="(the device, if it is able)")
    add("--checkpoint", type=Path, help="a file to save to, and to resume from")
    add("--save-every", type=int, default=500, metavar="N", help="steps between saves (500)")
    torch.manual_seed(0)
    try:
        train(parser.parse_args())
    except (OSError, ValueError, aloader.DataError, aloader.StateError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
