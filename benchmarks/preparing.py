"""`prepare` with GPT-2's tokenizer, against Hugging Face's `map`, and its memory at two sizes.

Both run the same batched function on the same JSON Lines files, with two processes, from opened
data to stored token ids. The limit is that function alone, with nothing read, stored or started.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.file_data import write_tables
from benchmarks.harness import Trial, alternate

WORKERS = 2
GOAL = 1.2
FILES = 4
# aloader gives each worker one thread, and that is also the peer's best setting on two cores.
ENV = {"RAYON_NUM_THREADS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


class Tokenize:
    def __init__(self, path: str) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_file(path)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": [each.ids for each in self.tokenizer.encode_batch_fast(batch["text"])]}


def with_aloader(data: str, tokenizer: str, memory: bool = False) -> dict[str, float]:
    import aloader

    with tempfile.TemporaryDirectory() as folder:
        rows = aloader.open_dataset(data, columns=["text"], cache_dir=folder)
        function = Tokenize(tokenizer)
        made, figures = _measured(
            lambda: rows.prepare(function, key="gpt2", batched=True, workers=WORKERS), memory
        )
        tokens = int(made.lengths("input_ids").sum())
        return figures | {"tokens": tokens, "bytes": _size(Path(folder, "prepared").rglob("*"))}


def with_datasets(
    data: str, tokenizer: str, batch_size: int, typed: bool, memory: bool = False
) -> dict[str, float]:
    import datasets
    from pyarrow import compute

    with tempfile.TemporaryDirectory() as folder:
        files = sorted(map(str, Path(data).iterdir()))
        rows = datasets.Dataset.from_json(files, cache_dir=folder).select_columns("text")
        ids = datasets.List(datasets.Value("uint16"))
        options = {
            "features": datasets.Features({"input_ids": ids}) if typed else None,
            "remove_columns": "text",
            "new_fingerprint": "gpt2",  # It needn't hash the tokenizer.
            "batch_size": batch_size,
        }
        function = Tokenize(tokenizer)
        made, figures = _measured(
            lambda: rows.map(function, batched=True, num_proc=WORKERS, **options), memory
        )
        tokens = compute.sum(compute.list_value_length(made.data["input_ids"])).as_py()
        stored = (Path(file["filename"]) for file in made.cache_files)
        return figures | {"tokens": tokens, "bytes": _size(stored)}


def the_function_alone(data: str, tokenizer: str, batch_size: int) -> dict[str, float]:
    context = multiprocessing.get_context("fork")
    files, function = sorted(Path(data).iterdir()), Tokenize(tokenizer)
    texts = [json.loads(line)["text"] for file in files for line in file.read_text().splitlines()]
    tokens = context.Value("q")

    def share(number: int) -> None:
        count = 0
        for start in range(number * batch_size, len(texts), WORKERS * batch_size):
            made = function({"text": texts[start : start + batch_size]})
            count += sum(map(len, made["input_ids"]))
        with tokens.get_lock():
            tokens.value += count

    def run() -> None:
        processes = [context.Process(target=share, args=[n]) for n in range(WORKERS)]
        for step in "start", "join":
            for process in processes:
                getattr(process, step)()

    return _measured(run, False)[1] | {"tokens": tokens.value, "bytes": 0}


def _measured(call: Callable[[], Any], memory: bool) -> tuple[Any, dict[str, float]]:
    """Watching memory takes CPU, so those runs aren't the timed ones."""
    done, peak = threading.Event(), [0]
    watcher = threading.Thread(target=lambda: memory and _watch(done, peak))
    watcher.start()
    start = time.perf_counter()
    try:
        return call(), {"seconds": time.perf_counter() - start, "memory": peak[0]}
    finally:
        done.set()
        watcher.join()


def _watch(done: threading.Event, peak: list[int]) -> None:
    """The processes' shares of all memory but the page cache's, which the system can take back."""
    import psutil

    while not done.wait(0.1):
        total = 0
        for process in psutil.Process(), *psutil.Process().children(recursive=True):
            try:
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            except OSError:
                continue
            total += sum(
                int(x.split()[1]) for x in lines if x.startswith(("Pss_Anon", "Pss_Shmem"))
            )
        peak[0] = max(peak[0], total * 1024)


def _size(paths: Any) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _speed(common: dict[str, str], options: argparse.Namespace) -> None:
    trials = {"aloader": Trial(with_aloader, common, ENV)}
    for size in options.batch_sizes:
        sized = common | {"batch_size": size}
        for typed in options.typed:
            name = f"datasets.map, batches of {size}" + ", uint16" * typed
            trials[name] = Trial(with_datasets, sized | {"typed": bool(typed)}, ENV)
    trials["the function alone"] = Trial(the_function_alone, common | {"batch_size": 256}, ENV)
    results, seconds = alternate(trials, options.repeats), {}
    (tokens,) = {run["tokens"] for runs in results.values() for run in runs}
    for name, runs in results.items():
        times = [run["seconds"] for run in runs]
        seconds[name] = statistics.median(times)
        print(
            f"{name:38} {seconds[name]:6.2f} s ({min(times):.2f} to {max(times):.2f}) "
            f"{tokens / seconds[name] / 1e6:5.2f} M tokens/s {runs[0]['bytes'] / 1e6:6.1f} MB"
        )
    peer = min(value for name, value in seconds.items() if name.startswith("datasets"))
    print(
        f"aloader is {peer / seconds['aloader']:.2f} times datasets.map at its best (goal {GOAL}). "
        f"The function alone is {peer / seconds['the function alone']:.2f} times."
    )


def _memory(common: dict[str, str], documents: int) -> None:
    watched = common | {"memory": True}
    ours = Trial(with_aloader, watched, ENV).run()
    theirs = Trial(with_datasets, watched | {"batch_size": 1000, "typed": False}, ENV).run()
    peaks = f"aloader {ours['memory'] / 1e6:.0f} MB, datasets.map {theirs['memory'] / 1e6:.0f} MB"
    print(f"Peak memory with {documents:,} documents: {peaks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[250, 1000, 4000])
    parser.add_argument("--typed", type=int, nargs="+", choices=[0, 1], default=[0, 1])
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "memory"], default=["speed", "memory"]
    )
    options = parser.parse_args()
    from tokenizers import Tokenizer

    with tempfile.TemporaryDirectory() as folder:
        Tokenizer.from_pretrained("openai-community/gpt2").save(path := f"{folder}/tokenizer.json")

        def written(documents: int) -> dict[str, str]:
            if not (data := Path(folder, str(documents))).exists():
                write_tables(data, "jsonl", FILES, documents // FILES, 0)
            return {"data": str(data), "tokenizer": path}

        if "speed" in options.parts:
            _speed(written(options.documents), options)
        for documents in (options.documents, 4 * options.documents) * ("memory" in options.parts):
            _memory(written(documents), documents)


if __name__ == "__main__":
    main()
