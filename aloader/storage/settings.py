"""The storage options that every file dataset takes, checked once."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import PlatformDirs

from aloader._util import checks
from aloader.storage.cache import Cache
from aloader.storage.client import Client
from aloader.storage.compression import size_limit

_PLACES = PlatformDirs("aloader", appauthor=False, opinion=False)


class Storage:
    """Making one touches neither the disk nor the network. Its pickle holds the credentials."""

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if cache_dir is None:
            cache_dir = os.environ.get("ALOADER_CACHE") or _PLACES.user_cache_dir
        if not isinstance(cache_dir, str | os.PathLike):
            raise TypeError(f"cache_dir must be a path, not {type(cache_dir).__name__}")
        if not (folder := os.fsdecode(cache_dir)) or "://" in folder:
            raise ValueError("cache_dir must be the path of a local folder")
        if cache_size is not None:
            cache_size = checks.integer("cache_size", cache_size, 0)
        self.cache_dir = Path(os.path.expanduser(folder)).absolute()
        self.cache = Cache(str(self.cache_dir), cache_size)
        self.client = Client(storage_options)
        self.max_decompressed = size_limit()
