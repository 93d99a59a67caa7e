"""A dataset of text files, a sample for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from aloader.datasets.columns import Columns
from aloader.datasets.folders.survey import Survey
from aloader.datasets.formats.base import Source
from aloader.datasets.formats.folder.contents import SampleKind
from aloader.datasets.formats.folder.dataset import FolderOptions, SampleFolder
from aloader.datasets.formats.text.lines import check_encoding, decode_text
from aloader.datasets.protocol import Out
from aloader.errors import DataError


class TextFolder(SampleFolder):
    """The text files under ``root``, each as ``{"text": str, "label": int}``.

    Lines end in ``"\\\\n"``, however they were saved.

    Args:
        root: A folder with a sub-folder for each class, a zip archive of one, or a list of them.
        encoding: Such as ``"cp1252"`` or ``"utf-16"``, for files that aren't UTF-8.
        **options: The shared options that ``open_dataset`` lists.
    """

    _kind = SampleKind("text", {".txt"}, "texts", "files such as good/1.txt and bad/1.txt")
    _too_large = "Read it by line, with format='text'"

    def __init__(
        self,
        root: Source | Survey,
        *,
        encoding: str | None = None,
        **options: Unpack[FolderOptions],
    ) -> None:
        self._encoding = check_encoding(encoding)
        super().__init__(root, options)

    def _sample(self, index: int) -> dict[str, Any]:
        sample = self._stored(index)
        sample["text"] = self._decoded(index, sample["text"])
        return sample

    def _decoded(self, index: int, data: bytes) -> str:
        try:
            text = decode_text(data, self._encoding)
        except ValueError as error:
            raise DataError(f"{self._files.path(index)!r}, {error}") from None
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]]:
        if self._rows or self._labels is None or self._files.remote:
            return [*self._side_by_side(self._sample, indices)]
        texts = [*map(self._decoded, indices, self._files.read_small(indices, self._check))]
        labels = self._labels[indices].astype(np.int64)
        return Columns({"text": texts, "label": labels})

    def _settings(self) -> Any:
        return self._encoding
