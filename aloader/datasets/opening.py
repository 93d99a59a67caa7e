"""Choosing a dataset by the types of the files. Nothing that may be data is passed over."""

from __future__ import annotations

import importlib
import inspect
import os
import re
from collections import defaultdict
from typing import Any, NamedTuple

from aloader.datasets.formats.base import FileOptions, Found, Source, storage_for
from aloader.datasets.index.saved import SUFFIX
from aloader.errors import DataError
from aloader.media import images
from aloader.storage import File, find_files


class _Format(NamedTuple):
    module: str
    name: str

    def load(self) -> Any:
        module = importlib.import_module(f"aloader.datasets.formats.{self.module}")
        return getattr(module, self.name)


_FORMATS = {
    "tar": _Format("tar.dataset", "TarShards"),
    "jsonl": _Format("jsonl.dataset", "JsonLines"),
    "csv": _Format("csv.dataset", "Csv"),
    "parquet": _Format("parquet.dataset", "Parquet"),
    "arrow": _Format("arrow.dataset", "Arrow"),
    "text": _Format("text.dataset", "TextLines"),
    "arrays": _Format("arrays.dataset", "Arrays"),
    "tokens": _Format("arrays.tokens", "Tokens"),
    "images": _Format("images.dataset", "ImageFolder"),
}
_NEVER_DATA = frozenset(
    {SUFFIX, ".crc", ".idx", ".index", ".lock", ".log", ".md5", ".sha1", ".sha256"}
    | {".cff", ".html", ".ipynb", ".md", ".pdf", ".py", ".rst", ".sh", ".txt"}
    | {".db", ".ini", ".toml", ".yaml", ".yml"}
)
# Names of metadata files, of any type. They count as data only if there is nothing else.
_DESCRIBES = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\..*)?"
    r"|_(success|metadata|common_metadata|committed_.*|started_.*)"
    r"|(.*[-_.])?(meta|metadata|index|infos?|stats|sizes|manifest|config|state|dataset_dict)\..*"
)
_BESIDE_IMAGES = re.compile(r"(.*[-_.])?(labels?|classes|annotations?|captions?)\..*")


def open_dataset(source: Source, *, format: str | None = None, **options: Any) -> Any:
    """The indexed dataset for the files of ``source``, chosen by their extensions.

    Args:
        source: A path, folder, glob, brace range or URL, or a list of them.
        format: "tar", "jsonl", "csv", "parquet", "arrays", "tokens" or "images", to read the
            files as that, and to take only that format's files from a folder.
        **options: For the format's class.
    """
    if format is not None:
        if not isinstance(format, str) or format not in _FORMATS:
            raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
        return _open(format, source, options)

    storage, in_folders = storage_for(options), set[str]()
    single = isinstance(source, str | os.PathLike)

    def wanted(suffix: str) -> bool:
        in_folders.add(suffix)
        # Images are left to ImageFolder, which doesn't need a File for each of a million.
        return suffix not in _NEVER_DATA and suffix not in images.EXTENSIONS

    try:
        files = find_files(source, storage, wanted)
    except DataError:
        if not (single and in_folders) or any(map(wanted, [*in_folders])):
            raise
        if not in_folders & images.EXTENSIONS:
            raise DataError(_why_not({suffix: [] for suffix in in_folders}, known=False)) from None
        files = []
    groups = defaultdict[str, list[File]](list)
    formats = {suffix: _format_of(suffix, options) for suffix in {file.suffix for file in files}}
    for file in files:
        groups[formats[file.suffix]].append(file)
    if in_folders & images.EXTENSIONS:
        groups.setdefault("images", [])
    data = _without_companions(groups) if single or in_folders else groups
    if len(data) != 1 or not data.keys() <= _FORMATS.keys():
        raise DataError(_why_not(data, known=bool(data.keys() & _FORMATS.keys())))
    [(chosen, files)] = data.items()
    if chosen != "images":
        return _open(chosen, Found(files, storage), options)
    if files or not single:
        raise DataError("images are read by folder: give the one folder that holds them all")
    return _open(chosen, source, options)


def _without_companions(groups: dict[str, list[File]]) -> dict[str, list[File]]:
    """Drop each type whose files are all companions. A type is never dropped in part."""
    shards = {_stem(file) for file in groups.get("tar", ())}

    def is_companion(file: File) -> bool:
        name = os.path.basename(file.name).lower()
        return bool(
            file.suffix in _NEVER_DATA
            or _DESCRIBES.fullmatch(name)
            or ("images" in groups and _BESIDE_IMAGES.fullmatch(name))
            # Such as the table of URLs and captions that comes with each shard.
            or (file.suffix != ".tar" and _stem(file) in shards)
        )

    data = {
        name: files
        for name, files in groups.items()
        if name == "images" or not all(map(is_companion, files))
    }
    if "images" in data:  # ImageFolder itself warns about files of unknown types.
        return {name: files for name, files in data.items() if name in _FORMATS}
    return data or {name: groups[name] for name in groups if name in _FORMATS} or groups


def _format_of(suffix: str, options: dict[str, Any]) -> str:
    if suffix in images.EXTENSIONS:
        return "images"
    if suffix == ".npy" and "length" in options:
        return "tokens"
    tables = (name for name in _FORMATS if name != "images")
    return next((name for name in tables if suffix in _FORMATS[name].load()._suffixes), suffix)


def _stem(file: File) -> str:
    stem = os.path.splitext(file.name.lower())[0]
    return stem.removesuffix(file.suffix) if file.compression else stem


def _why_not(groups: dict[str, list[File]], known: bool) -> str:
    found = "; ".join(
        f"{name or 'no extension'} ({len(files):,}, such as {files[0].name!r})" if files else name
        for name, files in sorted(groups.items())
    )
    choices = f"format= (one of {', '.join(_FORMATS)})"
    if known:
        return f"found files of several types: {found}. Choose with a glob, or with {choices}"
    return (
        f"found no files of a known type, only {found}. "
        f"If they are misnamed, name them with a glob and pass {choices}"
    )


def _open(format: str, source: Source | Found, options: dict[str, Any]) -> Any:
    kind = _FORMATS[format].load()
    known: list[str] = []
    for parameter in list(inspect.signature(kind).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            known += FileOptions.__annotations__
            continue
        known.append(parameter.name)
        if parameter.default is parameter.empty and parameter.name not in options:
            raise TypeError(f"the format {format!r} needs the option {parameter.name}=")
    for name in options:
        if name not in known:
            raise TypeError(
                f"the format {format!r} ({kind.__name__}) has no option {name!r}. "
                f"It has {', '.join(known)}"
            )
    return kind(source, **options)
