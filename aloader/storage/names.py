"""What names say: a file's kind, whether it is hidden, its place in the order, and brace ranges."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import unicodedata

# Left by archivers and file systems.
_HIDDEN = frozenset(
    {
        "$RECYCLE.BIN",
        "@eaDir",
        "System Volume Information",
        "__MACOSX",
        "__pycache__",
        "lost+found",
    }
)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_TARS = {".tgz": "gzip", ".tzst": "zstd"}
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_MOST_EXPANDED = 1_000_000


def kind(name: str) -> tuple[str, str | None]:
    """The suffix of a file's content, and its compression."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in _TARS:
        return ".tar", _TARS[suffix]
    if suffix in _COMPRESSIONS:
        return os.path.splitext(stem)[1], _COMPRESSIONS[suffix]
    return suffix, None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _HIDDEN


def sort_key(name: str) -> str:
    """Order names by code point, whatever the locale and however accents are stored."""
    if name.isascii():
        return name
    with contextlib.suppress(UnicodeEncodeError):  # An object's key is Unicode in any locale.
        name = os.fsencode(name).decode(errors="surrogateescape")
    # The second part breaks a tie between two spellings of one name.
    return f"{unicodedata.normalize('NFC', name)}\0{name}"


def expand_braces(text: str) -> list[str]:
    """As a shell does ``{08..11}`` and ``{a,b}``. Any other braces are part of the name."""
    parts = _BRACES.split(text)
    if len(parts) == 1:
        return parts
    if any(left.count("{") > left.count("}") for left in itertools.accumulate(parts[:-1:2])):
        raise ValueError("braces can't be nested. Give a list of sources instead")
    choices = [_choices(part) if n % 2 else [part] for n, part in enumerate(parts)]
    _check_count(math.prod(map(len, choices)))
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    first, last = map(int, ends)
    _check_count(abs(last - first) + 1)
    width = max(map(len, ends)) if any(len(end) > 1 and end[0] == "0" for end in ends) else 0
    step = 1 if first <= last else -1
    return [str(number).zfill(width) for number in range(first, last + step, step)]


def _check_count(count: int) -> None:
    if count > _MOST_EXPANDED:
        raise ValueError(f"the braces give {count:,} names, and the limit is {_MOST_EXPANDED:,}")
