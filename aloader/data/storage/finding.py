"""Turning a source into its files."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable
from typing import Any

from aloader.data.storage.files import File, kind
from aloader.data.storage.settings import Storage
from aloader.errors import DataError


def find_files(source: Any, storage: Storage, wanted: Callable[[str], bool]) -> list[File]:
    if isinstance(source, list | tuple):
        return [file for part in source for file in find_files(part, storage, wanted)]
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.isdir(path):
        names = glob.glob(os.path.join(glob.escape(path), "**"), recursive=True)
        names = [name for name in names if os.path.isfile(name) and wanted(kind(name)[0])]
    else:
        names = glob.glob(path, recursive=True) if glob.has_magic(path) else [path]
    if not names:
        raise DataError(f"found no files in '{path}'")
    return [File(name, storage) for name in sorted(names)]
