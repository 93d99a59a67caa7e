"""One whole file, for an async dataset of the user's own.

Everything that could block runs on threads, and each call there cleans up after itself, so a
cancelled caller leaves nothing behind. obstore's own async calls can abort the process at exit.
"""

from __future__ import annotations

import asyncio
import errno
import os
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aloader.storage.remote import CHUNK, RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import fetch_pool
from aloader.storage.urls import Url, locate, text_of

_CHUNKS_AT_ONCE = 8


async def read_bytes(
    path_or_url: str | os.PathLike[str],
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> bytes:
    """The bytes of a local file or a remote object, as they are stored.

    A remote object is downloaded with retries, checked, and cached. Each call asks the server for
    its version, so the result is never out of date.

    Args:
        path_or_url: One file. It is never taken for a pattern, and nothing is decompressed.
        cache_dir: The cache's folder, as for ``open_dataset``.
        cache_size: The cache's limit in bytes.
        storage_options: Credentials, the endpoint and retries.

    Raises:
        FileNotFoundError: It is missing.
        PermissionError: It is forbidden.
        DataError: The object changed during the download, or that kept failing. Then the error is
            a ``ConnectionError`` too.
    """
    place = locate(text_of(path_or_url, "path_or_url"))
    storage, pool = Storage(cache_dir, cache_size, storage_options), fetch_pool()
    if isinstance(place, str):
        import aiofiles.os

        # One call, since a file that is opened for a cancelled task would never be closed.
        read = aiofiles.os.wrap(Path.read_bytes)
        return await read(Path(place), executor=pool)

    if not place.web and place.is_folder:
        raise IsADirectoryError(errno.EISDIR, "Is a bucket or a prefix", place.name)
    loop = asyncio.get_running_loop()
    file = await loop.run_in_executor(pool, _find, place, storage)
    if file.size <= CHUNK:
        return await loop.run_in_executor(pool, file.chunk, 0) if file.size else b""
    chunks: list[bytes] = []
    running: deque[asyncio.Future[bytes]] = deque()
    try:
        for number in file.numbers(0, file.size):
            if len(running) == _CHUNKS_AT_ONCE:
                chunks.append(await running.popleft())
            running.append(loop.run_in_executor(pool, file.chunk, number))
        while running:
            chunks.append(await running.popleft())
    finally:
        for future in running:
            if not future.cancel() and not future.cancelled():
                future.exception()  # Or asyncio would log it.
    return await loop.run_in_executor(pool, b"".join, chunks)


def _find(url: Url, storage: Storage) -> RemoteFile:
    url = storage.client.pinned(url)
    return RemoteFile(url, storage.client.stat(url, opening=False), storage)
