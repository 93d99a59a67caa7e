"""A dataset of tar shards in the WebDataset convention. It never unpickles or extracts."""

from __future__ import annotations

import copy
import functools
import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from aloader.datasets.formats import limits
from aloader.datasets.formats.arrays import npy
from aloader.datasets.formats.base import FileOptions, Found, IndexedFiles, Source, Span
from aloader.datasets.formats.json_values import parse_json
from aloader.datasets.formats.tar.headers import BLOCK, error_at, text_of
from aloader.datasets.formats.tar.scan import TarScanner
from aloader.datasets.formats.text.lines import decode_text
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media import images
from aloader.media.decoding import Decode, Decoding, is_named_as_image
from aloader.storage import File

_MAX_GAP = 64 << 10


class _Entry(NamedTuple):
    """What the index says of a sample."""

    number: int
    key: str
    members: dict[str, tuple[int, int]]
    """Each field's offset and size."""

    def name_of(self, field: str) -> str:
        return f"{self.key}.{field}"


class TarShards(IndexedFiles):
    """The samples of tar files: ``a/1.jpg`` and ``a/1.cls`` give ``__key__``, ``jpg`` and ``cls``.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        decode: Decode images, ``.npy``, ``.json``, ``.txt`` and ``.cls``. All else stays ``bytes``.
            An ``aloader.Image`` says how for every image, and a dict of those and ``aloader.Mask``
            for the fields that it names.
        size: An int or (height, width), to scale and crop images to, as ``ImageFolder`` does.
        **options: ``window``, ``progress``, ``cache_dir``, ``cache_size``, ``storage_options``.
    """

    _suffixes = frozenset({".tar"})
    decoding: Decoding | None

    def __init__(
        self,
        source: Source | Found,
        *,
        decode: Decode = True,
        size: int | tuple[int, int] | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        self.decoding = Decoding.of(decode, size)
        super().__init__(source, TarScanner(), options)

    def with_decode(self, spec: Decode) -> Self:
        """The same samples under another ``decode``."""
        other = copy.copy(self)
        other.decoding = Decoding.of(spec)
        return other

    def read_batch(self, indices: np.ndarray, out: Out) -> Sequence[dict[str, Any]] | None:
        if self.decoding is None or not self.decoding.fills_rows:
            return None
        samples = (self._stored(self._entry(*self._locate(index))) for index in indices.tolist())
        return self.decoding.batch(samples, len(indices), out, is_named_as_image)

    def read_column(self, name: str) -> np.ndarray | None:
        """``__key__`` comes from the index, and a member is read and decoded without the others."""
        values = []
        for index in range(len(self)):
            entry = self._entry(*self._locate(index))
            if name in ("__key__", "path"):
                values.append(entry.key if name == "__key__" else self._files[entry.number].name)
                continue
            if name not in entry.members:
                what = f"has no {name!r}, only {', '.join(map(repr, entry.members))}"
                raise self._error(entry, None, f"the sample {entry.key!r} {what}")
            decoding = self.decoding
            if decoding and name in decoding.specs_for(entry.members, is_named_as_image):
                return None  # Its crop can depend on the sample's other pictures.
            values.append(self._stored(entry._replace(members={name: entry.members[name]}))[name])
        return _column(values)

    def _settings(self) -> Any:
        return self.decoding and self.decoding.key

    def _sample(self, number: int, row: int) -> dict[str, Any]:
        entry = self._entry(number, row)
        sample = self._stored(entry)
        if self.decoding is None:
            return sample
        try:
            return self.decoding.sample(sample, entry.name_of, is_named_as_image)
        except DataError as error:
            named = (f for f in entry.members if images.quoted(entry.name_of(f)) in str(error))
            raise self._error(entry, next(named, None), str(error)) from error.__cause__

    def _entry(self, number: int, row: int) -> _Entry:
        arrays, starts = self._index.arrays, self._index.starts
        at = starts["samples"][number] + 2 * row
        members_start, names_start, members_end, names_end = arrays["samples"][at : at + 4].tolist()
        at = starts["members"][number]
        places = arrays["members"][at + members_start : at + members_end].tolist()
        at = starts["names"][number]
        names = text_of(arrays["names"][at + names_start : at + names_end].tobytes())
        key, *fields = names.split("\0")
        members = zip(places[::2], places[1::2], strict=True)
        return _Entry(number, key, dict(zip(fields, members, strict=True)))

    def _stored(self, entry: _Entry) -> dict[str, Any]:
        """The sample, with its pictures still as bytes."""
        number, key, members = entry
        offsets, sizes = zip(*members.values(), strict=True)
        if (total := sum(sizes)) > min(images.LONG_FILE, limits.MAX_RECORD_BYTES):
            self._check_long(entry, total)

        # Headers are read too, so that the check of a borrowed index covers the names.
        start, end = offsets[0] - BLOCK, offsets[-1] + sizes[-1]
        sample: dict[str, Any] = {"__key__": key}
        if end - start <= total + _MAX_GAP and [*offsets] == sorted(offsets):
            data = self._read(number, start, end - start)
            for field, (offset, size) in members.items():
                sample[field] = data[offset - start : offset - start + size]
        else:
            for field, (offset, size) in members.items():
                sample[field] = self._read(number, offset - BLOCK, size + BLOCK)[BLOCK:]
        for field in members if self.decoding else ():
            try:
                sample[field] = _parsed(sample[field], field)
            except ValueError as error:
                advice = "Mend it, or pass decode=False and decode it in a transform"
                message = f"can't decode {images.quoted(entry.name_of(field))}: {error}. {advice}"
                raise self._error(entry, field, message) from error
        return sample

    def _check_long(self, entry: _Entry, total: int) -> None:
        if total > limits.MAX_RECORD_BYTES:
            what = f"has {total:,} bytes, over the limit of {limits.MAX_RECORD_BYTES:,}"
            raise self._error(entry, None, f"the sample {entry.key!r} {what}")
        file, decoding = self._files[entry.number], self.decoding
        pictures = decoding.specs_for(entry.members, is_named_as_image) if decoding else ()
        for field, (offset, size) in entry.members.items():
            if field in pictures and not field.endswith("npy"):
                try:
                    read = functools.partial(_read_from, file, offset)
                    images.check_header(read, size, entry.name_of(field))
                except DataError as error:
                    raise self._error(entry, field, str(error)) from error.__cause__

    def _error(self, entry: _Entry, field: str | None, message: str) -> Exception:
        offset, _ = entry.members[field or next(iter(entry.members))]
        return error_at(self._files[entry.number], offset - BLOCK, message)

    def _offset(self, number: int, row: int) -> int:
        first = self._index.of(number, "samples")[2 * row]
        return int(self._index.of(number, "members")[first]) - BLOCK

    def _spans(self, number: int) -> Iterator[Span]:
        samples, size, facts = self._index.summaries[number]
        return super()._spans(number) if facts["in_order"] else iter([Span(samples, 0, size)])


def _read_from(file: File, start: int, offset: int, length: int) -> bytes:
    return file.read(start + offset, length)


def _parsed(data: bytes, field: str) -> Any:
    suffix = field.rpartition(".")[2]
    if suffix == "cls":
        return int(_text(data))
    if suffix == "txt":
        return _text(data)
    if suffix == "json":
        return parse_json(data)
    return _array(data) if suffix == "npy" else data


def _column(values: list[Any]) -> np.ndarray:
    """Numbers, and arrays of one shape, are stacked. All else is one object for each sample."""
    kinds = {(v.shape, v.dtype) if isinstance(v, np.ndarray) else type(v) for v in values}
    if kinds <= {int, float} or kinds == {bool} or [*map(type, kinds)] == [tuple]:
        return np.array(values)
    return np.fromiter(values, object, len(values))


def _text(data: bytes) -> str:
    return decode_text(data, None)


def _array(data: bytes) -> np.ndarray:
    header, start = npy.read_header(io.BytesIO(data).read)
    layout = npy.layout_of(header)
    npy.check_size(layout, len(data) - start)
    return layout.view(data, start).copy()
