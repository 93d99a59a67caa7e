"""The *features* that Hugging Face writes into a schema: which columns are media or labels."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from aloader.errors import DataError

Stated: TypeAlias = Sequence[tuple[str, Mapping[str, Any]]]
"""Each file's name, with its ``stated_features``."""

# Each is stored as a struct of ``bytes`` and ``path``.
_MEDIA = ("Image", "Audio")
_LISTS = ("List", "LargeList", "Sequence")


def stated_features(metadata: Mapping[bytes, bytes]) -> dict[str, Any]:
    """For a column of media its kind, and for a column of labels its list of classes."""
    try:
        features = dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}
    return {name: found for name, each in features.items() if (found := _stated(each))}


def _stated(feature: Any, is_listed: bool = False) -> Any:
    if isinstance(feature, list) and len(feature) == 1:
        return _stated(feature[0], True)
    kind = feature.get("_type") if isinstance(feature, dict) else None
    if kind in _LISTS:
        return _stated(feature.get("feature"), True)
    if kind == "ClassLabel" and isinstance(feature.get("names"), list):
        return [*map(str, feature["names"])]
    return kind if kind in _MEDIA and not is_listed else None


def media_kinds(files: Stated, columns: Collection[str]) -> dict[str, str]:
    return {name: kind for name, kind in _agreed(files, columns) if isinstance(kind, str)}


def class_names(files: Stated, columns: Collection[str]) -> dict[str, list[str]]:
    return {name: names for name, names in _agreed(files, columns) if isinstance(names, list)}


def main_classes(by_column: Mapping[str, list[str]]) -> list[str] | None:
    """Those of the only column of labels, or of the one that is named as such."""
    if len(by_column) == 1:
        return next(iter(by_column.values()))
    return by_column.get("label") or by_column.get("labels")


def _agreed(files: Stated, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """A file that says nothing of a column agrees with any other."""
    for name in columns:
        stated = [(file, features[name]) for file, features in files if name in features]
        for file, feature in stated:
            if feature != stated[0][1]:
                raise DataError(
                    f"column {name!r} is {_shown(stated[0][1])} in {stated[0][0]!r}, but "
                    f"{_shown(feature)} in {file!r}, so one value would mean two things. "
                    "Leave it out with columns=, or open the files separately."
                )
        if stated:
            yield name, stated[0][1]


def _shown(feature: Any) -> str:
    if isinstance(feature, str):
        return feature
    return f"one of {len(feature):,} classes ({', '.join(feature)[:100]})"
