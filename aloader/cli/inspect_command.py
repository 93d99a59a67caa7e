"""``aloader inspect``: what a source holds, its samples' fields, and how to open it."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

from aloader.cli import findings, source
from aloader.cli.fields import FieldSummary, leaves
from aloader.cli.grid import Grid
from aloader.cli.output import CommandError, Report, counted, in_units, printable, table
from aloader.datasets.protocol import blocks_of
from aloader.datasets.sources import SourceKind
from aloader.loader import Loader

_SAMPLES = 64
_LISTED_FIELDS = 200


def run(arguments: argparse.Namespace) -> Report:
    grid = None if arguments.grid is None else Grid(arguments.grid)
    (dataset, survey), options, refusals = findings.open_somehow(
        arguments.sources, arguments.options
    )
    kind = source.kind(dataset)
    length = len(dataset) if kind is SourceKind.INDEXED else None
    files, classes = source.files_of(dataset), _classes(dataset)

    fields, examined = dict[str, FieldSummary](), 0
    indices = None if length is None else _spread(dataset, length)
    with Loader(dataset, None, sampler=indices, workers=0, distributed=False) as loader:
        for sample in itertools.islice(loader, _SAMPLES):
            examined += 1
            values = dict(leaves(sample))
            for name, value in values.items():
                fields.setdefault(name, FieldSummary(name)).add(value)
            if grid:
                grid.add(values, classes, getattr(dataset, "decoding", None))
    if not examined:
        raise CommandError("the dataset has no samples")
    drawn = grid.save() if grid else 0

    counts = findings.class_counts(dataset, classes)
    python = source.python_for(arguments.sources, options) if survey else None
    rows = [["Format", files.format if files else kind.value]]
    if files:
        rows.append(["Files", f"{files.number:,} ({in_units(files.size)})"])
    if survey:
        rows += findings.rows_about(survey)
    rows.append(["Samples", "unknown" if length is None else f"{length:,}"])
    if classes:
        rows.append(["Classes", findings.classes_text(classes, counts)])
    lines = [*table(rows), "", *_field_lines([*fields.values()], examined, length)]
    if grid:
        lines += ["", f"Drew {counted(drawn, 'image')} in {arguments.grid}"]
    if survey:
        lines += [*findings.left_out_lines(survey), *findings.refusal_lines(refusals)]
        lines += ["", printable(python or "")]
    facts = {
        "format": files and files.format,
        "files": files and files.number,
        "bytes": files and files.size,
        "samples": length,
        "classes": classes or None,
        "class_counts": counts,
        **findings.facts_about(survey),
        "refusals": refusals,
        "python": python,
        "examined": examined,
        "fields": [field.facts() for field in fields.values()],
        "grid": arguments.grid,
    }
    return Report(facts, lines)


def _spread(dataset: Any, length: int) -> list[int]:
    """From end to end, or over the first blocks where each costs a download or decompression."""
    blocks = blocks_of(dataset)
    if blocks is not None and blocks.window is not None:
        length = next((end for end in blocks.ends.tolist() if end >= _SAMPLES), length)
    count = min(length, _SAMPLES)
    return [(length - 1) * number // max(count - 1, 1) for number in range(count)]


def _classes(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return [*map(str, classes)] if isinstance(classes, list | tuple) else []


def _field_lines(fields: Sequence[FieldSummary], examined: int, length: int | None) -> list[str]:
    rows = [["Field", "Type", "Shape", "Example"]]
    for field in fields[:_LISTED_FIELDS]:
        kinds = " or ".join(field.types)
        if field.present < examined:
            kinds += f" (in {field.present} of {examined})"
        rows.append([printable(field.name), kinds, field.shape_text(), field.example])
    lines = table(rows)
    if len(fields) > _LISTED_FIELDS:
        lines.append(f"and {len(fields) - _LISTED_FIELDS:,} more, which --json lists")
    if examined != length:
        lines += ["", f"Types and shapes are those of {counted(examined, 'sample')}."]
    return lines
