"""Fine-tune a chat model on the assistant's turns, with several whole chats in each row.

    pip install transformers
    python examples/finetune.py chats.jsonl tuned

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}.
"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aloader


def encode(row: dict[str, Any], tokenizer: Any) -> dict[str, list[int]] | None:
    """Labels are -100 but for what the assistant says. A chat in which it is silent is dropped."""

    def ids_of(messages: list[Any], **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    ids = ids_of(messages := row["messages"])
    labels = [-100] * len(ids)
    for turn, message in enumerate(messages):
        if turn and message["role"] == "assistant":
            start = len(ids_of(messages[:turn], add_generation_prompt=True))
            so_far = ids_of(messages[: turn + 1])
            if so_far != ids[: len(so_far)]:
                raise ValueError("this model's chat template changes earlier turns")
            labels[start : len(so_far)] = so_far[start:]
    return {"input_ids": ids, "labels": labels} if max(labels) >= 0 else None


@torch.no_grad()
def mean_loss(model: Any, loader: aloader.Loader) -> float:
    model.eval()
    total = targets = 0
    for batch in loader:
        targets += (count := (batch["labels"] != -100).sum().item())
        total += model(**batch).loss.item() * count
    return total / targets


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a chat model on packed chats.")
    add = parser.add_argument
    add("chats", help="a file, folder or glob")
    add("output", help="the folder to save the model in")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--length", type=int, default=1024, help="tokens in a row (default: 1024)")
    add("--epochs", type=int, default=2, help="(default: 2)")
    add("--rate", type=float, default=2e-5, help="the learning rate (default: 2e-5)")
    add("--workers", type=int, default=1, help="(default: 1)")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.rate)

    function = functools.partial(encode, tokenizer=tokenizer)
    chats = aloader.open_dataset(arguments.chats)
    chats = chats.prepare(function, key=arguments.model, workers=arguments.workers)
    fits = chats.lengths("input_ids") <= arguments.length
    print(f"{fits.sum()} chats, and {(~fits).sum()} that are too long")
    parts = chats.select(fits).split([0.9, 0.1])
    train, held_out = (aloader.pack(part, arguments.length, whole=True) for part in parts)

    options = {"workers": arguments.workers, "device": device}
    with (
        aloader.Loader(train, 4, shuffle=True, **options) as training,
        aloader.Loader(held_out, 4, **options) as validation,
    ):
        print(f"before: held-out loss {mean_loss(model, validation):.4f}")
        for epoch in range(arguments.epochs):
            model.train()
            for batch in training:
                optimizer.zero_grad()
                model(**batch).loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: held-out loss {mean_loss(model, validation):.4f}")
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
