"""Folders that Hugging Face's ``save_to_disk`` wrote, or that it keeps in its cache.

Beside the rows, they can hold the results of ``map`` and ``shuffle``, and the shards of an earlier
save. Those are other copies of the same rows.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Sequence

from aloader.errors import DataError
from aloader.storage import File

_SHARD = re.compile(r"data-[0-9]+-of-[0-9]+\.arrow|dataset\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow")


def current_files(files: Sequence[File]) -> list[File]:
    """The files, without such copies. Copies that are given with nothing else are kept."""
    kept = []
    for _, together in itertools.groupby(files, lambda file: os.path.dirname(file.name)):
        folder = [*together]
        folder = [file for file in folder if not _CACHED.fullmatch(_name(file))] or folder
        if listed := _listed(folder):
            is_stale = {
                name: _SHARD.fullmatch(name) and name not in listed for name in map(_name, folder)
            }
            folder = [file for file in folder if not is_stale[_name(file)]] or folder
        kept += folder
    return kept


def _listed(folder: list[File]) -> set[str]:
    """The shards that the folder's ``state.json`` names, which must all be there."""
    names = {*map(_name, folder)}
    if not any(map(_SHARD.fullmatch, names)) or not (state := folder[0].sibling("state.json")):
        return set()
    try:
        fields = json.loads(state.read(0, state.size))
        listed = {os.path.basename(each["filename"]) for each in fields["_data_files"]}
    except (LookupError, TypeError, ValueError, RecursionError):
        raise DataError(f"{state.name!r} is damaged, so the dataset's files aren't known") from None
    if fields.get("_indices_data_files"):
        raise DataError(
            f"{state.name!r} selects rows by a file of indices, as early versions of datasets "
            "did. Load it with datasets, and save it again"
        )
    for name in sorted(listed - names):
        if state.sibling(name) is None:
            raise DataError(f"{state.name!r} lists {name!r}, which is missing. Copy it again")
    return listed


def _name(file: File) -> str:
    return os.path.basename(file.name)
