"""The folder in which what is made from a dataset is kept."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from aloader.datasets.protocol import Indexed
from aloader.datasets.views.concat import Concat
from aloader.prepare.prepared import Prepared
from aloader.storage import Storage


def root_for(source: Any, folder: Any) -> Path:
    """By default, in the cache folder of the first files that the samples come from."""
    if folder is not None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"folder must be a path, not {folder!r}")
        if not (path := os.fsdecode(folder)) or "://" in path:
            raise ValueError("folder must be the path of a local or mounted folder")
        return Path(os.path.expanduser(path)).absolute()
    while source is not None and not isinstance(source, (Storage, Prepared)):
        held = getattr(source, "__dict__", {})
        found = [held.get(name) for name in ("_storage", "_inner", "_dataset")]
        found += source._parts[:1] if isinstance(source, Concat) else ()
        source = next((each for each in found if isinstance(each, Indexed | Storage)), None)
    if isinstance(source, Prepared):
        return source.folder.parent
    cache = (source or Storage()).cache_dir
    with contextlib.suppress(OSError):  # It is private. A failure is met again, and named, later.
        cache.mkdir(0o700, parents=True, exist_ok=True)
    return cache / "prepared"
