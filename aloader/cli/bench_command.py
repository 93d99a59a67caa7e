"""``aloader bench``: throughput under several settings, and the ones to use."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from aloader._util.environment import usable_cpus
from aloader.batch.collation import pad_collate
from aloader.cli import source
from aloader.cli.output import CommandError, Report, counted, table
from aloader.cli.trials import Settings, Trial, search, timed
from aloader.datasets.formats.csv.dataset import Csv
from aloader.datasets.formats.images.dataset import ImageFolder
from aloader.datasets.formats.jsonl.dataset import JsonLines
from aloader.datasets.formats.parquet.dataset import Parquet
from aloader.datasets.formats.tar.dataset import TarShards
from aloader.datasets.sources import SourceKind
from aloader.errors import CollateError
from aloader.loader import Loader


def run(arguments: argparse.Namespace) -> Report:
    dataset = source.open_source(arguments.sources, arguments.options).dataset
    kind = source.kind(dataset)
    if kind is SourceKind.LIVE and source.is_iterator(dataset):
        raise CommandError(
            f"{arguments.sources[0]} is an iterator, which can be read only once. "
            "Name a function that returns it"
        )
    fixed: dict[str, Any] = {"batch_size": arguments.batch_size}
    if kind in (SourceKind.INDEXED, SourceKind.SHARDS):
        fixed["shuffle"] = True
    if arguments.pad:
        fixed["collate"] = pad_collate()
    counts = arguments.workers or _default_counts(kind)
    with Loader(dataset, workers=0, distributed=False) as unstarted:
        concurrency = unstarted._config.recipe.concurrency
    seeds = itertools.count()

    def measure(settings: Settings) -> Trial:
        _show_progress(f"Timing workers={settings.workers}, concurrency={settings.concurrency}")
        # Another order each time, or a large dataset's runs would find the last one's in a cache.
        return timed(dataset, fixed | {"seed": next(seeds)}, settings, arguments.seconds)

    try:
        measure(Settings(counts[-1], concurrency))  # Or the first would fill caches for the rest.
        trials, best = search(measure, counts, concurrency)
    except CollateError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise CommandError(f"{cause}. {_remedy(dataset, cause, arguments.pad)}") from error
    finally:
        _show_progress("")

    python = _as_python(fixed, best.settings, concurrency)
    notes = [*_notes(dataset, trials, best, concurrency, arguments.batch_size)]
    facts = {
        "batch_size": arguments.batch_size,
        "runs": [*map(_facts, trials)],
        "best": _facts(best),
        "python": python,
        "notes": notes,
    }
    verdict = f"Bottleneck: {best.stats.bottleneck}. {best.stats.advice}"
    return Report(facts, [*_table(trials, best), "", verdict, *notes, "", f"loader = {python}"])


def _table(trials: Sequence[Trial], best: Trial) -> list[str]:
    rows = [["Workers", "Concurrency", "Prefetch", "Samples/s", "Bottleneck", ""]]
    for trial in trials:
        rate = f"{trial.rate:,.0f}" if trial.rate >= 10 else f"{trial.rate:.2g}"
        settings = *dataclasses.astuple(trial.settings), trial.stats.prefetch
        row = [*map(str, settings), rate, trial.stats.bottleneck or ""]
        rows.append([*row, "<- use" if trial is best else ""])
    return table(rows, numbers=True)


def _as_python(fixed: dict[str, Any], settings: Settings, concurrency: int) -> str:
    given = fixed | vars(settings)
    if settings.concurrency == concurrency:
        del given["concurrency"]
    if "collate" in given:
        given["collate"] = "aloader.pad_collate()"
    return f"aloader.Loader(dataset, {', '.join(f'{k}={v}' for k, v in given.items())})"


def _default_counts(kind: SourceKind) -> list[int]:
    # Each worker would repeat all of an IterableDataset that doesn't split itself.
    cpus = 1 if kind is SourceKind.ITERABLE else usable_cpus()
    return sorted({0, cpus, *(1 << power for power in range(cpus.bit_length()))})


def _facts(trial: Trial) -> dict[str, Any]:
    return dataclasses.asdict(trial.settings) | {
        "prefetch": trial.stats.prefetch,
        "samples_per_second": round(trial.rate, 3),
        "epochs": trial.passes,
        "bottleneck": trial.stats.bottleneck,
        "advice": trial.stats.advice,
    }


def _notes(
    dataset: Any, trials: Sequence[Trial], best: Trial, concurrency: int, batch_size: int
) -> Iterator[str]:
    most = max(trial.settings.workers for trial in trials)
    if most > best.settings.workers and "raise workers" in best.stats.advice:
        yield (
            f"But {counted(most, 'worker')} gained too little here. Other programs may be using "
            "the CPUs or the disk, or the epochs may be too short."
        )
    if best.passes > 2:
        yield (
            f"That run took {counted(best.passes, 'epoch')}, so the data came from caches and the "
            "gaps between epochs count. A larger dataset may differ."
        )
    elif source.is_remote(dataset):
        yield "Each run found in the cache whatever the runs before it had downloaded."
    if best.settings == Settings(0, 1) and not hasattr(dataset, "__aiter__"):
        yield (
            f"With no workers, a `for` loop makes each batch itself, which adds "
            f"{1000 * batch_size / best.rate:,.2f} ms to each of your steps."
        )
    if concurrency == 1 < best.settings.concurrency:
        yield "This concurrency reads samples on threads, so the dataset must be thread-safe."
    if source.kind(dataset) is SourceKind.ITERABLE and any(t.settings.workers > 1 for t in trials):
        yield "Unless this IterableDataset splits itself by worker, each one repeats its samples."


def _remedy(dataset: Any, cause: str, padded: bool) -> str:
    remedies = []
    decoding = dataset.decoding if isinstance(dataset, ImageFolder | TarShards) else None
    if "shape" in cause and decoding and decoding.images and not decoding.fills_rows:
        remedies.append("give images one size with --size 224")
    if "shape" in cause and not padded:
        remedies.append("pad the arrays with --pad")
    if isinstance(dataset, TarShards) and decoding and not remedies:
        remedies.append("leave the fields as bytes with -o decode=false")
    if isinstance(dataset, Csv | JsonLines | Parquet):
        remedies.append("choose fields with -o columns=a,b")
    remedies = remedies or ["name a dataset whose samples are alike, as module:object"]
    return f"To batch them, {', or '.join(remedies)}"


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:60}\r", end="", file=sys.stderr, flush=True)
