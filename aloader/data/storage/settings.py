"""The storage options that every file dataset takes."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class Storage:
    def __init__(
        self,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        folder = cache_dir or os.environ.get("ALOADER_CACHE") or "~/.cache/aloader"
        self.cache_dir = Path(folder).expanduser().absolute()

    @contextlib.contextmanager
    def lock(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Exclusive use of ``path``, which itself is neither made nor opened."""
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(f"{os.fspath(path)}.lock", "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
