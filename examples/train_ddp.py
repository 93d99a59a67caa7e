"""Train on several ranks, and after a kill go on from the same sample on any number of them.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/train_ddp.py checkpoint.json

Kill it, and run it again with `--nproc-per-node 1` or 4. The global batch stays the same, so the
steps, the samples and their random noise are those of a run that was never stopped.
"""

from __future__ import annotations

import argparse
import asyncio
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import aloader

FEATURES = 16
GLOBAL_BATCH = 64
SAVE_EVERY = 5


class Points:
    """Made-up points, labelled by which side of a plane they lie on."""

    def __init__(self, length: int) -> None:
        self.points = np.random.default_rng(0).standard_normal((length, FEATURES), np.float32)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[int, np.ndarray, int]:
        point = self.points[index]
        noise = 0.1 * aloader.rng().standard_normal(FEATURES, np.float32)
        return index, point + noise, int(point.sum() > 0)


async def train(checkpoint: Path, epochs: int, show_samples: bool) -> None:
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"error: the number of ranks must divide {GLOBAL_BATCH}")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loader = aloader.Loader(
        Points(4001), GLOBAL_BATCH // world_size, shuffle=True, distributed=True, workers=1
    )
    step = 0
    if checkpoint.exists():
        saved = await aloader.load_state(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])  # Rank 0's state serves every rank.
        step = saved["step"]
    parallel = nn.parallel.DistributedDataParallel(model)  # An all-reduce in every backward().

    async with loader:
        for epoch in range(loader.epoch, epochs):
            async for indices, points, labels in loader:
                loss = nn.functional.cross_entropy(
                    parallel(torch.from_numpy(points)), torch.from_numpy(labels), reduction="sum"
                )
                optimizer.zero_grad()
                # Not each rank's mean: an epoch's last step can give ranks different shares.
                (loss * world_size / GLOBAL_BATCH).backward()
                optimizer.step()
                step += 1

                samples = gathered(indices.tolist()) if show_samples else []
                if rank != 0:
                    continue
                mean = loss.item() / len(labels)
                print(f"epoch {epoch} step {step} loss {mean:.3f}", *samples, flush=True)
                if step % SAVE_EVERY == 0 or loader.epoch != epoch:
                    # One file, so that a kill can't part the weights from the position. For a
                    # large model, put loader.state_dict() in the file that torch.save writes.
                    state = {
                        "step": step,
                        "loader": loader.state_dict(),
                        "model": dict(model.state_dict()),
                        "optimizer": optimizer.state_dict(),
                    }
                    await aloader.save_state(state, checkpoint)


def gathered(indices: list[int]) -> list[int]:
    by_rank: list[list[int]] = [[]] * distributed.get_world_size()
    distributed.all_gather_object(by_rank, indices)
    return [index for own in by_rank for index in own]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train under torchrun, resuming if possible.")
    parser.add_argument("checkpoint", type=Path, help="the file to save to and resume from")
    parser.add_argument("--epochs", type=int, default=20, help="(default: 20)")
    parser.add_argument("--show-samples", action="store_true", help="print each step's indices")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    try:
        asyncio.run(train(arguments.checkpoint, arguments.epochs, arguments.show_samples))
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
