"""Turning a source into its files.

Lists and braces keep their order. The files of a folder or a glob are sorted by their names alone,
so the same tree gives the same order on any system and in any store. A zip archive is a folder.
"""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from aloader.errors import DataError
from aloader.storage import names
from aloader.storage.entries import (
    FOLDERS,
    Entry,
    Holder,
    Root,
    files_of,
    is_archive,
    nothing_in,
    search,
)
from aloader.storage.files import File
from aloader.storage.listing import (
    FILES,
    EntryKind,
    LocalFolder,
    Parts,
    RemoteFolder,
    ZipFolder,
)
from aloader.storage.local import LocalFile
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import thread_map
from aloader.storage.urls import Url, locate, text_of
from aloader.storage.zips import Archive

_MAGIC = re.compile(r"[*?]|\[.+\]")


def list_source(source: Any, storage: Storage, folders: bool = False) -> dict[Root, list[Entry]]:
    """Everything but what is hidden. A folder's own entries come before those of its folders.

    With ``folders``, a name that is no glob or archive is taken for a folder.
    """
    places = [(locate(name), name) for text in _texts(source) for name in _expanded(text)]
    if not places:
        raise ValueError("source is an empty list")

    def find(located: tuple[Url | str, str]) -> tuple[Root, list[Entry]]:
        place, text = located
        if isinstance(place, Url):
            return _remote(place, storage, folders)
        return _local(place, text.endswith(("/", os.sep)), storage, folders)

    places = [*_pinned(places, storage)]
    several = sum(isinstance(place, Url) for place, _ in places) > 1
    return dict(thread_map(find, places) if several else map(find, places))


def find_files(source: Any, storage: Storage, wanted: Callable[[str], object]) -> list[File]:
    """The files that ``source`` names, and those in its folders whose suffixes are ``wanted``."""
    found: list[File] = []
    for root, entries in list_source(source, storage).items():
        files = [entry for entry in entries if entry.kind in FILES]
        if not (kept := [e for e in files if e.named or wanted(names.kind(e.parts[-1])[0])]):
            raise nothing_in(root, files)
        found += files_of(kept, storage)
    return found


def _texts(source: Any) -> Iterator[str]:
    if isinstance(source, Set):
        raise TypeError("source must be in an order that every rank agrees on, so not a set")
    if isinstance(source, str | bytes | os.PathLike | Mapping) or not isinstance(source, Iterable):
        source = [source]
    return (text_of(item, "source") for item in source)


def _expanded(text: str) -> list[str]:
    """A file that exists is never taken for a pattern."""
    if "{" not in text or ("://" not in text and os.path.lexists(os.path.expanduser(text))):
        return [text]
    return names.expand_braces(text)


def _pinned(
    places: Iterable[tuple[Url | str, str]], storage: Storage
) -> Iterator[tuple[Url | str, str]]:
    """All names of one revision on the Hub get the same commit."""
    known: dict[str, Url] = {}
    for place, text in places:
        if isinstance(place, Url) and place.scheme == "hf":
            if place.revision not in known:
                known[place.revision] = storage.client.pinned(place)
            place = known[place.revision].at(place.path)
        yield place, text


def _local(path: str, is_folder: bool, storage: Storage, folders: bool) -> tuple[Root, list[Entry]]:
    if os.path.isdir(path):
        return search(LocalFolder(path), ())
    if path and not os.path.lexists(path):
        parts, fixed = PurePath(path).parts, 1
        while fixed < len(parts) - 1 and os.path.isdir(os.path.join(*parts[: fixed + 1])):
            fixed += 1
        rest, first = parts[fixed:] + FOLDERS * is_folder, os.path.join(*parts[: fixed + 1])
        if is_archive(first) and os.path.isfile(first):
            return _in_archive(LocalFile(first), rest[1:], storage)
        if any(map(_MAGIC.search, rest)):
            return search(LocalFolder(os.path.join(*parts[:fixed])), rest)
    if folders and not is_archive(path):
        os.stat(path)
        return search(LocalFolder(path), ())
    return _single(LocalFile(path), storage)


def _remote(url: Url, storage: Storage, folders: bool) -> tuple[Root, list[Entry]]:
    parts = url.path.strip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if _MAGIC.search(part)), len(parts))
    for depth in (n + 1 for n, part in enumerate(parts[:-1][:fixed]) if is_archive(part)):
        try:
            meta = storage.client.stat(place := url.at("/".join(parts[:depth])))
        except (FileNotFoundError, PermissionError):  # A folder may be named so too.
            continue
        if meta.size:
            rest = [*map(unquote, parts[depth:])] if url.web else parts[depth:]
            return _in_archive(RemoteFile(place, meta, storage), tuple(rest), storage)
    folders = folders and not is_archive(url.path)
    if url.web:
        if folders or (url.is_folder and not url.query) or "*" in url.path:
            raise DataError(
                f"can't list {url.name!r}: a web server has no folders or globs. "
                "Name the files, with a list or with braces such as train-{000..127}.tar"
            )
        return _single(RemoteFile(url, storage.client.stat(url), storage), storage)

    exact = forbidden = None
    if not (folders or url.is_folder or "*" in url.path):
        try:
            exact = RemoteFile(url, storage.client.stat(url), storage)
        except FileNotFoundError:
            pass
        except PermissionError as error:  # S3 hides that a key is missing from most callers.
            forbidden = error
        else:
            if exact.size or names.kind(url.path)[0]:  # Azure has an empty blob for a folder.
                return _single(exact, storage)
    folder = RemoteFolder(url.at("/".join(parts[:fixed])), storage)
    try:
        is_empty = not folders and fixed == len(parts) and not any(folder.children())
    except PermissionError as error:
        raise forbidden or error from None
    if is_empty:
        if not exact:
            raise forbidden or FileNotFoundError(errno.ENOENT, "No such object or prefix", url.name)
        return _single(exact, storage)
    pattern = tuple(parts[fixed:])
    return search(folder, pattern and pattern + FOLDERS * url.is_folder)


def _single(stored: Archive, storage: Storage) -> tuple[Root, list[Entry]]:
    if is_archive(stored.name):
        return search(ZipFolder(stored, storage), ())
    root, name = Root(stored.name, is_file=True), os.path.basename(stored.name)
    return root, [Entry(root, (name,), EntryKind.FILE, True, Holder(stored))]


def _in_archive(archive: Archive, rest: Parts, storage: Storage) -> tuple[Root, list[Entry]]:
    folder = ZipFolder(archive, storage)
    while rest and rest[0] in folder.children()[1]:
        folder, rest = folder.folder(rest[0]), rest[1:]
    root, entries = search(folder, () if rest == FOLDERS else rest)
    if not entries and not any(map(_MAGIC.search, rest)):
        raise FileNotFoundError(errno.ENOENT, "Not in the archive", "/".join([folder.name, *rest]))
    return root, entries
