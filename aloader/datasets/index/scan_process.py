"""Scanning in another process, since scans hold the GIL.

The process is a fresh interpreter: the caller is never forked, and its script isn't run again.
It writes to nothing but its pipe, and ends when that closes, so it can't outlive the caller.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys

from aloader._util.interpreter import Launcher
from aloader.datasets.index.scanner import Piece, Scan, Scanner, Summary
from aloader.storage import File, Outage

_READY = b"aloader scans"


class ScanProcess:
    """Scans one file at a time. After a failure, the scans run in this process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        if sys.executable and not getattr(sys, "frozen", False):
            launcher, pipe = Launcher.here(), subprocess.PIPE
            with contextlib.suppress(OSError):
                self._process = subprocess.Popen(
                    launcher.command(__name__),
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    env=launcher.environment,
                )

    def wait_until_ready(self) -> None:
        lines = self._process.stdout if self._process else None
        # Start-up hooks may have printed something first.
        if not any(line.rstrip().endswith(_READY) for line in lines or ()):
            self.close()

    def scan(self, scanner: Scanner, file: File) -> Scan:
        if (process := self._process) and process.stdin and process.stdout:
            ended = None
            try:
                with contextlib.suppress(Exception):
                    pickle.dump((scanner, file), process.stdin)
                    process.stdin.flush()
                    while isinstance(message := pickle.load(process.stdout), Piece):
                        yield message
                    ended = message
            finally:
                if ended is None:
                    self.close()
            if isinstance(ended, Outage):
                raise ended  # Another scan would wait out the retries again.
            if isinstance(ended, Summary):
                return ended
            # If the file is at fault, this raises the same error, with its traceback.
            yield Piece(0, {}, restart=True)
        return (yield from scanner.scan(file))

    def kill(self) -> None:
        """Safe to call from any thread."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass
            process.wait()


def main() -> None:
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    out.write(_READY + b"\n")
    out.flush()
    while True:
        scanner, file = pickle.load(sys.stdin.buffer)
        scan, message = scanner.scan(file), None
        while not isinstance(message, Summary | Outage):
            try:
                message = next(scan)
            except StopIteration as end:
                message = end.value
            except Outage as outage:
                message = outage
            pickle.dump(message, out, pickle.HIGHEST_PROTOCOL)
            out.flush()
