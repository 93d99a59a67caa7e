"""Pre-train a small GPT from raw text, and go on from the same token on any number of ranks.

    torchrun --master-addr 127.0.0.1 --nproc-per-node 2 examples/pretrain.py run.pt \\
        'web/*.jsonl.zst' books.jsonl --weights 0.7 0.3

Each line of the files has a "text". Stop the run, and start it again with `--nproc-per-node 1` or
4. The global batch stays the same, so each step has the tokens of a run that was never stopped.
"""

from __future__ import annotations

import argparse
import itertools
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

import aloader

END = 256  # A token is a byte, or this.
GLOBAL_BATCH = 8
SAVE_EVERY = 50


def tokenise(row: dict[str, Any]) -> dict[str, list[int]] | None:
    """Runs once for each document, in workers. None drops it."""
    ids = list(row["text"].strip().encode())
    return {"input_ids": [*ids, END]} if ids else None


class Gpt(nn.Module):
    def __init__(self, length: int, width: int = 64, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True)
            for _ in range(depth)
        )
        self.heads, self.output = heads, nn.Linear(width, END + 1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """The sum of the losses. A token sees only the earlier ones of its own document."""
        segments = batch["segment_ids"]
        hidden = ~(segments[:, :, None] == segments[:, None, :]).tril()
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for layer in self.layers:
            x = layer(x, hidden.repeat_interleave(self.heads, 0))
        logits, targets = self.output(x[:, :-1]), batch["labels"][:, 1:]
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def open_loader(arguments: argparse.Namespace, world_size: int, device: str) -> aloader.Loader:
    if GLOBAL_BATCH % world_size:
        raise SystemExit(f"error: the number of ranks must divide {GLOBAL_BATCH}")
    # One rank tokenises while the others wait. A later run finds the tokens stored.
    texts = (aloader.open_dataset(source) for source in arguments.sources)
    documents = (each.prepare(tokenise, key="bytes-1", workers=arguments.workers) for each in texts)
    packed = [aloader.pack(each, arguments.length) for each in documents]
    rows = aloader.mix(packed, arguments.weights or [*map(len, packed)])
    return aloader.Loader(
        rows,
        GLOBAL_BATCH // world_size,
        shuffle=True,
        drop_last=True,
        distributed=True,
        workers=arguments.workers,
        device=device,
    )


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Those of all ranks, end to end."""
    if not distributed.is_initialized():
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor)
    return torch.cat(parts)


def train(arguments: argparse.Namespace, rank: int, world_size: int, device: str) -> None:
    torch.manual_seed(0)
    model, step = Gpt(arguments.length).to(device), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = open_loader(arguments, world_size, device)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, "cpu")
        for name, part in parts.items():
            part.load_state_dict(saved[name])  # Rank 0's state of the loader serves every rank.
        step = saved["step"]
    parallel = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model

    with loader:
        if not len(loader):
            raise SystemExit(f"error: the text doesn't fill {GLOBAL_BATCH} rows")
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        for batch in itertools.islice(epochs, max(0, arguments.steps - step)):
            # The mean over all ranks' targets, of which each rank has a different number.
            targets = gathered((batch["labels"] != -100).sum(1)).sum()
            loss = parallel(batch) / targets
            optimizer.zero_grad()
            (loss * world_size).backward()
            optimizer.step()
            step += 1

            mean, tokens = gathered(loss.detach()[None]).sum(), gathered(batch["input_ids"])
            if rank != 0:
                continue
            checksum = zlib.crc32(tokens.cpu().numpy())
            print(f"step {step} loss {mean:.4f} tokens {checksum:08x}", flush=True)
            if step % SAVE_EVERY == 0 or step == arguments.steps:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"step": step}, draft := f"{arguments.checkpoint}.tmp")
                os.replace(draft, arguments.checkpoint)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Pre-train a small GPT, resuming if possible.")
    add = parser.add_argument
    add("checkpoint", type=Path, help="the file to save to and resume from")
    add("sources", nargs="+", help="a file, folder or glob for each source of text")
    add("--weights", type=float, nargs="+", help="their shares of the tokens (default: by size)")
    add("--length", type=int, default=256, help="tokens in a row (default: 256)")
    add("--steps", type=int, default=1000, help="the step to stop at (default: 1000)")
    add("--workers", type=int, default=1, help="processes for each rank (default: 1)")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if "RANK" not in os.environ:
        return train(arguments, 0, 1, device)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        train(arguments, distributed.get_rank(), distributed.get_world_size(), device)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
