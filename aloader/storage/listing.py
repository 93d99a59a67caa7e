"""Listing a local folder and a prefix in a bucket in the same way."""

from __future__ import annotations

import os
from collections.abc import Iterator

from aloader.storage.local import LocalFile
from aloader.storage.names import is_hidden
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.transport import Meta
from aloader.storage.urls import Url

Parts = tuple[str, ...]


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def children(self) -> tuple[list[str], list[str]]:
        """The names of its files and of its folders. A broken link counts as a file."""
        files, folders = [], []
        with os.scandir(self._path) as entries:
            for entry in entries:
                broken = entry.is_symlink() and not os.path.exists(entry)
                if broken or entry.is_file():
                    files.append(entry.name)
                elif entry.is_dir():
                    folders.append(entry.name)
        return files, folders

    def everything(self, above: tuple[str, ...] = ()) -> Iterator[Parts]:
        """The files at any depth that aren't hidden. A link that loops back isn't followed."""
        real = os.path.join(os.path.realpath(self._path), "")
        if any(visited.startswith(real) for visited in above):
            return
        files, folders = self.children()
        yield from ((name,) for name in files if not is_hidden(name))
        for name in folders:
            if not is_hidden(name):
                yield from ((name, *rest) for rest in self.folder(name).everything((*above, real)))

    def folder(self, name: str) -> LocalFolder:
        return LocalFolder(os.path.join(self._path, name))

    def file(self, parts: Parts) -> LocalFile:
        return LocalFile(os.path.join(self._path, *parts))


class RemoteFolder:
    """A listing also gives each object's size and version, which are kept for ``file``."""

    def __init__(self, url: Url, storage: Storage) -> None:
        self._url, self._storage = url.at(url.path.strip("/")), storage
        self._prefix = self._url.path and f"{self._url.path}/"
        self.metas: dict[Parts, Meta] = {}

    def children(self) -> tuple[list[str], list[str]]:
        files, folders = self._list(deep=False)
        return [parts[0] for parts in files], folders

    def everything(self) -> Iterator[Parts]:
        return (parts for parts in self._list(deep=True)[0] if not any(map(is_hidden, parts)))

    def folder(self, name: str) -> RemoteFolder:
        return RemoteFolder(self._url.at(self._prefix + name), self._storage)

    def file(self, parts: Parts) -> RemoteFile:
        url = self._url.at(self._prefix + "/".join(parts))
        return RemoteFile(url, self.metas[parts], self._storage)

    def _list(self, deep: bool) -> tuple[list[Parts], list[str]]:
        files, folders = {}, []
        for key, meta in self._storage.client.listing(self._url, deep):
            if name := key[len(self._prefix) :]:
                if meta is None:
                    folders.append(name)
                else:
                    files[tuple(name.split("/"))] = meta
        # Consoles mark a folder with an empty object "name/", and obstore drops the slash.
        above = {parts[:n] for parts in files for n in range(1, len(parts))}
        above.update((name,) for name in folders)
        self.metas |= files
        real = [
            parts
            for parts, meta in files.items()
            if meta.size or (parts not in above and "." in parts[-1])
        ]
        return real, folders
