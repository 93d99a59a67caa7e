"""Complete a file of prompts in batches. After a kill, run it again: it goes on where it was.

    pip install transformers
    python examples/generate.py prompts.jsonl answers.jsonl

Each line of the input has a "prompt". Line `n` of the output is always the answer to line `n`.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aloader


def encode(row: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    ids = tokenizer.encode(row["prompt"]) or [tokenizer.eos_token_id]
    return {"prompt": row["prompt"], "input_ids": ids, "attention_mask": [1] * len(ids)}


async def generate(arguments: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device)
    prompts = aloader.open_dataset(arguments.prompts)
    loader = aloader.Loader(
        prompts,
        arguments.batch_size,
        transform=functools.partial(encode, tokenizer=tokenizer),
        collate=aloader.pad_collate(tokenizer.eos_token_id, side="left"),  # The mask gets 0.
        workers=arguments.workers,
        device=device,
    )
    progress = Path(f"{arguments.output}.state")
    written = arguments.output.stat().st_size if arguments.output.exists() else 0
    if not progress.exists():
        if written:
            raise SystemExit(f"error: {arguments.output} exists, and isn't from a stopped run")
        await aloader.save_state({"loader": loader.state_dict(), "rows": 0, "bytes": 0}, progress)
    state = await aloader.load_state(progress)
    if written < state["bytes"]:
        raise SystemExit(f"error: {arguments.output} has lost answers. Delete it and {progress}")
    loader.load_state_dict(state["loader"])  # In mid-run, it refuses other prompts.

    options = {"max_new_tokens": arguments.tokens, "pad_token_id": tokenizer.eos_token_id}
    async with loader:
        with arguments.output.open("ab") as output:
            output.truncate(state["bytes"])  # What was written after the last save comes again.
            output.seek(state["bytes"])
            for _ in range(loader.epoch, 1):
                async for batch in loader:
                    texts = batch.pop("prompt")
                    made = model.generate(**batch, do_sample=False, **options)
                    new = made[:, batch["input_ids"].shape[1] :]
                    answers = tokenizer.batch_decode(new, skip_special_tokens=True)
                    for text, answer in zip(texts, answers, strict=True):
                        output.write(
                            json.dumps({"prompt": text, "answer": answer}).encode() + b"\n"
                        )
                    output.flush()
                    os.fsync(output.fileno())  # The answers are safe before the state counts them.
                    rows = state["rows"] + len(texts)
                    state = {"loader": loader.state_dict(), "rows": rows, "bytes": output.tell()}
                    await aloader.save_state(state, progress)
                    print(f"{rows} of {len(prompts)}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Complete prompts, resuming if possible.")
    add = parser.add_argument
    add("prompts", help="a file, folder or glob")
    add("output", type=Path, help="the file to write. Its state is kept beside it")
    add("--model", default="distilbert/distilgpt2", help="a name or a folder")
    add("--tokens", type=int, default=32, help="the most in an answer (default: 32)")
    add("--batch-size", type=int, default=16, help="(default: 16)")
    add("--workers", type=int, default=1, help="(default: 1)")
    asyncio.run(generate(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
