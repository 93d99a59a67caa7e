"""``aloader index``: storing a dataset's index beside its files."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable

from aloader.cli import source
from aloader.cli.output import CommandError, Report, counted, in_units, printable
from aloader.datasets.formats.base import IndexedFiles
from aloader.datasets.formats.megatron.dataset import Megatron
from aloader.errors import summary

_INSTEAD = "The data opens without it, by a scan that is kept in the cache folder"


def run(arguments: argparse.Namespace) -> Report:
    _refuse_web(arguments.sources)
    dataset = source.open_source(arguments.sources, arguments.options).dataset
    if isinstance(dataset, Megatron):
        raise CommandError("Megatron's files need no index: their .idx files are that already")
    if not isinstance(dataset, IndexedFiles) or not (files := source.files_of(dataset)):
        raise CommandError(
            "this dataset has no index to store. Only files that each hold many samples have one"
        )
    # Saving reads all of the data, so find out first whatever can be.
    _refuse_web(file.name for file in dataset._files)
    for folder in sorted({os.path.dirname(f.name) for f in dataset._files if not f.remote}):
        if os.path.isdir(folder) and not os.access(folder, os.W_OK):
            raise CommandError(f"can't store the index in {folder!r}: it is read-only. {_INSTEAD}")
    try:
        written = dataset._save_index()
    except OSError as error:
        why = f"{error.strerror}: {error.filename!r}" if error.filename else summary(error)
        raise CommandError(f"can't store the index. {why.rstrip('.')}. {_INSTEAD}") from error

    facts = {
        "format": files.format,
        "files": files.number,
        "bytes": files.size,
        "samples": len(dataset),
        "written": written,
    }
    data = f"{counted(files.number, 'file')} ({files.format}, {in_units(files.size)})"
    lines = [f"Indexed {counted(len(dataset), 'sample')} in {data}."]
    return Report(facts, lines + [f"Wrote {printable(name)}" for name in written])


def _refuse_web(names: Iterable[str]) -> None:
    if any(name.lower().startswith(("http://", "https://", "hf://")) for name in names):
        raise CommandError(
            "can't store the index on a web server, which is read-only. Run this on a copy of the "
            "files, and upload the .aloader file beside them"
        )
