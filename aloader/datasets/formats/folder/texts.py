"""A dataset of text files, a sample for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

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
        try:
            text = decode_text(sample["text"], self._encoding)
        except ValueError as error:
            raise DataError(f"{self._files.path(index)!r}, {error}") from None
        sample["text"] = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
        return sample

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        return self._side_by_side(self._sample, indices) if self._files.remote else None

    def _settings(self) -> Any:
        return self._encoding
