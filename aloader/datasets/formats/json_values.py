"""Parsing one JSON value, with a limit on its nesting.

The limit is checked before parsing, so no depth can exhaust the stack here, in collation or in
pickling. Every refusal is a ``ValueError``, to which the caller adds the file and the place.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from aloader.datasets.formats.limits import MAX_NESTING

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def parse_json(data: bytes) -> Any:
    """What ``json.loads`` gives: the text may be UTF-8, 16 or 32, with a byte-order mark or not."""
    text = data.decode(json.detect_encoding(data))
    check_nesting(text)
    return json.loads(text)


def parse_quickly(data: bytes) -> Any:
    """What ``json.loads`` gives for UTF-8 whose nesting has been checked."""
    if (decode := _msgspec()) is not None:
        with contextlib.suppress(ValueError):  # msgspec refuses NaN, 1e999 and lone surrogates.
            return decode(data)
    return json.loads(data.decode())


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
