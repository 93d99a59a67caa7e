"""A worker's alarm: unless it is cancelled in time, it writes each thread's stack for the parent.

Only the standard library is imported.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import threading


class Alarm:
    """``faulthandler``'s, which needs no GIL. There is one in a process."""

    def set(self, seconds: float, pipe: int, *, fatal: bool) -> None:
        """If it isn't ``fatal``, it repeats."""
        faulthandler.dump_traceback_later(seconds, repeat=not fatal, file=pipe, exit=fatal)

    def cancel(self) -> None:
        faulthandler.cancel_dump_traceback_later()


class ThreadAlarm(Alarm):
    """For a fork of the caller, who may have set ``faulthandler``'s.

    The fork has none of the caller's threads, so touching that one would wait for ever.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def set(self, seconds: float, pipe: int, *, fatal: bool) -> None:
        def watch() -> None:
            with contextlib.suppress(OSError):
                while not cancelled.wait(seconds):
                    os.write(pipe, f"Timeout ({seconds:g} s)!\n".encode())
                    faulthandler.dump_traceback(pipe)
                    if fatal:
                        os._exit(1)

        cancelled = threading.Event()
        thread = threading.Thread(target=watch, name="aloader-alarm", daemon=True)
        with self._turn:
            self.cancel()
            thread.start()
            self._running = thread, cancelled

    def cancel(self) -> None:
        with self._turn:
            running, self._running = self._running, None
            if running is not None:
                running[1].set()
                running[0].join()
