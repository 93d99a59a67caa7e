"""A table's columns of media files, and decoding them.

Such a column holds a file's bytes, alone or beside its ``path``. Whatever its kind, a decoder gets
only the bytes. The other columns of a batch stay as they were read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from aloader.datasets.columns import Column, Columns
from aloader.datasets.formats.columns import check_known
from aloader.datasets.protocol import Out
from aloader.errors import DataError
from aloader.media.decoding import Decoding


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
            raise error(
                "no column is marked as holding images. Name the one that has their files' bytes, "
                "as in decode={'image': aloader.Image(224)}"
            )
        return None

    def decoded_by(self, decoding: Decoding | None) -> list[str]:
        if decoding is None:
            return []
        if isinstance(decoding.spec, dict):
            return [*decoding.spec]
        return [name for name, kind in self.kinds.items() if kind == "Image"]

    def sample(self, decoding: Decoding, sample: dict[str, Any]) -> dict[str, Any]:
        """A null stays None, unless ``decoding`` names its column."""
        files = {name: _file(name, sample[name]) for name in self.decoded_by(decoding)}
        return sample | decoding.sample(files, str, lambda name: files[name] is not None)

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
