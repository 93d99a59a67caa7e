"""Making what batches can be made of a job's samples, where some failed or don't fit together."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from aloader.batch import tree
from aloader.workers.failures import Failure


class Salvage(NamedTuple):
    """The report of a job whose batch is a list of batches."""

    groups: list[list[int]]
    """For each batch, its samples' places in the job."""
    failures: dict[int, Any]
    """By place: a ``Failure``, then the form in which it travels, then the error to raise."""

    def with_errors(self, convert: Callable[[Any], Any]) -> Salvage:
        return Salvage(self.groups, {at: convert(found) for at, found in self.failures.items()})


def salvage(
    samples: list[Any], failures: dict[int, Failure], collate: Callable[[list[int]], Any]
) -> tuple[list[Any], Salvage]:
    """``collate`` makes a batch of the samples at some places."""
    batches: list[Any] = []
    report = Salvage([], dict(failures))
    pending = [[place for place in range(len(samples)) if place not in failures]]
    while pending:
        if not (places := pending.pop()):
            continue
        try:
            batches.append(collate(places))
        except BaseException as error:
            if len(places) == 1:
                report.failures[places[0]] = Failure(error, "while collating the item")
            else:
                pending += reversed(_split(samples, places))
        else:
            report.groups.append(places)
    return batches, report


def _split(samples: list[Any], places: list[int]) -> list[list[int]]:
    """By form where the samples differ in form, and otherwise in halves."""
    groups: dict[Hashable, list[int]] = {}
    for place in places:
        try:
            groups.setdefault(_form(samples[place]), []).append(place)
        except Exception:  # For example, it is nested too deeply.
            groups[place] = [place]
    if len(groups) > 1:
        return list(groups.values())
    return [places[: len(places) // 2], places[len(places) // 2 :]]


def _form(node: Any) -> Any:
    if not tree.is_container(type(node)):
        return type(node), str(getattr(node, "shape", "")), str(getattr(node, "dtype", ""))
    return type(node), frozenset((key, _form(child)) for key, child in tree.children(node).items())
