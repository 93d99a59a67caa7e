"""Run every kind of source under faults, check every batch, and print the figures."""

import argparse
import platform
import tempfile
import time
from collections import Counter

from tests.soak.gauges import Reading
from tests.soak.run import Plan, soak
from tests.soak.sources import SOURCES

_FULL = {"batches": 100_000, "kills": 500, "stops": 25, "breaks": 500, "resumes": 50}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    for name, count in _FULL.items():
        parser.add_argument(f"--{name}", type=int, default=count, help=f"in all (default {count})")
    options = parser.parse_args()
    if not __debug__:
        parser.error("the checks are assertions, which -O removes")
    shares = {name: -(-getattr(options, name) // len(options.sources)) for name in _FULL}
    print(f"{platform.system()}, Python {platform.python_version()}, seed {options.seed}")
    total, began = Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.sources:
            counts, readings = soak(name, Plan(**shares, readings=10), options.seed, folder)
            total += counts
            print(f"\n{name}: {_in_words(counts)}")
            for gauge, values in zip(Reading._fields, zip(*readings, strict=True), strict=True):
                unit = 1e6 if gauge.endswith("memory") else 1
                title = gauge.replace("_", " ") + (", MB" if unit > 1 else "")
                print(f"  {title:20}", *(f"{value / unit:6.0f}" for value in values), flush=True)
    print(f"\nIn {time.monotonic() - began:.0f} s: {_in_words(total)}")
    print("No batch was lost, repeated or torn, and nothing was left behind.")


def _in_words(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    main()
