"""Watching a worker until it is ready: one that is slow is reported, with its stack.

Until then, its pipe carries only text: what the interpreter printed as it started, log records, and
the stacks that ``faulthandler`` writes at intervals, even while the worker holds the GIL. Time is
counted in ticks of the loop, so a spell in which the program was suspended doesn't count.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import Callable

from aloader.wire.messages import ASIDE, HELLO

_TICK = 1.0
_DUMP = b"Timeout ("
_ASIDE = re.compile(ASIDE % b"([0-9a-f]+)")
# The seconds after which a start is reported: the timeout, if it is between these two.
_SOONEST, _LATEST = 10.0, 30.0
# A timeout is chosen for a batch. A start may import much, or load a model, so it gets this long.
_LEAST_TO_START = 300.0


def patience(timeout: float | None) -> float:
    """The seconds from a worker's start to its first stack, and between those."""
    return min(max(timeout or _LATEST, _SOONEST), _LATEST)


class StartWatch:
    def __init__(self, timeout: float | None, name: str, end: Callable[[], None]) -> None:
        """``name`` is the worker's, and ``end`` kills it."""
        self._name, self._end = name, end
        self._patience, self._reported = patience(timeout), False
        self._limit = None if timeout is None else max(timeout, _LEAST_TO_START)
        self._text, self.waited = b"", 0.0
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._count)

    @property
    def stack(self) -> str:
        """The latest."""
        _, dumped, stack = self._text.rpartition(_DUMP)
        return stack.partition(b"\n")[2].decode(errors="replace").strip() if dumped else ""

    def feed(self, data: bytes) -> tuple[bytes, bool]:
        """The bytes of frames that it brings, and whether the start is over."""
        text, hello, data = (self._text + data).partition(HELLO)
        asides = bytes.fromhex(b"".join(_ASIDE.findall(text)).decode())
        printed, dumped, stacks = _ASIDE.sub(b"", text).partition(_DUMP)
        self._text = printed + dumped + stacks.rpartition(_DUMP)[2]
        if not hello:
            return asides, False
        self.stop()
        if printed:
            with contextlib.suppress(OSError):
                os.write(1, printed)
        return asides + data, True

    def stop(self) -> None:
        self._timer.cancel()

    def _count(self) -> None:
        self.waited += _TICK
        if not self._reported and (self.stack or self.waited >= 2 * self._patience):
            self._reported = True
            # Not a warning, which would wait for the consumer, who may be waiting for this worker.
            logging.getLogger("aloader").warning(
                "aloader's %s is still starting after %.0f s. %s",
                *(self._name, self.waited),
                f"It is here:\n{self.stack}" if self.stack else "It has written no stack.",
            )
        if self._limit is not None and self.waited >= self._limit:
            self._end()
        else:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._count)
