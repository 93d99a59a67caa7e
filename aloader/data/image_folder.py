"""A dataset of the images in a folder, labelled by sub-folder.

The order of classes and files depends on their names alone. A file that might be an image is
never left out without a warning.
"""

from __future__ import annotations

import operator
import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from aloader.data.images import EXTENSIONS, FORMAT_NAMES, check_size, quoted, read_image
from aloader.data.strings import PackedStrings
from aloader.errors import DataError

# Left by archivers and file systems. Taken for a class, one would shift the labels after it.
_HIDDEN = frozenset(
    {
        "$RECYCLE.BIN",
        "@eaDir",
        "System Volume Information",
        "__MACOSX",
        "__pycache__",
        "lost+found",
    }
)
# Files that lie among images and certainly aren't images: by extension, or else by whole name.
_COMPANIONS = frozenset(
    {".csv", ".json", ".jsonl", ".mat", ".parquet", ".tsv", ".xml", ".xmp", ".yaml", ".yml"}
    | {".html", ".ipynb", ".md", ".py", ".sh", ".txt", "licence", "license", "readme"}
    | {".db", ".gz", ".ini", ".tar", ".tgz", ".zip"}
)


class ImageFolder:
    """The images under `root`, which has one sub-folder per class.

    A sample is `{"image": array, "label": int}`. The array is upright RGB, `uint8`, of shape
    (height, width, 3). The label indexes `classes`, the sorted names of the sub-folders.
    A folder that has only images is a single class.

    `size`, an int or (height, width), scales each image until it just covers that size, and
    crops the centre. Without it, images keep their own sizes.
    """

    classes: list[str]

    def __init__(
        self, root: str | os.PathLike[str], size: int | tuple[int, int] | None = None
    ) -> None:
        self._size = check_size(size)
        if not isinstance(root, str | os.PathLike):
            raise TypeError(f"root must be the path of a folder, not {type(root).__name__}")
        root = os.path.expanduser(root)
        os.stat(root)  # Path would take "" for the working directory.
        root = str(Path(root).absolute())

        scan = _Scan(root)
        for message in scan.warnings:
            warnings.warn(message, stacklevel=2)
        groups = scan.classes.values()
        self.classes = list(scan.classes)
        self._prefix = os.fsencode(os.path.join(root, ""))
        self._files = PackedStrings([file for files in groups for file in files])
        self._labels = np.arange(len(groups), dtype=np.int32).repeat([*map(len, groups)])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} images")
        image = read_image(self._prefix + self._files[index], self._size)
        return {"image": image, "label": int(self._labels[index])}

    def __repr__(self) -> str:
        root = os.path.dirname(os.fsdecode(self._prefix))
        return f"<ImageFolder {quoted(root)}: {len(self)} images, {len(self.classes)} classes>"


class _Scan:
    """One walk of a root folder: each class's files, relative to it, and what to warn about."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._unknown: list[str] = []
        self._loops: list[str] = []
        self.warnings: list[str] = []

        chain = (Path(os.path.realpath(root)),)
        loose, folders = self._list("", chain)
        self.classes = {name: list(self._walk(name, (*chain, real))) for name, real in folders}
        if not any(self.classes.values()):
            if not loose:
                raise DataError(self._why_empty())
            self.classes = {chain[0].name: loose}
        elif loose:
            self._warn("left out images that are in no class folder", [*map(os.fsdecode, loose)])
        if empty := [name for name, files in self.classes.items() if not files]:
            # Dropping them would give training and validation folders different labels.
            self._warn("kept the labels of class folders that have no images", empty)
        if self._unknown:
            self._warn(f"left out files that aren't named as any of {FORMAT_NAMES}", self._unknown)
        if self._loops:
            self._warn("didn't follow links that loop back to a folder above them", self._loops)

    def _walk(self, folder: str, chain: tuple[Path, ...]) -> Iterator[bytes]:
        images, folders = self._list(folder, chain)
        yield from images
        for name, real in folders:
            yield from self._walk(os.path.join(folder, name), (*chain, real))

    def _list(
        self, folder: str, chain: tuple[Path, ...]
    ) -> tuple[list[bytes], list[tuple[str, Path]]]:
        """A folder's images, and its sub-folders with their real paths.

        `chain` holds the real path of each folder from the root to this one.
        """
        with os.scandir(os.path.join(self._root, folder)) as listing:
            entries = sorted(listing, key=_sort_key)
        prefix = os.path.join(folder, "")
        images, folders = [], []
        for entry in entries:
            name = entry.name
            if name.startswith(".") or name in _HIDDEN:
                continue
            kind = name[max(name.rfind("."), 0) :].lower()
            broken = entry.is_symlink() and not os.path.exists(entry)
            if not broken and entry.is_dir():
                real = Path(os.path.realpath(entry))
                if any(visited.is_relative_to(real) for visited in chain):
                    self._loops.append(prefix + name)
                else:
                    folders.append((name, real))
            elif kind in EXTENSIONS and (broken or entry.is_file()):
                # A broken link keeps its place, and fails when read like any other bad image.
                images.append(os.fsencode(prefix + name))
            elif kind in _COMPANIONS:
                continue
            elif broken:
                raise DataError(
                    f"{quoted(entry.path)} is a broken link to {quoted(os.readlink(entry))}, "
                    "which may be a folder of images. Mend the link or remove it"
                )
            else:
                self._unknown.append(prefix + name)
        return images, folders

    def _warn(self, what: str, names: list[str]) -> None:
        self.warnings.append(f"ImageFolder({quoted(self._root)}) {what}: {_some(names)}")

    def _why_empty(self) -> str:
        found = f" Found instead: {_some(self._unknown)}." if self._unknown else ""
        return (
            f"{quoted(self._root)} has no images. Expected files such as cat/1.jpg and dog/1.png, "
            f"in any of {FORMAT_NAMES}.{found}"
        )


def _sort_key(entry: os.DirEntry[str]) -> str:
    """Order names by code point, whatever the locale and however accents are stored."""
    name = entry.name
    if name.isascii():
        return name
    name = os.fsencode(name).decode(errors="surrogateescape")
    # The second part breaks a tie between two spellings of one name.
    return f"{unicodedata.normalize('NFC', name)}\0{name}"


def _some(names: list[str]) -> str:
    shown = ", ".join(map(quoted, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"
