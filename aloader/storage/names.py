"""File names: their suffixes, which are hidden, how they sort, and brace expansion."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import unicodedata
from collections.abc import Iterable

import bracex

SAVED_INDEX = ".aloader"
"""How the name of an index ends that lies beside its data."""
# Left by archivers, file managers and file systems. Windows keeps no one case for its own.
_LITTER = frozenset(
    {"$recycle.bin", "system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini"}
    | {"__macosx", "icon\r", "@eadir", "#recycle", "__pycache__", "lost+found"}
)
_LITTER_ENDS = (":Zone.Identifier", "\uf03aZone.Identifier")  # Windows's mark on a download.
_COMPRESSIONS = {
    **{".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"},
    **{".bz2": "bzip2", ".bzip2": "bzip2", ".xz": "xz"},
}
_TARS = {".tgz": "gzip", ".tzst": "zstd", ".tbz": "bzip2", ".tbz2": "bzip2", ".txz": "xz"}
_MAX_EXPANDED = 1_000_000


def kind(name: str) -> tuple[str, str | None]:
    """The suffix of a file's content, and its compression."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in _TARS:
        return ".tar", _TARS[suffix]
    if suffix in _COMPRESSIONS:
        return os.path.splitext(stem)[1], _COMPRESSIONS[suffix]
    return suffix, None


def is_hidden(name: str) -> bool:
    """Whether one file's or folder's name is hidden, or is of the litter that systems leave."""
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.endswith(_LITTER_ENDS)


def may_be_hidden(names: Iterable[str]) -> bool:
    """False if none is. It is several times quicker than asking of each."""
    text = f"/{'/'.join(names)}/"
    marks = "/.", "/~$", *_LITTER_ENDS
    return any(mark in text for mark in marks) or not _LITTER.isdisjoint(text.lower().split("/"))


def is_litter(path: str) -> bool:
    """Whether a path in an archive, with slashes, is hidden or lies in a folder that is."""
    folder, _, name = path.rpartition("/")
    return is_hidden(name) or _is_hidden_folder(folder)


@functools.lru_cache(256)
def _is_hidden_folder(path: str) -> bool:
    return any(is_hidden(name) for name in path.split("/") if name not in (".", ".."))


def sort_key(name: str) -> str:
    """Order names by code point, whatever the locale and however accents are stored."""
    if name.isascii():
        return name
    with contextlib.suppress(UnicodeEncodeError):  # An object's key is Unicode in any locale.
        name = os.fsencode(name).decode(errors="surrogateescape")
    # The second part breaks a tie between two spellings of one name.
    return f"{unicodedata.normalize('NFC', name)}\0{name}"


def expand_braces(text: str) -> list[str]:
    """Expand ``{08..11}`` and ``{a,b}`` as Bash does, but with no meaning for a backslash or $."""
    try:
        return bracex.expand(re.sub(r"[\\$]", r"\\\g<0>", text), limit=_MAX_EXPANDED)
    except bracex.ExpansionLimitException:
        what = f"the braces give too many names: the limit is {_MAX_EXPANDED:,}"
        raise ValueError(what) from None
