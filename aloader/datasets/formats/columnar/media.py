"""A table's columns of media files, and decoding them.

Such a column holds a file's bytes, alone or beside its ``path``. Whatever its kind, a decoder gets
only the bytes. The other columns of a batch stay as they were read.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.columns import Column, Columns
from aloader.datasets.formats.columns import check_known
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media.audio.clips import Header, read_header, reader_of
from aloader.media.audio.lengths import clip_lengths
from aloader.media.decoding import Decoding, is_named_as_clip
from aloader.media.specs import Audio


class MediaColumns(NamedTuple):
    kinds: Mapping[str, str]
    """The columns that the files call media, each with its kind, such as ``"Image"``."""
    columns: Collection[str]

    def checked(
        self, decoding: Decoding | None, is_asked: bool, error: type[Exception]
    ) -> Decoding | None:
        """None if it has nothing to decode, which is that ``error`` if the user asked for it."""
        if names := self.decoded_by(decoding):
            check_known("decode", names, self.columns)
            return decoding
        if is_asked:
            what, example = "images", "'image': aloader.Image(224)"
            if decoding and isinstance(decoding.spec, Audio):
                what, example = "audio", "'speech': aloader.Audio(16000)"
            raise error(
                f"no column is marked as holding {what}. Name the one that has their files' bytes, "
                f"as in decode={{{example}}}"
            )
        return None

    def decoded_by(self, decoding: Decoding | None) -> list[str]:
        if decoding is None:
            return []
        if isinstance(decoding.spec, dict):
            return [*decoding.spec]
        if isinstance(decoding.spec, Audio):
            marked = [name for name, kind in self.kinds.items() if kind == "Audio"]
            return marked or [*filter(is_named_as_clip, self.columns)]
        return [name for name, kind in self.kinds.items() if kind == "Image"]

    def clip_spec(self, decoding: Decoding | None, name: str) -> Audio | None:
        return decoding.clip_spec(name, name in self.decoded_by(decoding)) if decoding else None

    def sample(self, decoding: Decoding, sample: dict[str, Any]) -> dict[str, Any]:
        """A null stays None, unless ``decoding`` names its column."""
        files = {name: _file(name, sample[name]) for name in self.decoded_by(decoding)}

        def shown(name: str) -> str:
            return _path_of(name, sample[name]) if decoding.clip_spec(name) else name

        made = decoding.sample(files, shown, lambda name: files[name] is not None)
        # A column that is named as a clip's rate would be stays as it is.
        return sample | {name: v for name, v in made.items() if name in files or name not in sample}

    def batch(self, decoding: Decoding, stored: Columns, out: Out) -> Sequence[Any] | None:
        """None if the samples must be decoded singly."""
        media = {name: stored.columns[name] for name in self.decoded_by(decoding)}
        files = [{name: _file(name, row[name]) for name in row} for row in Columns(media)]
        if any(file is None for row in files for file in row.values()):
            return None
        decoded = decoding.batch(files, len(files), out, media.__contains__)
        if not isinstance(decoded, Columns):
            return [row | made for row, made in zip(stored, decoded, strict=True)]
        values_of = {id(column): decoded.values_of for column in decoded.columns.values()}

        def values(column: Column) -> Iterable[Any]:
            return values_of.get(id(column), stored.values_of)(column)

        return Columns(stored.columns | decoded.columns, values)


def lengths_of_clips(spec: Audio, name: str, pieces: Iterable[Iterable[Any]]) -> np.ndarray:
    def header_of(value: Any) -> Header | None:
        if (file := _file(name, value)) is None:
            return None
        return read_header(*reader_of(file, shown := _path_of(name, value)), shown)

    return clip_lengths(spec, itertools.chain.from_iterable(pieces), header_of)


def _path_of(name: str, value: Any) -> str:
    path = value.get("path") if isinstance(value, dict) else None
    return path if path and isinstance(path, str) else name


def _file(name: str, value: Any) -> Any:
    if not isinstance(value, dict) or "bytes" not in value:
        return value
    if value["bytes"] is None and value.get("path") is not None:
        raise DataError(
            f"column {name!r} holds only the path {value['path']!r}, and a file that data names "
            "is never opened. Write the table with the bytes in it, as save_to_disk does, or pass "
            "decode=False and open the file in a transform"
        )
    return value["bytes"]
