"""One file of a dataset."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from aloader.data.storage.settings import Storage
from aloader.errors import DataError


def kind(name: str) -> tuple[str, str | None]:
    """The suffix of a file's content, and its compression."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix == ".tgz":
        return ".tar", "gzip"
    if suffix in (".gz", ".zst"):
        return os.path.splitext(stem)[1], "gzip" if suffix == ".gz" else "zstd"
    return suffix, None


class File:
    remote = False

    def __init__(self, name: str, storage: Storage) -> None:
        stat = os.stat(name)
        self.name, self.size, self.version = name, stat.st_size, str(stat.st_mtime_ns)
        self.suffix, self.compression = kind(name)
        self._storage = storage

    def open(self) -> BinaryIO:
        if self.compression == "zstd":
            import zstandard

            return cast(BinaryIO, zstandard.open(self.name))
        return cast(BinaryIO, (gzip.open if self.compression else open)(self.name, "rb"))

    def read(self, offset: int, length: int) -> bytes:
        with open(self.local_path(), "rb", buffering=0) as file:
            data = os.pread(file.fileno(), length, offset)
        if str(os.stat(self.name).st_mtime_ns) != self.version:
            raise DataError(f"'{self.name}' has changed since the dataset was opened")
        if len(data) != length:
            raise DataError(f"'{self.name}' ends before byte {offset + length}")
        return data

    def read_ahead(self, offset: int, length: int) -> None:
        pass

    def local_path(self) -> str:
        if not self.compression:
            return self.name
        with self.derived("content", lambda out: shutil.copyfileobj(self.open(), out)) as path:
            return path

    def sibling(self, name: str) -> File | None:
        path = os.path.join(os.path.dirname(self.name), name)
        return File(path, self._storage) if os.path.isfile(path) else None

    def put_sibling(self, name: str, data: bytes) -> None:
        path = os.path.join(os.path.dirname(self.name), name)
        with open(f"{path}.{os.getpid()}", "wb") as file:
            file.write(data)
        os.replace(file.name, path)

    @contextlib.contextmanager
    def derived(self, tag: str, make: Callable[[BinaryIO], None]) -> Iterator[str]:
        key = hashlib.sha256(repr((self.name, self.version, tag)).encode()).hexdigest()
        path = str(self._storage.cache_dir / key)
        with self._storage.lock(path):
            if not os.path.exists(path):
                with open(f"{path}.part", "wb") as file:
                    make(file)
                os.replace(file.name, path)
        yield path
