"""The kind of event loop that an engine runs on, which can start worker processes from any thread.

It is asyncio's own, whatever the application uses. uvloop learns of a child's end through a
process-wide SIGCHLD handler, which torch's DataLoader would replace, and the other way round.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
import threading
from typing import Any

from aloader.executors.launch.private import private

if sys.platform == "win32":

    class EngineLoop(asyncio.ProactorEventLoop):
        """The only kind here that can run subprocesses. The caller's own may be of either kind."""

        def __init__(self) -> None:
            if threading.current_thread() is not threading.main_thread():
                super().__init__()
                return
            # Made on this thread, it would take Ctrl-C's wake-up from the caller's loop for good.
            callers = signal.set_wakeup_fd(-1)
            try:
                super().__init__()
            finally:
                signal.set_wakeup_fd(callers)

else:

    class _JoiningLoop(asyncio.SelectorEventLoop):
        """No thread that waited for one of its children outlasts it."""

        def __init__(self) -> None:
            super().__init__()
            self._reapers: set[threading.Thread] = set()
            for name in "_selector", "_ssock", "_csock":
                if hasattr(own := getattr(self, name), "fileno"):
                    private(own)

        def _note_reapers(self, *new: threading.Thread) -> None:
            self._reapers = {*filter(threading.Thread.is_alive, self._reapers), *new}

        def close(self) -> None:
            while self._reapers:
                self._reapers.pop().join()
            super().close()


if sys.platform != "win32" and sys.version_info >= (3, 14):

    class EngineLoop(_JoiningLoop):
        async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
            try:
                return await super().subprocess_exec(*args, **kwargs)
            finally:  # Where there is no pidfd, asyncio waits on threads, and never joins them.
                threads = getattr(getattr(self, "_watcher", None), "_threads", {})
                self._note_reapers(*threads.copy().values())

elif sys.platform != "win32":

    class EngineLoop(_JoiningLoop):
        """Waits for its own children, as every loop does from Python 3.14.

        Before that a loop asks the process-wide policy for a child watcher, and uvloop's policy
        has none. The internals used here are those of releases that no longer change.
        """

        async def _make_subprocess_transport(
            self, *args: Any, extra: Any = None, **kwargs: Any
        ) -> Any:
            connected = self.create_future()
            kind = asyncio.unix_events._UnixSubprocessTransport  # type: ignore[attr-defined]
            transport = kind(self, *args, waiter=connected, extra=extra, **kwargs)
            reaper = threading.Thread(
                target=self._reap, args=(transport,), name="aloader-reaper", daemon=True
            )
            try:
                reaper.start()
            except RuntimeError:  # No new threads, as at interpreter exit.
                transport.kill()
                self._reap(transport)
            else:
                self._note_reapers(reaper)
            await connected
            return transport

        def _reap(self, transport: Any) -> None:
            code = transport.get_extra_info("subprocess").wait()
            with contextlib.suppress(RuntimeError):
                self.call_soon_threadsafe(transport._process_exited, code)
