"""Delta tables, whose folders keep the files of rows that were deleted or replaced.

``deltalake`` reads a copy of the log. So it makes no request of its own, and a table is reached
with the same credentials, wherever it is stored.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from aloader.errors import DataError, require, summary
from aloader.storage import Storage
from aloader.storage.entries import Entry, search
from aloader.storage.find import list_source
from aloader.storage.listing import LocalFolder

_LOG = "_delta_log"
_HARMLESS = frozenset(
    {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"}
)
_HUDI_FILE = re.compile(r"(.+)_\d+-\d+-\d+_\d{14,17}\.parquet")
_INSTEAD = "Export the table as plain Parquet"


def not_current(
    entries: Sequence[Entry], skipped: Sequence[Entry], storage: Storage
) -> tuple[list[Entry], list[Entry]]:
    """The entries that are logs, and those of tables that their logs don't list.

    A file that is named singly is read as it is.
    """
    logs, paths = defaultdict[str, list[Entry]](list), defaultdict[str, list[Entry]](list)
    for entry in entries:
        if not entry.root.is_file:
            table, is_log, _ = (path := _slashed(entry.name)).partition(f"/{_LOG}/")
            if is_log:
                logs[table].append(entry)
            else:
                paths[path].append(entry)
    own = [entry for log in logs.values() for entry in log]
    whole = {_slashed(entry.root.name) for entry in entries if not entry.root.pattern}
    # A glob, or a partition's folder, shows the files of a table and not its log.
    for table in sorted({_table_of(path) for path in paths if path.endswith(".parquet")}):
        is_listed = any(f"{table}/".startswith(f"{top}/") for top in whole)
        if table not in logs and not is_listed and (log := _log_of(table, storage)):
            logs[table] = log
    for table, is_log, _ in (_slashed(e.name).partition(f"/{_LOG}/") for e in skipped):
        if is_log:  # The user has said to read the files as they are.
            logs.pop(table, None)
    old = []
    for table, log in logs.items():
        current = {f"{table}/{path}" for path in _current(table, log)}
        inside = [path for path in paths if path.startswith(f"{table}/")]
        old += [entry for path in inside if path not in current for entry in paths[path]]
        for path in sorted(current.difference(paths, (_slashed(e.name) for e in skipped))):
            if any(path.startswith(f"{top}/") for top in whole):
                raise DataError(
                    f"the log of the Delta table {table!r} lists {path!r}, which is missing"
                )
    return own, old


def refuse_other_tables(entries: Sequence[Entry], unread: Sequence[Entry]) -> None:
    """Iceberg and Hudi keep the files of old rows too, and their logs aren't read."""
    files = [e for e in entries if e.parts[-1].endswith(".parquet") and not e.named]
    tops = {(entry.root, entry.parts[:n]) for entry in files for n in range(len(entry.parts))}
    for entry in (*entries, *unread):
        is_log = entry.parts[-2:-1] == ("metadata",) and entry.parts[-1].endswith(".metadata.json")
        if is_log and (entry.root, (*entry.parts[:-2], "data")) in tops:
            raise DataError(_keeps_old_rows(entry, "an Iceberg"))
    groups = set[tuple[Any, ...]]()
    for entry in files:
        if version := _HUDI_FILE.fullmatch(entry.parts[-1]):
            if (group := (entry.root, *entry.parts[:-1], version[1])) in groups:
                raise DataError(_keeps_old_rows(entry, "a Hudi"))
            groups.add(group)


def _keeps_old_rows(entry: Entry, kind: str) -> str:
    return (
        f"{entry.name!r} belongs to {kind} table, whose files may hold rows that were deleted or "
        f"replaced. {_INSTEAD}, or name the files to read with a list or a glob such as *.parquet"
    )


def _slashed(name: str) -> str:
    return name.replace(os.sep, "/")


def _table_of(path: str) -> str:
    return re.sub(r"(/[^/=]+=[^/]*)*/[^/]*$", "", path, count=1)


def _log_of(table: str, storage: Storage) -> list[Entry]:
    if "://" not in table:
        if not os.path.isdir(log := f"{table}/{_LOG}"):
            return []
        return search(LocalFolder(os.path.normpath(log)), ())[1]
    if table.startswith("http") or ".zip/" in f"{table.lower()}/":
        return []
    try:
        [entries] = list_source(f"{table}/{_LOG}/", storage, folders=True).values()
    except (FileNotFoundError, PermissionError):
        return []
    return entries


def _current(table: str, log: list[Entry]) -> list[str]:
    """The paths of the latest version's files."""
    deltalake = require("deltalake", "deltalake", f"Reading the Delta table {table!r}")
    names = [_slashed(entry.name).partition(f"/{_LOG}/")[2] for entry in log]
    whole = re.compile(r"\d{20}\.checkpoint\.parquet")
    start = max((name[:20] for name in names if whole.fullmatch(name)), default="")
    with tempfile.TemporaryDirectory() as folder:
        for name, entry in zip(names, log, strict=True):
            if name >= start and name != "_last_checkpoint":
                os.makedirs(
                    os.path.dirname(copy := os.path.join(folder, _LOG, name)), exist_ok=True
                )
                with entry.stored().open() as source, open(copy, "wb") as out:
                    shutil.copyfileobj(source, out)
        try:
            opened = deltalake.DeltaTable(folder)
            _check_readable(table, opened)
            paths = [*map(unquote, opened.get_add_actions().column("path").to_pylist())]
        except deltalake.exceptions.DeltaError as error:
            cause = summary(error).replace(folder, table).partition("\n")[0]
            raise DataError(f"can't read the log of the Delta table {table!r}: {cause}") from None
    for path in paths:
        keys = {unquote(part.partition("=")[0]) for part in path.split("/")[:-1]}
        if re.match(r"/|\w+:/", path) or not keys.issuperset(opened.metadata().partition_columns):
            raise DataError(
                f"the Delta table {table!r} keeps {path!r} outside its partitions' folders, "
                f"which isn't supported. {_INSTEAD}"
            )
    return paths


def _check_readable(table: str, opened: Any) -> None:
    """Refuse a table whose files don't hold its rows and columns as they are."""
    features = {*(opened.protocol().reader_features or ())} - _HARMLESS - {"columnMapping"}
    if opened.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if features:
        raise DataError(
            f"the Delta table {table!r} uses {', '.join(sorted(features))}, so its files alone "
            f"don't give its rows. {_INSTEAD}"
        )
