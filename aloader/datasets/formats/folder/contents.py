"""From a folder's files to its samples and their labels.

The samples are in the order of their paths whatever labels them, so a state outlives a table.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from aloader.datasets.folders import companions
from aloader.datasets.folders.splits import UNLABELLED
from aloader.datasets.folders.survey import ANOTHER_FORMAT, COMPANION, Survey, some
from aloader.datasets.formats.columns import repeated
from aloader.datasets.formats.folder import label_tables, lists
from aloader.datasets.formats.folder.class_folders import ClassFolders, Place
from aloader.datasets.formats.folder.rows import Rows, Tables
from aloader.errors import DataError, warn
from aloader.storage.entries import Entry
from aloader.storage.listing import FILES, EntryKind

# What is certainly no sample of another type, such as notes, annotations and shards.
_OTHER_FORMATS = label_tables.SUFFIXES | frozenset(
    {".db", ".html", ".mat", ".md", ".pdf", ".tar", ".txt", ".xml", ".xmp"}
)


class SampleKind(NamedTuple):
    """What a folder's samples are."""

    field: str
    suffixes: Collection[str]
    plural: str
    expected: str
    """An example of a folder, for the error when there is none."""


class Contents(NamedTuple):
    entries: list[Entry]
    """A file for each sample."""
    classes: list[str] | None
    labels: np.ndarray | None
    """Indices into ``classes``. Without them, any label is the row's."""
    rows: Rows | None


def contents_of(survey: Survey, kind: SampleKind, options: Mapping[str, Any]) -> Contents:
    given, unlabelled = _check_classes(options.get("classes")), options.get("labels") is False
    if unlabelled and given:
        raise ValueError("classes can't go with labels=False")
    samples, candidates = _sorted_out(survey, kind)
    shared = dict[Place, Place]()  # There may be millions of samples, in few folders.
    places = [shared.setdefault(place := (e.root, e.parts[:-1]), place) for e in samples]
    examples = dict(zip(places, samples, strict=True))
    folders = ClassFolders(examples.values(), given or (), survey.skip.cover)
    splits = [*map(folders.splits.__getitem__, places)]
    survey.refuse_subsets([*examples.values()], [*map(folders.splits.__getitem__, examples)])

    tables = Tables(survey, samples, splits, kind.suffixes, options)
    has_classes = len({*folders.classes.values()} - {None}) > 1 and not folders.are_parts
    tables.find(candidates, has_classes)
    hint = ". If they are classes, name them with classes=" * (not given)
    numbers, rows = tables.chosen(kind.field, hint)
    every = places
    if len(numbers) < len(samples) or rows:
        places, entries = [places[n] for n in numbers], [samples[n] for n in numbers]
    else:
        entries = samples

    used = {*places}
    if rows and rows.label_column:
        in_classes = [n for n, place in enumerate(every) if folders.classes[place]]
        by_folder = has_classes and used <= folders.flat and not tables.name_any(in_classes)
        return Contents(entries, *tables.labels(rows, given, folders.names * by_folder), rows)
    if options.get("labels") is None and not rows:
        has_splits = bool(survey.splits) and not tables.splits_are_in_names
        lists.refuse_unread(survey, entries, has_classes and not used <= folders.flat, has_splits)
    if unlabelled:
        return Contents(entries, None, None, rows)
    if used <= folders.flat:
        return Contents(entries, given or folders.names or tables.classes(), None, rows)
    classes = {folders.classes[place] for place in used}
    has_no_classes = None in classes or len(folders.names) < 2 or folders.are_parts
    if tables.are_found and has_no_classes and not (given and classes <= {*given}):
        return Contents(entries, given or tables.classes(), None, rows)
    _check_all_have_classes(survey, kind, folders, entries, used, given)
    unsorted = [name for name in folders.names if has_classes and UNLABELLED.fullmatch(name)]
    if not given and {*unsorted} & {*folders.classes.values()}:
        inside = [e for e, p in zip(samples, every, strict=True) if folders.classes[p] in unsorted]
        what = f"{kind.plural} in {unsorted[0]!r}, which doesn't look like a class"
        raise survey.refusal(inside, what, "Name it in classes= if it is one, or")
    order = {name: label for label, name in enumerate(given or folders.names)}
    of_place = {place: order[folders.classes[place] or ""] for place in used}
    labels = np.fromiter(map(of_place.__getitem__, places), np.int32, len(places))
    if not given and (empty := sorted(order.keys() - folders.classes.values())):
        shown = ", ".join(map(repr, empty[:3])) + f" and {len(empty) - 3:,} more" * bool(empty[3:])
        warn(
            f"{survey.where}: kept the labels of class folders that have no {kind.plural}: {shown}"
        )
    return Contents(entries, [*order], labels, rows)


def samples_among(entries: Sequence[Entry], suffixes: Collection[str]) -> list[Entry]:
    """A README is a text like any other only in a folder of texts."""
    found = [e for e in entries if e.parts[-1][e.parts[-1].rfind(".") :].lower() in suffixes]
    if ".txt" in suffixes:
        busy = {(e.root, e.parts[:-1]) for e in found if not companions.describes(e)}
        return [entry for entry in found if (entry.root, entry.parts[:-1]) in busy]
    return found


def _sorted_out(survey: Survey, kind: SampleKind) -> tuple[list[Entry], list[Entry]]:
    """The samples, and the tables that may label them. All else is left out, or refused."""
    for root in survey.roots:
        if root.is_file:
            raise DataError(f"{kind.plural} are read by folder, and {root.name!r} is a single file")
    if odd := [entry for entry in survey.entries if entry.kind not in FILES]:
        warn(f"{survey.where}: left out pipes, devices and links that loop back: {some(odd)}")
        survey.leave_out(odd, "not a file")
    # A broken link keeps its place, and fails when it is read, as any bad sample does.
    samples, rest = samples_among(survey.entries, kind.suffixes), []
    if len(samples) < len(survey.entries):
        taken = {*map(id, samples)}
        rest = [entry for entry in survey.entries if id(entry) not in taken]
        groups = companions.by_suffix(rest)
        gone = companions.certain_companions(groups)
        gone += [e for e in rest if companions.describes(e) and not _may_be_labels(e)]
        survey.leave_out(gone, COMPANION)
        known = taken | {*map(id, gone)}
        rest = [entry for entry in rest if id(entry) not in known]
        if included := {id(entry) for entry in rest if survey.include.cover(entry.parts)}:
            included -= {id(entry) for entry in rest if _may_be_labels(entry)}
            samples = [e for e in survey.entries if id(e) in taken or id(e) in included]
            rest = [entry for entry in rest if id(entry) not in included]
    groups = companions.by_suffix(rest)
    unknown = [e for suffix in groups if suffix not in _OTHER_FORMATS for e in groups[suffix]]
    for entry in unknown:
        if entry.kind is EntryKind.BROKEN_LINK:
            raise DataError(
                f"{entry.name!r} is a broken link to {os.readlink(entry.name)!r}, which may be a "
                f"folder of {kind.plural}. Mend the link, or leave it out with skip="
            )
    remedy = f"Read them as {kind.plural} with include=, or"
    if not samples:
        found = f" Found instead: {some(unknown)}. {remedy[:-4]}" if unknown else ""
        raise DataError(f"{survey.where} has no {kind.plural}. Expected {kind.expected}.{found}")
    if unknown:
        raise survey.refusal(unknown, f"files that aren't named as {kind.plural}", remedy)
    stems = {*map(companions.stem_of, samples)} if groups.keys() & label_tables.SUFFIXES else ()
    tables = [
        entry
        for suffix in groups.keys() & label_tables.SUFFIXES
        for entry in groups[suffix]
        if companions.stem_of(entry) not in stems  # Such a file describes just its namesake.
    ]
    kept = {*map(id, tables)}
    others = [entry for entry in rest if id(entry) not in kept]
    if not survey.has_format and (odd := [e for e in others if not lists.is_list(e)]):
        raise survey.refusal(odd, f"files of other types than its {kind.plural}")
    survey.leave_out(others, ANOTHER_FORMAT)
    return samples, [entry for entry in rest if id(entry) in kept]


def _may_be_labels(entry: Entry) -> bool:
    """Whether it is a table with a name such as ``info.csv``, which only its rows can tell."""
    return companions.suffix_of(entry) in label_tables.SUFFIXES and companions.describes(entry)


def _check_all_have_classes(
    survey: Survey,
    kind: SampleKind,
    folders: ClassFolders,
    entries: list[Entry],
    used: set[Place],
    given: list[str] | None,
) -> None:
    def among(places: Collection[Any]) -> list[Entry]:
        return [entry for entry in entries if (entry.root, entry.parts[:-1]) in places]

    if flat := used & folders.flat:
        what = f"{kind.plural} of a split that has no classes, among others that have"
        raise survey.refusal(among(flat), what, "Read all with labels=False, or")
    if beside := {place for place in used if folders.classes[place] is None}:
        loose, what = among(beside), f"{kind.plural} that are in no class folder"
        if 2 * len(loose) > len(entries):
            what = f"{len(loose):,} {kind.plural} that are in no class folder, and these that are"
            loose = among({place for place in used if folders.classes[place] is not None})
        raise survey.refusal(loose, what, "Read all with labels=False, or")
    if given and (lacking := {p for p in used if folders.classes[p] not in given}):
        shown = ", ".join(sorted({repr(folders.classes[place]) for place in lacking})[:8])
        what = f"{kind.plural} of {shown}, which classes lacks"
        raise survey.refusal(among(lacking), what, "Add that, or")
    if odd := folders.not_classes(used):
        raise DataError(
            f"{survey.where} has the folders {', '.join(map(repr, odd[:8]))}, which don't look "
            "like classes. Open one of them, read all with labels=False, or name them with "
            "classes= if they are"
        )
    if folders.respelt:
        one, other = folders.respelt
        raise DataError(
            f"in {survey.where}, one split has the class {one!r} and another has {other!r}, which "
            "would get different labels. Rename the folders, or name all in classes= if they differ"
        )
    if folders.repeated:
        outer, inner = (", ".join(map(repr, n[:8])) for n in (folders.names, folders.repeated))
        raise DataError(
            f"in {survey.where}, the folders {outer} each hold {inner}, so either could be the "
            "classes. Name the first with classes=. For the second, open one of the first, or a "
            "list of them"
        )


def _check_classes(classes: Any) -> list[str] | None:
    if classes is None:
        return None
    ordered = isinstance(classes, Iterable) and not isinstance(classes, str | bytes | Set | Mapping)
    listed = [*classes] if ordered else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"classes must be a list of names, in the labels' order, not {classes!r}")
    if (twice := repeated(listed)) is not None:
        raise ValueError(f"classes has {twice!r} twice")
    return [*map(str, listed)]
