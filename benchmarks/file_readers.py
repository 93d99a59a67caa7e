"""The runs of `benchmarks.files`. Each has a process of its own, and imports only what it uses.

Every loader gives the same batch: a dict with an array for each column of numbers, and a list for
each of text or bytes.
"""

import itertools
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import aloader
from aloader.datasets.protocol import Indexed, Out
from benchmarks.file_data import TOKENS, label_of
from benchmarks.racing import Settings, rate_of
from benchmarks.workloads import WORKERS

BATCH_SIZES = {"tar": 64, "tokens": 64} | dict.fromkeys(
    ["jsonl", "json", "text", "parquet", "arrow", "documents"], 256
)
DECODED_ONCE = ("parquet", "arrow")
SHUFFLE_BUFFER = 1000  # Hugging Face's default. aloader mixes far more.

_TAR_FIELDS = ("__key__", "jpg", "cls")
_NUMBERS = {"id": np.int64, "label": np.int64, "score": np.float64}
_OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")

Batch = Mapping[str, Any]


class _Repeating(Indexed):
    def __init__(self, dataset: Indexed, size: int) -> None:
        self._length, self._batch = len(dataset), dataset.read_batch(np.arange(size), Out([]))

    def __len__(self) -> int:
        return self._length

    def read_batch(self, indices: np.ndarray, out: Out) -> Any:
        return self._batch


def with_aloader(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    def run(settings: Settings) -> float:
        # A first epoch pays for decoding into the cache, and starts with none.
        is_first = settings.get("first_epoch", format in DECODED_ONCE)
        with tempfile.TemporaryDirectory() as empty:
            cache = empty if is_first else f"{folder}-cache"
            options = {"tar": {"decode": False}, "text": {"format": "text"}}.get(format, {})
            source = folder + settings.get("suffix", "")
            dataset = aloader.open_dataset(source, cache_dir=cache, **options)
            if isinstance(dataset, aloader.Parquet | aloader.Arrow) and not is_first:
                for end in dataset.blocks().ends:
                    dataset[end - 1]
            if not settings.get("reading", True):
                dataset = _Repeating(dataset, BATCH_SIZES[format])
            options = {"shuffle": True, "workers": WORKERS, "prefetch": settings["prefetch"]}
            with aloader.Loader(dataset, BATCH_SIZES[format], **options) as loader:
                epochs = [loader] if is_first else itertools.repeat(loader)
                return _rate(format, itertools.chain.from_iterable(epochs), seconds, epoch)

    return [*map(run, candidates)]


def with_webdataset(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    import webdataset

    def run(settings: Settings) -> float:
        paths = _paths(folder)
        dataset = webdataset.WebDataset(paths, shardshuffle=len(paths))
        dataset = dataset.shuffle(SHUFFLE_BUFFER).repeat()
        size, collate = BATCH_SIZES[format], _collate_tar
        if settings["batching"] == "webdataset":
            dataset, size, collate = dataset.batched(size, collate), None, _unchanged
        return _rate(format, _under_torch(dataset, size, collate, settings), seconds, epoch)

    return [*map(run, candidates)]


def with_hugging_face(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    _go_offline(f"{folder}-hugging-face")
    import datasets

    def run(settings: Settings) -> float:
        builder = {"jsonl": "json"}.get(format, format)
        options = {"data_files": _paths(folder), "split": "train", "streaming": True}
        dataset = datasets.load_dataset(builder, **options)
        size, collate = BATCH_SIZES[format], _collate_rows
        if settings["batching"] == "arrow":
            dataset = dataset.with_format("arrow")
        dataset = dataset.shuffle(
            0, buffer_size=SHUFFLE_BUFFER, max_buffer_input_shards=settings["shards_at_once"]
        )
        if settings["batching"] != "torch":
            from_batch = _from_arrow if settings["batching"] == "arrow" else _from_lists
            dataset, size, collate = dataset.batch(size), None, from_batch
        return _rate(format, _under_torch(dataset, size, collate, settings), seconds, epoch)

    return [*map(run, candidates)]


def with_arrow_files(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    """Hugging Face converts the files to Arrow once, before the clock starts, and maps those."""
    _go_offline(f"{folder}-hugging-face")
    import datasets
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    datasets.disable_progress_bars()
    stored = datasets.load_dataset("parquet", data_files=_paths(folder), split="train")

    def run(settings: Settings) -> float:
        # Left to itself, the NumPy format widens the ids to int64.
        dataset = stored.with_format("numpy", dtype=np.int32)
        order = RandomSampler(dataset, num_samples=1000 * epoch)
        options = {"num_workers": settings["workers"], "collate_fn": _unchanged}
        if settings["workers"]:
            options |= {"prefetch_factor": 8, "in_order": False}
            if settings["sent_as"] == "tensors":
                options["collate_fn"] = torch.utils.data.default_convert
        sampler = BatchSampler(order, BATCH_SIZES[format], False)  # One lookup for each batch.
        return _rate(format, DataLoader(dataset, None, sampler=sampler, **options), seconds, epoch)

    return [*map(run, candidates)]


def with_mapped_arrow(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    """As after `load_from_disk`: Hugging Face maps the files, and takes a batch's rows at once."""
    _go_offline(f"{folder}-hugging-face")
    import datasets
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    stored = datasets.concatenate_datasets([*map(datasets.Dataset.from_file, _paths(folder))])

    def run(settings: Settings) -> float:
        order = RandomSampler(stored, num_samples=1000 * epoch)
        options = {"num_workers": settings["workers"], "collate_fn": _from_table}
        options |= {"prefetch_factor": 8, "in_order": False} if settings["workers"] else {}
        sampler = BatchSampler(order, BATCH_SIZES[format], False)
        loader = DataLoader(stored.with_format("arrow"), None, sampler=sampler, **options)
        return _rate(format, loader, seconds, epoch)

    return [*map(run, candidates)]


class _Documents:
    """As such a dataset is written by hand."""

    def __init__(self, folder: str) -> None:
        self._files = [(str(path), int(path.parent.name)) for path in Path(folder).glob("*/*.txt")]

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> Batch:
        path, label = self._files[index]
        with open(path, "rb", buffering=0) as file:
            return {"text": file.read().decode(), "label": label}


def with_plain_files(
    format: str, folder: str, epoch: int, candidates: Sequence[Settings], seconds: float
) -> list[float]:
    from torch.utils.data import DataLoader, RandomSampler

    def run(settings: Settings) -> float:
        dataset = _Documents(folder)
        options = {"num_workers": settings["workers"], "collate_fn": _collate_rows}
        options |= {"prefetch_factor": 8, "in_order": False} if settings["workers"] else {}
        order = RandomSampler(dataset, num_samples=1000 * epoch)
        loader = DataLoader(dataset, BATCH_SIZES[format], sampler=order, **options)
        return _rate(format, loader, seconds, epoch)

    return [*map(run, candidates)]


def first_epoch(source: str, samples: int) -> dict[str, float]:
    """All of a first epoch with decoding, from an empty cache, the workers' start included."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        dataset = aloader.TarShards(source, size=224, cache_dir=cache)
        opened = time.perf_counter()
        cached = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
        numbers: list[int] = []
        with aloader.Loader(dataset, 32, shuffle=True, workers=WORKERS) as loader:
            for batch in loader:
                numbers += map(int, batch["__key__"])
                if not batch["jpg"][:, ::16, ::16].any(axis=(1, 2, 3)).all():
                    raise ValueError("an image is blank")
            seconds = time.perf_counter() - opened
    if sorted(numbers) != list(range(samples)):
        raise ValueError("the epoch didn't have each sample once")
    return {"rate": samples / seconds, "opening": opened - began, "cached": cached}


def indexing(format: str, folder: str, samples: int, rehearsal: str) -> dict[str, float]:
    """The tiny dataset at `rehearsal` is opened first, so that imports don't count."""
    with tempfile.TemporaryDirectory() as cache:
        aloader.open_dataset(rehearsal, format=format, cache_dir=cache)
        before, began = _peak_bytes(), time.perf_counter()
        dataset = aloader.open_dataset(folder, format=format, cache_dir=cache)
        seconds, peak = time.perf_counter() - began, _peak_bytes()
        if len(dataset) != samples:
            raise ValueError(f"expected {samples} samples, but found {len(dataset)}")
    return {"seconds": seconds, "peak": peak, "added": peak - before}


def _peak_bytes() -> int:
    """Not `ru_maxrss`, which starts from the peak of the process that launched this one."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _go_offline(home: str) -> None:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        connects = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
        if connects or event in ("socket.getaddrinfo", "socket.gethostbyname"):
            raise RuntimeError("this benchmark must not use the network")

    os.environ.update(dict.fromkeys(_OFFLINE, "1"), HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HOME=home)
    sys.addaudithook(refuse)


def _paths(folder: str) -> list[str]:
    return sorted(map(str, Path(folder).iterdir()))


def _under_torch(dataset: Any, size: int | None, collate: Any, settings: Settings) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    options = {"prefetch_factor": settings["prefetch_factor"], "in_order": False}
    yield from DataLoader(dataset, size, num_workers=WORKERS, collate_fn=collate, **options)


def _rate(format: str, batches: Iterable[Batch], seconds: float, epoch: int) -> float:
    takes = {"tar": _take_tar, "tokens": _take_tokens, "text": _take_text, "documents": _take_text}
    return rate_of(batches, takes.get(format, _take_rows), seconds, epoch)


def _take_tokens(batch: Batch) -> int:
    numbers, ids = np.asarray(batch["id"]), np.asarray(batch["input_ids"])
    if ids.dtype != np.int32 or ids.shape[1] != TOKENS or (ids[:, 0] != label_of(numbers)).any():
        raise ValueError(f"the batch with row {numbers[0]} is wrong")
    return len(ids)


def _take_tar(batch: Batch) -> int:
    keys, images, labels = (batch[name] for name in _TAR_FIELDS)
    if int(labels[-1]) != label_of(int(keys[-1])) or not images[-1].endswith(b"\xff\xd9"):
        raise ValueError(f"sample {keys[-1]} is wrong")
    return len(images)


def _take_rows(batch: Batch) -> int:
    right = batch["label"][-1] == label_of(batch["id"][-1]) and len(batch["text"][-1]) >= 200
    if not right or any(batch[name].dtype != kind for name, kind in _NUMBERS.items()):
        raise ValueError(f"row {batch['id'][-1]} is wrong")
    return len(batch["text"])


def _take_text(batch: Batch) -> int:
    if not 200 <= len(batch["text"][-1]) <= 600 or batch["text"][-1].endswith("\n"):
        raise ValueError(f"the line {batch['text'][-1]!r} is wrong")
    return len(batch["text"])


def _unchanged(batch: Batch) -> Batch:
    return batch


def _collate_tar(samples: Sequence[Batch]) -> Batch:
    return {name: [sample[name] for sample in samples] for name in _TAR_FIELDS}


def _collate_rows(rows: Sequence[Batch]) -> Batch:
    return _from_lists({name: [row[name] for row in rows] for name in rows[0]})


def _from_lists(columns: Batch) -> Batch:
    return {
        **columns,
        **{
            name: np.array(columns[name], kind)
            for name, kind in _NUMBERS.items()
            if name in columns
        },
    }


def _from_table(table: Any) -> Batch:
    numbers = {name: table[name].to_numpy() for name in _NUMBERS}
    return {**numbers, "text": table["text"].to_pylist()}


def _from_arrow(table: Any) -> Batch:
    columns = {name: table[name][0].values for name in table.column_names}
    numbers = {name: columns[name].to_numpy() for name in _NUMBERS if name in columns}
    return {**numbers, "text": columns["text"].to_pylist()}
