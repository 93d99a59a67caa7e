"""What ``aloader inspect`` says of a source's files: its splits, classes, and what is left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from aloader.cli import source
from aloader.cli.output import counted, printable
from aloader.datasets.folders.survey import OTHER_SPLIT, Survey, Undecided
from aloader.datasets.protocol import Indexed, reads_as_stored

_LISTED = 20


def open_somehow(
    sources: Sequence[str], options: dict[str, Any]
) -> tuple[source.Opened, dict[str, Any], list[str]]:
    """The dataset, the options that open it, and the refusals for which some were added."""
    refusals: list[str] = []
    while True:
        try:
            return source.open_source(sources, options), options, refusals
        except Undecided as refusal:
            if options | refusal.options == options or source.names_an_object(sources):
                raise
            options = options | refusal.options
            refusals.append(str(refusal))


def rows_about(survey: Survey) -> list[list[str]]:
    rows = []
    if survey.splits:
        each = [f"{name} ({counted(files, 'file')})" for name, files in survey.splits.items()]
        rows.append(["Splits", _first(each)])
        if len(survey.chosen) < len(survey.splits):
            rows.append(["Shown", _first(survey.chosen)])
    return rows + [["Labels", _first(survey.tables)]] * bool(survey.tables)


def class_counts(dataset: Any, classes: Sequence[str]) -> list[int] | None:
    """None where that would take reading every sample."""
    if not (classes and isinstance(dataset, Indexed) and reads_as_stored(dataset, "read_column")):
        return None
    try:
        labels = dataset.read_column("label")
    except ValueError:  # Its classes are those of another column.
        return None
    if labels is None or labels.dtype.kind not in "iu" or labels.ndim != 1:
        return None
    counts: list[int] = np.bincount(
        labels[labels >= 0].astype(int), minlength=len(classes)
    ).tolist()
    return counts[: len(classes)]


def classes_text(classes: Sequence[str], counts: Sequence[int] | None) -> str:
    each = (
        [f"{name} ({n:,})" for name, n in zip(classes, counts, strict=True)] if counts else classes
    )
    return f"{len(classes):,}: {_first(each)}"


def left_out_lines(survey: Survey) -> list[str]:
    lines = []
    for why, entries in survey.left_out.items():
        if entries and why != OTHER_SPLIT:
            lines += ["", f"Left out, as {why}:"]
            lines += [f"  {printable('/'.join(entry.parts))}" for entry in entries[:_LISTED]]
            if entries[_LISTED:]:
                lines.append(f"  and {len(entries) - _LISTED:,} more, which --json lists")
    return lines


def refusal_lines(refusals: Sequence[str]) -> list[str]:
    lines = ["", "Options were added below, since without them it is refused:"] * bool(refusals)
    return lines + [f"  {printable(refusal)}" for refusal in refusals]


def facts_about(survey: Survey | None) -> dict[str, Any]:
    left_out = survey.left_out.items() if survey else ()
    return {
        "splits": (survey and survey.splits) or None,
        "split": (survey and survey.chosen) or None,
        "labels": (survey and survey.tables) or None,
        "left_out": [{"name": e.name, "why": why} for why, entries in left_out for e in entries],
    }


def _first(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _LISTED:,} more, which --json lists" * (len(texts) > _LISTED)
    return printable(", ".join(texts[:_LISTED])) + more
