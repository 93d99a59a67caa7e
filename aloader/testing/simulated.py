"""A device in host memory that is as unforgiving as a real one, and says what went wrong.

It has no thread. A copy reads its source at the last moment, when its event is asked about, and
holds no reference to it until then. So a mistake that hardware would punish now and then is
found every time.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from aloader._util.threads import holding
from aloader.batch import tree
from aloader.devices.base import Device, Event, Stream

_CALLS = ("bind", "open_stream", "pin", "copy", "record", "wait", "hand_over", "unpin", "close")


@dataclass(slots=True)
class _Fault:
    call: str
    error: BaseException
    after: int
    times: float


class SimulatedDevice(Device):
    """Delivers NumPy arrays through copies that can be slowed, held in flight or made to fail.

    A call that breaks the rules of ``aloader.devices`` raises ``AssertionError``. Since its caller
    may catch that, it is also reported at once to ``threading.excepthook``, and raised again at
    the end of ``with SimulatedDevice() as device``.

    Args:
        copy_time: Seconds that each array's copy takes. A stream makes one copy at a time.
    """

    def __init__(self, *, copy_time: float = 0.0) -> None:
        if not 0 <= copy_time < math.inf:
            raise ValueError(f"copy_time must be 0 or more seconds, not {copy_time!r}")
        self._copy_time = copy_time
        self._changed = threading.Condition()  # Guards the streams' state too.
        self._thread = threading.local()
        self._allowance = math.inf
        self._calls: list[str] = []
        self._faults: list[_Fault] = []
        self._streams: list[_Stream] = []
        self._violations: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resume()
        if self._violations:
            raise AssertionError("; ".join(dict.fromkeys(self._violations)))
        if self._streams and exception[0] is None:
            raise AssertionError("a stream was never released")

    @property
    def calls(self) -> list[str]:
        """The name of every call so far on the device, its streams and their events, but ``done``.

        A ``wait`` is listed when it ends.
        """
        return self._calls.copy()

    @property
    def in_flight(self) -> int:
        """The number of arrays whose copies have been enqueued and have not ended."""
        return holding(self._changed, lambda: sum(len(stream.queue) for stream in self._streams))

    def hold(self, *, after: int = 0) -> None:
        """Let ``after`` more copies end, and keep the others in flight.

        Args:
            after: A number of arrays.
        """
        holding(self._changed, self._allow, after)

    def resume(self) -> None:
        """Undo ``hold``."""
        holding(self._changed, self._allow, math.inf)

    def fail(
        self, call: str, error: BaseException, *, after: int = 0, times: int | None = 1
    ) -> None:
        """Make calls on the device, its streams or their events raise.

        Args:
            call: The name of the method, such as "copy".
            error: What it raises.
            after: How many more calls succeed first.
            times: How many calls raise. With None, all the rest.
        """
        if call not in _CALLS:
            raise ValueError(f"call must be one of {', '.join(_CALLS)}, not {call!r}")
        fault = _Fault(call, error, after, math.inf if times is None else times)
        holding(self._changed, lambda: self._faults.append(fault))

    def bind(self) -> None:
        holding(self._changed, self._called, "bind")
        self._thread.bound = True

    def open_stream(self) -> Stream:
        with self._changed:
            self._check_thread("open_stream")
            self._called("open_stream")
            self._streams.append(stream := _Stream(self))
            return stream

    def _allow(self, copies: float) -> None:
        self._allowance = copies
        self._changed.notify_all()

    def _called(self, call: str) -> None:
        self._calls.append(call)
        if errors := self._errors_due(call):
            del errors[1:]
            raise errors.pop().with_traceback(None)  # Left in no variable, which would be a cycle.

    def _errors_due(self, call: str) -> list[BaseException]:
        errors = []
        for fault in self._faults:
            if fault.call == call:
                if fault.after > 0:
                    fault.after -= 1
                elif fault.times > 0:
                    fault.times -= 1
                    errors.append(fault.error)
        self._faults = [fault for fault in self._faults if fault.times > 0]
        return errors

    def _check_thread(self, call: str) -> None:
        if not getattr(self._thread, "bound", False):
            self._violated(f"{call} was called on a thread that is not bound to the device")

    def _violated(self, message: str) -> NoReturn:
        self._violations.append(message)
        try:
            raise AssertionError(message)
        except AssertionError as error:
            details = (AssertionError, error, error.__traceback__, threading.current_thread())
            threading.excepthook(threading.ExceptHookArgs(details))
            raise


class _Copy:
    """Stands for the device array, so that nothing can be read without ``hand_over``."""

    def __init__(self, stream: _Stream, source: np.ndarray, ends: float) -> None:
        self.stream, self.ends = stream, ends
        self.source = weakref.ref(source)
        self.span = _span(source)
        self.shape, self.dtype = source.shape, source.dtype
        # Bytes, because NumPy gives up the GIL to copy or compare, and would then wait for it.
        self.content = bytearray(source.tobytes())
        self.arrived = False


class _Stream(Stream):
    def __init__(self, device: SimulatedDevice) -> None:
        self.device = device
        self.queue: deque[_Copy] = deque()
        self._ended = 0
        self._pinned: dict[range, weakref.ref[np.ndarray]] = {}
        self._released = False

    def copy(self, array: np.ndarray) -> Any:
        device = self.device
        with device._changed:
            self.check("copy")
            if not (array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative):
                device._violated("copy needs a C-contiguous, writable array in native byte order")
            device._called("copy")
            begins = max(time.monotonic(), self.queue[-1].ends if self.queue else 0)
            self.queue.append(copy := _Copy(self, array, begins + device._copy_time))
            return copy

    def record(self) -> Event:
        with self.device._changed:
            self.check("record")
            self.device._called("record")
            return _Event(self, self._ended + len(self.queue))

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        def readable(leaf: Any) -> Any:
            return self.hand_over(leaf) if type(leaf) is _Copy else leaf

        return super().transform(lambda batch: function(tree.map_leaves(readable, batch)), batch)

    def close(self) -> None:
        device = self.device
        with device._changed:
            self.check("close")
            self._released = True
            device._streams.remove(self)
            device._changed.notify_all()
            if self.queue:
                device._violated("the stream was released with a copy in flight")
            if self._pinned:
                device._violated("the stream was released with memory still pinned")
            device._called("close")

    def pin(self, buffer: np.ndarray) -> None:
        with self.device._changed:
            self.check("pin")
            if any(_overlap(_span(buffer), span) for span in self._pinned):
                self.device._violated("pin was given memory that is already pinned")
            self.device._called("pin")
            self._pinned[_span(buffer)] = weakref.ref(buffer)

    def unpin(self, buffer: np.ndarray) -> None:
        with self.device._changed:
            self.check("unpin")
            pinned = self._pinned.pop(span := _span(buffer), None)
            if pinned is None or pinned() is not buffer:
                self.device._violated("unpin was given an array that is not pinned")
            if any(_overlap(span, copy.span) for copy in self.queue):
                self.device._violated("memory was unpinned with a copy from it in flight")
            self.device._called("unpin")

    def hand_over(self, device_array: Any) -> Any:
        return holding(self.device._changed, self._hand_over, device_array)

    def _hand_over(self, device_array: Any) -> Any:
        self.check("hand_over", any_thread=True)
        if not (isinstance(device_array, _Copy) and device_array.stream is self):
            self.device._violated("hand_over was given something that this stream didn't copy")
        if not device_array.arrived:
            self.device._violated("an array was handed over before its copy had ended")
        self.device._called("hand_over")
        return np.ndarray(device_array.shape, device_array.dtype, device_array.content)

    def check(self, call: str, *, any_thread: bool = False) -> None:
        if self._released:
            self.device._violated(f"{call} was called after the stream was released")
        if not any_thread:
            self.device._check_thread(call)

    def advance(self, count: int) -> float:
        """End the first ``count`` copies, as far as they may. Seconds to go, or 0 if all have."""
        device = self.device
        while self._ended < count:
            if device._allowance <= 0:
                return math.inf
            if (left := self.queue[0].ends - time.monotonic()) > 0:
                return left
            copy = self.queue.popleft()
            self._ended += 1
            device._allowance -= 1
            if (source := copy.source()) is None:
                device._violated("a source was freed while its copy was in flight")
            if source.tobytes() != copy.content:
                device._violated("a source changed while its copy was in flight")
            copy.arrived = True
        return 0


class _Event(Event):
    def __init__(self, stream: _Stream, count: int) -> None:
        self._stream, self._count = stream, count

    def done(self) -> bool:
        return holding(self._stream.device._changed, self._done)

    def _done(self) -> bool:
        self._stream.check("done", any_thread=True)
        return not self._stream.advance(self._count)

    def wait(self) -> None:
        stream, device = self._stream, self._stream.device
        with device._changed:
            stream.check("wait")
            while left := stream.advance(self._count):
                device._changed.wait(None if left == math.inf else left)
                stream.check("wait")
            device._called("wait")


def _span(array: np.ndarray) -> range:
    start = array.__array_interface__["data"][0]
    return range(start, start + array.nbytes)


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
