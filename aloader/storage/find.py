"""Turning a source into its files.

Lists and braces keep their order. The files of a folder or a glob are sorted by their names alone,
so the same tree gives the same order on any system and in any store.
"""

from __future__ import annotations

import errno
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

from aloader.errors import DataError
from aloader.storage import names
from aloader.storage.files import File
from aloader.storage.listing import FILES, Entries, LocalFolder, Parts, RemoteFolder
from aloader.storage.local import LocalFile
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import thread_map
from aloader.storage.urls import Url, locate, text_of

_Wanted = Callable[[str], object]
_Stored = LocalFile | RemoteFile

_MAGIC = re.compile(r"[*?]|\[.+\]")
_SAVED_INDEX = ".aloader"
_FOLDERS: Parts = ("",)  # Ends a pattern that was given with a final slash. No file fits it.


def find_files(source: Any, storage: Storage, wanted: _Wanted) -> list[File]:
    """``wanted`` is given the suffix of each file in a folder, maybe from several threads."""
    places = [(locate(name), name) for text in _texts(source) for name in _expanded(text)]
    if not places:
        raise ValueError("source is an empty list")

    def find(located: tuple[Url | str, str]) -> list[_Stored]:
        place, text = located
        if isinstance(place, Url):
            return _remote(place, storage, wanted)
        return _local(place, text.endswith(("/", os.sep)), wanted)

    several = sum(isinstance(place, Url) for place, _ in places) > 1
    found = thread_map(find, places) if several else map(find, places)
    return [File(stored, storage) for files in found for stored in files]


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


def _local(path: str, is_folder: bool, wanted: _Wanted) -> list[_Stored]:
    if os.path.isdir(path):
        return _search(LocalFolder(path), (), wanted, path)
    if os.path.lexists(path) or not _MAGIC.search(path):
        return [LocalFile(path)]
    parts = PurePath(path).parts
    fixed = 1
    while fixed < len(parts) - 1 and os.path.isdir(os.path.join(*parts[: fixed + 1])):
        fixed += 1
    if not any(map(_MAGIC.search, parts[fixed:])):
        return [LocalFile(path)]
    folder = LocalFolder(os.path.join(*parts[:fixed]))
    return _search(folder, parts[fixed:] + _FOLDERS * is_folder, wanted, path)


def _remote(url: Url, storage: Storage, wanted: _Wanted) -> list[_Stored]:
    if url.web:
        if (url.is_folder and not url.query) or "*" in url.path:
            raise DataError(
                f"can't list {url.name!r}: a web server has no folders or globs. "
                "Name the files, with a list or with braces such as train-{000..127}.tar"
            )
        return [RemoteFile(url, storage.client.stat(url), storage)]

    exact: list[_Stored] = []
    forbidden = None
    if not url.is_folder and "*" not in url.path:
        try:
            exact.append(RemoteFile(url, storage.client.stat(url), storage))
        except FileNotFoundError:
            pass
        except PermissionError as error:  # S3 hides that a key is missing from most callers.
            forbidden = error
        else:
            if exact[0].size or names.kind(url.path)[0]:  # Azure has an empty blob for a folder.
                return exact
    parts = url.path.strip("/").split("/")
    fixed = next((n for n, part in enumerate(parts) if _MAGIC.search(part)), len(parts))
    folder = RemoteFolder(url.at("/".join(parts[:fixed])), storage)
    try:
        is_empty = fixed == len(parts) and not any(folder.children())
    except PermissionError as error:
        raise forbidden or error from None
    if is_empty:
        if not exact:
            raise forbidden or FileNotFoundError(errno.ENOENT, "No such object or prefix", url.name)
        return exact
    pattern = tuple(parts[fixed:])
    return _search(folder, pattern and pattern + _FOLDERS * url.is_folder, wanted, url.name)


def _search(
    folder: LocalFolder | RemoteFolder, pattern: Parts, wanted: _Wanted, name: str
) -> list[_Stored]:
    unwanted: set[str] = set()

    def is_wanted(file: str) -> bool:
        if not (answer := wanted(suffix := names.kind(file)[0])):
            unwanted.add(suffix or "no extension")
        return bool(answer)

    found = sorted(_match(folder, pattern, is_wanted), key=lambda x: [*map(names.sort_key, x[0])])
    if not found:
        what = f"no files match {name!r}" if pattern else f"found no files to read in {name!r}"
        others = f". It has only: {', '.join(sorted(unwanted)[:8])}" if unwanted else ""
        raise DataError(what + others)
    return [file for _, file in found]


def _match(
    folder: LocalFolder | RemoteFolder, pattern: Parts, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[Parts, _Stored]]:
    """The files that match, and the wanted ones in the folders that match."""
    for_files = (*pattern, "*") if pattern[-1:] == ("**",) else pattern
    for_folders = pattern[:-1] if pattern[-1:] == _FOLDERS else pattern
    if not for_folders or pattern[0] == "**":
        for parts in ((*up, name) for up, entries in folder.walk() for name in _files(entries)):
            held = any(_fits(parts[:depth], for_folders) for depth in range(len(parts)))
            if _fits(parts, for_files) or (held and is_wanted(parts[-1])):
                yield parts, folder.file(parts)
        return
    entries, folders = folder.children()
    for name in _files(entries):
        if _fits((name,), for_files):
            yield (name,), folder.file((name,))
    for name in folders:
        if _fits((name,), pattern[:1]):
            for parts, file in _match(folder.folder(name), pattern[1:], is_wanted):
                yield (name, *parts), file


def _files(entries: Entries) -> list[str]:
    return [name for name, kind in entries.items() if kind in FILES]


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not parts and set(pattern) <= {"**"}
    name, wild = parts[0], pattern[0]
    # A saved index lies among the files that it describes, and isn't one of them.
    passed_over = name.endswith(_SAVED_INDEX) or (names.is_hidden(name) and wild[:1] != ".")
    if passed_over and name != wild:
        return False
    if wild == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return (name == wild or fnmatch.fnmatchcase(name, wild)) and _fits(parts[1:], pattern[1:])
