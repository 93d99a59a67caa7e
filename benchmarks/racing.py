"""Loaders that read the same files: the one rule that times them, and their best settings."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import Trial, alternate
from benchmarks.report import print_table

WARM_UP_SECONDS = 0.3
_TUNING_SHARE = 0.4  # Of a timed run's length.

Settings = Mapping[str, Any]


class Entrant(NamedTuple):
    run: Callable[..., list[float]]
    """Takes `candidates`, `seconds` and the race's inputs, and gives each candidate's rate."""
    candidates: Sequence[Settings]


class Result(NamedTuple):
    settings: Settings
    runs: list[float]

    @property
    def rate(self) -> float:
        return median(self.runs)


def rate_of(
    batches: Iterable[Any], take: Callable[[Any], int], seconds: float, epoch: int
) -> float:
    """Samples per second for `seconds`, or until `batches` ends. `take` gives a batch's size.

    The warm-up starts at the first batch, and is cut short at a tenth of the `epoch`'s samples.
    """
    began, warm, samples, elapsed = None, False, 0, 0.0
    for batch in batches:
        samples += take(batch)
        now = time.perf_counter()
        began = began or now
        elapsed = now - began
        if warm and elapsed >= seconds:
            break
        if not warm and (elapsed >= WARM_UP_SECONDS or samples >= epoch / 10):
            began, warm, samples = now, True, 0
    if not (warm and samples):
        raise ValueError("the loader ran out of batches during the warm-up")
    return samples / elapsed


def race(
    entrants: Mapping[str, Entrant], inputs: Settings, repeats: int, seconds: float
) -> dict[str, Result]:
    """Try each entrant's candidates briefly. Then time the best afresh, so luck doesn't count."""

    def trial(name: str, candidates: Sequence[Settings], seconds: float) -> Trial:
        return Trial(entrants[name].run, {**inputs, "candidates": candidates, "seconds": seconds})

    best = {}
    for name, (_, candidates) in entrants.items():
        best[name] = candidates[0]
        if len(candidates) > 1:
            rates = trial(name, candidates, seconds * _TUNING_SHARE).run()
            best[name] = candidates[rates.index(max(rates))]
    runs = alternate({name: trial(name, [best[name]], seconds) for name in entrants}, repeats)
    return {name: Result(best[name], [rate for [rate] in runs[name]]) for name in entrants}


def print_results(title: str, results: Mapping[str, Result], **more: Mapping[str, str]) -> None:
    """`more` are further columns, each with a cell for every name."""
    print(title, end="\n\n")
    rows = (
        [
            name,
            f"{result.rate:,.0f}",
            f"{min(result.runs):,.0f} to {max(result.runs):,.0f}",
            *(column[name] for column in more.values()),
            " ".join(f"{knob}={value}" for knob, value in result.settings.items()),
        ]
        for name, result in results.items()
    )
    print_table(["Contender", "Samples/s", "Range", *more, "Settings"], rows)
