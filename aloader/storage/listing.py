"""Listing a local folder, a prefix in a bucket and a zip archive in the same way."""

from __future__ import annotations

import enum
import itertools
import os
from collections.abc import Iterable, Iterator

from aloader.storage.local import LocalFile
from aloader.storage.names import is_hidden, may_be_hidden
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import thread_map
from aloader.storage.transport import Meta
from aloader.storage.urls import Url
from aloader.storage.zips import Archive, Packed, ZipMember, directory_of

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
        self.name = path

    def children(self) -> tuple[Entries, list[str]]:
        """Its entries, and the names of its folders."""
        entries, folders, regular = {}, [], EntryKind.FILE
        with os.scandir(self.name) as listing:
            for entry in listing:
                if entry.is_file(follow_symlinks=False):
                    entries[entry.name] = regular
                elif entry.is_symlink() and not os.path.exists(entry):
                    entries[entry.name] = EntryKind.BROKEN_LINK
                elif entry.is_dir():
                    folders.append(entry.name)
                else:
                    entries[entry.name] = regular if entry.is_file() else EntryKind.SPECIAL
        return entries, folders

    def walk(self, parts: Parts = (), above: Parts = ()) -> Iterator[tuple[Parts, Entries]]:
        """Each folder and its entries, in no fixed order, and without what is hidden.

        ``above`` has the real path of each folder from the top of the walk down to this one.
        """
        above = above or (os.path.join(os.path.realpath(self.name), ""),)
        entries, folders = self.children()
        for name in itertools.filterfalse(is_hidden, folders):
            real = os.path.join(os.path.realpath(os.path.join(self.name, name)), "")
            if any(visited.startswith(real) for visited in above):
                entries[name] = EntryKind.LOOP
            else:
                yield from self.folder(name).walk((*parts, name), (*above, real))
        if may_be_hidden(entries):
            entries = {name: kind for name, kind in entries.items() if not is_hidden(name)}
        yield parts, entries

    def folder(self, name: str) -> LocalFolder:
        return LocalFolder(os.path.join(self.name, name))

    def file(self, parts: Parts) -> LocalFile:
        return LocalFile(os.path.join(self.name, *parts))


class RemoteFolder:
    """A listing also gives each object's size and version, which are kept for ``file``."""

    def __init__(self, url: Url, storage: Storage) -> None:
        self.url, self.storage = url.at(url.path.strip("/")), storage
        self.name = self.url.name.rstrip("/")
        self._prefix = self.url.path and f"{self.url.path}/"
        self.metas: dict[Parts, Meta] = {}

    def children(self) -> tuple[Entries, list[str]]:
        files, folders = self._list(deep=False)
        return {parts[0]: EntryKind.FILE for parts in files}, folders

    def walk(self) -> Iterable[tuple[Parts, Entries]]:
        """As for a local folder. Its own folders are listed side by side, except on the Hub."""
        files, names = self._list(deep=self.url.scheme == "hf")  # That limits its requests.
        folders = {name: self.folder(name) for name in names if not is_hidden(name)}
        listings = thread_map(lambda folder: folder._list(deep=True)[0], folders.values())
        for name, below in zip(folders, listings, strict=True):
            files |= {(name, *parts): meta for parts, meta in below.items()}
        self.metas |= files
        return _by_folder(files, [(name,) for name in folders])

    def folder(self, name: str) -> RemoteFolder:
        return RemoteFolder(self.url.at(self._prefix + name), self.storage)

    def file(self, parts: Parts) -> RemoteFile:
        url = self.url.at(self._prefix + "/".join(parts))
        return RemoteFile(url, self.metas[parts], self.storage)

    def _list(self, deep: bool) -> tuple[dict[Parts, Meta], list[str]]:
        files, folders = {}, []
        for key, meta in self.storage.client.listing(self.url, deep):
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


class ZipFolder:
    """An archive, or a folder in one. ``members`` is as ``directory_of`` gives it."""

    def __init__(
        self,
        archive: Archive,
        storage: Storage,
        inside: Parts = (),
        members: dict[Parts, Packed | None] | None = None,
    ) -> None:
        self.archive, self.storage, self._inside = archive, storage, inside
        self.separator = os.sep if isinstance(archive, LocalFile) else "/"
        self.name = self.separator.join([archive.name, *inside])
        self.members = directory_of(archive) if members is None else members

    def children(self) -> tuple[Entries, list[str]]:
        own = [parts[0] for parts, packed in self.members.items() if packed and not parts[1:]]
        tops = {parts[0]: None for parts, packed in self.members.items() if parts[1:] or not packed}
        return dict.fromkeys(own, EntryKind.FILE), [*tops]

    def walk(self) -> Iterable[tuple[Parts, Entries]]:
        files = [parts for parts, packed in self.members.items() if packed]
        return _by_folder(files, [parts for parts, packed in self.members.items() if not packed])

    def folder(self, name: str) -> ZipFolder:
        below = {p[1:]: packed for p, packed in self.members.items() if p[0] == name and p[1:]}
        return ZipFolder(self.archive, self.storage, (*self._inside, name), below)

    def file(self, parts: Parts) -> ZipMember:
        packed = self.members[parts]
        assert packed is not None
        name = self.separator.join([self.name, *parts])
        return ZipMember(self.archive, name, packed, self.storage)


Folder = LocalFolder | RemoteFolder | ZipFolder


def _by_folder(files: Iterable[Parts], folders: Iterable[Parts]) -> Iterable[tuple[Parts, Entries]]:
    found: dict[Parts, Entries] = {parts: {} for parts in folders}
    for parts in files:
        entries = found.setdefault(parts[:-1], {})
        if not is_hidden(parts[-1]):
            entries[parts[-1]] = EntryKind.FILE
    return [(parts, entries) for parts, entries in found.items() if not any(map(is_hidden, parts))]
