"""OpenCL through PyOpenCL: writes that don't block, on a command queue that only the loader uses.

PyOpenCL waits for a pending write, with the GIL held, when its event is dropped. So every write's
event is kept until it has been waited for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from aloader.devices.base import Device, Event, Stream


class OpenCLDevice(Device):
    def __init__(self, context: cl.Context) -> None:
        self.context = context

    def __repr__(self) -> str:
        return repr(self.context)

    def open_stream(self) -> OpenCLStream:
        return OpenCLStream(self.context)


class OpenCLStream(Stream):
    def __init__(self, context: cl.Context) -> None:
        device = context.devices[0]
        self.queue = cl.CommandQueue(context, device)
        # The arrays get another queue, which they keep alive. On the first one, the consumer's
        # kernels would wait behind the copies of later batches.
        self._consumers_queue = cl.CommandQueue(context, device)
        self._writes: list[cl.Event] = []

    def copy(self, array: np.ndarray) -> Array:
        result = Array(self._consumers_queue, array.shape, array.dtype)
        if isinstance(result.base_data, cl.Buffer):  # An empty array has none.
            source = array.reshape(-1).view(np.uint8)  # bfloat16 has no buffer format.
            write = cl.enqueue_copy(self.queue, result.base_data, source, is_blocking=False)
            self._writes.append(write)
        return result

    def transform(self, function: Callable[[Any], Any], batch: Any) -> Any:
        try:
            return super().transform(function, batch)
        finally:  # Its kernels are on the arrays' own queue.
            self._writes.append(cl.enqueue_marker(self._consumers_queue))
            self._consumers_queue.flush()

    def record(self) -> Event:
        marker = cl.enqueue_marker(self.queue)
        self.queue.flush()  # A driver may hold commands back until then.
        writes, self._writes = self._writes, []
        return _Marked(marker, writes)

    def close(self) -> None:
        del self.queue, self._consumers_queue


class _Marked(Event):
    def __init__(self, marker: cl.Event, writes: list[cl.Event]) -> None:
        self._marker, self._writes = marker, writes

    def done(self) -> bool:
        # A failed command's status is negative.
        return self._marker.command_execution_status <= cl.command_execution_status.COMPLETE

    def wait(self) -> None:
        errors = []
        for event in (*self._writes, self._marker):
            try:
                event.wait()
            except cl.Error as error:  # The others may still be reading.
                errors.append(error)
        self._writes = []
        if errors:
            raise errors[0]
