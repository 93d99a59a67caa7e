"""Text files that list a folder's samples, such as ``train.txt`` and ``val_annotations.txt``.

They have no header to say what their columns are, so one is read only if ``labels=`` names it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from aloader.datasets.folders.splits import of_file, use_of
from aloader.datasets.folders.survey import ANOTHER_FORMAT, COMPANION, Survey, Undecided
from aloader.datasets.formats.base import Found
from aloader.datasets.formats.folder.label_tables import MISSING, FileNames
from aloader.storage import File, Storage
from aloader.storage.entries import Entry
from aloader.storage.listing import EntryKind

_OF_LABELS = re.compile(r"(.*[-_.])?(labels?|annotations?|captions)\.txt", re.IGNORECASE)
_OF_A_SPLIT = re.compile(
    r"((train|test|val|valid)(ing|ation)?[-_]?)+(list|files|images|split)?\.txt", re.IGNORECASE
)


def is_list(entry: Entry) -> bool:
    return bool(_OF_LABELS.fullmatch(entry.parts[-1]) or _OF_A_SPLIT.fullmatch(entry.parts[-1]))


def open_list(file: File, storage: Storage) -> Any:
    """Each line has a file's name, and may go on with its label and more."""
    from aloader.datasets.formats.csv.dataset import Csv

    delimiter, cells = _first_line(file)
    names = ["file_name", "label", *(f"column_{n + 1}" for n in range(2, len(cells)))]
    return Csv(Found([file], storage), header=names[: len(cells)], delimiter=delimiter)


def refuse_unread(
    survey: Survey, chosen: Sequence[Entry], has_labels: bool, has_splits: bool
) -> None:
    """Without them, the samples would lack their labels, or their splits would be joined."""
    lists = [*filter(is_list, survey.left_out[COMPANION] + survey.left_out[ANOTHER_FORMAT])]
    needed = [
        entry
        for entry in lists
        if not (has_labels if _OF_LABELS.fullmatch(entry.parts[-1]) else has_splits)
    ]
    if not needed:
        return
    files = FileNames({number: entry.parts for number, entry in enumerate(chosen)})

    def named_first(entry: Entry) -> int:
        name = _first_line(File(entry.stored(), survey.storage))[1][0]
        found = [files.find(name, entry.parts[:-1], bare) for bare in (False, True)]
        return next((number for number in found if number != MISSING), MISSING)

    named = {e.name: named_first(e) if e.kind is EntryKind.FILE else MISSING for e in needed}
    fitting = [entry for entry in needed if named[entry.name] >= 0]
    fitting.sort(key=lambda entry: "train" not in of_file(entry.parts).use)
    if has_splits:  # The others are another split's.
        needed = fitting
    elif survey.has_format:  # A mere note may be called test.txt.
        needed = [e for e in needed if named[e.name] != MISSING or _is_telling(e)]
    if not needed:
        return
    path = "/".join((fitting or needed)[0].parts)
    remedy = (
        f"If each line has a file's name and then any label, read one with labels={path!r}. "
        "Pass any other as a table, as in labels=aloader.Csv(path, header=[...]), or"
    )
    refusal = survey.refusal(needed, "lists that may hold labels or splits", remedy)
    raise Undecided(str(refusal), {"labels": path}) if fitting else refusal


def _is_telling(entry: Entry) -> bool:
    """As ``labels.txt`` and ``train_test_split.txt`` are, whatever their lines hold."""
    return bool(_OF_LABELS.fullmatch(entry.parts[-1])) or "+" in use_of(entry.parts[-1])


def _first_line(file: File) -> tuple[str, list[str]]:
    with file.open() as stream:
        lines = stream.read(1 << 16).decode("utf-8-sig", "replace").splitlines()
    line = next((line.strip(" ") for line in lines if line.strip()), "")
    delimiter = next((mark for mark in "\t, " if mark in line), "\t")
    return delimiter, line.split(delimiter)
