"""The scan of an Arrow file or stream, which reads its schema and its messages' headers."""

from __future__ import annotations

import dataclasses
import itertools
import struct
from typing import Any, ClassVar

from aloader.datasets.formats.arrow import messages
from aloader.datasets.formats.columnar.arrow_values import pyarrow
from aloader.datasets.formats.columnar.reading import Ranges, damage_named
from aloader.datasets.formats.columnar.schema import schema_facts
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.errors import DataError
from aloader.storage import File

_GROUP_BYTES = 16 << 20  # The order for a seed depends on it.


@dataclasses.dataclass(frozen=True)
class ArrowScanner(Scanner):
    """A group is a run of record batches. ``ends`` counts the rows up to the end of each, and
    ``groups`` has five numbers for each: where its bytes start and stop, how many they are when
    decompressed, its first batch and its number of batches. ``shared`` has the first three of those
    for each message that later batches need: a stream's schema, and dictionaries."""

    name: ClassVar = "arrow"
    version: ClassVar = 1
    arrays: ClassVar = {"ends": "<i8", "groups": "<i8", "shared": "<i8"}

    def scan(self, file: File) -> Scan:
        size = file.content_size()
        with damage_named(repr(file.name), "Arrow"):
            try:
                return (yield from _scan(file, size))
            except (ValueError, struct.error) as error:
                cause = "a header is damaged" if isinstance(error, struct.error) else error
                raise DataError(f"{file.name!r} can't be read as Arrow: {cause}") from None


def _scan(file: File, size: int) -> Scan:
    is_stream = file.read(0, min(size, 6)) != messages.FILE_MAGIC
    found = (messages.in_stream if is_stream else messages.in_file)(file.read, size)
    first = [*itertools.islice(found, 1)]  # So that a file of another kind is named as such.
    schema = open_reader(file.read, size, is_stream).schema
    facts, rows, batches = schema_facts(schema), 0, 0
    numbers, group = facts["numbers"], list[messages.Message]()
    nodes = [0, *itertools.accumulate(_nodes(field.type) for field in schema)]
    flat = {n: at for n, at in zip(schema.names, nodes, strict=False) if n in numbers}
    flat = {name: at for name, at in flat.items() if not numbers[name].depth}

    def piece() -> Piece:
        start, stop = min(each.start for each in group), max(each.stop for each in group)
        described = [start, stop, min(held, 1 << 48), batches - len(group), len(group)]
        group.clear()
        return Piece(stop, {"ends": [rows], "groups": described})

    held = 0
    for message in itertools.chain(first, found):
        if message.kind != messages.BATCH:
            held += message.size if group else 0
            yield Piece(message.stop, {"shared": [message.start, message.stop, message.size]})
            continue
        if len(message.nulls) != nodes[-1]:
            raise ValueError(f"the batch at offset {message.start} doesn't fit the schema")
        if group and held + message.size > _GROUP_BYTES:
            yield piece()
            held = 0
        group.append(message)
        rows, batches, held = rows + message.rows, batches + 1, held + message.size
        for name, at in flat.items():
            if message.nulls[at]:
                numbers[name] = numbers[name]._replace(has_nulls=True)
    if group:
        yield piece()
    return Summary(rows, size, facts | {"stream": is_stream})


def open_reader(read: messages.Read, size: int, is_stream: bool, only: Any = None) -> Any:
    """pyarrow's reader of the columns with those numbers, kept off pyarrow's threads."""
    ipc = pyarrow("pyarrow.ipc")
    options = ipc.IpcReadOptions(use_threads=False, included_fields=only)
    return (ipc.open_stream if is_stream else ipc.open_file)(Ranges(read, size), options=options)


def _nodes(kind: Any) -> int:
    """How many of a batch's counts of nulls are for a column of that type."""
    kind = getattr(kind, "storage_type", kind)
    return 1 + sum(_nodes(kind.field(number).type) for number in range(kind.num_fields))
