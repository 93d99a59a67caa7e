"""The cache folder's layout, and keeping it within its size. Version 2.

    entries/ab/ab…         a finished entry, which nothing changes or touches
    entries/ab/ab….size    its length, checksum and seals. It was last used at this file's time
    drafts/ab….lock        held by whoever makes that entry
    drafts/ab….N.draft     what has been written, of the N bytes that are expected
    usage                  an upper bound on the bytes of all these files

Writers add to ``usage``, and only one that takes it over the limit lists the folder. Files with
other names are never removed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator

from aloader.storage import system
from aloader.storage.locks import locked

TOUCH_INTERVAL = 1.0
"""Seconds between updates of the modification time of an entry that is in use."""
_DEFAULT_SIZE = 100 << 30
_BLOCK = 4096
_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_ENTRY = re.compile(r"([0-9a-f]{40})(\.size)?")
_DRAFT = re.compile(r"([0-9a-f]{40})\.(?:lock|(\d+)\.draft)")


def room_for(size: int) -> int:
    """What an entry and its ``.size`` file take on the disk."""
    return size + -size % _BLOCK + _BLOCK


class CacheFolder:
    def __init__(self, folder: str, size: int | None) -> None:
        self.folder, self.size = folder, size
        self._entries, self._drafts = (os.path.join(folder, n) for n in ("entries", "drafts"))

    def entry(self, key: str) -> str:
        return f"{self._entries}{os.sep}{key[:2]}{os.sep}{key}"

    def lock(self, key: str) -> str:
        return f"{self._drafts}{os.sep}{key}.lock"

    def draft(self, key: str, expected: int) -> str:
        return f"{self._drafts}{os.sep}{key}.{expected}.draft"

    def prepare(self, key: str) -> None:
        subfolder = os.path.dirname(self.entry(key))
        if not (os.path.isdir(subfolder) and os.path.isdir(self._drafts)):
            for folder in (self.folder, self._drafts, self._entries, subfolder):
                os.makedirs(folder, 0o700, exist_ok=True)

    def claim(self, size: int, cutoff: float | None) -> bool:
        """Add ``size`` to the usage, and evict to make room. False if it stays over the limit.

        With a ``cutoff``, entries that have been used since that time stay.
        """
        usage = os.path.join(self.folder, "usage")
        with (
            locked(f"{usage}.lock"),
            open(system.open_file(usage, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file,
        ):
            text = file.read(20)
            counted = int(text) if len(text) == 20 and text.isdigit() else None
            used = size + (counted or 0)
            if counted is None or used > (limit := self._limit(counted)):
                used, limit = self._evict(cutoff)
            file.seek(0)
            file.write(b"%020d" % used)
        return used <= limit

    def remove(self, key: str) -> bool:
        """False if the entry stays: it is pinned, or whoever made it is about to open it."""
        with contextlib.suppress(OSError), locked(self.lock(key), wait=False) as free:
            if free:
                for ending, remove in ("", system.remove_unless_pinned), (".size", os.unlink):
                    with contextlib.suppress(FileNotFoundError):
                        remove(self.entry(key) + ending)
                return True
        return False

    def sweep(self) -> tuple[int, int]:
        """Remove killed processes' drafts. Returns the others' bytes: written, and still due."""
        written = to_come = 0
        for name, file in _files(self._drafts, _DRAFT):
            with contextlib.suppress(OSError), locked(self.lock(name[1]), wait=False) as dead:
                if name[2] and dead:
                    os.unlink(file)
                elif name[2]:
                    size = room_for(file.stat().st_size)
                    written += size
                    to_come += max(room_for(int(name[2])) - size, 0)
        return written, to_come

    def _limit(self, used: int) -> int:
        available = used + shutil.disk_usage(self.folder).free
        if self.size is None:
            return min(_DEFAULT_SIZE, available // 2)
        return min(self.size, available * 9 // 10)

    def _evict(self, cutoff: float | None) -> tuple[int, int]:
        # Drafts first: one that becomes an entry meanwhile is then counted twice, and not missed.
        (used, to_come), entries = self.sweep(), list(self._list())
        used += sum(size for _, size, _ in entries)
        limit = self._limit(used)  # What is still to come is part of the disk's free room.
        used += to_come
        entries.sort()
        # Free an extra tenth, from old entries only, so the next writers needn't list the folder.
        recent = entries[-1][0] - 2 * TOUCH_INTERVAL if entries else 0
        slack = limit // 10 if used > limit else 0
        for time, size, key in entries:
            if used <= limit - (slack if time < recent else 0) or (cutoff and time >= cutoff):
                break
            if self.remove(key):
                used -= size
        return used, limit

    def _list(self) -> Iterator[tuple[float, int, str]]:
        for _, subfolder in _files(self._entries, _SUBFOLDER):
            found: dict[str, tuple[float, int]] = {}
            for name, file in _files(subfolder.path, _ENTRY):
                with contextlib.suppress(FileNotFoundError):
                    stat, (time, size) = file.stat(), found.get(name[1], (0, 0))
                    # An entry's room includes its ``.size`` file, which may be still to come.
                    room = room_for(0 if name[2] else stat.st_size)
                    found[name[1]] = max(time, stat.st_mtime), max(size, room)
            yield from ((time, size, key) for key, (time, size) in found.items())


def _files(folder: str, names: re.Pattern[str]) -> list[tuple[re.Match[str], os.DirEntry[str]]]:
    try:
        with os.scandir(folder) as files:
            return [(name, file) for file in files if (name := names.fullmatch(file.name))]
    except FileNotFoundError:
        return []
