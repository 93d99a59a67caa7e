"""The folder in which what is made from a dataset is kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aloader.datasets.protocol import Indexed, within
from aloader.datasets.views.wrapped import Wrapped
from aloader.prepare.prepared import Prepared
from aloader.storage import Storage


def root_for(source: Indexed, folder: Any) -> Path:
    """By default, in the cache folder of the first files that the samples come from."""
    if folder is not None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"folder must be a path, not {folder!r}")
        if not (path := os.fsdecode(folder)) or "://" in path:
            raise ValueError("folder must be the path of a local or mounted folder")
        return Path(os.path.expanduser(path)).absolute()
    origin = next(_origins(source), None)
    if isinstance(origin, Prepared):
        return origin.folder.parent
    cache = Storage(None if origin is None else origin._files_cache).cache_dir
    with contextlib.suppress(OSError):  # It is private. A failure is met again, and named, later.
        cache.mkdir(0o700, parents=True, exist_ok=True)
    return cache / "prepared"


def _origins(source: Indexed) -> Iterator[Indexed]:
    for each in within(source):
        if isinstance(each, Wrapped) and isinstance(each._dataset, Indexed):
            yield from _origins(each._dataset)
        elif isinstance(each, Prepared) or each._files_cache is not None:
            yield each
