"""Tables that Spark, Hive or pyarrow wrote as folders, such as ``sales/year=2024/part-0.parquet``.

Such a folder's column is in none of the files. The rule looks only at the files' paths, so the
same files give the same columns whether a folder, a glob or a list named them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from aloader.errors import DataError
from aloader.storage import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOG = "_delta_log"
_NOT_ROWS = frozenset({"_temporary", _LOG})


def table_files(files: Sequence[File]) -> list[File]:
    """The files, without those that belong to unfinished jobs or to logs."""
    kept = [file for file in files if _NOT_ROWS.isdisjoint(_folders(file))]
    if not kept:
        raise DataError(f"{files[0].name!r} belongs to an unfinished job or a log, not to a table")
    return kept


def partition_values(files: Sequence[File]) -> list[dict[str, Any]]:
    """For each file, the ``key=value`` folders directly above it, and any that files differ in."""
    paths = [_folders(file) for file in files]
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071 - lists are compared by item
    found: list[dict[str, Any]] = []
    for folders in paths:
        below = folders[min(shared, _depth_of_table(folders)) :]
        pairs = [folder.split("=", 1) for folder in below if "=" in folder[1:]]
        found.append({unquote(k): None if v == _NULL else unquote(v) for k, v in pairs})
    for key in {key for values in found for key in values}:
        holders = [values for values in found if values.get(key) is not None]
        if all(re.fullmatch("-?[0-9]{1,18}", values[key]) for values in holders):
            for values in holders:
                values[key] = int(values[key])
    return found


def _folders(file: File) -> list[str]:
    return file.name.replace(os.sep, "/").split("/")[:-1]


def _depth_of_table(folders: list[str]) -> int:
    return max((n for n, folder in enumerate(folders, 1) if "=" not in folder[1:]), default=0)
