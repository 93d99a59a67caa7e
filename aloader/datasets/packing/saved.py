"""Keeping a large plan in a file, so that a restart reads no lengths and ranks share one copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from aloader.datasets.packing.plan import PackPlan
from aloader.storage.locks import locked

Words = Callable[[], Iterable[np.ndarray]]


def in_memory(words: Words) -> PackPlan:
    return PackPlan(np.concatenate([*words()]))


def in_file(path: Path, words: Words) -> PackPlan:
    """One of those who ask makes it, while the others wait. A plan needs no file to be right."""
    if (plan := _opened(path)) is None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(str(path.with_suffix(".lock"))):
                if (plan := _opened(path)) is None:
                    _write(path, words)
                    plan = _opened(path)
    return plan or in_memory(words)


def _opened(path: Path) -> PackPlan | None:
    try:
        return PackPlan(np.asarray(np.memmap(path, "<i8", "r")), path)
    except (OSError, ValueError):
        return None


def _write(path: Path, words: Words) -> None:
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            for block in words():
                file.write(block.astype("<i8", copy=False).data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
