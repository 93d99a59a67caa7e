"""Working through many files at once, with a progress bar.

The calling thread starts alone, so a small dataset pays for no process. If files are left after a
moment, more threads join, each with a process that scans for it. Remote files also get threads
from the start, to overlap their waits. Whatever the timing, the error raised is that of the
first bad file, and no thread or process is left.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence

from aloader._util.environment import default_workers
from aloader._util.progress import progress_bar
from aloader.datasets.index.scan_process import ScanProcess
from aloader.datasets.index.scanner import Scan, Scanner
from aloader.storage import File

_PROCESS_DELAY = 0.25  # Seconds: about what a process takes to start.
_REMOTE_THREADS = 12

Task = Callable[[int, Callable[[Scanner], Scan]], None]
"""Called with a file's number, and a function that starts a scan of that file."""


class _Stopped(Exception):
    """The result of this scan is no longer needed."""


def for_each_file(files: Sequence[File], task: Task, progress: bool | None) -> None:
    # How much a compressed file holds is only known at its end.
    total = None if any(file.compression for file in files) else sum(file.size for file in files)
    with progress_bar(progress, desc="Indexing", total=total, unit="B") as advance:
        _ParallelScan(files, task, advance).run()


class _ParallelScan:
    def __init__(self, files: Sequence[File], task: Task, advance: Callable[[int], None]) -> None:
        self._files, self._task, self._advance = files, task, advance
        self._waiting = deque(range(len(files)))
        self._errors: dict[int, BaseException] = {}
        # Not an ``Event``, whose lock a Ctrl-C can leave held.
        self._all_taken, self._wake = False, queue.SimpleQueue[None]()
        self._processes: list[ScanProcess] = []
        self._starting: set[ScanProcess] = set()

    def run(self) -> None:
        others = len(self._files) - 1
        remote = any(file.remote for file in self._files)
        targets: list[Callable[[], None]] = []
        targets += [self._work] * min(others, _REMOTE_THREADS - 1 if remote else 0)
        targets += [self._work_in_process] * min(others, default_workers() - 1)
        threads = []
        try:
            for target in targets:
                thread = threading.Thread(target=target, name="aloader-index", daemon=True)
                thread.start()
                threads.append(thread)
            self._work()
            for process in self._starting.copy():
                process.kill()
            for thread in threads:
                thread.join()
        except BaseException as error:  # Such as Ctrl-C.
            self._errors[-1] = error
            self._call_off()
            for process in self._processes.copy():
                process.kill()
            for thread in threads:
                thread.join()
            raise
        if self._errors:
            raise self._errors[min(self._errors)]

    def _call_off(self) -> None:
        self._all_taken = True
        self._wake.put(None)

    def _work_in_process(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._wake.get(timeout=_PROCESS_DELAY)
            return self._call_off()  # For the next thread.
        with contextlib.closing(ScanProcess()) as process:
            self._processes.append(process)
            self._starting.add(process)
            if not self._all_taken:
                process.wait_until_ready()
                self._starting.remove(process)
                self._work(process)

    def _work(self, process: ScanProcess | None = None) -> None:
        while (number := self._take()) is not None:
            try:
                self._do(number, process)
            except _Stopped:
                pass
            except Exception as error:
                self._errors[number] = error

    def _take(self) -> int | None:
        try:
            return None if self._errors else self._waiting.popleft()
        except IndexError:
            return None
        finally:
            if self._errors or not self._waiting:
                self._call_off()

    def _do(self, number: int, process: ScanProcess | None) -> None:
        file, shown = self._files[number], 0

        def watched(scanner: Scanner) -> Scan:
            nonlocal shown
            scan = process.scan(scanner, file) if process else scanner.scan(file)
            with contextlib.closing(scan):
                while min(self._errors.copy(), default=number) >= number:
                    try:
                        piece = next(scan)
                    except StopIteration as end:
                        return end.value  # type: ignore[no-any-return]
                    position = (
                        piece.position if file.compression else min(piece.position, file.size)
                    )
                    self._advance(max(position - shown, 0))
                    shown = max(position, shown)
                    yield piece
            raise _Stopped

        self._task(number, watched)
        self._advance(max(file.size - shown, 0))
