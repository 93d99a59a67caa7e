"""Compare aloader's throughput with that of torch's DataLoader, SPDL and Grain."""

import argparse
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.comparison import Row, compare, judge
from benchmarks.contenders import CONTENDERS
from benchmarks.report import machine, print_checks, print_table, save_json
from benchmarks.tuning import BEST_SETTINGS, tune
from benchmarks.workloads import WORKLOADS, prepare

LIBRARIES = {"aloader", "grain", "numpy", "pillow", "spdl-core", "torch"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description=__doc__)
    add = parser.add_argument
    for option, names in (("--workloads", list(WORKLOADS)), ("--contenders", list(CONTENDERS))):
        add(option, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--repeats", type=int, default=5, help="runs to take the median of (default: 5)")
    add("--seconds", type=float, default=1.2, help="timed length of a run (default: 1.2)")
    add("--json", type=Path, metavar="PATH", help="save every run's figure")
    add("--chart", type=Path, metavar="PATH", help="draw the chart, as .svg or .png")
    add("--tune", action="store_true", help=f"search for settings and update {BEST_SETTINGS.name}")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    if arguments.tune and (arguments.json or arguments.chart):
        parser.error("--tune gives no figures for --json or --chart")
    for path in filter(None, (arguments.json, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    return arguments


def library_versions() -> dict[str, str]:
    installed = ((found.name.replace("_", "-"), found) for found in metadata.distributions())
    return dict(sorted((name, found.version) for name, found in installed if name in LIBRARIES))


def print_rows(workload: str, rows: Sequence[Row]) -> None:
    chosen = WORKLOADS[workload]
    print(f"{workload}: {chosen.title}, batch {chosen.batch_size}\n")
    cells = (
        [
            row.title,
            f"{row.rate:,.0f}",
            f"{min(row.runs):,.0f} to {max(row.runs):,.0f}",
            " ".join(f"{knob}={value}" for knob, value in row.settings.items()),
        ]
        for row in rows
    )
    print_table(["Contender", "Samples/s", "Range", "Settings"], cells)


def main() -> None:
    arguments = parse_arguments()
    seconds, repeats = arguments.seconds, arguments.repeats
    versions = library_versions()
    print(machine(), ", ".join(map(" ".join, versions.items())), "", sep="\n", flush=True)

    results = {}
    for workload in arguments.workloads:
        with prepare(WORKLOADS[workload]) as inputs:
            if arguments.tune:
                for contender in arguments.contenders:
                    tune(workload, contender, inputs, seconds, repeats)
            else:
                results[workload] = compare(
                    workload, arguments.contenders, inputs, seconds, repeats
                )
                print_rows(workload, results[workload])

    checks = [check for workload, rows in results.items() for check in judge(workload, rows)]
    print_checks(checks)
    if arguments.json:
        figures = {
            workload: [{**vars(row), "median": row.rate} for row in rows]
            for workload, rows in results.items()
        }
        save_json(arguments.json, checks, versions=versions, seconds=seconds, results=figures)
    if arguments.chart:
        from benchmarks.chart import draw

        caption = f"Samples per second, median of {repeats}; longer is better.\n{machine()}"
        draw(results, caption, arguments.chart)


if __name__ == "__main__":
    main()
