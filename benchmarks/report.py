"""Print measurements as Markdown tables, judge them against targets, and save them as JSON."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Check:
    """A measured value and the bound that it must reach, if it has one."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    template: str = "{:.2f}x"

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        if self.at_most is not None:
            return self.value <= self.at_most
        return None

    def cells(self) -> list[str]:
        show = self.template.format
        target = ""
        if self.at_least is not None:
            target = f">= {show(self.at_least)}"
        elif self.at_most is not None:
            target = f"<= {show(self.at_most)}"
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        return [self.name, show(self.value), target, verdict]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def print_checks(checks: Sequence[Check]) -> None:
    if checks:
        print_table(["Measure", "Value", "Target", "Result"], (check.cells() for check in checks))


def machine() -> str:
    """Describe the hardware and interpreter in one line."""
    cpu = platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        models = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        cpu = next(models, cpu).split(": ")[-1]
    return f"{os.cpu_count()} CPUs ({cpu}), {platform.system()}, Python {platform.python_version()}"


def save_json(path: Path, checks: Sequence[Check], **details: Any) -> None:
    judged = [{**vars(check), "met": check.met} for check in checks]
    record = {"machine": machine(), **details, "checks": judged}
    path.write_text(json.dumps(record, indent=2) + "\n")


def run_parts(
    name: str,
    description: str | None,
    parts: Mapping[str, Callable[[int, float], Iterable[Check]]],
    *,
    repeats: int,
    seconds: float,
) -> None:
    """The command line of a benchmark whose parts each take the repeats and seconds."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    add = parser.add_argument
    add("--parts", nargs="+", choices=list(parts), default=list(parts))
    add("--repeats", type=int, default=repeats, help=f"runs to take the median of ({repeats})")
    add("--seconds", type=float, default=seconds, help=f"length of a timed run ({seconds})")
    add("--json", type=Path, metavar="PATH", help="save the figures")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")

    print(machine(), end="\n\n", flush=True)
    checks = []
    for part in arguments.parts:
        found = list(parts[part](arguments.repeats, arguments.seconds))
        print_checks(found)
        checks += found
    if arguments.json:
        save_json(arguments.json, checks, repeats=arguments.repeats, seconds=arguments.seconds)
