"""Parsing JSON values, with a limit on its nesting.

The limit is checked before parsing, so no depth can exhaust the stack here, in collation or in
pickling. Every refusal is a ``ValueError``, to which the caller adds the file and the place.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np

from aloader.datasets.formats.limits import MAX_NESTING

SPACE = " \t\r\n\ufeff"  # Files that were joined end to end have byte-order marks inside.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

parse_at = json.JSONDecoder().raw_decode
"""The value that starts at a place in some text, and where it ends."""


def parse_json(data: bytes) -> Any:
    """What ``json.loads`` gives: the text may be UTF-8, 16 or 32, with a byte-order mark or not."""
    text = data.decode(json.detect_encoding(data))
    check_nesting(text)
    return json.loads(text)


def parse_quickly(data: bytes) -> Any:
    """What ``json.loads`` gives for UTF-8 whose nesting has been checked."""
    if (decode := _msgspec()) is not None:
        # msgspec refuses NaN, 1e999 and lone surrogates, and before 0.21 not with a ValueError.
        with contextlib.suppress(Exception):
            return decode(data)
    return json.loads(data.decode())


def parse_lines(lines: list[bytes]) -> list[dict[str, Any]]:
    """The object on each line of UTF-8. Any fault, even a byte-order mark, refuses them all."""
    ends = np.fromiter(map(len, lines), np.int64, len(lines)).cumsum()
    # Setting that bit turns "[" into "{".
    opening = np.flatnonzero((np.frombuffer(b"".join(lines), np.uint8) | 0x20) == ord("{"))
    for place in np.flatnonzero(np.diff(opening.searchsorted(ends), prepend=0) > MAX_NESTING):
        check_nesting(lines[place].decode())
    try:
        records = [*map(_msgspec() or parse_quickly, lines)]
    except Exception:
        records = [*map(parse_quickly, lines)]
    if not {*map(type, records)} <= {dict}:
        raise ValueError("a line doesn't hold one object")
    return records


def invalid(error: json.JSONDecodeError, place: str) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"invalid JSON ({error.msg.removesuffix(' at')} at {place}, near {near!r})"


def parse_rows(rows: list[bytes]) -> list[dict[str, Any]]:
    """Objects in UTF-8, whose nesting has been checked. Each may start with byte-order marks."""
    try:
        records = parse_quickly(_as_list(rows))  # One parse costs less than many.
    except ValueError:
        records = [json.loads(row.decode().strip(SPACE)) for row in rows]
    if len(records) != len(rows) or {*map(type, records)} != {dict}:
        raise ValueError("a line doesn't hold one object")
    return records  # type: ignore[no-any-return]


def parse_columns(rows: list[bytes], names: tuple[str, ...]) -> list[list[Any]]:
    """Each name's value in every one of those objects, or None where it lacks that key."""
    if (decode := _fields_decoder(names)) is not None:
        with contextlib.suppress(Exception):
            if len(found := decode(_as_list(rows))) == len(rows):
                return [[*map(attrgetter(f"f{n}"), found)] for n in range(len(names))]
    records = parse_rows(rows)
    return [[record.get(name) for record in records] for name in names]


def _as_list(rows: list[bytes]) -> bytes:
    return b"[%b]" % b",".join(rows)


@functools.lru_cache(64)
def _fields_decoder(names: tuple[str, ...]) -> Callable[[bytes], Any] | None:
    """It makes no dicts, and no values for the other keys."""
    if _msgspec() is None:
        return None
    import msgspec

    keys = {f"f{n}": name for n, name in enumerate(names)}
    try:
        row = msgspec.defstruct("Row", [(key, Any, None) for key in keys], rename=keys, gc=False)
    except ValueError:  # A name has a quote, a backslash or a control character.
        return None
    return msgspec.json.Decoder(list[row]).decode  # type: ignore[valid-type]


@functools.cache
def _msgspec() -> Callable[[bytes], Any] | None:
    try:
        import msgspec
    except ImportError:
        return None
    return msgspec.json.Decoder().decode


def check_nesting(text: str) -> None:
    if len(text) <= MAX_NESTING or text.count("[") + text.count("{") <= MAX_NESTING:
        return
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = unescaped.translate(None, _NOT_STRUCTURE).split(b'"')[::2]
    brackets = np.frombuffer(b"".join(outside_strings), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opens, 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise ValueError(f"lists and objects are nested more than {MAX_NESTING} deep")
