"""What a worker tells the parent while it runs a job, so that its death can be explained.

Nothing is told of a job's first run. A job that is run again has its worker to itself, announces
each sample, and has ``faulthandler`` write to the reply pipe, where the parent keeps what isn't a
frame. A sample that was found to kill workers is not run: it fails with the verdict against it.
"""

from __future__ import annotations

import contextlib
import faulthandler
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aloader.wire.failures import VERDICT, Failure
from aloader.wire.messages import PROGRESS_SHARE, Entered, Left, Message, Progress
from aloader.worker.channel import Channel

Mark = tuple[int, int]
"""A sample's place in its job, and how many samples were tried there before it."""
READING: Mark = -2, 0
"""Reading a lane, or calling ``__getitems__``."""
COLLATING: Mark = -1, 0
STUCK_SHARE = 0.5
"""A sample that has taken this share of the timeout is to blame when its batch times out."""


class Retry(NamedTuple):
    serial: bool
    """Run one sample at a time, and give each the whole timeout."""
    verdicts: dict[Mark, Exception]
    failure: Failure | None = None
    """If there is one, only read the lane, and then fail with it."""


class Observer:
    """Is told what a job is doing. This base class ignores it."""

    serial = False
    probing = False
    """Whether to try each sample alone before calling ``__getitems__`` with them all."""
    failure: Failure | None = None
    """What a lane's job is known to end in."""

    def enter(self, mark: Mark, index: Any = None) -> None:
        """If this raises, what was about to be done has failed."""

    def leave(self, mark: Mark) -> None:
        pass

    def catching_up(self) -> None:
        """A lane is reading past samples that were delivered, which isn't the batch's time."""

    def end(self) -> None:
        pass


class Heartbeat(Observer):
    """Restarts the job's timeout as it progresses: for ``each`` sample, or while catching up."""

    def __init__(
        self, job_id: int, send: Callable[[Message], None], timeout: float | None, each: bool
    ) -> None:
        self._id, self._send, self._timeout, self._each = job_id, send, timeout, each
        self._renewed = time.monotonic()

    def leave(self, mark: Mark) -> None:
        if self._each:
            self.catching_up()

    def catching_up(self) -> None:
        if self._timeout and time.monotonic() > self._renewed + self._timeout * PROGRESS_SHARE:
            self._renew()

    def _renew(self) -> None:
        self._renewed = time.monotonic()
        self._tell(Progress(self._id))

    def _tell(self, message: Message) -> None:
        with contextlib.suppress(BaseException):  # If the parent has gone, the next read shows it.
            self._send(message)


class RetryObserver(Heartbeat):
    """For a job that is run again. At the timeout it ends the worker, with its stack."""

    def __init__(
        self,
        job_id: int,
        channel: Channel,
        timeout: float | None,
        retry: Retry,
        awaits: bool,
    ) -> None:
        super().__init__(job_id, channel.send, timeout, each=False)
        self.serial, self.probing = retry.serial, retry.serial or bool(retry.verdicts)
        self._verdicts, self._channel, self._awaits = retry.verdicts, channel, awaits
        self._timers: dict[Mark, Any] = {}
        self.failure = retry.failure
        for error in retry.verdicts.values():
            setattr(error, VERDICT, True)
        faulthandler.enable(channel.output)
        self._renew()

    def enter(self, mark: Mark, index: Any = None) -> None:
        if mark in self._verdicts:
            raise self._verdicts[mark]
        if self.serial:
            self._renew()
        entered = Entered(self._id, mark, f"{index!r:.200}", "")
        self._tell(entered)
        if self._awaits and self._timeout:  # faulthandler sees threads, but no task that waits.
            task = sys.modules["asyncio"].current_task()
            self._timers[mark] = task.get_loop().call_later(
                self._timeout * STUCK_SHARE,
                lambda: self._tell(entered._replace(stack=_awaiting(task.get_coro()))),
            )

    def leave(self, mark: Mark) -> None:
        if (timer := self._timers.pop(mark, None)) is not None:
            timer.cancel()
        self._tell(Left(self._id, mark))

    def end(self) -> None:
        self._channel.alarm.cancel()
        while self._timers:
            self._timers.popitem()[1].cancel()
        try:
            faulthandler.enable()  # Disabling would undo handlers set since, such as a JVM's.
        except Exception:
            faulthandler.disable()

    def _renew(self) -> None:
        if self._timeout:
            seconds = min(self._timeout, 1e6)
            self._channel.alarm.set(seconds, self._channel.output, fatal=True)
            super()._renew()


def _awaiting(coroutine: Any) -> str:
    def frames(link: Any) -> Iterator[tuple[Any, int]]:
        while (frame := getattr(link, "cr_frame", None)) is not None:
            yield frame, frame.f_lineno
            link = link.cr_await

    lines = traceback.StackSummary.extract(frames(coroutine)).format()
    return "Its task (most recent call last):\n" + "".join(lines)
