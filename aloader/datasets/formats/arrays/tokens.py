"""A dataset of fixed windows of flat token files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import numpy as np

from aloader._util import checks
from aloader.datasets.formats.arrays.rows import ArrayRows
from aloader.datasets.formats.arrays.scan import TokenScanner
from aloader.datasets.formats.base import FileOptions, Found, Source

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Tokens(ArrayRows):
    """Arrays of ``length`` tokens, one after the other.

    A window never spans two files, so the last tokens of a file that don't fill one are left out.

    Args:
        path: A path, folder, glob, brace range or URL, or a list of them.
        length: The number of tokens in a sample.
        dtype: The integer type that a ``.bin`` file was written in. A ``.npy`` file says its own.
        **options: ``window``, ``progress``, ``cache_dir``, ``cache_size``, ``storage_options``.
    """

    _suffixes = frozenset({".bin", ".npy"})

    def __init__(
        self,
        path: Source | Found,
        length: int,
        dtype: DTypeLike | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._length = checks.integer("length", length, 1)
        expected = f"dtype must be a NumPy integer type such as 'uint16', not {dtype!r}"
        try:
            kind = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError):
            raise TypeError(expected) from None
        if kind is not None and kind.kind not in "iu":
            raise ValueError(expected)
        super().__init__(
            path, TokenScanner(self._length, None if kind is None else kind.str), options
        )

    def _why_empty(self) -> str:
        return f": no file has length={self._length:,} tokens"
