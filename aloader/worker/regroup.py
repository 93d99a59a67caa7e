"""Making what batches can be made of a job's samples, where some failed or don't fit together."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from aloader.batch import collation, tree
from aloader.batch.nests import nest_of
from aloader.wire.failures import Failure


class Regrouping(NamedTuple):
    """The report of a job whose batch is a list of batches."""

    groups: list[list[int]]
    """For each batch, its samples' places in the job."""
    failures: dict[int, Any]
    """By place: a ``Failure``, then the form in which it travels, then the error to raise."""

    def with_errors(self, convert: Callable[[Any], Any]) -> Regrouping:
        return Regrouping(self.groups, {at: convert(found) for at, found in self.failures.items()})


def regroup(
    samples: list[Any],
    failures: dict[int, Failure],
    collate: Callable[[list[int]], Any],
    *,
    by_type: bool,
) -> tuple[list[Any], Regrouping]:
    """``collate`` makes a batch of the samples at some places.

    ``by_type`` keeps samples of other types apart even if they would collate. Otherwise one None
    would turn a field into a list, or one float would turn everyone's integers into floats.
    """
    batches: list[Any] = []
    report = Regrouping([], dict(failures))
    good = [place for place in range(len(samples)) if place not in failures]
    pending = _group(samples, good, shapes=False)[::-1] if by_type else [good]
    while pending:
        if not (places := pending.pop()):
            continue
        token = collation.serving.set(True)
        try:
            batches.append(collate(places))
        except BaseException as error:
            if len(places) == 1:
                report.failures[places[0]] = Failure(error, "while collating the item")
            else:
                pending += reversed(_split(samples, places))
        else:
            report.groups.append(places)
        finally:
            collation.serving.reset(token)
    return batches, report


def _split(samples: list[Any], places: list[int]) -> list[list[int]]:
    """By form where the samples differ in form, and otherwise in halves."""
    groups = _group(samples, places, shapes=True)
    return groups if len(groups) > 1 else [places[: len(places) // 2], places[len(places) // 2 :]]


def _group(samples: list[Any], places: list[int], *, shapes: bool) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for place in places:
        try:
            groups.setdefault(_form(samples[place], shapes), []).append(place)
        except Exception:  # For example, it is nested too deeply.
            groups[place] = [place]
    return list(groups.values())


def _form(node: Any, shapes: bool) -> Any:
    if not tree.is_container(kind := type(node)):
        dtype = getattr(node, "dtype", None)
        dtype = dtype.kind if getattr(dtype, "kind", "") in ("S", "U") else dtype  # type: ignore[union-attr]
        return kind, dtype, tuple(getattr(node, "shape", ())) if shapes else None
    if isinstance(node, list):
        if (nest := nest_of([node])) is None:
            return list
        types = frozenset(nest.types - {int} if float in nest.types else nest.types)
        shape = tuple(map(max, nest.lengths))
        return list, types, nest.is_even, shape if shapes else len(shape)
    return kind, frozenset((key, _form(part, shapes)) for key, part in tree.children(node).items())
