"""Search for each contender's fastest settings, and keep them in `best_settings.json`."""

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, Settings
from benchmarks.harness import Trial, alternate

BEST_SETTINGS = Path(__file__).with_name("best_settings.json")

# A rival must win by this factor, so that noise alone seldom changes the record.
MARGIN = 1.03

# Every batch held ahead takes memory: 64 batches of images for each worker would take 5 GB.
LARGE_BATCHES = {"ready", "fresh", "clips", "photos"}
DEPTH_KNOBS = {"prefetch", "prefetch_factor", "buffer", "worker_buffer"}
MAX_LARGE_DEPTH = 4


def best_settings(workload: str, contender: str) -> Settings:
    """Return the recorded settings, with the first choice for any knob that has no record."""
    knobs = CONTENDERS[contender].knobs_for(workload)
    recorded = json.loads(BEST_SETTINGS.read_text()).get(workload, {}).get(contender, {})
    return {knob: recorded.get(knob, values[0]) for knob, values in knobs.items()}


def _medians(trials: dict[Any, Trial], repeats: int) -> dict[Any, float]:
    return {key: statistics.median(runs) for key, runs in alternate(trials, repeats).items()}


def tune(workload: str, contender: str, inputs: Settings, seconds: float, repeats: int) -> None:
    """Starting from the record, try every value of one knob at a time, and record the winner.

    A rival must then win `repeats` more runs against the record, so that luck doesn't count.
    """
    entry = CONTENDERS[contender]
    best = best_settings(workload, contender)
    for knob, values in entry.knobs_for(workload).items():
        if workload in LARGE_BATCHES and knob in DEPTH_KNOBS:
            values = [value for value in values if value <= MAX_LARGE_DEPTH]
        trials = {
            value: entry.trial(workload, inputs, {**best, knob: value}, seconds)
            for value in dict.fromkeys([best[knob], *values])
        }
        if len(trials) == 1:
            continue
        rates = _medians(trials, 1)
        fastest = max(rates, key=rates.__getitem__)
        if rates[fastest] > MARGIN * rates[best[knob]]:
            again = _medians({value: trials[value] for value in (best[knob], fastest)}, repeats)
            if again[fastest] > MARGIN * again[best[knob]]:
                best[knob] = fastest
            rates |= again
        tried = ", ".join(f"{value}: {rate:,.0f}/s" for value, rate in rates.items())
        print(f"{workload}, {contender}: {knob}={best[knob]} ({tried})", flush=True)
    if best:
        record = json.loads(BEST_SETTINGS.read_text())
        record.setdefault(workload, {})[contender] = best
        BEST_SETTINGS.write_text(json.dumps(record, indent=2) + "\n")
