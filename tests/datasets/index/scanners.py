"""Scanners for tests. Other processes import this module, so it stays light."""

import dataclasses
import os
import threading
from pathlib import Path
from typing import ClassVar

from aloader import DataError
from aloader.datasets.index.scanner import Piece, Scanner, Summary
from aloader.storage import Outage
from tests.support import eventually


@dataclasses.dataclass(frozen=True)
class Meeting(Scanner):
    """The caller's scans wait until another process is scanning, which then does ``then``."""

    signal: str
    caller: int
    then: str
    name, version = "meeting", 1
    arrays: ClassVar = {"pids": "<i8"}

    def scan(self, file):
        yield Piece(0, {"pids": [os.getpid()]})
        if os.getpid() == self.caller:
            eventually(Path(self.signal).exists)
            if self.then == "interrupt" and threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt
        else:
            print("noise", flush=True)
            Path(self.signal).touch()
            if self.then == "outage":
                raise Outage("out of reach")
            if self.then == "die":
                os._exit(1)
            if self.then == "interrupt":
                threading.Event().wait()
        if self.then == "raise" and not file.name.endswith("0.tar"):
            raise DataError(f"{file.name} is bad")
        return Summary(1, file.size, {})
