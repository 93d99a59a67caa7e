"""The files of a folder or a glob, as names that cost no request or system call of their own."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from aloader.errors import DataError
from aloader.storage import names
from aloader.storage.files import File, Stored
from aloader.storage.listing import (
    EntryKind,
    Folder,
    Parts,
    ZipFolder,
)
from aloader.storage.settings import Storage
from aloader.storage.zips import Archive

FOLDERS: Parts = ("",)  # Ends a pattern that was given with a final slash. No file fits it.


@dataclasses.dataclass(eq=False)
class Root:
    """One item of a source: a file, a folder, or the folder at which a glob starts."""

    name: str
    pattern: Parts = ()
    is_file: bool = False
    folders: list[Parts] = dataclasses.field(default_factory=list)
    """Those below it that were walked, even empty ones."""


class Holder(NamedTuple):
    """What holds an entry: its root's folder, or one that is ``depth`` names below that."""

    place: Folder | Archive
    depth: int = 0


class Entry(NamedTuple):
    """A file that has been listed and not yet looked at."""

    root: Root
    parts: Parts
    kind: EntryKind
    named: bool
    """Whether the source named it, singly or by a glob, and not only a folder above it."""
    holder: Holder

    @property
    def name(self) -> str:
        if self.root.is_file:
            return self.root.name
        separator = "/" if "://" in self.root.name else os.sep
        return separator.join([self.root.name.rstrip(separator), *self.parts])

    def stored(self) -> Stored:
        place, depth = self.holder
        return place if isinstance(place, Archive) else place.file(self.parts[depth:])


def files_of(entries: Iterable[Entry], storage: Storage) -> list[File]:
    """Each root's in the order of their paths."""
    return [
        File(entry.stored(), storage)
        for _, run in itertools.groupby(entries, lambda entry: entry.root)
        for entry in sorted(run, key=lambda entry: [*map(names.sort_key, entry.parts)])
    ]


def nothing_in(root: Root, unwanted: Iterable[Entry]) -> DataError:
    suffixes = {names.kind(entry.parts[-1])[0] or "no extension" for entry in unwanted}
    name = repr("/".join([root.name, *root.pattern]))
    what = f"no files match {name}" if root.pattern else f"found no files to read in {name}"
    return DataError(what + f". It has only: {', '.join(sorted(suffixes)[:8])}" * bool(suffixes))


def is_archive(name: str) -> bool:
    return name[-4:].lower() == ".zip"


def members_of(entry: Entry, storage: Storage) -> list[Entry]:
    """What an archive holds, as though it were a folder."""
    archive = entry.stored()
    if not isinstance(archive, Archive):
        raise DataError(f"{archive.name!r} is an archive inside another. Unpack the outer one")
    holder = Holder(folder := ZipFolder(archive, storage), len(entry.parts))
    return [*_walked(entry.root, holder, folder, entry.parts)]


def search(folder: Folder, pattern: Parts) -> tuple[Root, list[Entry]]:
    root = Root(folder.name, pattern)
    return root, [*_match(root, folder, (), pattern, Holder(folder))]


def _walked(root: Root, holder: Holder, folder: Folder, above: Parts) -> Iterator[Entry]:
    for up, entries in sorted(folder.walk(), key=lambda found: [*map(names.sort_key, found[0])]):
        root.folders.append(up := above + up)
        for name in sorted(entries, key=None if "".join(entries).isascii() else names.sort_key):
            # A saved index lies among the files that it describes, and isn't one of them.
            if not name.endswith(names.SAVED_INDEX):
                yield Entry(root, (*up, name), entries[name], False, holder)


def _match(
    root: Root, folder: Folder, above: Parts, pattern: Parts, holder: Holder
) -> Iterator[Entry]:
    """The files that match, and all in the folders that match."""
    for_files = (*pattern, "*") if pattern[-1:] == ("**",) else pattern
    for_folders = pattern[:-1] if pattern[-1:] == FOLDERS else pattern
    if not for_folders:
        yield from _walked(root, holder, folder, above)
    elif pattern[0] == "**":
        for entry in _walked(Root(root.name), holder, folder, above):
            parts = entry.parts[len(above) :]
            named = fits(parts, for_files)
            if named or any(fits(parts[:depth], for_folders) for depth in range(len(parts))):
                yield entry._replace(root=root, named=named)
    else:
        entries, folders = folder.children()
        for name in sorted(entries, key=names.sort_key):
            if fits((name,), for_files):
                yield Entry(root, (*above, name), entries[name], True, holder)
        for name in sorted(folders, key=names.sort_key):
            if fits((name,), pattern[:1]):
                below = Holder(inner := folder.folder(name), len(above) + 1)
                yield from _match(root, inner, (*above, name), pattern[1:], below)


def fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not parts and set(pattern) <= {"**"}
    name, wild = parts[0], pattern[0]
    passed_over = name.endswith(names.SAVED_INDEX) or (names.is_hidden(name) and wild[:1] != ".")
    if passed_over and name != wild:
        return False
    if wild == "**":
        return fits(parts, pattern[1:]) or fits(parts[1:], pattern)
    return (name == wild or fnmatch.fnmatchcase(name, wild)) and fits(parts[1:], pattern[1:])
