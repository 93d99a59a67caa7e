"""Finding Megatron's pairs in a source. Either file of a pair stands for both."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from aloader.datasets.folders import companions
from aloader.datasets.folders.survey import SKIPPED, Survey
from aloader.datasets.formats.megatron.header import beside, is_index, stem_of
from aloader.errors import DataError
from aloader.storage import File
from aloader.storage.entries import Entry
from aloader.storage.listing import FILES

SUFFIXES = frozenset({".bin", ".idx"})
_PROBES = 16


def with_suffixes(source: Any) -> Any:
    """Megatron's own arguments name a pair by its prefix, under which it also keeps a cache."""
    if isinstance(source, (list, tuple)):
        return [*map(with_suffixes, source)]
    if isinstance(source, (str, os.PathLike)):
        path = os.path.expanduser(os.fsdecode(source))
        if os.path.isfile(path + ".idx") and (
            not os.path.lexists(path) or (os.path.isdir(path) and os.listdir(path) == ["cache"])
        ):
            return path + (".bin" if os.path.isfile(path + ".bin") else ".idx")
    return source


def holds_pairs(survey: Survey) -> bool:
    """Other programs name their files ``.idx`` too, so a few are looked into."""
    entries = [entry for entry in survey.entries if _is_half(entry) and entry.kind in FILES]
    files = (File(entry.stored(), survey.storage) for entry in entries[:_PROBES])
    return any(is_index(file if file.suffix == ".idx" else beside(file, ".idx")) for file in files)


def pairs_in(survey: Survey) -> Iterator[tuple[File, File]]:
    """Each ``.bin`` with its ``.idx``."""
    skipped = {companions.stem_of(entry) for entry in survey.left_out[SKIPPED] if _is_half(entry)}
    halves = filter(_is_half, survey.entries)
    survey.leave_out((entry for entry in halves if companions.stem_of(entry) in skipped), SKIPPED)
    if not survey.entries:
        raise DataError(f"skip leaves out every file of {survey.where}")
    files = survey.files(SUFFIXES)
    indexes = {stem_of(file): file for file in files if file.suffix == ".idx"}
    named = {stem_of(file) for file in files if file.suffix != ".idx"}
    for file in files:
        if file.suffix != ".idx":
            yield file, indexes.get(stem_of(file)) or _other(file, ".idx")
        elif stem_of(file) not in named:
            yield _other(file, ".bin"), file


def _is_half(entry: Entry) -> bool:
    return companions.suffix_of(entry) in SUFFIXES


def _other(file: File, suffix: str) -> File:
    if (found := beside(file, suffix)) is None:
        advice = ". Read a flat file of tokens with length=, as Tokens" * (suffix == ".idx")
        raise DataError(f"{file.name!r} has no {stem_of(file) + suffix!r} beside it{advice}")
    return found
