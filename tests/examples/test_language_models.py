"""The three examples of language models, and a packed batch's loss under transformers.

They share a file, so that one process pays for the imports. No model is downloaded.
"""

import asyncio
import fcntl
import itertools
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import aloader
from examples import finetune, generate, pretrain
from tests.scripts import ROOT, in_own_group
from tests.storage.servers import reserved_port
from tests.support import eventually

WORDS = "user assistant say red green blue cat dog one two three four".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SIZES = {"vocab_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}
IDS = {"bos_token_id": 0, "eos_token_id": 0}


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"ALOADER_CACHE": tmp_path / "cache", "TMPDIR": tmp_path, "PYTHONPATH": ROOT}
    variables |= {"HF_DEACTIVATE_ASYNC_LOAD": "1", "TOKENIZERS_PARALLELISM": "false"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tiny(kind, spread):
    torch.manual_seed(0)
    more = {"intermediate_size": 64} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, initializer_range=spread, **SIZES | IDS | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def saved_model(folder, spread):
    transformers.logging.disable_progress_bar()  # tqdm would leave a thread.
    vocabulary = {word: n for n, word in enumerate(["<end>", *WORDS, "x", "y", "z"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "x"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    tiny("llama", spread).save_pretrained(folder)
    return str(folder)


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def phrases(count, most, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS[3:], n)) for n in random.integers(0, most + 1, count)]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("whole", [True, False])
@torch.no_grad()
def test_a_packed_batch_has_the_loss_of_its_documents_run_one_by_one(kind, whole):
    model, random = tiny(kind, 0.5), np.random.default_rng(0)
    documents = [{"input_ids": random.integers(1, 16, n)} for n in (5, 9, 1, 3, 12, 7, 4, 2)]
    alone = [torch.tensor(document["input_ids"]) for document in documents]
    if whole:  # With labels that leave out a prompt.
        for document in documents:
            document["labels"] = np.where(document["input_ids"] < 6, -100, document["input_ids"])
    else:  # As a tokenizer gives them. The end of a row cuts the fourth and the sixth in two.
        for document in documents:
            document["attention_mask"] = [1] * len(document["input_ids"])
        documents = [*map(transformers.BatchEncoding, documents)]
        alone = torch.cat(alone).split([5, 9, 1, 1, 2, 12, 2, 5, 4, 2])
    total = count = 0
    for ids in alone:
        labels = ids.masked_fill(ids < 6, -100) if whole else ids
        if targets := (labels[1:] != -100).sum().item():
            total += model(input_ids=ids[None], labels=labels[None]).loss.item() * targets
            count += targets

    rows = aloader.pack(documents, 16, whole=whole)
    with aloader.Loader(rows, len(rows), workers=0, device="cpu") as loader:
        [batch] = loader
    for each in batch, torch.utils.data.default_collate(list(rows)):
        assert model(**each).loss.item() == pytest.approx(total / count, rel=1e-5)
    unparted = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item()
    assert unparted != pytest.approx(total / count, rel=1e-3)
    bounds = aloader.cu_seqlens(batch)
    assert bounds.dtype == torch.int32
    pieces = [piece.tolist() for piece in batch["input_ids"].flatten().split([*bounds.diff()])]
    assert sorted(filter(any, pieces)) == sorted(ids.tolist() for ids in alone)


@pytest.mark.timeout(400)
def test_pretraining_stopped_on_two_ranks_goes_on_on_one_with_the_same_tokens(tmp_path, capsys):
    web = written(tmp_path / "web.jsonl", ({"text": text} for text in phrases(60, 8)))
    books = written(tmp_path / "books.jsonl", ({"text": text} for text in phrases(5, 90, 1)))
    # A worker would import torch, only to find ``tokenise``.
    arguments = [web, books, "--weights", "0.7", "0.3", "--length=32", "--workers=0"]

    def steps_in(text):
        return [(int(n), float(loss), tokens) for _, n, _, loss, _, tokens in map(str.split, text)]

    def on_one_rank(checkpoint):
        pretrain.main([str(tmp_path / checkpoint), *arguments, "--steps=24"])
        return steps_in(capsys.readouterr().out.splitlines())

    with reserved_port() as port:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"),
            *(pretrain.__file__, tmp_path / "run.pt", *arguments, "--steps=5"),
        ]
        with in_own_group(command, None) as process:
            out, err = process.communicate(timeout=190)
    assert process.returncode == 0, err

    found = steps_in(out.splitlines()) + on_one_rank("run.pt")
    assert torch.load(tmp_path / "run.pt")["loader"]["epoch"] >= 2
    numbers, losses, tokens = zip(*on_one_rank("unbroken.pt"), strict=True)
    assert found == [
        (number, pytest.approx(loss, abs=2e-3), checksum)
        for number, loss, checksum in zip(numbers, losses, tokens, strict=True)
    ]
    assert len(set(tokens)) == 24 and losses[-1] < losses[0] / 2


def test_fine_tuning_learns_the_assistants_turns(tmp_path, capsys):
    def chat(*contents):
        turns = zip(itertools.cycle(["user", "assistant"]), contents)
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    model = saved_model(tmp_path / "model", 0.02)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    labels = finetune.encode(chat("say red", "cat", "say", "dog dog"), tokenizer)["labels"]
    shown = ["-" if label < 0 else tokenizer.decode([label]) for label in labels]
    assert " ".join(shown) == "- - - - - cat <end> - - - - dog dog <end>"

    chats = [chat(text, "one two three") for text in phrases(100, 6)]
    path = written(tmp_path / "chats.jsonl", [*chats, chat("say"), chat("say " * 40, "one")])
    options = "--length=32", "--rate=0.01", "--epochs=4", "--workers=0"
    finetune.main([path, str(tmp_path / "tuned"), "--model", model, *options])
    out = capsys.readouterr().out
    before, *_, after = map(float, re.findall(r"held-out loss ([\d.]+)", out))
    assert "100 chats, and 1 that are too long" in out and before > 2 and after < 0.3
    assert (tmp_path / "tuned/model.safetensors").exists()


@pytest.mark.linux
def test_generation_goes_on_after_a_kill_with_its_answers_in_order(tmp_path):
    model, texts = saved_model(tmp_path / "model", 0.5), phrases(42, 9)
    prompts = written(tmp_path / "prompts.jsonl", ({"prompt": text} for text in texts))
    output, options = tmp_path / "answers.jsonl", ["--model", model, "--tokens=3", "--workers=0"]
    arguments = [prompts, str(output), "--batch-size=4", *options]
    singly = tmp_path / "singly.jsonl"

    # Its progress goes to a pipe that is nearly full, so it can't finish before the kill.
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", 0) as pipe:
        pipe.write(bytes(fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096) - 30))
        with subprocess.Popen([sys.executable, generate.__file__, *arguments], stdout=pipe) as run:
            try:
                generate.main([prompts, str(singly), "--batch-size=1", *options])  # Meanwhile.
                eventually(
                    lambda: run.poll() or (output.exists() and output.read_text().count("\n") > 8),
                    timeout=150,
                )
            finally:
                run.kill()
    assert run.returncode == -signal.SIGKILL
    assert 8 <= asyncio.run(aloader.load_state(f"{output}.state"))["rows"] < 42
    with output.open("a") as file:
        file.write('{"prompt": "cut sho')

    for _ in "going on", "once it has finished":
        generate.main(arguments)
        assert output.read_text() == singly.read_text()
    rows = [*map(json.loads, output.read_text().splitlines())]
    assert [row["prompt"] for row in rows] == texts and len({row["answer"] for row in rows}) > 10
    output.unlink()
    with pytest.raises(SystemExit, match="has lost answers"):
        generate.main(arguments)
