"""How a fresh interpreter is started: for a worker, a scan, or a forked child's requests.

It finds the same modules as this process, and doesn't run the user's script again.
"""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Processes are the parallelism here. Native thread pools would only compete with them.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "NUMEXPR_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "RAYON_NUM_THREADS": "1",
}


class Surroundings(NamedTuple):
    folder: str | None
    """None if it has been removed."""
    environment: dict[str, str]

    @classmethod
    def here(cls) -> Surroundings:
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = None
        values = ((name, os.environ.get(name)) for name in os.environ)  # A thread may delete one.
        return cls(folder, {name: value for name, value in values if value is not None})


@dataclass(frozen=True)
class Launcher:
    """What to start with. It is noted once, so that a replacement gets the same."""

    path: list[str]
    folder: str | None
    environment: dict[str, str]
    argv: list[str]

    @classmethod
    def here(cls, defaults: dict[str, str] | None = None) -> Launcher:
        """``defaults`` are environment variables, which this process's own override."""
        folder, environment = Surroundings.here()
        path = [entry for entry in sys.path if isinstance(entry, str)]
        # The package itself may have been found by an import hook that the child won't have.
        path.append(str(Path(__file__).absolute().parents[2]))
        environment = _ONE_THREAD | (defaults or {}) | environment
        return cls(path, folder, environment, [str(word) for word in sys.argv])

    def command(self, module: str, *words: str, program: str | None = None) -> list[str]:
        """The command line that calls ``main(*words)`` in one of the package's modules."""
        end = 1 + len(words)
        code = f"import sys; sys.path[:] = sys.argv[{end}:]; from {module} import main; "
        code += f"main(*sys.argv[1:{end}])"
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [program or sys.executable, *flags, "-c", code, *words, *self.path]
