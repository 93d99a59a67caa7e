"""A dataset of fixed windows of flat token files."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from aloader._util import checks
from aloader.datasets.formats.arrays.rows import ArrayRows
from aloader.datasets.formats.arrays.scan import TokenScanner
from aloader.datasets.formats.base import FileOptions, Found, Source, found_in
from aloader.datasets.formats.megatron.header import stated_dtype
from aloader.datasets.protocol import Fingerprint
from aloader.errors import DataError
from aloader.storage import File
from aloader.storage.thread_pools import thread_map

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Tokens(ArrayRows):
    """Windows of ``length`` tokens from flat files of tokens, each as an array.

    A window never spans two files, so the last tokens of a file that don't fill one are left out.

    Args:
        path: A path, folder, glob, brace range or URL, or a list of them.
        length: The number of tokens in a sample.
        dtype: The integer type that a ``.bin`` file was written in. A ``.npy`` file, llm.c's header
            and Megatron's ``.idx`` state their own.
        stride: The tokens from one window's start to the next one's. By default, ``length``.
        **options: The shared options that ``open_dataset`` lists.
    """

    _suffixes = frozenset({".bin", ".npy"})

    def __init__(
        self,
        path: Source | Found,
        length: int,
        dtype: DTypeLike | None = None,
        *,
        stride: int | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._length = checks.integer("length", length, 1)
        self._stride = self._length if stride is None else checks.integer("stride", stride, 1)
        expected = f"dtype must be a NumPy integer type such as 'uint16', not {dtype!r}"
        try:
            kind = None if dtype is None else np.dtype(dtype)
        except (TypeError, ValueError):
            raise TypeError(expected) from None
        if kind is not None and kind.kind not in "iu":
            raise ValueError(expected)
        path = found_in(path, self._suffixes, options)
        kind = _agreed_dtype(path.files, kind)
        scanner = TokenScanner(self._length, None if kind is None else kind.str, self._stride)
        super().__init__(path, scanner, options)

    def fingerprint(self) -> Fingerprint:
        found = super().fingerprint()
        is_plain = self._stride == self._length
        return found if is_plain else Fingerprint.of([self._length, self._stride], [found])

    def _why_empty(self) -> str:
        return f": no file has length={self._length:,} tokens"


def _agreed_dtype(files: list[File], given: np.dtype[Any] | None) -> np.dtype[Any] | None:
    """``given``, or that which Megatron's ``.idx`` states for each file."""
    flat = [file for file in files if file.suffix != ".npy"]
    each = thread_map if any(file.remote for file in flat) else map
    stated = dict(zip(flat, each(stated_dtype, flat), strict=True))
    known = {file: dtype for file, dtype in stated.items() if dtype is not None}
    if not known:
        return given
    first = next(iter(known))
    for file, dtype in stated.items():
        if dtype is not None and given is not None and dtype != given:
            raise DataError(
                f"the .idx beside {file.name!r} states {dtype}, not {given}. Drop dtype="
            )
        if given is None and (dtype is None or dtype != known[first]):
            other = "has no .idx" if dtype is None else f"holds {dtype}"
            raise DataError(
                f"the .idx beside {first.name!r} states {known[first]}, but "
                f"{file.name!r} {other}. Open each as a dataset of its own"
            )
    return known[first]
