"""Measure the contenders on one workload, and judge aloader against the workload's targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.contenders import CONTENDERS, Settings
from benchmarks.datasets import WAIT_SECONDS
from benchmarks.harness import alternate
from benchmarks.report import Check
from benchmarks.tuning import best_settings
from benchmarks.workloads import WORKLOADS

BY_HAND = 0.9


@dataclass(frozen=True)
class Row:
    """One contender's runs, in samples a second, at its best settings or else its defaults."""

    contender: str
    best: bool
    settings: Settings
    runs: list[float]

    @property
    def title(self) -> str:
        return CONTENDERS[self.contender].title + ("" if self.best else " (defaults)")

    @property
    def rate(self) -> float:
        return statistics.median(self.runs)


def compare(
    workload: str, contenders: Sequence[str], inputs: Settings, seconds: float, repeats: int
) -> list[Row]:
    settings = {}
    for name in contenders:
        best = settings[name, True] = best_settings(workload, name)
        if name == "aloader":  # How many samples are in flight is part of an async workload.
            settings[name, False] = {knob: best[knob] for knob in best.keys() & {"concurrency"}}
        # Another collation changes how torch moves batches, and few of its users choose one.
        if name == "torch-2" and best["collate"] != "torch":
            settings[name, False] = {"collate": "torch"}
    trials = {
        key: CONTENDERS[key[0]].trial(workload, inputs, settings[key], seconds) for key in settings
    }
    return [Row(*key, settings[key], runs) for key, runs in alternate(trials, repeats).items()]


def judge(workload: str, rows: Sequence[Row]) -> list[Check]:
    """Compare aloader, at its defaults, with whichever of its yardsticks were measured."""
    best = {row.contender: row for row in rows if row.best}
    if "aloader" not in best:
        return []
    chosen = WORKLOADS[workload]
    (rate,) = (row.rate for row in rows if row.contender == "aloader" and not row.best)
    share = rate / best["aloader"].rate
    checks = [Check(f"{workload}: share of the best by hand", share, BY_HAND, template="{:.1%}")]

    def check(yardstick: str, title: str, other: float, template: str = "{:.2f}x") -> None:
        target = chosen.targets.get(yardstick)
        checks.append(Check(f"{workload}: {title}", rate / other, target, template=template))

    for row in rows:
        if row.contender == "torch-2":
            check("torch" if row.best else "defaults", f"against {row.title}", row.rate)
    if peers := [row for row in rows if CONTENDERS[row.contender].peer]:
        fastest = max(peers, key=lambda row: row.rate)
        check("peer", f"against the best peer ({fastest.title})", fastest.rate)
        # On cheap samples the best peer may be a loop in the consumer's own thread, which cannot
        # overlap a training step. Show the like-for-like figure too.
        remote = [row for row in peers if CONTENDERS[row.contender].runner.endswith(".processes")]
        if remote and fastest not in remote:
            rival = max(remote, key=lambda row: row.rate)
            check("workers", f"against the best peer with workers ({rival.title})", rival.rate)
    if "limit" in best:
        check("limit", "share of the limit", best["limit"].rate, "{:.1%}")
    if chosen.in_flight:
        ideal = chosen.in_flight / WAIT_SECONDS
        check("ideal", f"share of the ideal {ideal:,.0f} samples/s", ideal, "{:.1%}")
    return checks
