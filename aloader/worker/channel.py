"""A worker's two pipes to its parent. Only the standard library is imported."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from typing import Any

from aloader.wire import messages
from aloader.worker import system
from aloader.worker.alarm import Alarm

_READ_SIZE = 1 << 16


class ParentGone(BaseException):
    """The parent closed the pipes, which is how it asks a worker to stop."""


class Channel:
    """The pipes lie where no ``print`` or child process can reach them."""

    def __init__(self, reading: int, writing: int, patience: float, alarm: Alarm) -> None:
        """Until its first message, it gives the parent a stack every ``patience`` seconds."""
        self._input, self.output, self.alarm = reading, writing, alarm
        self._parser = messages.Parser(limit=2**32)
        self._writing = threading.Lock()
        self._starting: int | None = os.getpid()
        alarm.set(patience, self.output, fatal=False)

    def receive_setup(self) -> messages.Setup:
        while not (received := self.receive()):
            pass
        (setup,) = received  # The parent says nothing more until this worker is ready.
        assert isinstance(setup, messages.Setup)
        return setup

    def receive(self) -> list[messages.Message]:
        """What one read brings, which may be no whole message."""
        return self.parse(os.read(self._input, _READ_SIZE))

    def delivering(
        self, loop: Any, deliver: Callable[[bytes], object]
    ) -> contextlib.AbstractContextManager[None]:
        """In place of ``receive``, have ``loop`` deliver what each read brings, for ``parse``."""
        return system.keep_reading(loop, self._input, _READ_SIZE, deliver)

    def parse(self, data: bytes) -> list[messages.Message]:
        if not data:
            raise ParentGone
        received = self._parser.feed(data)
        if self._parser.junk is not None:
            raise OSError("something other than the loader has read from this worker's pipe")
        return received

    def send(self, *sent: messages.Message) -> None:
        """From any thread."""
        data = messages.frame(sent)
        with self._writing:
            if self._starting == os.getpid():  # A forked child has no such thread to wait for.
                self.alarm.cancel()
                self._starting, data = None, messages.HELLO + data
            self._write(data)

    def send_aside(self, message: messages.Message) -> None:
        """Unlike ``send``, it doesn't tell the parent that this worker's start is over."""
        data = messages.frame((message,))
        with self._writing:
            self._write(data if self._starting is None else messages.ASIDE % data.hex().encode())

    def _write(self, data: bytes) -> None:
        try:
            done = os.write(self.output, data)
            while done < len(data):
                done += os.write(self.output, memoryview(data)[done:])
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EINVAL):  # The second is Windows's word for it.
                raise ParentGone from None
            raise
