"""A dataset of the rows of NumPy files. It never unpickles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

from aloader.datasets.formats.arrays.rows import ArrayRows
from aloader.datasets.formats.arrays.scan import ArrayScanner
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.columns import check_names


class Arrays(ArrayRows):
    """The rows of ``.npy`` files, or a dict for each row of the arrays in ``.npz`` files.

    Several files are joined end to end, and their rows must agree in dtype and shape.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        columns: The names of the arrays to read from ``.npz`` files. By default, all.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".npy", ".npz"})

    def __init__(
        self,
        source: Source | Found,
        *,
        columns: Iterable[str] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        names = check_names("columns", columns)
        super().__init__(source, ArrayScanner(tuple(names) if names else None), options)
