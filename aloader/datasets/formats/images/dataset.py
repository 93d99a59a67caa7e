"""A dataset of the images in a folder, labelled by sub-folder or by a table."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np

from aloader.datasets.folders.survey import Survey
from aloader.datasets.formats.base import Source
from aloader.datasets.formats.folder.contents import SampleKind
from aloader.datasets.formats.folder.dataset import FolderOptions, SampleFolder
from aloader.datasets.protocol import Out
from aloader.media.decoding import Decode, Decoding
from aloader.media.images import EXTENSIONS, FORMAT_NAMES, check_header


class ImageFolder(SampleFolder):
    """The images under ``root``, each as ``{"image": array, "label": int}``.

    By default the array is upright RGB, ``uint8``, of shape (height, width, 3). The label indexes
    ``classes``, the sorted names of the sub-folders. A folder that has only images is one class.

    Args:
        root: A folder with a sub-folder for each class, or with a table that names the images. Or a
            zip archive, a glob, an ``s3://``, ``gs://``, ``az://`` or ``hf://`` URL, or a list.
        size: An int or (height, width). Each image is scaled until it just covers that, and its
            centre is kept. Without it, images keep their own sizes.
        decode: An ``aloader.Image`` in place of ``size``, for random crops and normalising. Or
            False, for the files' bytes.
        **options: The shared options that ``open_dataset`` lists.
    """

    decoding: Decoding | None
    _kind = SampleKind(
        "image",
        EXTENSIONS,
        "images",
        f"files such as cat/1.jpg and dog/1.png, in any of {FORMAT_NAMES}",
    )
    _too_large = "Scale it down, or cut it into tiles"

    def __init__(
        self,
        root: Source | Survey,
        size: int | tuple[int, int] | None = None,
        *,
        decode: Decode = True,
        **options: Unpack[FolderOptions],
    ) -> None:
        self.decoding = _decoding(decode, size)
        super().__init__(root, options)

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another `decode`."""
        other = copy.copy(self)
        other.decoding = _decoding(spec)
        return other

    def _sample(self, index: int) -> dict[str, Any]:
        sample = self._stored(index)
        if self.decoding is None:
            return sample
        return self.decoding.sample(sample, lambda _: self._files.path(index), "image".__eq__)

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        if not (self._files.remote or (self.decoding and self.decoding.fills_rows)):
            return None
        samples = self._side_by_side(self._stored, indices)
        if self.decoding is None:
            return list(samples)
        return self.decoding.batch(samples, len(indices), out, "image".__eq__)

    def _settings(self) -> Any:
        return self.decoding and self.decoding.key

    def _check(self, read: Callable[[int, int], bytes] | None, size: int, name: str) -> None:
        super()._check(read, size, name)
        if read and self.decoding:
            check_header(read, size, name)


def _decoding(decode: Decode, size: int | tuple[int, int] | None = None) -> Decoding | None:
    decoding = Decoding.of(decode, size)
    if decoding is None:
        return None
    if isinstance(decoding.spec, dict) and [*decoding.spec] != ["image"]:
        raise ValueError(f"decode names {[*decoding.spec]}, but the only picture is 'image'")
    return Decoding(decoding.spec)  # The files of an ImageFolder are known to be pictures.
