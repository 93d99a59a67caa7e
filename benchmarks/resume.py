"""Measure the time to the first shuffled batch, fresh and resumed at 90%, by dataset length.

aloader runs beside torchdata's `StatefulDataLoader`. Each has one worker process, and is timed
from its constructor to its first batch, after its imports.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import Trial, alternate
from benchmarks.report import Check, machine, print_checks, print_table, save_json

BATCH_SIZE = 50
SHORT, HUGE = 10**3, 10**12
STARTS = {"first batch": 0.0, "resume at 90%": 0.9}
SAME_TIME = 1.2
# torchdata's cost grows with the length, and a resume among 50 million takes it most of a minute.
TORCHDATA_LENGTHS = {"first batch": (SHORT, 5 * 10**7), "resume at 90%": (SHORT, 5 * 10**6)}


class Logged:
    """Each sample is its own index, and reading it adds that to a file."""

    def __init__(self, length: int, log: Path) -> None:
        self.length, self.log = length, log

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        descriptor = os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, b"%d\n" % index)
        os.close(descriptor)
        return index


def with_aloader(length: int, share: float) -> dict[str, float]:
    from aloader import BatchSampler, Loader
    from aloader.order import state as states

    # No one can wait for 90% of a trillion samples, so the position is written into a state.
    fields = BatchSampler(length, BATCH_SIZE, shuffle=True).state_dict()
    del fields["checksum"]
    state = states.seal(fields["kind"], fields | {"offset": round(share * length)})

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        start = time.perf_counter()
        with Loader(Logged(length, log), BATCH_SIZE, shuffle=True, workers=1) as loader:
            if share:
                loader.load_state_dict(state)
            next(iter(loader))
            seconds = time.perf_counter() - start
        read = set(map(int, log.read_text().split()))

    rest = BatchSampler(length, max(len(read), BATCH_SIZE), shuffle=True)
    rest.load_state_dict(state)
    skipped = read - set(next(iter(rest)))
    return {"seconds": seconds, "megabytes": _peak_megabytes(), "skipped read": len(skipped)}


def with_torchdata(length: int, share: float) -> dict[str, float]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(length: int) -> Any:
        return StatefulDataLoader(range(length), BATCH_SIZE, shuffle=True, num_workers=1)

    state = None
    if share:
        # A short run's state, with its counts of samples and batches raised to the position.
        saver, done = make(SHORT), round(share * length)
        for step, _ in enumerate(saver, 1):
            if step == 7:
                state = _replace(saver.state_dict(), {7: done // BATCH_SIZE, 7 * BATCH_SIZE: done})

    start = time.perf_counter()
    loader = make(length)
    if state is not None:
        loader.load_state_dict(state)
    next(iter(loader))
    return {"seconds": time.perf_counter() - start, "megabytes": _peak_megabytes()}


def _replace(value: Any, counts: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key: _replace(item, counts) for key, item in value.items()}
    return counts.get(value, value) if type(value) is int else value


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resume", description=__doc__)
    add = parser.add_argument
    add("--repeats", type=int, default=15, help="runs of aloader; torchdata gets one (default: 15)")
    add("--json", type=Path, metavar="PATH", help="save the figures")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be positive")

    print(machine(), end="\n\n", flush=True)
    runs = {}
    for name, function, lengths, repeats in (
        ("aloader", with_aloader, dict.fromkeys(STARTS, (SHORT, HUGE)), arguments.repeats),
        ("torchdata", with_torchdata, TORCHDATA_LENGTHS, 1),
    ):
        trials = {
            (name, start, length): Trial(function, {"length": length, "share": STARTS[start]})
            for start in STARTS
            for length in lengths[start]
        }
        runs |= alternate(trials, repeats)

    def typical(key: tuple[str, str, int], figure: str) -> float:
        return median(run[figure] for run in runs[key])

    rows = [
        [
            *key[:2],
            f"{key[2]:,}",
            f"{1000 * typical(key, 'seconds'):,.0f} ms",
            f"{typical(key, 'megabytes'):,.0f} MB",
        ]
        for key in runs
    ]
    print_table(["Loader", "Start", "Samples", "Time", "Parent's peak memory"], rows)

    checks = []
    for start in STARTS:
        times = [typical(("aloader", start, length), "seconds") for length in (SHORT, HUGE)]
        name = f"{start.capitalize()}: a thousand samples and a trillion, slower over faster"
        checks.append(Check(name, max(times) / min(times), at_most=SAME_TIME))
    skipped = sum(run.get("skipped read", 0) for each in runs.values() for run in each)
    checks.append(Check("Skipped samples that aloader read", skipped, at_most=0, template="{:.0f}"))
    print_checks(checks)
    if arguments.json:
        save_json(arguments.json, checks, repeats=arguments.repeats, rows=rows)


if __name__ == "__main__":
    main()
