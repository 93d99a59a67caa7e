"""Train a small torch network on handwritten digits, with batches that arrive on the device.

    python examples/train_torch.py [--device DEVICE]

It uses the accelerator if there is one, and otherwise the CPU. The digits are scikit-learn's copy
of those by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import argparse
import asyncio
import sys
import tempfile
from typing import Any

import numpy as np
import torch
from digits import SIZE, features, write_digits
from torch import nn

import aloader

EPOCHS = 15


def prepare(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    """Runs in the workers. It needs no torch, so they don't spend time importing it."""
    return features(sample["image"]), sample["label"]


async def train(loader: aloader.Loader, model: nn.Module) -> None:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    # However this block ends, copies in flight end before their memory and stream are released.
    async with loader:
        for epoch in range(EPOCHS):
            async for x, labels in loader:  # Tensors on the device: no `.to`, no `pin_memory`.
                loss = nn.functional.cross_entropy(model(x), labels)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            schedule.step()
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")


def accuracy(loader: aloader.Loader, model: nn.Module) -> float:
    """A plain `for` works too."""
    with loader, torch.no_grad():
        right = torch.cat([model(x).argmax(dim=1) == labels for x, labels in loader])
    return right.float().mean().item()


def default_device() -> str:
    found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return found.type if found else "cpu"


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small torch network on digits.")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if any)")
    device = parser.parse_args().device or default_device()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as folder:
        write_digits(folder)
        images = aloader.ImageFolder(folder, size=SIZE)
        order = np.random.default_rng(0).permutation(len(images)).tolist()
        cut = len(images) // 5
        shuffled = torch.utils.data.SubsetRandomSampler(order[cut:])
        options = {"transform": prepare, "device": device}
        try:
            training = aloader.Loader(images, 32, sampler=shuffled, **options)
            held_out = aloader.Loader(images, 256, sampler=order[:cut], **options)
        except ValueError as error:
            sys.exit(f"error: {error}")
        print(f"training on {device}: {len(images) - cut} images, {cut} held out")
        model = nn.Sequential(nn.Linear(SIZE * SIZE * 3, 128), nn.ReLU(), nn.Linear(128, 10))
        asyncio.run(train(training, model.to(device)))
        print(f"held-out accuracy: {accuracy(held_out, model):.1%}")


if __name__ == "__main__":
    main()
