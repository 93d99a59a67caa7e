"""Train a small NumPy classifier on a folder of images, with one sub-folder per class.

    python examples/train.py [FOLDER]

Without a folder it trains on scikit-learn's handwritten digits, which are by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository. The model sees every image at 8 by 8 pixels:
enough for digits, but only a sketch of a photograph.
"""

from __future__ import annotations

import argparse
import asyncio
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

# The model is too small to gain from NumPy's threads, which would spin on the workers' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
from digits import SIZE, Model, features, write_digits
from tqdm import tqdm

import aloader

EPOCHS = 20


@dataclass
class Subset:
    """Anything with `__len__` and `__getitem__` is a dataset."""

    images: aloader.ImageFolder
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.images[self.indices[index]]


def prepare(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    """Runs in the workers, on each sample."""
    return features(sample["image"]), sample["label"]


async def train(images: aloader.ImageFolder) -> None:
    order = np.random.default_rng(0).permutation(len(images))
    cut = max(1, len(images) // 5)
    held_out, training = Subset(images, order[:cut]), Subset(images, order[cut:])
    print(f"{len(images.classes)} classes, {len(training)} training images, {cut} held out")
    model = Model(SIZE * SIZE * 3, len(images.classes))

    async with aloader.Loader(training, batch_size=32, shuffle=True, transform=prepare) as loader:
        with tqdm(total=EPOCHS * len(loader), unit="batch") as bar:
            for epoch in range(EPOCHS):  # Each pass is shuffled anew.
                async for x, labels in loader:
                    loss = model.step(x, labels, rate=0.03 * (1 - epoch / EPOCHS))
                    bar.set_postfix(epoch=epoch + 1, loss=f"{loss:.3f}", refresh=False)
                    bar.update()

    correct = 0
    async with aloader.Loader(held_out, batch_size=256, transform=prepare) as loader:
        async for x, labels in loader:
            correct += (model.predict(x) == labels).sum()
    print(f"held-out accuracy: {correct / len(held_out):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier on an image folder.")
    parser.add_argument("folder", nargs="?", help="one sub-folder per class (default: digits)")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            write_digits(folder := scratch)
        try:
            images = aloader.ImageFolder(folder, size=SIZE)
            if len(images.classes) < 2 or len(images) < 2:
                sys.exit(f"error: {folder} needs two or more sub-folders of images, one per class")
            asyncio.run(train(images))
        except (OSError, aloader.DataError) as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
