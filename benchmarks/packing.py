"""Packed, mixed and shuffled tokens a second beside two peers, and the time that a resume takes.

Two sources of made-up documents, short and long, are packed into rows of 2,048 and mixed 7 to 3.
"""

import itertools
import json
import os
import struct
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import aloader
from aloader.order import state as states
from benchmarks import packing_peers as peers
from benchmarks.harness import Trial, alternate
from benchmarks.packing_peers import LENGTH, WEIGHTS
from benchmarks.racing import Entrant, Settings, race
from benchmarks.report import Check, print_table, run_parts

SOURCES = {"web": (100_000, 450), "books": (5_000, 5_000)}
"""The number of documents, and their median length."""
BATCH_SIZE = 8
RESUMED = 100_000, 1_000_000
CHECK_SAMPLES = 16
OURS = [{"workers": 0}, {"workers": 1, "prefetch": 16}, {"workers": 2, "prefetch": 16}]
TORCHS = [
    {"workers": 0, "collate": "numpy"},
    {"workers": 0, "collate": "torch"},
    {"workers": 2, "collate": "numpy", "prefetch_factor": 8},
    {"workers": 2, "collate": "torch", "prefetch_factor": 8},
]


def write_megatron(prefix: str, count: int, usual: int) -> str:
    random = np.random.default_rng(count)
    lengths = random.lognormal(np.log(usual), 1, count).astype("<i4") + 1
    offsets, marks = 2 * (lengths.cumsum(dtype="<i8") - lengths), np.arange(count + 1, dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1)
    Path(f"{prefix}.idx").write_bytes(b"".join([header, lengths, offsets, marks]))
    tokens = random.integers(peers.END, size=lengths.sum(), dtype="<u2")
    tokens[lengths.cumsum() - 1] = peers.END
    tokens.tofile(f"{prefix}.bin")
    return prefix


def packed(prefixes: Sequence[str], prepared: bool) -> Any:
    sources = [aloader.Megatron(p, cache_dir=Path(p).with_name(".cache")) for p in prefixes]
    web, books = (s.prepare(key="tokens", workers=0) for s in sources) if prepared else sources
    train, _ = web.split([0.99, 0.01])
    return aloader.mix([aloader.pack(train, LENGTH), aloader.pack(books, LENGTH)], WEIGHTS)


def with_aloader(
    prefixes: list[str], batch_size: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    def run(prepared: bool, **options: Any) -> float:
        rows = packed(prefixes, prepared)
        with aloader.Loader(rows, batch_size, shuffle=True, **options) as loader:
            return peers.rate(itertools.chain.from_iterable(itertools.repeat(loader)), seconds)

    return [run(**settings) for settings in candidates]


def throughput(repeats: int, seconds: float) -> Iterator[Check]:
    entrants = {
        "aloader, prepared": Entrant(with_aloader, [s | {"prepared": True} for s in OURS]),
        "aloader, Megatron files": Entrant(with_aloader, [s | {"prepared": False} for s in OURS]),
        "Grain": Entrant(peers.with_grain, [{"workers": 0}, {"workers": 2}]),
        "Megatron Core": Entrant(peers.with_torch, [s | {"tuned": False} for s in TORCHS]),
        "Its method in NumPy": Entrant(peers.with_torch, [s | {"tuned": True} for s in TORCHS]),
    }
    with tempfile.TemporaryDirectory() as folder:
        prefixes = [write_megatron(f"{folder}/{name}", *size) for name, size in SOURCES.items()]
        packed(prefixes, prepared=True)
        os.sync()
        results = race(entrants, {"prefixes": prefixes, "batch_size": BATCH_SIZE}, repeats, seconds)
    rows = (
        [
            name,
            *(f"{rate / 1e6:.1f}" for rate in (r.rate, min(r.runs), max(r.runs))),
            str(r.settings),
        ]
        for name, r in results.items()
    )
    print_table(["Contender", "Million tokens/s", "Least", "Most", "Settings"], rows)
    rates = {name: result.rate for name, result in results.items()}
    rivals = {
        "the better of Grain and Megatron Core": max(rates["Grain"], rates["Megatron Core"]),
        "Megatron's method in NumPy": rates["Its method in NumPy"],
    }
    for name, (rival, rate) in itertools.product(list(rates)[:2], rivals.items()):
        yield Check(f"{name}, against {rival}", rates[name] / rate, at_least=3)


def tokenise(columns: dict[str, Any]) -> dict[str, Any]:
    """A token for each byte. It logs how many documents it was given."""
    with open(os.environ["TOKENISED"], "ab") as log:
        log.write(bytes(len(columns["text"])))
    return {"input_ids": [np.frombuffer(text.encode(), np.uint8) for text in columns["text"]]}


def from_raw_text(folder: str, resumed: bool) -> dict[str, float]:
    """The seconds from opening the text to a first batch. The state is one of 8 ranks at 90%."""
    log, saved = Path(os.environ["TOKENISED"]), Path(folder, "state.json")
    log.write_bytes(b"")
    began = time.perf_counter()
    texts = aloader.open_dataset(f"{folder}/web.jsonl", cache_dir=f"{folder}/cache")
    train, held_out = texts.prepare(tokenise, key="bytes", batched=True).split([0.99, 0.01])
    prepared = time.perf_counter()
    rows = aloader.mix([aloader.pack(train, LENGTH), aloader.pack(held_out, LENGTH)], WEIGHTS)
    planned = time.perf_counter()
    ranks = {"rank": 1, "world_size": 2 if resumed else 8}
    with aloader.Loader(rows, BATCH_SIZE, shuffle=True, workers=1, **ranks) as loader:
        if resumed:
            loader.load_state_dict(json.loads(saved.read_text()))
        next(iter(loader))
        ended, state = time.perf_counter(), loader.state_dict()
    if resumed:
        assert state["offset"] == round(0.9 * len(rows)) + 2 * BATCH_SIZE
    else:
        del state["checksum"]
        state["offset"] = round(0.9 * len(rows))
        saved.write_text(json.dumps(states.seal(state["kind"], state)))
    times = {"all": ended - began, "prepare": prepared - began, "pack": planned - prepared}
    return times | {"tokenised": log.stat().st_size}


def resume(repeats: int, seconds: float) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as root:
        env, firsts, trials = {"TOKENISED": f"{root}/log"}, {}, {}
        for count in RESUMED:
            (folder := Path(root, str(count))).mkdir()
            sizes = np.random.default_rng(0).integers(1, 40, count).tolist()
            with open(folder / "web.jsonl", "w") as file:
                file.writelines(f'{{"text": "{"word " * size}"}}\n' for size in sizes)
            firsts[count] = Trial(
                from_raw_text, {"folder": str(folder), "resumed": False}, env
            ).run()
            trials[count] = Trial(from_raw_text, {"folder": str(folder), "resumed": True}, env)
        os.sync()
        runs = alternate(trials, repeats)
    again = {n: {key: median(run[key] for run in runs[n]) for key in firsts[n]} for n in RESUMED}
    rows = (
        [f"{count:,}", name, *(f"{found[count][key]:.3f}" for key in ("all", "prepare", "pack"))]
        for count in RESUMED
        for name, found in (("first", firsts), ("resumed", again))
    )
    print_table(["Documents", "Run", "Seconds to a batch", "Opening and prepare", "pack"], rows)
    few, many = (again[count] for count in RESUMED)
    yield Check("a resume at ten times the documents", many["all"] / few["all"], at_most=1.2)
    most = max(run["tokenised"] for count in RESUMED for run in runs[count])
    yield Check("documents tokenised again", most, at_most=CHECK_SAMPLES, template="{:.0f}")


if __name__ == "__main__":
    run_parts(
        "packing", __doc__, {"throughput": throughput, "resume": resume}, repeats=3, seconds=2
    )
