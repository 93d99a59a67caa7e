"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open.

It is written in pieces, and is whole JSON after each, so a run that is killed leaves a good file.
"""

from __future__ import annotations

import json
import logging
import os
import threading
from collections import deque
from time import perf_counter
from typing import Any

from aloader._util.threads import holding

CONSUMER, DEVICE, FIRST_WORKER = 1, 2, 3
_PIECE = 512
_END = b"\n]\n"


class Trace:
    def __init__(self, path: str, workers: int) -> None:
        self._path: str | None = path
        self._events: deque[dict[str, Any]] = deque()
        self._lock = threading.RLock()
        self._size, self._zero, self._pid = 0, perf_counter(), os.getpid()
        self._add("M", "process_name", CONSUMER, args={"name": "aloader"})
        tracks = ["consumer", "device", *(f"worker {number}" for number in range(workers))]
        for track, name in enumerate(tracks, CONSUMER):
            self._add("M", "thread_name", track, args={"name": name})

    def span(self, track: int, name: str, began: float, ended: float) -> None:
        start, stop = self._microseconds(began), self._microseconds(ended)
        if stop > start:
            self._add("X", name, track, ts=start, dur=stop - start)

    def instant(self, track: int, name: str, detail: str) -> None:
        now = self._microseconds(perf_counter())
        self._add("i", name, track, ts=now, s="t", args={"detail": detail})

    def write(self, *, everything: bool) -> None:
        if len(self._events) < (1 if everything else _PIECE):
            return
        if os.getpid() != self._pid:  # A forked child would write over its parent's events.
            self._events.clear()
            return
        holding(self._lock, self._write)

    def _write(self) -> None:
        events = [self._events.popleft() for _ in range(len(self._events))]
        if self._path is None or not events:
            return
        text = (",\n" if self._size else "[\n") + ",\n".join(map(json.dumps, events))
        try:
            with open(self._path, "r+b" if self._size else "wb") as file:
                file.seek(self._size)
                self._size += file.write(text.encode() + _END) - len(_END)
                file.truncate()  # A write that a Ctrl-C kept from being counted may be longer.
        except OSError as error:
            logging.getLogger("aloader").warning("The trace ends here: %s", error)
            self._path = None

    def _microseconds(self, moment: float) -> int:
        return max(0, round((moment - self._zero) * 1e6))

    def _add(self, phase: str, name: str, track: int, **fields: Any) -> None:
        self._events.append({"ph": phase, "name": name, "pid": self._pid, "tid": track, **fields})
