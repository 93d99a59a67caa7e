"""A dataset of the images in a folder, labelled by sub-folder.

The order of classes and files depends on their names alone. A file that might be an image is
never left out without a warning.
"""

from __future__ import annotations

import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from aloader.datasets.formats.images.strings import PackedStrings
from aloader.errors import DataError
from aloader.media.images import (
    EXTENSIONS,
    FORMAT_NAMES,
    check_size,
    decode_image,
    quoted,
    read_image,
)
from aloader.storage.listing import Parts, RemoteFolder
from aloader.storage.names import is_hidden, sort_key
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.thread_pools import side_by_side
from aloader.storage.transport import Meta
from aloader.storage.urls import Url, locate, text_of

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

    `root` may be an `s3://`, `gs://` or `az://` URL. Images are then kept in `cache_dir`, up to
    `cache_size` bytes, and `storage_options` goes to obstore.
    """

    classes: list[str]

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | tuple[int, int] | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._size = check_size(size)
        place = locate(text_of(root, "root"))
        storage = Storage(cache_dir, cache_size, storage_options)
        if isinstance(place, str):
            os.stat(place)
            scan = _Scan(place)
            self._prefix = os.fsencode(os.path.join(place, ""))
        else:
            place = place.at(f"{place.path.strip('/')}/".lstrip("/"))
            scan = _RemoteScan(place, storage)
            self._prefix = place.name.encode()
        for message in scan.warnings:
            warnings.warn(message, stacklevel=2)
        groups = scan.classes.values()
        files = [file for files in groups for file in files]
        self.classes = list(scan.classes)
        self._files = PackedStrings(files)
        self._labels = np.arange(len(groups), dtype=np.int32).repeat([*map(len, groups)])
        self._objects = None
        if isinstance(place, Url) and isinstance(scan, _RemoteScan):
            self._objects = _Objects(place, storage, [scan.metas[file] for file in files])

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        index = self._checked(index)
        if self._objects:
            image = decode_image(*self._objects.fetch(index, self._files[index]), self._size)
        else:
            image = read_image(self._prefix + self._files[index], self._size)
        return self._sample(index, image)

    @property
    def __getitems__(self) -> Callable[[Iterable[SupportsIndex]], list[dict[str, Any]]] | None:
        """None for local images, which are staged faster one by one, and for a subclass's own."""
        plain = type(self).__getitem__ is ImageFolder.__getitem__
        return self._fetch_together if self._objects and plain else None

    def __repr__(self) -> str:
        root = os.path.dirname(os.fsdecode(self._prefix))
        return f"<ImageFolder {quoted(root)}: {len(self)} images, {len(self.classes)} classes>"

    def _fetch_together(self, indices: Iterable[SupportsIndex]) -> list[dict[str, Any]]:
        objects, numbers = self._objects, [*map(self._checked, indices)]
        assert objects is not None
        fetched = side_by_side(lambda index: objects.fetch(index, self._files[index]), numbers)
        return [
            self._sample(index, decode_image(data, name, self._size))
            for index, (data, name) in zip(numbers, fetched, strict=True)
        ]

    def _checked(self, index: SupportsIndex) -> int:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} images")
        return index

    def _sample(self, index: int, image: np.ndarray) -> dict[str, Any]:
        return {"image": image, "label": int(self._labels[index])}


class _Scan:
    """One walk of a root folder: each class's files, relative to it, and what to warn about."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._unknown: list[str] = []
        self._loops: list[str] = []
        self.warnings: list[str] = []

        chain = (self._real_root(),)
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

    def _real_root(self) -> Path:
        return Path(os.path.realpath(self._root))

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
            entries = sorted(listing, key=lambda entry: sort_key(entry.name))
        prefix = os.path.join(folder, "")
        images, folders = [], []
        for entry in entries:
            name = entry.name
            if is_hidden(name):
                continue
            kind = _kind(name)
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


class _RemoteScan(_Scan):
    """The same walk, over the listing of a prefix in a bucket."""

    def __init__(self, url: Url, storage: Storage) -> None:
        if url.web:
            raise DataError(f"can't list {url.name!r}: a web server has no folders")
        self.metas: dict[bytes, Meta] = {}
        self._files, self._folders = (
            defaultdict[str, list[str]](list),
            defaultdict[str, set[str]](set),
        )
        root = RemoteFolder(url, storage)
        loose, classes = root.children()
        classes = [name for name in classes if not is_hidden(name)]
        self._folders[""].update(classes)
        for name in loose:
            self._add((name,), root.metas[name,])

        def list_class(name: str) -> list[tuple[Parts, Meta]]:
            folder = root.folder(name)
            return [((name, *parts), folder.metas[parts]) for parts in folder.everything()]

        for listing in side_by_side(list_class, classes):
            for parts, meta in listing:
                self._add(parts, meta)
        super().__init__(url.name)

    def _add(self, parts: Parts, meta: Meta) -> None:
        self.metas["/".join(parts).encode()] = meta
        self._files["/".join(parts[:-1])].append(parts[-1])
        for depth in range(1, len(parts) - 1):
            self._folders["/".join(parts[:depth])].add(parts[depth])

    def _real_root(self) -> Path:
        return Path(self._root.rstrip("/").rpartition("/")[2])

    def _list(
        self, folder: str, chain: tuple[Path, ...]
    ) -> tuple[list[bytes], list[tuple[str, Path]]]:
        folder = folder.replace(os.sep, "/")
        prefix, images = folder and f"{folder}/", []
        for name in sorted(self._files[folder], key=sort_key):
            if is_hidden(name):
                continue
            if _kind(name) in EXTENSIONS:
                images.append((prefix + name).encode())
            elif _kind(name) not in _COMPANIONS:
                self._unknown.append(prefix + name)
        return images, [(name, Path()) for name in sorted(self._folders[folder], key=sort_key)]


class _Objects:
    """What it takes to fetch the images of a bucket, in arrays that workers share."""

    def __init__(self, root: Url, storage: Storage, metas: list[Meta]) -> None:
        self._root, self._storage = root, storage
        self._sizes = np.array([meta.size for meta in metas], np.int64)
        self._tags = PackedStrings([meta.tag.encode() for meta in metas])

    def fetch(self, index: int, key: bytes) -> tuple[bytes, str]:
        """An image's bytes and its name."""
        meta = Meta(int(self._sizes[index]), self._tags[index].decode())
        file = RemoteFile(self._root.at(self._root.path + key.decode()), meta, self._storage)
        return b"".join(map(file.chunk, file.numbers(0, file.size))), file.name


def _kind(name: str) -> str:
    return name[max(name.rfind("."), 0) :].lower()


def _some(names: list[str]) -> str:
    shown = ", ".join(map(quoted, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"
