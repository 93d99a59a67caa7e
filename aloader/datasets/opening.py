"""Choosing a dataset by the types of the files. Nothing that may be data is passed over."""

from __future__ import annotations

import importlib
import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from aloader.datasets.folders import companions
from aloader.datasets.folders.survey import COMPANION, Survey, some
from aloader.datasets.formats.base import FileOptions, Found, Source
from aloader.datasets.formats.folder import label_tables
from aloader.datasets.formats.folder.class_folders import ClassFolders
from aloader.datasets.formats.folder.contents import samples_among
from aloader.datasets.formats.folder.dataset import FolderOptions, SampleFolder
from aloader.datasets.formats.megatron import finding
from aloader.errors import DataError
from aloader.media import images
from aloader.media.audio import containers
from aloader.storage.entries import Entry
from aloader.storage.listing import FILES, EntryKind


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
    "megatron": _Format("megatron.dataset", "Megatron"),
    "images": _Format("images.dataset", "ImageFolder"),
    "audio": _Format("audio.dataset", "AudioFolder"),
    "documents": _Format("folder.texts", "TextFolder"),
}
_MEDIA = {"images": images.EXTENSIONS, "audio": containers.EXTENSIONS}
_FOLDERS = (*_MEDIA, "documents")
_CHOICES = f"format= (one of {', '.join(_FORMATS)})"
_DOCUMENT_BYTES = 256 << 10  # A larger text may as well be a corpus with a sample on each line.
_PROBES = 16
_TABLES_OF_TEXTS = {
    name + s for name in ("metadata", "labels") for s in label_tables.SUFFIXES - {".json"}
}


def open_dataset(source: Source, *, format: str | None = None, **options: Any) -> Any:
    """The indexed dataset for the files of ``source``, chosen by their extensions.

    Args:
        source: A path, folder, zip archive, glob, brace range or URL, or a list of them.
        format: "tar", "jsonl", "csv", "parquet", "arrow", "text", "arrays", "tokens", "megatron",
            "images", "audio" or "documents", to read the files as that, and to take only that
            format's from a folder.
        **options: The arguments of the format's class, and the shared options below, which the
            classes take too. One that the class lacks is a ``TypeError``. ``ImageFolder``,
            ``AudioFolder`` and ``TextFolder`` have a file for each sample, and the other formats
            are read from shards.

    Keyword Args:
        split: The split to read, a list of splits, or "all".
        skip: Files and folders to leave out: a name, a pattern or a list of them.
        include: Files to read as the format whatever their extensions, given in the same way.
        cache_dir: The cache's folder. By default ``ALOADER_CACHE``, or the user's cache folder.
        cache_size: The cache's limit in bytes. By default 100 GiB, or half of the disk's room.
        storage_options: For URLs: credentials, the endpoint and retries.
        subset: For shards: one of the ``configs`` of a Hugging Face dataset card.
        allow_empty: For shards: leave out those of no bytes, which otherwise count as failed
            downloads.
        window: For shards: how many blocks a shuffle mixes at once. A block is a shard, a row
            group, or about 32 MiB of a large file. By default, plain local files are shuffled as a
            whole.
        progress: For shards: whether to show a bar while scanning. By default one appears after a
            second, on a terminal, if tqdm is installed. True shows it at once and anywhere.
        classes: For a file per sample: the names of the classes, in the labels' order.
        labels: For a file per sample: the path of a table or list of labels, or a dataset of dicts.
            False reads no table and gives no labels.
        file_column: That table's column of file names.
        label_column: That table's column of labels.
    """
    return open_surveyed(source, format=format, **options)[0]


def open_surveyed(source: Source, *, format: Any = None, **options: Any) -> tuple[Any, Survey]:
    """The dataset, and what became of each file."""
    if format is not None:
        if not isinstance(format, str) or format not in _FORMATS:
            raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
        _check_options(format, options)
    survey = Survey(finding.with_suffixes(source), options, folders=format in _FOLDERS)
    if format is None:
        survey.has_format = False
        _check_options(format := _choose(survey, options), options)
    kind = _FORMATS[format].load()
    if issubclass(kind, SampleFolder) or format == "megatron":
        return kind(survey, **options), survey
    dataset = kind(Found(survey.files(kind._suffixes), survey.storage), **options)
    read = {file.name for file in dataset._files}
    survey.leave_out((e for e in survey.entries if e.name not in read), "no part of the table")
    return dataset, survey


def format_of(dataset: Any) -> str | None:
    classes = {kind.__name__ for kind in type(dataset).__mro__}
    return next((name for name, kind in _FORMATS.items() if kind.name in classes), None)


def _choose(survey: Survey, options: Mapping[str, Any]) -> str:
    """The format. For one of shards, all that is left in the survey is its data."""
    if any("_delta_log" in e.parts or ".metadata.json" in e.parts[-1] for e in survey.entries):
        survey.drop_old_versions()
    entries = [entry for entry in survey.entries if entry.kind in FILES]
    everything = companions.by_suffix(entries)
    if survey.include:
        entries = [
            e
            for e in entries
            if not survey.include.cover(e.parts) or _format_of(companions.suffix_of(e), options)
        ]
    groups = companions.by_suffix(entries) if survey.include else everything
    # A file that is named singly is never passed over.
    gone = {id(e): e for e in companions.certain_companions(groups) if not e.root.is_file}
    halves = finding.SUFFIXES if "length" not in options and finding.holds_pairs(survey) else ()
    gone = {key: e for key, e in gone.items() if companions.suffix_of(e) not in halves}
    groups = _without(groups, gone)
    formats = {s: "megatron" if s in halves else _format_of(s, options) for s in groups}
    likely = [s for s in companions.likely_companions(groups) if formats[s] not in _MEDIA]
    data = {formats[suffix] for suffix in groups if suffix not in likely} or {*formats.values()}
    for suffix in likely:
        if formats[suffix] is None or formats[suffix] not in data:
            gone |= {id(entry): entry for entry in groups[suffix] if not entry.root.is_file}
    found = defaultdict[str, list[Entry]](list)
    for suffix, group in _without(groups, gone).items():
        found[formats[suffix] or suffix] += group
    known = [name for name in found if name in _FORMATS]
    if "images" in known and known[1:] and companions.are_figures(found["images"]):
        survey.leave_out(found.pop("images"), "a figure")
        known.remove("images")

    tables = (
        {_format_of(suffix, options) for suffix in label_tables.SUFFIXES} if known[1:] else set()
    )
    for name in _MEDIA:
        if name in known and {*known} <= {name, "text", *tables}:
            return name
    if (
        "text" in known
        and {*known} <= {"text", *tables}
        and _are_documents(survey, found["text"], options)
    ):
        return "documents"
    if not known:
        raise DataError(
            f"found no files of a known type, only {_described(found or everything)}. "
            f"If they are misnamed, name them with a glob or include=, and pass {_CHOICES}"
        )
    several = f"files of several types: {_described(found)}"
    if known[1:] or any(
        entry.root.is_file for name in found if name not in known for entry in found[name]
    ):
        raise DataError(f"found {several}. Choose with a glob, with skip=, or with {_CHOICES}")
    if unknown := [entry for name in found if name not in known for entry in found[name]]:
        remedy = f"Read them as {known[0]} with include=, or"
        raise survey.refusal(unknown, f"{several}. These are of none that is known", remedy)
    survey.leave_out(gone.values(), COMPANION)
    return known[0]


def _without(groups: dict[str, list[Entry]], gone: Mapping[int, Entry]) -> dict[str, list[Entry]]:
    touched = {*map(companions.suffix_of, gone.values())}
    kept = {
        s: [e for e in g if id(e) not in gone] if s in touched else g for s, g in groups.items()
    }
    return {suffix: group for suffix, group in kept.items() if group}


def _format_of(suffix: str, options: Mapping[str, Any]) -> str | None:
    for name, suffixes in _MEDIA.items():
        if suffix in suffixes:
            return name
    if suffix == ".npy" and "length" in options:
        return "tokens"
    shards = (name for name in _FORMATS if name not in _FOLDERS)
    return next((name for name in shards if suffix in _FORMATS[name].load()._suffixes), None)


def _are_documents(survey: Survey, texts: list[Entry], options: Mapping[str, Any]) -> bool:
    """Whether each text file is a sample, as where folders or a table give them labels."""
    if options.keys() & FolderOptions.__annotations__.keys() - FileOptions.__annotations__.keys():
        return True
    if any(entry.named for entry in texts) or not (samples := samples_among(texts, {".txt"})):
        return False
    if any(e.parts[-1].lower() in _TABLES_OF_TEXTS for e in survey.entries):
        return True
    if len({*ClassFolders(samples, (), survey.skip.cover).classes.values()} - {None}) < 2:
        return False
    probed = [e for e in samples[:: -(-len(samples) // _PROBES)] if e.kind is EntryKind.FILE]
    if large := [entry for entry in probed if entry.stored().size > _DOCUMENT_BYTES]:
        raise DataError(
            f"{survey.where} has text files in folders, and some are large: {some(large)}. Pass "
            "format='text' for a sample on each line, or format='documents' for one in each file"
        )
    return True


def _described(groups: Mapping[str, list[Entry]]) -> str:
    return "; ".join(
        f"{name or 'no extension'} ({len(entries):,}, such as {entries[0].name!r})"
        for name, entries in sorted(groups.items())
    )


def _check_options(format: str, options: Mapping[str, Any]) -> None:
    kind = _FORMATS[format].load()
    known: list[str] = []
    for parameter in list(inspect.signature(kind).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            known += (FolderOptions if format in _FOLDERS else FileOptions).__annotations__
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
