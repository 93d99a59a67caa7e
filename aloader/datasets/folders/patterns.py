"""The patterns of ``skip`` and ``include``, which are read as those of a ``.gitignore`` are."""

from __future__ import annotations

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from aloader.storage.entries import Entry, fits
from aloader.storage.listing import Parts


class Patterns:
    """One with no slash fits a name at any depth, and any other a path from the folder's top."""

    def __init__(self, option: str, given: Any) -> None:
        many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        listed = [] if given is None else [*given] if many else [given]
        if not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in listed):
            raise TypeError(f"{option} must be a name, a pattern or a list of them, not {given!r}")
        self.texts: list[str] = [os.fspath(each).replace(os.sep, "/") for each in listed]
        self._exact, self._paths, wild = set[str | Parts](), list[Parts](), []
        for text in self.texts:
            parts = tuple(part for part in text.split("/") if part not in ("", "."))
            is_path = "/" in text.rstrip("/")
            self._exact.add(parts if is_path else text.rstrip("/"))
            if re.search(r"[*?[]", text):
                if is_path:
                    self._paths.append(parts)
                else:
                    wild.append(fnmatch.translate(text.rstrip("/")))
        self._wild = re.compile("|".join(wild) or "(?!)").match
        self._folders: dict[Parts, bool] = {(): False}

    def __bool__(self) -> bool:
        return bool(self.texts)

    def cover(self, parts: Parts) -> bool:
        """Whether one fits this path, or a folder above it."""
        if not (self.texts and parts):
            return False
        if (above := self._folders.get(parts[:-1])) is None:
            above = self._folders[parts[:-1]] = self.cover(parts[:-1])
        return bool(
            above
            or not self._exact.isdisjoint((parts, parts[-1]))
            or self._wild(parts[-1])
            or any(map(functools.partial(fits, parts), self._paths))
        )


def patterns_for(entries: Sequence[Entry], among: Iterable[Entry]) -> list[str]:
    """Few patterns that cover these entries, and no others."""
    chosen = {entry.parts for entry in entries}
    taken = {each for e in among if e.parts not in chosen for each in _covering(e.parts)}
    if len(chosen) == 1:
        return [_escaped(*chosen)]
    free = (
        [p for p in _covering(e.parts) if p not in taken] or [_escaped(e.parts)] for e in entries
    )
    return [*dict.fromkeys(patterns[0] for patterns in free)]


def _covering(parts: Parts) -> Iterator[str]:
    """From the widest pattern to the narrowest."""
    yield from _folders(parts[:-1])
    if suffix := os.path.splitext(parts[-1])[1]:
        yield f"*{glob.escape(suffix)}"
        if parts[2:]:
            yield f"{glob.escape(parts[0])}/**/*{glob.escape(suffix)}"
        yield f"{_escaped(parts[:-1]).rstrip('/')}/*{glob.escape(suffix)}"
    yield _escaped(parts)


@functools.lru_cache(64)
def _folders(parts: Parts) -> Collection[str]:
    return [_escaped(parts[: depth + 1]) for depth in range(len(parts))]


def _escaped(parts: Parts) -> str:
    return "/" * (len(parts) < 2) + glob.escape("/".join(parts))
