"""A dataset of the images in a folder, labelled by sub-folder.

The order of classes and files depends on their names alone. A file that might be an image is
never left out without a warning.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from aloader.datasets.dataset import Dataset
from aloader.datasets.formats.images.strings import PackedStrings
from aloader.datasets.formats.limits import MAX_RECORD_BYTES
from aloader.datasets.protocol import Fingerprint, Out, digest
from aloader.errors import DataError
from aloader.media.decoding import Decode, Decoding
from aloader.media.images import EXTENSIONS, FORMAT_NAMES, check_header, quoted
from aloader.storage.listing import FILES, Entries, EntryKind, LocalFolder, Parts, RemoteFolder
from aloader.storage.names import sort_key
from aloader.storage.remote import RemoteFile
from aloader.storage.settings import Storage
from aloader.storage.system import change_time
from aloader.storage.thread_pools import thread_map
from aloader.storage.transport import Meta
from aloader.storage.urls import Url, locate, text_of

# Files that lie among images and certainly aren't images: by extension, or else by whole name.
_COMPANIONS = frozenset(
    {".csv", ".json", ".jsonl", ".mat", ".parquet", ".tsv", ".xml", ".xmp", ".yaml", ".yml"}
    | {".html", ".ipynb", ".md", ".py", ".sh", ".txt", "licence", "license", "readme"}
    | {".db", ".gz", ".ini", ".tar", ".tgz", ".zip"}
)


class ImageFolder(Dataset):
    """The images under `root`, which has one sub-folder per class.

    A sample is `{"image": array, "label": int}`. The array is upright RGB, `uint8`, of shape
    (height, width, 3). The label indexes `classes`, the sorted names of the sub-folders.
    A folder that has only images is a single class.

    `size`, an int or (height, width), scales each image until it just covers that size, and
    crops the centre. Without it, images keep their own sizes. `decode` takes an `aloader.Image`
    in its place, for random crops and normalising, or False for the files' bytes.

    `root` may be an `s3://`, `gs://` or `az://` URL. Images are then kept in `cache_dir`, up to
    `cache_size` bytes, and `storage_options` goes to obstore.
    """

    classes: list[str]
    decoding: Decoding | None

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | tuple[int, int] | None = None,
        *,
        decode: Decode = True,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.decoding = _decoding(decode, size)
        place = locate(text_of(root, "root"))
        storage = Storage(cache_dir, cache_size, storage_options)
        if isinstance(place, str):
            os.stat(place)
            own_name = os.path.basename(os.path.realpath(place))
            classes = _classes(place, own_name, LocalFolder(place).walk(), os.sep)
            # One call of fsencode for them all, which is quicker than one for each.
            files = os.fsencode("\0".join(itertools.chain(*classes.values()))).split(b"\0")
            self._prefix, self._objects = os.fsencode(os.path.join(place, "")), None
        else:
            place = place.at(f"{place.path.strip('/')}/".lstrip("/"))
            if place.web:
                raise DataError(f"can't list {place.name!r}: a web server has no folders")
            folder, own_name = RemoteFolder(place, storage), place.name.split("/")[-2]
            classes = _classes(place.name, own_name, folder.walk(in_parallel=True), "/")
            keys = [*itertools.chain(*classes.values())]
            files, self._prefix = [key.encode() for key in keys], place.name.encode()
            metas = [folder.metas[tuple(key.split("/"))] for key in keys]
            self._objects = _Objects(place, storage, metas)
        self.classes, self._files = list(classes), PackedStrings(files)
        counts = [*map(len, classes.values())]
        self._labels = np.arange(len(counts), dtype=np.int32).repeat(counts)

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        root = os.path.dirname(os.fsdecode(self._prefix))
        return f"<ImageFolder {quoted(root)}: {len(self)} images, {len(self.classes)} classes>"

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another `decode`."""
        other = copy.copy(self)
        other.decoding = _decoding(spec)
        return other

    def read_sample(self, index: int) -> dict[str, Any]:
        sample = self._stored(index)
        if self.decoding is None:
            return sample
        return self.decoding.sample(sample, lambda _: self._path(index), "image".__eq__)

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        """A bucket's images are fetched side by side. Local ones are read as they are decoded."""
        if self._objects is None and not (self.decoding and self.decoding.fills_rows):
            return None
        samples = (thread_map if self._objects else map)(self._stored, indices.tolist())
        if self.decoding is None:
            return list(samples)
        return self.decoding.batch(samples, len(indices), out, "image".__eq__)

    def fingerprint(self) -> Fingerprint:
        """The names below the root decide the order and the labels."""
        return Fingerprint.of([self.classes, self._files.checksum()])

    def read_column(self, name: str) -> np.ndarray | None:
        if name == "path":
            return np.array([*map(self._path, range(len(self)))], object)
        return self._labels.astype(np.int64) if name == "label" else None

    def version(self) -> str:
        """It looks at every local file, since one can be replaced under the same name."""
        known = hashlib.sha256(self._labels.astype("<i4").data)
        for index in range(len(self)):
            key, objects = self._files[index], self._objects
            known.update(
                b"%s\0%s\0" % (key, objects.tag(index) if objects else _tag(self._prefix + key))
            )
        return digest(
            [os.fsdecode(self._prefix), known.hexdigest(), self.decoding and self.decoding.key]
        )

    def _path(self, index: int) -> str:
        path = self._prefix + self._files[index]
        return path.decode() if self._objects else os.fsdecode(path)

    def _stored(self, index: int) -> dict[str, Any]:
        key, objects, decoded = self._files[index], self._objects, self.decoding is not None
        data = objects.fetch(index, key, decoded) if objects else _read(self._prefix + key, decoded)
        return {"image": data, "label": int(self._labels[index])}


def _decoding(decode: Decode, size: int | tuple[int, int] | None = None) -> Decoding | None:
    decoding = Decoding.of(decode, size)
    if decoding is None:
        return None
    if isinstance(decoding.spec, dict) and [*decoding.spec] != ["image"]:
        raise ValueError(f"decode names {[*decoding.spec]}, but the only picture is 'image'")
    return Decoding(decoding.spec)  # The files of an ImageFolder are known to be pictures.


def _classes(
    root: str, own_name: str, walk: Iterable[tuple[Parts, Entries]], separator: str
) -> dict[str, list[str]]:
    """Each class's images, relative to `root`. A folder's own come before its sub-folders'."""
    classes: dict[str, list[str]] = {}
    loose, unknown, loops = list[str](), list[str](), list[str]()
    for parts, entries in sorted(walk, key=lambda folder: [*map(sort_key, folder[0])]):
        images = classes.setdefault(parts[0], []) if parts else loose
        prefix = separator.join((*parts, ""))
        for name in sorted(entries, key=sort_key):
            kind, extension = entries[name], name[max(name.rfind("."), 0) :].lower()
            if extension in EXTENSIONS and kind in FILES:
                # A broken link keeps its place, and fails when read like any other bad image.
                images.append(prefix + name)
            elif kind is EntryKind.LOOP:
                loops.append(prefix + name)
            elif extension not in _COMPANIONS:
                if kind is EntryKind.BROKEN_LINK:
                    link = os.path.join(root, prefix + name)
                    raise DataError(
                        f"{quoted(link)} is a broken link to {quoted(os.readlink(link))}, "
                        "which may be a folder of images. Mend the link or remove it"
                    )
                unknown.append(prefix + name)
    if not any(classes.values()):
        if not loose:
            found = f" Found instead: {_some(unknown)}." if unknown else ""
            raise DataError(
                f"{quoted(root)} has no images. Expected files such as cat/1.jpg and dog/1.png, "
                f"in any of {FORMAT_NAMES}.{found}"
            )
        classes, loose = {own_name: loose}, []
    # Dropping empty classes would give training and validation folders different labels.
    empty = [name for name, images in classes.items() if not images]
    for what, names in (
        ("left out images that are in no class folder", loose),
        ("kept the labels of class folders that have no images", empty),
        (f"left out files that aren't named as any of {FORMAT_NAMES}", unknown),
        ("didn't follow links that loop back to a folder above them", loops),
    ):
        if names:
            warnings.warn(f"ImageFolder({quoted(root)}) {what}: {_some(names)}", stacklevel=3)
    return classes


class _Objects:
    """What it takes to fetch the images of a bucket, in arrays that workers share."""

    def __init__(self, root: Url, storage: Storage, metas: list[Meta]) -> None:
        self._root, self._storage = root, storage
        self._sizes = np.array([meta.size for meta in metas], np.int64)
        self._tags = PackedStrings([meta.tag.encode() for meta in metas])

    def tag(self, index: int) -> bytes:
        return b"%d %s" % (self._sizes[index], self._tags[index])

    def fetch(self, index: int, key: bytes, decoded: bool) -> bytes:
        meta = Meta(int(self._sizes[index]), self._tags[index].decode())
        file = RemoteFile(self._root.at(self._root.path + key.decode()), meta, self._storage)
        _check(file.read, file.size, file.name, decoded)
        return b"".join(map(file.chunk, file.numbers(0, file.size)))


def _tag(path: bytes) -> bytes:
    try:
        stat = os.stat(path)
    except OSError:  # Reading it says what is wrong.
        return b""
    return b"%d %d %d" % (stat.st_size, stat.st_mtime_ns, change_time(stat))


def _read(path: bytes, decoded: bool) -> bytes:
    name = os.fsdecode(path)
    try:
        with open(path, "rb", buffering=0) as file:

            def read(offset: int, length: int) -> bytes:
                file.seek(offset)
                return file.read(length)

            _check(read, os.fstat(file.fileno()).st_size, name, decoded)
            file.seek(0)
            return file.read()
    except OSError as error:
        raise DataError(f"can't read {quoted(name)}: {error.strerror}") from error


def _check(read: Callable[[int, int], bytes], length: int, name: str, decoded: bool) -> None:
    if length > MAX_RECORD_BYTES:
        raise DataError(
            f"can't read {quoted(name)}: it has {length:,} bytes, over the limit of "
            f"{MAX_RECORD_BYTES:,}. Scale it down, or cut it into tiles"
        )
    if decoded:
        check_header(read, length, name)


def _some(names: list[str]) -> str:
    shown = ", ".join(map(quoted, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"
