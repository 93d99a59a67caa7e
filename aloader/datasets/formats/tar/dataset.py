"""A dataset of tar shards in the WebDataset convention. It never unpickles or extracts."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from aloader._util import checks
from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import npy
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source, Span
from aloader.datasets.formats.json_values import parse_json
from aloader.datasets.formats.tar.headers import BLOCK, error_at, text_of
from aloader.datasets.formats.tar.scan import TarScanner
from aloader.datasets.formats.text.lines import TextLines
from aloader.errors import DataError
from aloader.media import images
from aloader.storage import File

_MAX_GAP = 64 << 10


class TarShards(IndexedFiles):
    """The samples of tar files: ``a/1.jpg`` and ``a/1.cls`` give ``__key__``, ``jpg`` and ``cls``.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        decode: Decode images, ``.npy``, ``.json``, ``.txt`` and ``.cls``. All else stays ``bytes``.
        size: An int or (height, width), to scale and crop images to, as ``ImageFolder`` does.
        **options: ``window``, ``progress``, ``cache_dir``, ``cache_size``, ``storage_options``.
    """

    _suffixes = frozenset({".tar"})

    def __init__(
        self,
        source: Source | Found,
        *,
        decode: bool = True,
        size: int | tuple[int, int] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self._decode = checks.boolean("decode", decode)
        self._size = images.check_size(size)
        if self._size and not self._decode:
            raise ValueError("size resizes decoded images, so it can't go with decode=False")
        super().__init__(source, TarScanner(), options)

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        arrays, starts = self._index.arrays, self._index.starts
        at = starts["samples"][number] + 2 * row
        members_start, names_start, members_end, names_end = arrays["samples"][at : at + 4].tolist()
        at = starts["members"][number]
        places = arrays["members"][at + members_start : at + members_end].tolist()
        at = starts["names"][number]
        key, *names = text_of(arrays["names"][at + names_start : at + names_end].tobytes()).split(
            "\0"
        )
        offsets, sizes = places[::2], places[1::2]
        if (total := sum(sizes)) > limits.MAX_RECORD_BYTES:
            what = f"has {total:,} bytes, over the limit of {limits.MAX_RECORD_BYTES:,}"
            raise error_at(self._files[number], offsets[0] - BLOCK, f"the sample {key!r} {what}")

        if self._decode and total > images.LONG_FILE:
            for name, offset, size in zip(names, offsets, sizes, strict=True):
                self._check_image(self._files[number], f"{key}.{name}", offset, size)

        # Headers are read too, so that the check of a borrowed index covers the names.
        start, end = offsets[0] - BLOCK, offsets[-1] + sizes[-1]
        sample: dict[str, Any] = {"__key__": key}
        if end - start <= total + _MAX_GAP and offsets == sorted(offsets):
            data = self._read(number, start, end - start)
            for name, offset, size in zip(names, offsets, sizes, strict=True):
                sample[name] = data[offset - start : offset - start + size]
        else:
            for name, offset, size in zip(names, offsets, sizes, strict=True):
                sample[name] = self._read(number, offset - BLOCK, size + BLOCK)[BLOCK:]
        if self._decode:
            for name, offset in zip(names, offsets, strict=True):
                try:
                    sample[name] = _decoded(sample[name], f"{key}.{name}", self._size)
                except DataError as error:
                    file = self._files[number]
                    raise error_at(file, offset - BLOCK, str(error)) from error.__cause__
        return sample

    def _check_image(self, file: File, name: str, offset: int, size: int) -> None:
        if name[name.rfind(".") :] in images.EXTENSIONS:
            try:
                images.check_header(lambda at, length: file.read(offset + at, length), size, name)
            except DataError as error:
                raise error_at(file, offset - BLOCK, str(error)) from error.__cause__

    def _offset(self, number: int, row: int) -> int:
        first = self._index.of(number, "samples")[2 * row]
        return int(self._index.of(number, "members")[first]) - BLOCK

    def _spans(self, number: int) -> Iterator[Span]:
        samples, size, facts = self._index.summaries[number]
        return super()._spans(number) if facts["in_order"] else iter([Span(samples, 0, size)])


def _decoded(data: bytes, name: str, size: images.Size | None) -> Any:
    suffix = name[name.rfind(".") :]
    if suffix in images.EXTENSIONS:
        return images.decode_image(data, name, size)
    try:
        if suffix == ".cls":
            return int(_text(data))
        if suffix == ".txt":
            return _text(data)
        if suffix == ".json":
            return parse_json(data)
        if suffix == ".npy":
            return _array(data)
    except ValueError as error:
        advice = "Mend it, or pass decode=False and decode it in a transform"
        raise DataError(f"can't decode {images.quoted(name)}: {error}. {advice}") from error
    return data


def _text(data: bytes) -> str:
    try:
        return data.removeprefix(codecs.BOM_UTF8).decode()
    except UnicodeDecodeError:
        with contextlib.suppress(DataError):  # Its message suggests options of tables only.
            chunks = TextLines(io.BytesIO(data), "", None)
            return "".join(line for chunk in chunks for line in chunk.lines)
        raise


def _array(data: bytes) -> np.ndarray:
    header, start = npy.read_header(io.BytesIO(data).read)
    layout = npy.layout_of(header)
    npy.check_size(layout, len(data) - start)
    return layout.view(data, start).copy()
