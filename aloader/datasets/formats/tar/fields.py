"""Which of a sample's members become its fields: the ``columns`` option of tar shards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from aloader.datasets.formats.columns import check_names, repeated


class Alternatives(NamedTuple):
    """One of ``columns``, such as ``"jpg;png"`` or ``"txt?"``."""

    extensions: list[str]
    """The first that a sample has is read. The first of all names the field."""
    is_optional: bool


def check_columns(columns: Any) -> dict[str, Alternatives] | None:
    if (listed := check_names("columns", columns)) is None:
        return None
    choices = []
    for column in listed:
        parts = column.lower().removesuffix("?").split(";")
        choices.append(
            Alternatives([part.strip().lstrip(".") for part in parts], column.endswith("?"))
        )
    if (twice := repeated(choice.extensions[0] for choice in choices)) is not None:
        raise ValueError(f"columns has {twice!r} twice")
    named = {each.extensions[0]: each for each in choices if each.extensions != ["__key__"]}
    if not named:
        raise ValueError("columns names no member. For the keys alone, use column('__key__')")
    return named


def chosen_extensions(choices: dict[str, Alternatives], stored: Collection[str]) -> dict[str, str]:
    """Each field's member. Raises ``ValueError`` if one that isn't optional is missing."""
    chosen = {}
    for name, choice in choices.items():
        if (found := next((e for e in choice.extensions if e in stored), None)) is not None:
            chosen[name] = found
        elif not choice.is_optional:
            raise ValueError(_lacks(";".join(choice.extensions), stored, "columns names"))
    return chosen


def usual_fields(samples: Iterable[Collection[str]]) -> frozenset[str]:
    """The fields that more than half of some samples have, and have alone. There may be none."""
    forms = Counter(map(frozenset, samples))
    [(form, count)] = forms.most_common(1)
    return form if 2 * count > forms.total() else frozenset()


def check_complete(usual: frozenset[str], stored: Collection[str]) -> None:
    """Only a sample with nothing in a field's place is bad. Other types of image, say, are not."""
    if len(stored) < len(usual) and usual.issuperset(stored):
        raise ValueError(_lacks(min(usual.difference(stored)), stored, "most samples have"))


def _lacks(name: str, stored: Collection[str], reason: str) -> str:
    return (
        f"has no {name!r}, which {reason}, but only {', '.join(map(repr, stored))}. Skip such "
        f"samples with on_error='skip', or keep them by naming it as {name + '?'!r} in columns="
    )
