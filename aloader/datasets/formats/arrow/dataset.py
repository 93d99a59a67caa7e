"""A dataset of Arrow files, in which a block is a run of record batches."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from aloader.datasets.formats.arrow import decoding
from aloader.datasets.formats.arrow.saved import current_files
from aloader.datasets.formats.arrow.scan import ArrowScanner
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.columnar.dataset import ColumnarFiles
from aloader.datasets.formats.numbers import Nulls
from aloader.media.decoding import Decode
from aloader.storage import File


class Arrow(ColumnarFiles):
    """The rows of Arrow streams and files, as ``Parquet`` gives them.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them. A folder may be one
            that Hugging Face's ``save_to_disk`` wrote.
        columns: The columns to keep, in this order.
        nulls: For some columns of numbers, what a null becomes in place of NaN: a number, or None.
        decode: Decode Hugging Face's media columns. An ``aloader.Image`` or ``aloader.Audio`` says
            how. A dict of those and ``aloader.Mask`` names the columns, which may be plain bytes.
        size: An int or (height, width), to scale and crop images to, as ``ImageFolder`` does.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".arrow", ".arrows", ".feather", ".ipc"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        nulls: Nulls | None = None,
        decode: Decode = True,
        size: int | tuple[int, int] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        super().__init__(source, ArrowScanner(), columns, nulls, decode, size, options)

    def _table_files(self, files: list[File]) -> list[File]:
        return current_files(files)

    def _group_name(self, number: int, group: int) -> str:
        return f"the group of rows from offset {self._index.of(number, 'groups')[5 * group]}"

    def _window_bytes(self) -> int:
        """Of all the columns, since a header doesn't say which bytes are whose."""
        return max(1, sum(self._index.arrays["groups"][2::5].tolist()))

    def _fetch(self, number: int, offset: int, length: int) -> None:
        start, stop = self._index.of(number, "groups")[5 * offset :][:2].tolist()
        self._files[number].read_ahead(start, stop - start)

    def _arrays(self, number: int, group: int, names: list[str], where: str) -> Iterator[list[Any]]:
        _, size, facts = self._index.summaries[number]
        start, stop, held, first, batches = self._index.of(number, "groups")[5 * group :][
            :5
        ].tolist()
        ends, shared = (
            self._index.of(number, "ends"),
            self._index.of(number, "shared").reshape(-1, 3),
        )
        rows = ends.item(group) - (ends.item(group - 1) if group else 0)
        if facts["stream"]:  # Those among its batches are read with them.
            shared = shared[shared[:, 0] < start]
        described = decoding.BatchGroup(start, stop, held, first, batches, rows, shared.tolist())
        columns = [*map(self._stored(number).index, names)]
        read = functools.partial(self._read, number)
        return decoding.decode(read, size, facts["stream"], described, columns, where)
