"""Listing a local folder and a prefix in a bucket in the same way."""

from __future__ import annotations

import enum
import itertools
import os
from collections.abc import Iterable, Iterator

from aloader.storage.local import LocalFile
from aloader.storage.names import is_hidden
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import thread_map
from aloader.storage.transport import Meta
from aloader.storage.urls import Url

Parts = tuple[str, ...]


class EntryKind(enum.Enum):
    FILE = enum.auto()
    BROKEN_LINK = enum.auto()
    SPECIAL = enum.auto()  # A pipe, a socket or a device.
    LOOP = enum.auto()  # A link to a folder above, which a walk doesn't follow.


FILES = EntryKind.FILE, EntryKind.BROKEN_LINK
"""A broken link counts as a file, so that reading it is an error."""
Entries = dict[str, EntryKind]
"""What a folder holds besides folders, by name."""


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def children(self) -> tuple[Entries, list[str]]:
        """Its entries, and the names of its folders."""
        entries, folders = {}, []
        with os.scandir(self._path) as listing:
            for entry in listing:
                if entry.is_symlink() and not os.path.exists(entry):
                    entries[entry.name] = EntryKind.BROKEN_LINK
                elif entry.is_dir():
                    folders.append(entry.name)
                else:
                    entries[entry.name] = EntryKind.FILE if entry.is_file() else EntryKind.SPECIAL
        return entries, folders

    def walk(self, parts: Parts = (), above: Parts = ()) -> Iterator[tuple[Parts, Entries]]:
        """Each folder and its entries, in no fixed order, and without what is hidden.

        ``above`` has the real path of each folder from the top of the walk down to this one.
        """
        above = above or (os.path.join(os.path.realpath(self._path), ""),)
        entries, folders = self.children()
        for name in itertools.filterfalse(is_hidden, folders):
            real = os.path.join(os.path.realpath(os.path.join(self._path, name)), "")
            if any(visited.startswith(real) for visited in above):
                entries[name] = EntryKind.LOOP
            else:
                yield from self.folder(name).walk((*parts, name), (*above, real))
        yield parts, {name: kind for name, kind in entries.items() if not is_hidden(name)}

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

    def children(self) -> tuple[Entries, list[str]]:
        files, folders = self._list(deep=False)
        return {parts[0]: EntryKind.FILE for parts in files}, folders

    def walk(self, in_parallel: bool = False) -> Iterable[tuple[Parts, Entries]]:
        """As for a local folder, from one listing, or from one for each of its own folders."""
        files, names = self._list(deep=not in_parallel)
        folders = {name: self.folder(name) for name in names if not is_hidden(name)}
        listings = thread_map(lambda folder: folder._list(deep=True)[0], folders.values())
        for name, below in zip(folders, listings, strict=True):
            files |= {(name, *parts): meta for parts, meta in below.items()}
        self.metas |= files
        found: dict[Parts, Entries] = {(name,): {} for name in folders}
        for parts in files:
            if not any(map(is_hidden, parts)):
                found.setdefault(parts[:-1], {})[parts[-1]] = EntryKind.FILE
        return found.items()

    def folder(self, name: str) -> RemoteFolder:
        return RemoteFolder(self._url.at(self._prefix + name), self._storage)

    def file(self, parts: Parts) -> RemoteFile:
        url = self._url.at(self._prefix + "/".join(parts))
        return RemoteFile(url, self.metas[parts], self._storage)

    def _list(self, deep: bool) -> tuple[dict[Parts, Meta], list[str]]:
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
        for parts, meta in [*files.items()]:
            if not meta.size and (parts in above or "." not in parts[-1]):
                del files[parts]
        return files, folders
