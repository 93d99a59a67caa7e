"""Running one command. Only its report goes to stdout, and whatever goes wrong is one line."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from aloader.cli.arguments import parse
from aloader.cli.output import CommandError, Report, UsageError, one_line, scrubbed, secrets_in
from aloader.errors import LoaderError, summary

_FAILED, _MISUSED = 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, by default the process's own. The result is the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    secrets = secrets_in(argv)

    def say(text: str) -> None:
        with contextlib.suppress(OSError):
            print(scrubbed(text, secrets), file=sys.stderr, flush=True)

    def warn(message: Warning | str, *where: Any) -> None:
        say(f"aloader: warning: {one_line(str(message))}")

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # type: ignore[assignment]
            text = _output(argv)
        if failure := _write(text):
            say(f"aloader: error: can't write the output: {failure.strerror}")
            return _PIPE_CLOSED if isinstance(failure, BrokenPipeError) else _FAILED
    except KeyboardInterrupt:
        say("aloader: interrupted")
        return _INTERRUPTED
    except (Exception, SystemExit) as error:  # A module that is imported may call sys.exit.
        if sys.flags.dev_mode:
            say(traceback.format_exc().rstrip())
        say(f"aloader: error: {one_line(_explained(error))}")
        return _MISUSED if isinstance(error, UsageError) else _FAILED
    return 0


def _output(argv: Sequence[str]) -> str:
    arguments = parse(argv)
    if isinstance(arguments, str):
        return arguments
    command = importlib.import_module(f"aloader.cli.{arguments.command}_command")
    with _stdout_to_stderr():
        report: Report = command.run(arguments)
    if arguments.json:
        return json.dumps(scrubbed(report.facts), indent=2, allow_nan=False)
    return scrubbed("\n".join(report.lines))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The user's dataset may print, also from native code, and that would spoil the JSON."""
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _write(text: str) -> OSError | None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Or the interpreter would try again at exit, and complain at length.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return error
    return None


def _explained(error: BaseException) -> str:
    """aloader's own errors speak for themselves. Those of the user's code need a type and place."""
    frames = traceback.extract_tb(error.__traceback__)
    package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
    notes = " ".join(map(str, getattr(error, "__notes__", ())))
    if isinstance(error, CommandError | LoaderError):
        return str(error)
    if frames[-1].filename.startswith(package) and not notes and str(error):
        if isinstance(error, OSError) and error.strerror and error.filename:
            return f"{error.strerror}: {os.fsdecode(error.filename)!r}"
        if isinstance(error, OSError | ValueError | TypeError | ImportError):
            return str(error)
    libraries = (package, "<", os.path.join(os.path.dirname(os.__file__), ""))
    theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{summary(error)}{place}" + (f". {notes}" if notes else "")
