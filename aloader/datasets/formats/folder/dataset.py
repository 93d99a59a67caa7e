"""What all datasets with a file for each sample share: classes, a table of labels, and columns.

A kind of file subclasses ``SampleFolder``. It names its ``_kind``, and defines ``_sample`` from
``_stored``, which has the file's bytes in the kind's field.
"""

from __future__ import annotations

import abc
import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from aloader.datasets.dataset import Dataset
from aloader.datasets.folders.survey import SourceOptions, Survey
from aloader.datasets.formats.base import Source
from aloader.datasets.formats.folder.contents import SampleKind, contents_of
from aloader.datasets.formats.limits import MAX_RECORD_BYTES
from aloader.datasets.protocol import Fingerprint, digest, version_of
from aloader.errors import DataError
from aloader.storage.many import ManyFiles
from aloader.storage.thread_pools import thread_map


class FolderOptions(SourceOptions, total=False):
    """What every folder of samples takes as ``**options: Unpack[FolderOptions]``."""

    classes: Iterable[str] | None
    labels: str | os.PathLike[str] | Dataset | bool | None
    file_column: str | None
    label_column: str | None


class SampleFolder(Dataset):
    """A sample has its file's content, its row's columns if a table names it, and its ``label``."""

    classes: list[str] | None
    """What the labels index. None where there are none, or a table gives them as numbers."""
    _kind: ClassVar[SampleKind]
    _too_large: ClassVar[str]
    """What to do about a file that is over the limit."""

    def __init__(self, source: Source | Survey, options: FolderOptions) -> None:
        for name in options.keys() - FolderOptions.__annotations__.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}")
        if not isinstance(source, str | os.PathLike | Iterable | Survey):
            raise TypeError(f"root must be a path, a URL or a list, not {type(source).__name__}")
        survey = source if isinstance(source, Survey) else Survey(source, options, folders=True)
        entries, self.classes, self._labels, self._rows = contents_of(survey, self._kind, options)
        self._files, self._where = ManyFiles(entries), survey.where
        self._files_cache = str(survey.storage.cache_dir)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"<{type(self).__name__} {self._where}: {len(self)} {self._kind.plural}{classes}>"

    def read_sample(self, index: int) -> dict[str, Any]:
        return self._sample(index)

    def fingerprint(self) -> Fingerprint:
        """The names below the root decide the order, and the labels unless a table does."""
        rows = [zlib.crc32(self._rows.numbers.data)] if self._rows else []
        return Fingerprint.of([self.classes, self._files.keys.checksum(), *rows])

    def read_column(self, name: str) -> np.ndarray | None:
        if name == "label" and self._labels is not None:
            return self._labels.astype(np.int64)
        if name == "path" and not self._in_table(name):
            return np.array([*map(self._files.path, range(len(self)))], object)
        return self._of_table("column", name)

    def read_lengths(self, name: str) -> np.ndarray | None:
        return self._of_table("lengths", name)

    def version(self) -> str | None:
        """It looks at every local file, since one can be replaced under the same name."""
        known = hashlib.sha256(b"" if self._labels is None else self._labels.astype("<i4").data)
        for index in range(len(self)):
            known.update(b"%s\0%s\0" % (self._files.keys[index], self._files.tag(index)))
        facts = [self._files.prefix, known.hexdigest(), self._settings()]
        if rows := self._rows:
            if (table := version_of(rows.table)) is None:
                return None
            facts.append(
                [table, zlib.crc32(rows.numbers.data), rows.file_column, rows.label_column]
            )
        return digest(facts)

    @abc.abstractmethod
    def _sample(self, index: int) -> dict[str, Any]:
        """With its file decoded."""

    @abc.abstractmethod
    def _settings(self) -> Any:
        """The options that change the samples, as JSON holds them."""

    def _stored(self, index: int) -> dict[str, Any]:
        sample: dict[str, Any] = {self._kind.field: self._files.read(index, self._check)}
        if rows := self._rows:
            row = rows.table[rows.numbers.item(index)]
            sample |= row | sample  # The column that names the files may have the field's name.
            if rows.label_column:
                sample["label"] = row.get(rows.label_column)
        if self._labels is not None:
            sample["label"] = self._labels.item(index)
        return sample

    def _side_by_side(self, read: Callable[[int], Any], indices: np.ndarray) -> Any:
        """Remote files are fetched at once. Local ones are read as they are needed."""
        return (thread_map if self._files.remote else map)(read, indices.tolist())

    def _check(self, read: Callable[[int, int], bytes] | None, size: int, name: str) -> None:
        if size > MAX_RECORD_BYTES:
            raise DataError(
                f"can't read {name!r}: it has {size:,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,}. {self._too_large}"
            )

    def _in_table(self, name: str) -> bool:
        return bool(self._rows and name != self._kind.field and name in self._rows.table[0])

    def _of_table(self, method: str, name: str) -> np.ndarray | None:
        if rows := self._rows:
            if name == "label" and rows.label_column:
                name = rows.label_column
            elif not self._in_table(name):
                return None
            values: np.ndarray = getattr(rows.table, method)(name)[rows.numbers]
            return values
        return None
