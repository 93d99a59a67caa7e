"""Where parts are kept between runs: ``index`` in the cache folder.

Every file there appears whole, by a rename, and is checked before use. The folder only saves
time: whatever can't be written there stays in memory.

A draft is named after its dataset, and is written under that dataset's lock. So a draft whose lock
is free was left by a killed process, and the next scan of any dataset removes it.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from aloader.datasets import protocol
from aloader.datasets.index.part import Part, Unusable, write_part
from aloader.datasets.index.scanner import Scan, Scanner
from aloader.storage import File, Storage
from aloader.storage.locks import locked

_LEFT_OVER = re.compile(r"([0-9a-f]{32})\.(?:lock|([0-9a-f]{32})\.draft)")


class Unwritable(Exception):
    """The cache can't be written. Not an ``OSError``, which means that the data can't be read."""


def digest(*values: Any) -> str:
    return protocol.digest(values)[:32]


class IndexCache:
    """The parts of one dataset. Each file has one place, so a new part replaces an old one."""

    def __init__(self, files: Sequence[File], scanner: Scanner, storage: Storage) -> None:
        self.folder = Path(storage.cache_dir, "index")
        self._files, self._scanner = files, scanner
        # URLs that differ only in their queries have one name.
        seen: Counter[str] = Counter()
        key, self._keys = scanner.key(), []
        for file in files:
            self._keys.append(digest(key, file.name, seen[file.name]))
            seen[file.name] += 1
        self.key = digest(self._keys)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Lets one of the ranks that start together scan, while the others wait for its parts."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                os.makedirs(self.folder, 0o700, exist_ok=True)
                stack.enter_context(locked(str(self.folder / f"{self.key}.lock")))
                self._sweep()
            yield

    @contextlib.contextmanager
    def replacing(self, path: Path) -> Iterator[Callable[[bytes], None]]:
        """Yields a function that writes a draft, renamed to ``path`` on success. Hold ``lock``."""
        draft = path.with_name(f"{self.key}.{uuid.uuid4().hex}.draft")

        def attempt(action: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return action(*arguments)
            except OSError as error:
                raise Unwritable from error

        attempt(os.makedirs, path.parent, 0o700, True)
        stream = attempt(open, draft, "xb")
        try:
            yield lambda data: attempt(stream.write, data)
            attempt(stream.close)
            attempt(os.replace, draft, path)
        finally:
            with contextlib.suppress(OSError):
                stream.close()
            with contextlib.suppress(OSError):
                draft.unlink()

    def get(self, number: int) -> Part | None:
        try:
            part = Part.check(str(self._path(number)), self._scanner)
        except Unusable:
            return None
        if not self._stamp(number).items() <= part.stamp.items():
            return None
        return None if "origin" in part.stamp and self.is_refuted(part.stamp["origin"]) else part

    def put(self, number: int, scan: Callable[[], Scan], stamp: dict[str, Any]) -> Part:
        stamp = stamp | self._stamp(number)
        with contextlib.suppress(Unwritable):
            with self.replacing(self._path(number)) as write:
                write_part(write, self._scanner, scan(), stamp)
            if part := self.get(number):
                return part
        memory = io.BytesIO()
        write_part(memory.write, self._scanner, scan(), stamp)
        return Part.check(memory.getvalue(), self._scanner)

    def may_borrow(self, number: int, origin: str) -> bool:
        """Whether a saved index is worth trying for a file that has no part, or has changed."""
        if self.is_refuted(origin):
            return False
        try:
            before = Part.check(str(self._path(number)), self._scanner).stamp.get("origin")
        except Unusable:
            return True
        # The file has changed. An index that hasn't changed with it describes the old one.
        return before != origin if before else self._files[number].remote

    def is_refuted(self, origin: str) -> bool:
        return os.path.exists(refutation(self.folder, origin))

    def _sweep(self) -> None:
        for name in filter(None, map(_LEFT_OVER.fullmatch, os.listdir(self.folder))):
            lock = str(self.folder / f"{name[1]}.lock")
            with contextlib.suppress(OSError), locked(lock, wait=False) as dead:
                if name[2] and (dead or name[1] == self.key):
                    os.unlink(self.folder / name[0])

    def _path(self, number: int) -> Path:
        return self.folder / f"{self._keys[number]}.part"

    def _stamp(self, number: int) -> dict[str, Any]:
        return {"size": self._files[number].size, "version": self._files[number].version}


def refutation(folder: Path, origin: str) -> Path:
    """The path of the marker file that is made when a read finds a saved index out of date."""
    return folder / f"{origin}.refuted"
