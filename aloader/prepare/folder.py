"""The folder of one prepared dataset. Version 1.

    NAME.values     the blocks, each from the start of a page, and then their table
    NAME.sums       a checksum for each page of those
    NAME.journal    a line for each finished block, with its place and checksum
    prepared.json   the manifest, which is written last
    lock            held by whoever is writing
    damaged         left by a reader that met damage

``NAME`` stands for the function and the way that the work is cut, so blocks of two functions never
mix. The table has a row of ``int64`` for each block that has samples: the samples up to its end,
the number of its keys, and for each field the number of its kind, where its values and offsets
start, and its rows' length.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as hash_of

from aloader.errors import DataError
from aloader.prepare.encoding import Encoded
from aloader.prepare.pages import DAMAGED, PageWriter

FORMAT_VERSION = 1
_MANIFEST = "prepared.json"
_SUFFIXES = (".values", ".sums", ".journal")


class Origin(NamedTuple):
    """What made the data, for a later call to compare with."""

    source: str
    probes: list[list[int]]
    """Small batches of the source's indices."""
    results: list[int]
    """A checksum of what each of those gave."""


class Manifest(NamedTuple):
    origin: Origin
    name: str
    size: int
    samples: int
    content: int
    """A checksum of all blocks."""
    keys: list[list[str | None]]
    kinds: list[Any]
    table: list[int]
    """Its start, rows, columns and checksum."""
    order: int | None
    """Where the place of each sample is listed, if they aren't stored in their order."""


def read_manifest(folder: Path) -> Manifest | None:
    """None if the work is unfinished, or the manifest damaged."""
    try:
        stored = _unsealed((folder / _MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    if stored is None:
        return None
    if stored.pop("version") != FORMAT_VERSION:
        raise DataError(
            f"{str(folder)!r} was prepared by a newer aloader. Upgrade, or use another key."
        )
    return Manifest(**stored | {"origin": Origin(*stored["origin"])})


class Draft:
    """The work so far. Only the holder of the folder's lock may have one."""

    def __init__(self, stem: Path, blocks: int, files: contextlib.ExitStack) -> None:
        self._stem, self._pages = stem, PageWriter(stem, files)
        self._journal = files.enter_context(stem.with_suffix(".journal").open("a+b"))
        self._lines = np.full(blocks, -1, np.int64)
        """Where each finished block's line starts."""
        self._journal.seek(start := 0)
        for line in self._journal:
            entry = _unsealed(line)
            if entry and self._pages.holds(entry["start"], entry["size"], entry["checksum"]):
                self._lines[entry["number"]] = start
            start += len(line)
        self._journal.write(b"\n")  # The last line may have been cut.

    def missing(self) -> np.ndarray:
        return np.flatnonzero(self._lines < 0)

    def add(self, number: int, block: Encoded) -> None:
        entry = {"number": number, "start": self._pages.append(block.data), "size": len(block.data)}
        entry |= block._asdict() | {"checksum": hash_of(block.data.data)}
        del entry["data"], entry["weight"]
        self._lines[number] = self._journal.tell()
        self._journal.write(_sealed(entry))
        self._journal.flush()

    def finish(self, origin: Origin) -> Manifest:
        keys: dict[Any, int] = {}
        kinds: dict[str, int] = {}
        widths = [len(entry["fields"]) for entry in self._entries()]
        table = np.zeros((len(widths), 2 + 4 * max(widths, default=0)), "<i8")
        samples, content, origins = 0, 0, []
        for row, entry in zip(table, self._entries(), strict=True):
            samples, base, fields = samples + entry["rows"], entry["start"], entry["fields"]
            content = hash_of(json.dumps([entry["checksum"], fields]).encode(), content)
            cells = [samples, keys.setdefault(tuple(field[0] for field in fields), len(keys))]
            for _, kind, start, offsets, length in fields:
                number = kinds.setdefault(json.dumps(kind), len(kinds))
                cells += [number, base + start, base + offsets, length]
            row[: len(cells)] = cells
            if entry["origins"] is not None:
                origins.append(self._pages.read(base + entry["origins"], 8 * entry["rows"]))
        order = None
        if origins:
            places = np.frombuffer(b"".join(origins), "<i8").argsort(kind="stable")
            order = self._pages.append(places.astype("<i8").view(np.uint8))
        # One more byte, since an empty file can't be mapped.
        start = self._pages.append(np.frombuffer(table.tobytes() + b"\0", np.uint8))
        manifest = Manifest(
            *(origin, self._stem.name, self._pages.size, samples, content),
            *([*map(list, keys)], [*map(json.loads, kinds)]),
            *([start, *table.shape, hash_of(table.tobytes())], order),
        )
        self._publish(manifest)
        return manifest

    def _entries(self) -> Iterator[dict[str, Any]]:
        for start in self._lines:
            self._journal.seek(int(start))
            entry = json.loads(self._journal.readline())[1]
            if entry["rows"]:
                yield entry

    def _publish(self, manifest: Manifest) -> None:
        folder, draft = self._stem.parent, self._stem.with_name("prepared.draft")
        self._pages.sync()
        draft.write_bytes(_sealed({"version": FORMAT_VERSION, **manifest._asdict()}))
        os.replace(draft, folder / _MANIFEST)
        for path in folder.iterdir():
            if path.name == DAMAGED or (path.suffix in _SUFFIXES and path.stem != manifest.name):
                with contextlib.suppress(OSError):
                    path.unlink()


def _sealed(value: Any) -> bytes:
    text = json.dumps(value).encode()
    return b'["%016x", %s]\n' % (hash_of(text), text)


def _unsealed(line: bytes) -> Any:
    text = line[21:-2]
    return json.loads(text) if line[2:18] == b"%016x" % hash_of(text) else None
