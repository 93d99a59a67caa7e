"""Run measurements in fresh processes, in alternating order.

A fresh process keeps one run's imports, heap and threads from affecting the next. Alternating
spreads any drift in the machine's speed over all the trials being compared.
"""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent

Key = TypeVar("Key", bound=Hashable)


class TrialFailed(RuntimeError):
    """A trial's process failed or ran out of time."""


@dataclass(frozen=True)
class Trial:
    """A call to a top-level function, whose arguments and result must fit in JSON."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float = 180.0

    def run(self) -> Any:
        """Make the call in a new interpreter and return its result."""
        # The spec has the importable name even of a module that is running as `__main__`.
        module = sys.modules[self.function.__module__].__spec__.name
        call = [module, self.function.__name__, json.dumps(dict(self.arguments))]
        with tempfile.TemporaryDirectory() as folder:
            result, log = Path(folder, "result.json"), Path(folder, "log")
            try:
                self._execute([sys.executable, "-m", __spec__.name, *call, str(result)], log)
            except subprocess.SubprocessError as error:
                raise TrialFailed(f"{error}\n{log.read_text(errors='replace')}") from None
            return json.loads(result.read_text())

    def _execute(self, command: list[str], log: Path) -> None:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(self.timeout)
        finally:
            # Stragglers would slow the next trial. Multiprocessing's resource tracker ignores
            # SIGTERM, so it lives to unlink the segments that they leave.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.kill()
            process.wait()
        if status:
            raise subprocess.CalledProcessError(status, command)


def alternate(trials: Mapping[Key, Trial], repeats: int) -> dict[Key, list[Any]]:
    """Run every trial `repeats` times, forwards and backwards by turns; return all results."""
    results: dict[Key, list[Any]] = {key: [] for key in trials}
    for repeat in range(repeats):
        for key in list(trials)[:: -1 if repeat % 2 else 1]:
            _show_progress(f"run {repeat + 1} of {repeats}: {key}")
            results[key].append(trials[key].run())
    _show_progress("")
    return results


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _answer(module: str, function: str, arguments: str, result: str) -> None:
    value = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    Path(result).write_text(json.dumps(value))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
